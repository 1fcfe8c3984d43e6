"""The arena: one buffer that the values of every block are appended to.

It is a cache. A tile that finds no room, or that a reset has taken away, is recomputed in backward, so its size trades
memory for time and never touches the gradients. The counters stay on the device. The host reads copies of them once
they have arrived by themselves, a pass or so late, and so never waits.
"""

import array
import functools
import itertools
import math
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .format import CURSOR, MAX_BYTES, MISSED, UNIT_BYTES, Store, new_store

_HEADROOM = 1.1  # of a size chosen from demand
_SIZING_PASSES = 32  # a self-sizing arena covers the largest of this many passes
_LASTING_PASSES = 100  # misses are lasting once they fill this many passes and demand has stopped falling
_LASTING_BLOCKS = 256  # or once this many blocks in a row find a reset missing, or their values gone

_arenas: "weakref.WeakValueDictionary[int, BaseArena]" = weakref.WeakValueDictionary()
_ids = itertools.count()

Label = TypeVar("Label")


class ArenaStats(NamedTuple):
    """The pass since the last reset."""

    capacity_bytes: int
    used_bytes: int
    demand_bytes: int  # the capacity with which nothing would have missed
    tiles: int
    missed_tiles: int


class Reading(Generic[Label]):
    """A copy of counters on its way to the host. Looking at it makes no call to the device, so a capture may."""

    def __init__(self, copy: Tensor, label: Label) -> None:
        self.copy, self.label, self.counts = copy, label, list[int]()

    def has_arrived(self) -> bool:
        """Then `counts` holds it. The copy is -1 until then, which no counter ever is."""
        if not self.counts and min(counts := self.copy.tolist()) >= 0:
            self.counts = counts
        return bool(self.counts)


class Readings(Generic[Label]):
    """Readings in the order in which they were asked for."""

    def __init__(self) -> None:
        self._pending: deque[Reading[Label]] = deque()
        self._spare: Tensor | None = None  # since pinned memory is slow to allocate and to free

    def request(self, counters: Tensor, label: Label) -> Reading[Label]:
        copy, self._spare = self._spare, None
        if copy is None or copy.shape != counters.shape:
            with torch.inference_mode(False):
                copy = torch.empty(counters.shape, dtype=counters.dtype, device="cpu", pin_memory=counters.is_cuda)
        self._pending.append(reading := Reading(copy.fill_(-1).copy_(counters, non_blocking=True), label))
        return reading

    def arrived(self) -> list[Reading[Label]]:
        """The oldest readings, as far as they are complete."""
        return list(itertools.takewhile(Reading.has_arrived, self._pending))

    def take(self) -> list[Reading[Label]]:
        """Like `arrived`, and forgets them. Freeing pinned memory does call the device."""
        readings = self.arrived()
        for _ in readings:
            self._spare = self._pending.popleft().copy
        return readings


class BaseArena:
    """What `Arena` and the patch's arenas share: a handle by which an op finds them.

    A block calls `_reserve` for a store to pack into and a tag to save, and in backward `_lookup` with that tag.
    """

    def __init__(self) -> None:
        self._id = next(_ids)
        _arenas[self._id] = self
        # Custom ops take no objects, and an int would compile a graph for each arena.
        self.handle = torch.tensor([self._id], device="cpu")

    def _reserve(self, mask: Tensor, x: Tensor) -> tuple[Store, Tensor]:
        """`mask` has a row for each tile, and `x` one for each row of the block."""
        raise NotImplementedError

    def _lookup(self, tag: Tensor) -> tuple[Store, bool] | None:
        """The store, if it still has the values, and `Tiles.complete`."""
        raise NotImplementedError


class Arena(BaseArena):
    """Holds the nonzero values that `ffn` keeps for backward. Call `reset()` between passes, outside compiled code.

    With `nbytes=None` it starts empty and sizes itself at each reset from recent demand. Threads and CUDA streams may
    share it. Once a CUDA graph has captured it, its size is fixed, and a pass in which it sees no block counts as a
    replay.
    """

    def __init__(self, nbytes: int | None = None, device: torch.device | str | int = "cuda") -> None:
        if nbytes is not None and not 0 <= nbytes <= MAX_BYTES:
            raise ValueError(f"an arena holds from 0 to {MAX_BYTES:,} bytes, not {nbytes:,}")
        super().__init__()
        self._self_sizing, self.device = nbytes is None, torch.device(device)
        self._allocate(int(nbytes or 0))
        self.device = self._store.values.device  # with its index
        self._pass = self._tiles = self._blocks = self._captured_pass = self._captured_tiles = self._lost_blocks = 0
        self._demands: deque[int] = deque(maxlen=_LASTING_PASSES)
        self._readings: Readings[bool] = Readings()  # labelled with whether they are of a whole pass
        self._warned, self._lock = False, threading.Lock()
        # Each op gets an alias of the counters, which dies when the op has launched its kernels.
        self._in_use: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # Those of this pass. The first is the one on which the counters were zeroed.
        self._streams = [torch.cuda.current_stream(self.device)] if self.device.type == "cuda" else []

    @property
    def nbytes(self) -> int:
        return self._store.values.nbytes

    def reset(self) -> None:
        """Start a new pass. A graph from before it can still run backward, by recomputing."""
        with self._lock:
            if self._in_use and self._captured_tiles:
                raise RuntimeError("another thread is using this captured BitSparse arena: give each thread its own")
            if not is_capturing(self.device):
                self._gather_streams()
                if self._tiles or self._captured_tiles:
                    self._readings.request(self._store.counters, True)
                self._take_readings()
                if self._resizes() and self._demands:
                    self._resize()
            if self._in_use:  # The other thread keeps the old buffer until its op ends.
                self._allocate(self.nbytes)
                self._in_use.clear()
            self._pass += 1
            self._tiles = self._blocks = 0
            self._store.counters.zero_()

    def stats(self) -> ArenaStats:
        """Use, demand and misses since the last reset. This waits for the device."""
        return read_stats(self._store.counters, self.nbytes, self._tiles or self._captured_tiles)

    def _reserve(self, mask: Tensor, x: Tensor) -> tuple[Store, Tensor]:
        if self.device != x.device:
            raise ValueError(f"the arena is on {self.device}, but x is on {x.device}")
        tiles = mask.size(0)
        with self._lock:
            self._tiles += tiles
            self._blocks += 1
            if is_capturing(self.device):
                self._captured_tiles = tiles + (self._captured_tiles if self._captured_pass == self._pass else 0)
                self._captured_pass = self._pass
                self._in_use.clear()  # of the warm-up, if a traceback or a cycle still holds them
            else:
                self._join_stream()
                if self._blocks % _LASTING_BLOCKS == 0:
                    self._readings.request(self._store.counters, False)
                if self._blocks >= _LASTING_BLOCKS:
                    self._take_readings()
            return self._store_for_an_op(), new_tag(self._id, self._pass)

    def _lookup(self, tag: Tensor) -> tuple[Store, bool] | None:
        with self._lock:
            if tag.tolist()[1] == self._pass:
                self._lost_blocks = 0
                return self._store_for_an_op(), False
            self._lost_blocks += 1
            if self._lost_blocks == _LASTING_BLOCKS:
                self._warn("it is reset between forward and backward. Reset it after backward")
            return None

    def _store_for_an_op(self) -> Store:
        counters = self._store.counters.detach()
        self._in_use[id(counters)] = counters
        return Store(self._store.values, counters)

    def _join_stream(self) -> None:
        """Orders the current stream after the last reset. Backward runs on its forward's stream, and so is covered."""
        if self._streams and (stream := torch.cuda.current_stream(self.device)) not in self._streams:
            stream.wait_stream(self._streams[0])
            for tensor in self._store:
                tensor.record_stream(stream)
            self._streams.append(stream)

    def _gather_streams(self) -> None:
        """Orders the current stream after all that used the arena in this pass."""
        self._join_stream()
        if len(self._streams) > 1:
            current = torch.cuda.current_stream(self.device)
            for stream in self._streams:
                current.wait_stream(stream)
            self._streams = [current]

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"The BitSparse arena keeps missing, which costs time but leaves gradients right: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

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
        for reading in self._readings.take():
            demand, whole_pass = reading.counts[CURSOR] * UNIT_BYTES, reading.label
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


def new_tag(arena: int, number: int) -> Tensor:
    """What a block saves, to find its values again. `torch.tensor` would take four times as long."""
    return torch.frombuffer(array.array("q", (arena, number)), dtype=torch.int64)


def find_arena(handle_or_tag: Tensor) -> BaseArena | None:
    return _arenas.get(handle_or_tag.tolist()[0])


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def request_stats(arena: Arena) -> Callable[[], ArenaStats]:
    """`arena.stats()` without the wait. Call the result once the device has come this far."""
    counters = arena._store.counters.to("cpu", non_blocking=True, copy=True)
    return functools.partial(read_stats, counters, arena.nbytes, arena._tiles or arena._captured_tiles)


def read_stats(counters: Tensor, capacity: int, tiles: int) -> ArenaStats:
    counts = counters.tolist()
    demand = counts[CURSOR] * UNIT_BYTES
    return ArenaStats(capacity, min(demand, capacity), demand, tiles, counts[MISSED])


def with_headroom(demand: int) -> int:
    return min(math.ceil(demand * _HEADROOM / UNIT_BYTES) * UNIT_BYTES, MAX_BYTES)
