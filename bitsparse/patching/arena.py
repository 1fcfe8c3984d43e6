"""The arena of a patched model, which nobody sizes and nobody resets.

Every block saves a tag for backward, and autograd frees that tag exactly when the block's values stop being
needed: after backward, when a pass is abandoned, or at once under checkpointing. So the arena watches its tags, and
needs no hook in the model or the loop, compiled or not.

The blocks of a pass are stacked in one buffer, which lives as long as any of their tags. When blocks on top die, the
next block takes their room. When a block dies under live ones, a new pass starts with a new buffer, so a graph that is
kept, or a loop in which some graph is always alive, holds on to nothing but its own pass.

Each thread and each CUDA stream has a stack of its own, so blocks reach a buffer in the order in which they run.
"""

import itertools
import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..arena import ArenaStats, BaseArena, Readings, is_capturing, new_tag, read_stats, with_headroom
from ..format import CURSOR, MISSED, UNIT_BYTES, Store, new_store, roomy_store
from .ledger import Buffer, Call, Ledger, Record

_EPOCH_STEPS = 16  # demand is remembered for one to two epochs
_PINNED_STEPS = 4  # a pass that is still being rewound after this many steps is held by a graph that someone keeps

_LOST = "saved-tensor hooks, such as offloading, copy what it saves, so backward recomputes all of its activations"
_OFFLOADED = "saved-tensor hooks, such as offloading, move what it saves but not the arena, which stays on the device"

_Label = tuple[int, list[tuple[int, int]]]  # of a reading: its pass's first tiles, and its blocks with their tiles


@dataclass(eq=False)
class _Entry:
    """A block on a stack. Each has counters of its own, so going back to it needs no work on the device."""

    block: int  # the id of its `BlockArena`
    call: Call
    owner: "_Pass"
    store: Store | None  # None once its tag has died
    mask: weakref.ref[torch.UntypedStorage]
    tiles: int  # of the pass, up to and including this block


@dataclass(eq=False)
class _Pass:
    buffer: Buffer
    first_serial: int
    first_tiles: int  # all that is known of a batch when its buffer is allocated
    read_serial: int | None  # of the block up to which the stack was last read; None if it is not to be
    deaths: list[int] = field(default_factory=list)  # since the last block ran, of this pass or one before it
    stack: list[_Entry] = field(default_factory=list)
    reading: Tensor | None = None  # the counters of the stack at that time, side by side
    complete: bool = False  # that reading has arrived, and shows no miss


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


class PatchArena:
    """Serves a model with `blocks` blocks. It holds no device memory while no graph needs it, and never waits."""

    def __init__(self, device: torch.device, blocks: int) -> None:
        self.device, self._blocks_per_step = device, blocks
        self._lock = threading.Lock()
        self._live: dict[int, _Entry] = {}
        self._passes: dict[tuple[int, int], _Pass] = {}  # by thread and stream
        self._latest: Buffer | None = None
        self._readings: Readings[_Label] = Readings()
        self._epoch = self._last_epoch = _Demand()
        self._epoch_serial = self._epoch_readings = 0
        self._taken: dict[int, tuple[list[int], _Label]] = {}  # the latest reading of a pass, by its first block

    @property
    def nbytes(self) -> int:
        stores = [store for entry in list(self._live.values()) if (store := entry.store)]
        return sum({id(store.values): store.values.nbytes for store in stores}.values())

    def stats(self) -> ArenaStats:
        """Use, demand and misses of the latest pass, also after its backward. This waits for the device."""
        if self._latest is None or self._latest.counters is None:
            return ArenaStats(0, 0, 0, 0, 0)
        return read_stats(self._latest.counters, self._latest.capacity, self._latest.tiles)

    def reserve(self, block: int, call: Call, mask: Tensor, tag: Tensor | None, dtype: torch.dtype) -> Store:
        storage = mask.untyped_storage()
        with self._lock:
            owner, store, tiles = self._place(block, call, dtype)
            entry = _Entry(block, call, owner, store, weakref.ref(storage), tiles)
            self._live[call.serial] = entry
            if owner.read_serial is not None:
                owner.stack.append(entry)
            call.buffer = self._latest = owner.buffer
            call.counters = owner.buffer.counters = store.counters
            owner.buffer.tiles = tiles

        serial, live, deaths = call.serial, self._live, owner.deaths

        def free(_: object) -> None:
            live.pop(serial).store = None
            deaths.append(serial)

        # Autograd and the compiler save other tensor objects than this one, but they share its storage.
        call.witness = weakref.ref(storage if tag is None else tag.untyped_storage(), free)
        return store

    def look_up(self, serial: int) -> tuple[Store, bool] | None:
        entry = self._live.get(serial)
        if entry is None or (store := entry.store) is None:
            return None
        entry.call.reached = True
        if entry.mask() is None:
            entry.call.offloaded, entry.call.remark = True, _OFFLOADED
        if is_capturing(self.device):
            return store, False
        owner = entry.owner
        with self._lock:
            self._request_reading(owner, serial)
            # When the GPU waits for the host, the reading is here in time to save the pass's other blocks a launch.
            if not owner.complete and owner.reading is not None:
                owner.complete = not any(owner.reading.tolist()[MISSED :: store.counters.numel()])
            return store, owner.complete

    def _place(self, block: int, call: Call, dtype: torch.dtype) -> tuple[_Pass, Store, int]:
        """The pass that a call joins, its store, and the tiles of that pass with it."""
        if is_capturing(self.device):
            # A replay runs no Python, and graphs may be replayed one without the other. So the block gets a buffer of
            # its own from the graph's memory, sized by the warm-up.
            store = new_store(with_headroom(int(self._bytes_per_tile(block) * call.tiles)), self.device)
            return _Pass(Buffer(store.values.nbytes), call.serial, call.tiles, None), store, call.tiles
        if compat.in_backward():  # A checkpoint is recomputing, and its backward comes next.
            store = roomy_store(call.tiles, dtype, self.device)
            return _Pass(Buffer(store.values.nbytes), call.serial, call.tiles, None), store, call.tiles

        lane = threading.get_ident(), compat.stream_id(self.device)
        current = self._passes.get(lane)
        # Another thread, or the garbage collector, may end the top block at any moment.
        if current and self._rewind(current, call.serial) and (below := current.stack[-1].store):
            call.below = below.counters
            return current, Store(below.values, below.counters.clone()), current.stack[-1].tiles + call.tiles

        self._learn(call.serial)
        capacity = with_headroom(self._epoch.merge(self._last_epoch).expected(call.tiles))
        self._passes = {key: other for key, other in self._passes.items() if any(entry.store for entry in other.stack)}
        self._passes[lane] = _Pass(Buffer(capacity), call.serial, call.tiles, -1, current.deaths if current else [])
        return self._passes[lane], new_store(capacity, self.device), call.tiles

    def _rewind(self, current: _Pass, serial: int) -> bool:
        """Takes the dead blocks off the stack, and says whether the pass goes on."""
        if not (current.deaths and current.stack):
            return bool(current.stack)
        self._request_reading(current, current.stack[-1].call.serial)
        dead = {current.deaths.pop() for _ in range(len(current.deaths))}
        while current.stack and current.stack[-1].call.serial in dead:
            dead.remove(current.stack.pop().call.serial)
        if dead or serial - current.first_serial > _PINNED_STEPS * self._blocks_per_step:
            current.stack.clear()
        return bool(current.stack)

    def _request_reading(self, current: _Pass, serial: int) -> None:
        """Of the stack up to this block. One above it may still be packing, in another thread."""
        if current.read_serial is not None and current.read_serial < serial and current.stack:
            entries = [entry for entry in current.stack if entry.call.serial <= serial]
            counters = torch.cat([entry.call.counters for entry in entries if entry.call.counters is not None])
            label = current.first_tiles, [(entry.block, entry.call.tiles) for entry in entries]
            current.read_serial, current.reading = serial, self._readings.request(counters, label)
            current.complete = False

    def _learn(self, serial: int) -> None:
        """Takes in the readings that have arrived."""
        for reading in self._readings.take():
            counts, (first_tiles, blocks) = reading
            self._taken.pop(blocks[0][0], None)  # so that the newest comes last
            self._taken[blocks[0][0]] = reading
            # Under a compiled checkpoint every layer is a pass, so an epoch is counted in blocks as well as in passes.
            elapsed = serial - self._epoch_serial
            if self._epoch_readings >= _EPOCH_STEPS and elapsed >= _EPOCH_STEPS * self._blocks_per_step:
                self._last_epoch, self._epoch = self._epoch, _Demand()
                self._epoch_serial, self._epoch_readings = serial, 0
            nbytes = _cursors(counts, len(blocks))[-1]
            self._epoch = self._epoch.merge(_Demand(nbytes, first_tiles, nbytes / first_tiles))
            self._epoch_readings += 1

    def _bytes_per_tile(self, block: int) -> float:
        """In the latest reading that has this block: the most, if it ran several times."""
        for counts, (_, blocks) in reversed([*self._taken.values(), *self._readings.arrived()]):
            spans = zip(blocks, itertools.pairwise([0, *_cursors(counts, len(blocks))]), strict=True)
            if shares := [(end - start) / tiles for (other, tiles), (start, end) in spans if other == block]:
                return max(shares)
        return 0


def _cursors(counts: list[int], blocks: int) -> list[int]:
    """In bytes, from the counters of several blocks side by side."""
    return [units * UNIT_BYTES for units in counts[CURSOR :: len(counts) // blocks]]


class Arenas:
    """What the blocks of one model share: an arena on each device that they have run on, and a ledger."""

    def __init__(self, blocks: int) -> None:
        self.blocks, self.ledger, self.serials = blocks, Ledger(), itertools.count()
        self.by_device: dict[torch.device, PatchArena] = {}

    def on(self, device: torch.device) -> PatchArena:
        return self.by_device.get(device) or self.by_device.setdefault(device, PatchArena(device, self.blocks))

    def __reduce__(self) -> tuple[type["Arenas"], tuple[int]]:
        return type(self), (self.blocks,)


class BlockArena(BaseArena):
    """One block's way into the shared arenas. Its handle tells an op which block is running, compiled or not."""

    def __init__(self, arenas: Arenas) -> None:
        super().__init__()
        self.arenas, self.record = arenas, Record(arenas.ledger)

    def reserve(self, serial: int, mask: Tensor, x: Tensor, tag: Tensor | None = None) -> Store:
        """For the call with this number. If it saves no tag, its mask stands for one."""
        rows, width = x.shape
        call = Call(serial, rows, width, mask.shape[0])
        store = self.arenas.on(x.device).reserve(self._id, call, mask, tag, x.dtype)
        if compat.in_backward():
            self.record.note_checkpoint()
        else:
            self.record.add(call)
        return store

    def _reserve(self, mask: Tensor, x: Tensor) -> tuple[Store, Tensor]:
        tag = new_tag(self._id, serial := next(self.arenas.serials))
        return self.reserve(serial, mask, x, tag), tag

    def _lookup(self, tag: Tensor) -> tuple[Store, bool] | None:
        return self.look_up(tag.tolist()[1])

    def look_up(self, serial: int) -> tuple[Store, bool] | None:
        ledger = self.arenas.ledger
        ledger.note_backward()
        for arena in list(self.arenas.by_device.values()):
            if found := arena.look_up(serial):
                return found
        if call := self.record.find(serial):
            call.reached, call.lost, call.offloaded, call.remark = True, True, True, _LOST
        ledger.warn("saves nothing on a block", _LOST)
        return None
