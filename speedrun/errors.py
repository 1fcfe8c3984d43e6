"""Failures that are the user's to fix: one line with the cause and the cure, and no traceback."""

import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(Exception):
    """Its message names what is wrong and what to do about it."""


class Diverged(Refusal):
    """A loss or a weight is not finite. All ranks find that together, so they can go on to another run."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise Diverged(
            f"{what} is {value} at step {step}, so the run stops and its checkpoints stay as they are; "
            "check the data and init_from, then pass --resume true"
        )


@contextmanager
def exit_on_refusal() -> Iterator[None]:
    """Wrap a command's work in this. Any other exception is a bug and keeps its traceback."""
    try:
        yield
    except (Refusal, OSError) as error:
        sys.exit(f"error: {one_line(error)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
