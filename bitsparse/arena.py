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
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from .format import CURSOR, MAX_BYTES, MISSED, UNIT_BYTES, Store, new_store
from .readings import Readings

_HEADROOM = 1.1  # of a size chosen from demand
_SIZING_PASSES = 32  # a self-sizing arena covers the largest of this many passes
_LASTING_PASSES = 100  # misses are lasting once they fill this many passes and demand has stopped falling
_LASTING_BLOCKS = 256  # or once this many blocks in a row find a reset missing or misplaced

_arenas: "weakref.WeakValueDictionary[int, Arena]" = weakref.WeakValueDictionary()
_ids = itertools.count()


class ArenaStats(NamedTuple):
    """The pass since the last reset."""

    capacity_bytes: int
    used_bytes: int
    demand_bytes: int  # the capacity with which nothing would have missed
    tiles: int
    missed_tiles: int


class Arena:
    """Holds the nonzero values that `ffn` keeps for backward. Call `reset()` between passes, outside compiled code.

    With `nbytes=None` it starts empty and sizes itself at each reset from recent demand. Use it on one stream.
    """

    def __init__(self, nbytes: int | None = None, device: torch.device | str | int = "cuda") -> None:
        if nbytes is not None and not 0 <= nbytes <= MAX_BYTES:
            raise ValueError(f"an arena holds from 0 to {MAX_BYTES:,} bytes, not {nbytes:,}")
        self._self_sizing = nbytes is None
        self._allocate(int(nbytes or 0), torch.device(device))
        self._id = next(_ids)
        _arenas[self._id] = self
        # Custom ops take no objects, and an int would compile a graph for each arena.
        self._handle = torch.tensor([self._id], device="cpu")
        self._pass = self._tiles = self._blocks = self._stale_blocks = 0
        self._readings = Readings[bool]()  # of a whole pass, or not
        self._demands: deque[int] = deque(maxlen=_LASTING_PASSES)
        self._warned = False

    @property
    def nbytes(self) -> int:
        return self._store.values.nbytes

    @property
    def device(self) -> torch.device:
        return self._store.values.device

    def reset(self) -> None:
        """Start a new pass. A graph from before it can still run backward, by recomputing."""
        if self._tiles:
            self._readings.request(self._store.counters, True)
        self._take_readings()
        self._pass += 1
        self._tiles = self._blocks = 0
        self._store.counters.zero_()
        if self._self_sizing and self._demands:
            self._resize()

    def stats(self) -> ArenaStats:
        """Use, demand and misses since the last reset. This waits for the device."""
        counters = self._store.counters.tolist()
        demand = counters[CURSOR] * UNIT_BYTES
        return ArenaStats(self.nbytes, min(demand, self.nbytes), demand, self._tiles, counters[MISSED])

    def _admit(self, tiles: int) -> Tensor:
        """Called just before a block packs. Backward shows the ticket returned to `_redeem`."""
        self._tiles += tiles
        self._blocks += 1
        if self._blocks % _LASTING_BLOCKS == 0:
            self._readings.request(self._store.counters, False)
        if self._blocks >= _LASTING_BLOCKS:
            self._take_readings()
        return torch.tensor([self._id, self._pass], device="cpu")

    def _redeem(self, ticket: Tensor) -> Store | None:
        """The store that the ticket's block packed into, unless it has been reset since."""
        if ticket.tolist()[1] == self._pass:
            self._stale_blocks = 0
            return self._store
        self._stale_blocks += 1
        if self._stale_blocks == _LASTING_BLOCKS:
            self._warn("it is reset between forward and backward. Reset it after backward")
        return None

    def _allocate(self, nbytes: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._store = new_store(nbytes // UNIT_BYTES * UNIT_BYTES, device)

    def _resize(self) -> None:
        peak = max(list(self._demands)[-_SIZING_PASSES:])
        wanted = _with_headroom(peak)
        if self.nbytes < min(peak, MAX_BYTES) or self.nbytes > _HEADROOM * wanted:
            device = self.device
            self._allocate(0, device)  # so that the old and the new buffer are never both held
            self._allocate(wanted, device)

    def _take_readings(self) -> None:
        for demand, whole_pass in self._readings.arrived():
            if whole_pass:
                self._demands.append(demand)
                if self._misses_last():
                    enough = _with_headroom(max(self._demands))
                    self._warn(f"{self.nbytes:,} bytes are too few. {enough:,} bytes would do")
            elif demand > self.nbytes and not self._demands:
                self._warn(f"it has never been reset. Call reset() between passes; so far {demand:,} bytes would do")

    def _misses_last(self) -> bool:
        # An arena of no bytes is checkpointing, by choice.
        if self._self_sizing or not self.nbytes or len(self._demands) < _LASTING_PASSES:
            return False
        demands, half, nbytes = list(self._demands), _LASTING_PASSES // 2, self.nbytes
        mostly_over = sum(demand > nbytes for demand in demands) >= 0.9 * _LASTING_PASSES
        return mostly_over and fmean(demands[half:]) >= 0.995 * fmean(demands[:half])

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"The BitSparse arena keeps missing, which costs time but leaves gradients right: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> tuple[type["Arena"], tuple[int | None, torch.device]]:
        """A copy is a new, empty arena with the same settings."""
        return type(self), (None if self._self_sizing else self.nbytes, self.device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nbytes={self.nbytes}, device='{self.device}')"


def find_arena(handle_or_ticket: Tensor) -> Arena | None:
    return _arenas.get(handle_or_ticket.tolist()[0])


def _with_headroom(demand: int) -> int:
    return min(math.ceil(demand * _HEADROOM / UNIT_BYTES) * UNIT_BYTES, MAX_BYTES)
