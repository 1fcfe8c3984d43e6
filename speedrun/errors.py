"""Failures that are the user's to fix: one line with the cause and the cure, and no traceback."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(Exception):
    """Its message names what is wrong and what to do about it."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


@contextmanager
def exit_on_refusal() -> Iterator[None]:
    """Wrap a command's work in this. Any other exception is a bug and keeps its traceback."""
    try:
        yield
    except (Refusal, OSError) as error:
        sys.exit(f"error: {one_line(error)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
