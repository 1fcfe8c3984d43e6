"""How the host learns an arena's demand without waiting: from copies of its counters, once those have arrived."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .format import CURSOR, UNIT_BYTES

Label = TypeVar("Label")


class Readings(Generic[Label]):
    def __init__(self) -> None:
        self._queue: deque[tuple[Tensor, torch.cuda.Event | None, Label]] = deque()

    def request(self, counters: Tensor, label: Label) -> None:
        copy = counters.to("cpu", non_blocking=True, copy=True)  # it lands in pinned memory
        arrival = torch.cuda.current_stream(counters.device).record_event() if counters.is_cuda else None
        self._queue.append((copy, arrival, label))

    def arrived(self) -> Iterator[tuple[int, Label]]:
        """Each reading's demand in bytes, and its label, once and in order."""
        while self._queue and ((arrival := self._queue[0][1]) is None or arrival.query()):
            counters, _, label = self._queue.popleft()
            yield counters.tolist()[CURSOR] * UNIT_BYTES, label
