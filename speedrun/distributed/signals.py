"""Turn a signal into a request that the training loop answers at a point where it can save."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests(parent: int) -> Iterator[Callable[[], int]]:
    """Gives a function that returns the number of the signal that asked for a stop, or 0.

    `parent` is the process that started this one, noted before anything slow.
    """
    received: list[int] = []

    def requested() -> int:
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
            return signal.SIGHUP  # torchrun was killed, and nothing else would end its ranks
        return received[0] if received else 0

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
