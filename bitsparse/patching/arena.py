"""The arena of a patched model, which nobody sizes and nobody resets.

Every block saves a tag for backward, and autograd frees that tag exactly when the block's values stop being
needed: after backward, when a pass is abandoned, or at once under checkpointing. So the arena watches its tags, and
needs no hook in the model or the loop, compiled or not.

The blocks of a pass are stacked in one buffer, which lives as long as any of their tags. When blocks on top die, the
next block takes their room. When a block dies under live ones, a new pass starts with a new buffer, so a graph that is
kept, or a loop in which some graph is always alive, holds on to nothing but its own pass.
"""

import weakref
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from ..arena import ArenaStats, BaseArena, read_stats, with_headroom
from ..format import Store, new_store

_EPOCH_STEPS = 16  # demand is remembered for one to two epochs
_PINNED_STEPS = 4  # a pass that is still being rewound after this many steps is held by a graph that someone keeps


class _Entry(NamedTuple):
    """A block on the stack. Each has counters of its own, so going back to it needs no work on the device."""

    serial: int
    counters: Tensor  # of the pass, up to and including this block
    tiles: int  # likewise


class _Demand(NamedTuple):
    """The largest figures of some passes."""

    nbytes: int = 0
    first_tiles: int = 1
    nbytes_per_first_tile: float = 0.0

    def merge(self, other: "_Demand") -> "_Demand":
        return _Demand._make(map(max, self, other))

    def expected(self, first_tiles: int) -> int:
        # Scaling follows the sequence length at once. The cap is for passes whose first block says little of the rest.
        cap = self.nbytes * max(1.0, first_tiles / self.first_tiles)
        return int(min(self.nbytes_per_first_tile * first_tiles, cap))


class PatchArena(BaseArena):
    """Serves a model with `blocks` blocks. It holds no device memory while no graph needs it, and never waits."""

    def __init__(self, device: torch.device, blocks: int) -> None:
        super().__init__()
        self.device, self._blocks_per_step = device, blocks
        self._live: dict[int, tuple[Store, weakref.ref[torch.UntypedStorage]]] = {}
        self._dead: deque[int] = deque()
        self._stack: list[_Entry] = []
        self._serial = self._first_serial = self._first_tiles = self._capacity = 0
        self._epoch = self._last_epoch = _Demand()
        self._epoch_serial = self._epoch_readings = 0

    @property
    def nbytes(self) -> int:
        buffers = {id(store.values): store.values for store, _ in list(self._live.values())}
        return sum(buffer.nbytes for buffer in buffers.values())

    def stats(self) -> ArenaStats:
        """Use, demand and misses of the latest pass, also after its backward. This waits for the device."""
        if not self._stack:
            return ArenaStats(0, 0, 0, 0, 0)
        return read_stats(self._stack[-1].counters, self._capacity, self._stack[-1].tiles)

    def _reserve(self, tiles: int) -> tuple[Store, Tensor]:
        if self._dead:
            self._rewind()
        # Another thread, or the garbage collector, may end the top block at any moment.
        if self._stack and (below := self._live.get(self._stack[-1].serial)):
            store = Store(below[0].values, below[0].counters.clone())
            tiles += self._stack[-1].tiles
        else:
            store = self._start_pass(tiles)
        serial = self._serial = self._serial + 1
        self._stack.append(_Entry(serial, store.counters, tiles))

        tag = torch.tensor([self._id, serial], device="cpu")
        live, dead = self._live, self._dead

        def free(_: object) -> None:
            del live[serial]
            dead.append(serial)

        # Autograd and the compiler save other tensor objects than this one, but they share its storage.
        live[serial] = store, weakref.ref(tag.untyped_storage(), free)
        return store, tag

    def _lookup(self, tag: Tensor) -> Store | None:
        found = self._live.get(tag.tolist()[1])
        self._count_lookup(bool(found), "saved-tensor hooks, such as offloading, copy what the patched blocks save")
        return found[0] if found else None

    def _rewind(self) -> None:
        """Takes the dead blocks off the stack, or ends the pass."""
        dead = {self._dead.popleft() for _ in range(len(self._dead))}
        if self._stack:
            # The tiles of a pass's first block are all that is known of a batch when its buffer is allocated.
            self._request_reading(self._stack[-1].counters, self._first_tiles)
        while self._stack and self._stack[-1].serial in dead:
            dead.remove(self._stack.pop().serial)
        if dead or self._serial - self._first_serial > _PINNED_STEPS * self._blocks_per_step:
            self._stack.clear()

    def _start_pass(self, first_tiles: int) -> Store:
        self._learn()
        self._stack.clear()
        self._first_serial, self._first_tiles = self._serial, first_tiles
        self._capacity = with_headroom(self._epoch.merge(self._last_epoch).expected(first_tiles))
        return new_store(self._capacity, self.device)

    def _learn(self) -> None:
        """Takes in the readings that have arrived."""
        for nbytes, first_tiles in self._arrived_readings():
            # Under checkpointing every layer is a pass, so an epoch is counted in blocks as well as in passes.
            blocks = self._serial - self._epoch_serial
            if self._epoch_readings >= _EPOCH_STEPS and blocks >= _EPOCH_STEPS * self._blocks_per_step:
                self._last_epoch, self._epoch = self._epoch, _Demand()
                self._epoch_serial, self._epoch_readings = self._serial, 0
            self._epoch = self._epoch.merge(_Demand(nbytes, first_tiles, nbytes / first_tiles))
            self._epoch_readings += 1


class Arenas:
    """An arena for every device that a model could be moved to, since compiled code cannot create one."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        devices = torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        self.by_device = {device: PatchArena(device, blocks) for device in devices}

    def __reduce__(self) -> tuple[type["Arenas"], tuple[int]]:
        return type(self), (self.blocks,)
