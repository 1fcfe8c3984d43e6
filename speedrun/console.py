"""Print text that the console's encoding may not cover."""

import sys


def show(text: str, end: str = "\n") -> None:
    """At once, and with an escape for each character that the encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    printable = text.encode(encoding, "backslashreplace").decode(encoding)
    print(printable, end=end, flush=True)
