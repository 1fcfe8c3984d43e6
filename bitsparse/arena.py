"""The arena: one buffer that the values of every block are appended to.

It is a cache. A tile that finds no room, or that a reset has taken away, is recomputed in backward, so its size trades
memory for time and never touches the gradients. The counters stay on the device. The host reads copies of them once
they have arrived by themselves, a pass or so late, and so never waits.
"""

import itertools
import math
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from .format import CURSOR, MAX_BYTES, MISSED, UNIT_BYTES, Store, new_store

_HEADROOM = 1.1  # of a size chosen from demand
_SIZING_PASSES = 32  # a self-sizing arena covers the largest of this many passes
_LASTING_PASSES = 100  # misses are lasting once they fill this many passes and demand has stopped falling
_LASTING_BLOCKS = 256  # or once this many blocks in a row find a reset missing, or their values gone

_arenas: "weakref.WeakValueDictionary[int, BaseArena]" = weakref.WeakValueDictionary()
_ids = itertools.count()


class ArenaStats(NamedTuple):
    """The pass since the last reset."""

    capacity_bytes: int
    used_bytes: int
    demand_bytes: int  # the capacity with which nothing would have missed
    tiles: int
    missed_tiles: int


class BaseArena:
    """What `Arena` and the patch's arena share: a handle, readings of the demand, and one warning.

    A block calls `_reserve` for a store to pack into and a tag to save, and in backward `_lookup` with that tag.
    """

    device: torch.device

    def __init__(self) -> None:
        self._id = next(_ids)
        _arenas[self._id] = self
        # Custom ops take no objects, and an int would compile a graph for each arena.
        self.handle = torch.tensor([self._id], device="cpu")
        self._readings: deque[tuple[Tensor, torch.cuda.Event | None, int]] = deque()
        self._lost_blocks, self._warned = 0, False

    def _reserve(self, tiles: int) -> tuple[Store, Tensor]:
        raise NotImplementedError

    def _lookup(self, tag: Tensor) -> Store | None:
        raise NotImplementedError

    def _request_reading(self, counters: Tensor, label: int) -> None:
        copy = counters.to("cpu", non_blocking=True, copy=True)  # it lands in pinned memory
        arrival = torch.cuda.current_stream(counters.device).record_event() if counters.is_cuda else None
        self._readings.append((copy, arrival, label))

    def _arrived_readings(self) -> Iterator[tuple[int, int]]:
        """Each reading's demand in bytes, and its label, once and in order."""
        while self._readings and ((arrival := self._readings[0][1]) is None or arrival.query()):
            counters, _, label = self._readings.popleft()
            yield counters.tolist()[CURSOR] * UNIT_BYTES, label

    def _count_lookup(self, found: bool, cause: str) -> None:
        self._lost_blocks = 0 if found else self._lost_blocks + 1
        if self._lost_blocks == _LASTING_BLOCKS:
            self._warn(cause)

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"The BitSparse arena keeps missing, which costs time but leaves gradients right: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class Arena(BaseArena):
    """Holds the nonzero values that `ffn` keeps for backward. Call `reset()` between passes, outside compiled code.

    With `nbytes=None` it starts empty and sizes itself at each reset from recent demand. Use it on one stream.
    Once a CUDA graph has captured it, its size is fixed, and a pass in which it sees no block counts as a replay.
    """

    def __init__(self, nbytes: int | None = None, device: torch.device | str | int = "cuda") -> None:
        if nbytes is not None and not 0 <= nbytes <= MAX_BYTES:
            raise ValueError(f"an arena holds from 0 to {MAX_BYTES:,} bytes, not {nbytes:,}")
        super().__init__()
        self._self_sizing, self.device = nbytes is None, torch.device(device)
        self._allocate(int(nbytes or 0))
        self.device = self._store.values.device  # with its index
        self._pass = self._tiles = self._blocks = self._captured_pass = self._captured_tiles = 0
        self._demands: deque[int] = deque(maxlen=_LASTING_PASSES)

    @property
    def nbytes(self) -> int:
        return self._store.values.nbytes

    def reset(self) -> None:
        """Start a new pass. A graph from before it can still run backward, by recomputing."""
        if not is_capturing(self.device):
            if self._tiles or self._captured_tiles:
                self._request_reading(self._store.counters, True)
            self._take_readings()
            if self._resizes() and self._demands:
                self._resize()
        self._pass += 1
        self._tiles = self._blocks = 0
        self._store.counters.zero_()

    def stats(self) -> ArenaStats:
        """Use, demand and misses since the last reset. This waits for the device."""
        return read_stats(self._store.counters, self.nbytes, self._tiles or self._captured_tiles)

    def _reserve(self, tiles: int) -> tuple[Store, Tensor]:
        self._tiles += tiles
        self._blocks += 1
        if is_capturing(self.device):
            self._captured_tiles = tiles + (self._captured_tiles if self._captured_pass == self._pass else 0)
            self._captured_pass = self._pass
        elif self._blocks >= _LASTING_BLOCKS:
            if self._blocks % _LASTING_BLOCKS == 0:
                self._request_reading(self._store.counters, False)
            self._take_readings()
        return self._store, torch.tensor([self._id, self._pass], device="cpu")

    def _lookup(self, tag: Tensor) -> Store | None:
        found = tag.tolist()[1] == self._pass
        self._count_lookup(found, "it is reset between forward and backward. Reset it after backward")
        return self._store if found else None

    def _allocate(self, nbytes: int) -> None:
        with torch.inference_mode(False):
            self._store = new_store(nbytes // UNIT_BYTES * UNIT_BYTES, self.device)

    def _resizes(self) -> bool:
        return self._self_sizing and not self._captured_tiles  # A CUDA graph holds the buffer's address.

    def _resize(self) -> None:
        peak = max(list(self._demands)[-_SIZING_PASSES:])
        wanted = with_headroom(peak)
        if self.nbytes < min(peak, MAX_BYTES) or self.nbytes > _HEADROOM * wanted:
            self._allocate(0)  # so that the old and the new buffer are never both held
            self._allocate(wanted)

    def _take_readings(self) -> None:
        for demand, whole_pass in self._arrived_readings():
            if whole_pass:
                self._demands.append(demand)
                if self._misses_last():
                    enough = with_headroom(max(self._demands))
                    self._warn(f"{self.nbytes:,} bytes are too few. {enough:,} bytes would do")
            elif demand > self.nbytes and not self._demands:
                self._warn(f"it has never been reset. Call reset() between passes; so far {demand:,} bytes would do")

    def _misses_last(self) -> bool:
        # An arena that was given no bytes is checkpointing, by choice.
        if self._resizes() or not (self.nbytes or self._self_sizing) or len(self._demands) < _LASTING_PASSES:
            return False
        demands, half, nbytes = list(self._demands), _LASTING_PASSES // 2, self.nbytes
        mostly_over = sum(demand > nbytes for demand in demands) >= 0.9 * _LASTING_PASSES
        return mostly_over and fmean(demands[half:]) >= 0.995 * fmean(demands[:half])

    def __reduce__(self) -> tuple[type["Arena"], tuple[int | None, torch.device]]:
        """A copy is a new, empty arena with the same settings."""
        return type(self), (None if self._self_sizing else self.nbytes, self.device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nbytes={self.nbytes}, device='{self.device}')"


def find_arena(handle_or_tag: Tensor) -> BaseArena | None:
    return _arenas.get(handle_or_tag.tolist()[0])


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def read_stats(counters: Tensor, capacity: int, tiles: int) -> ArenaStats:
    counts = counters.tolist()
    demand = counts[CURSOR] * UNIT_BYTES
    return ArenaStats(capacity, min(demand, capacity), demand, tiles, counts[MISSED])


def with_headroom(demand: int) -> int:
    return min(math.ceil(demand * _HEADROOM / UNIT_BYTES) * UNIT_BYTES, MAX_BYTES)
