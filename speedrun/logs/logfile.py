"""Take a log.txt apart into the starts of its run. It needs no torch."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speedrun.errors import Refusal

RULE = "=" * 20
FILE_HEADER = re.compile(rf"^{RULE} ([^\n]+\.py)\n", re.MULTILINE)
SETTINGS = re.compile(r"^settings: (\{[^\n]*\})$", re.MULTILINE)
# Logs that are kept together name a file beside them in place of their source.
SOURCE_FILE = re.compile(r"^source: (source_[0-9a-f]+\.txt)\n", re.MULTILINE)
FACTS = "facts: "
DIVERGED = "diverged: "  # opens the last line of a trial whose loss was not finite


@dataclass(frozen=True)
class Start:
    """What one process wrote. A resumed run has several starts."""

    source: dict[str, str]  # by file name, the training script first; empty in a copy of the console
    settings: dict[str, Any]  # empty in the log of another trainer
    lines: list[str]

    def said(self, opening: str) -> str | None:
        """The rest of the first line that opens so."""
        return next((line.removeprefix(opening) for line in self.lines if line.startswith(opening)), None)


def read_starts(path: Path) -> list[Start]:
    def shared(line: re.Match[str]) -> str:
        file = path.with_name(line[1])
        return _read(file) if file.is_file() else ""

    parts = SETTINGS.split(SOURCE_FILE.sub(shared, _read(path)))
    outputs, listings = zip(*(_cut(part) for part in parts[:-1:2]), (parts[-1], ""), strict=True)
    starts = [Start({}, {}, outputs[0].split("\n"))] if outputs[0].strip() else []
    for listing, settings, output in zip(listings, parts[1::2], outputs[1:], strict=False):
        try:
            starts.append(Start(_files(listing), json.loads(settings), output.split("\n")))
        except json.JSONDecodeError:
            raise Refusal(f"{path} has a settings: line that is not JSON; use the log as it was written") from None
    return starts


def without_source(path: Path) -> tuple[str, dict[str, str]]:
    """The log with one line for each listing of the source, and the files that those lines name."""
    text, files = _read(path), {}
    for part in SETTINGS.split(text)[:-1:2]:
        if listing := _cut(part)[1]:
            name = f"source_{digest(listing)}.txt"
            text, files[name] = text.replace(listing, f"source: {name}\n"), listing
    return text, files


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def digests(source: dict[str, str]) -> dict[str, str]:
    return {name: digest(text) for name, text in source.items()}


def _read(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if script := FILE_HEADER.match(text):  # after a full disk, the next start's listing goes on from half a line
        text = re.sub(rf"^([^\n#]+)(?={re.escape(script[0])})", "\\1\n", text, flags=re.MULTILINE)
    return text


def _cut(text: str) -> tuple[str, str]:
    """What stands before a settings: line, as the output of the start before it and the listing of its own source."""
    headers = list(FILE_HEADER.finditer(text))
    if not headers:
        return text, ""
    # A start that was killed early may have left a listing and nothing else.
    begin = max(header.start() for header in headers if header[1] == headers[0][1])
    end = text.rfind(f"{RULE}\n", headers[-1].end())
    return text[: headers[0].start()], text[begin : end + len(RULE) + 1] if end >= 0 else ""


def _files(listing: str) -> dict[str, str]:
    _, *parts = FILE_HEADER.split(listing.removesuffix(f"{RULE}\n") + "\n")
    return {name: text[:-1] for name, text in zip(parts[::2], parts[1::2], strict=True)}
