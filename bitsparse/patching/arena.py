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
from ..storage.arena import ArenaStats, BaseArena, Reading, Readings, is_capturing, new_tag, read_stats, with_headroom
from ..storage.format import COUNTERS, CURSOR, MISSED, UNIT_BYTES, Store, new_store, roomy_store
from .ledger import Buffer, Call, Ledger, Record

_EPOCH_STEPS = 16  # demand is remembered for one to two epochs
_PINNED_STEPS = 4  # a pass that is still being rewound after this many steps is held by a graph that someone keeps

_LOST = "saved-tensor hooks, such as offloading, copy what it saves, so backward recomputes all of its activations"
_OFFLOADED = "saved-tensor hooks, such as offloading, move what it saves but not the arena, which stays on the device"

_Label = tuple[int, list[tuple[int, int]]]  # of a reading: its pass's first tiles, and its blocks with their tiles


@dataclass(eq=False, slots=True)
class Entry:
    """A block on a stack. Each has counters of its own, so going back to it needs no work on the device."""

    block: int  # the id of its `BlockArena`
    call: Call
    owner: "_Pass"
    store: Store | None  # None once its tag has died
    tiles: int  # of the pass, up to and including this block
    mask: weakref.ref[torch.UntypedStorage] | None = None  # which offloading hooks take away


@dataclass(eq=False, slots=True)
class _Pass:
    buffer: Buffer
    first_serial: int
    first_tiles: int  # all that is known of a batch when its buffer is allocated
    read_serial: int | None  # of the block up to which the stack was last read; None if it is not to be
    deaths: list[int] = field(default_factory=list)  # since the last block ran, of this pass or one before it
    stack: list[Entry] = field(default_factory=list)
    reading: Reading[_Label] | None = None  # the counters of the stack at that time, side by side
    complete_serial: int = -1  # of the block up to which a reading has shown no miss


class _Demand(NamedTuple):
    """The largest figures of some passes."""

    nbytes: int = 0
    first_tiles: int = 1
    nbytes_per_first_tile: float = 0.0

    def merge(self, other: tuple[int, int, float]) -> "_Demand":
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
        self.live: dict[int, Entry] = {}
        self._passes: dict[tuple[int, int], _Pass] = {}  # by thread and stream
        self._latest: Buffer | None = None
        self._readings: Readings[_Label] = Readings()
        self._epoch = self._demand = _Demand()  # of this epoch, and of it and the one before
        self._epoch_serial = self._epoch_readings = 0
        self._taken: dict[int, Reading[_Label]] = {}  # the latest reading of a pass, by its first block

    @property
    def nbytes(self) -> int:
        stores = [store for entry in list(self.live.values()) if (store := entry.store)]
        return sum({id(store.values): store.values.nbytes for store in stores}.values())

    def stats(self) -> ArenaStats:
        """Use, demand and misses of the latest pass, also after its backward. This waits for the device."""
        if self._latest is None or self._latest.counters is None:
            return ArenaStats(0, 0, 0, 0, 0)
        return read_stats(self._latest.counters, self._latest.capacity, self._latest.tiles)

    def reserve(self, block: int, call: Call, tag: Tensor, recomputing: torch.dtype | None) -> Entry:
        """`recomputing` is the block's type, if a checkpoint is running it again."""
        serial, live = call.serial, self.live
        with self._lock:
            entry = live[serial] = self._place(block, call, recomputing)
            assert entry.store is not None
            call.buffer = self._latest = buffer = entry.owner.buffer
            call.counters = buffer.counters = entry.store.counters
            buffer.tiles, deaths = entry.tiles, entry.owner.deaths

        def free(_: object) -> None:
            live.pop(serial).store = None
            deaths.append(serial)

        # Autograd and the compiler save other tensor objects than this one, but they share its storage.
        call.witness = weakref.ref(tag.untyped_storage(), free)
        return entry

    def reopen(self, entry: Entry) -> tuple[Store, bool] | None:
        """The store, if it still has the values, and `Tiles.complete`."""
        store, owner, call = entry.store, entry.owner, entry.call
        if store is None:
            return None
        call.reached = True
        if call.serial > owner.complete_serial and not is_capturing(self.device):
            with self._lock:
                self._request_reading(owner, call.serial)
                # When the GPU waits for the host, the reading is here in time to save the pass's blocks a launch.
                if owner.reading and owner.reading.has_arrived() and not any(owner.reading.counts[MISSED::COUNTERS]):
                    owner.complete_serial = owner.read_serial or 0
        return store, call.serial <= owner.complete_serial

    def _place(self, block: int, call: Call, recomputing: torch.dtype | None) -> Entry:
        if is_capturing(self.device):
            # A replay runs no Python, and graphs may be replayed one without the other. So the block gets a buffer of
            # its own from the graph's memory, sized by the warm-up.
            capacity = with_headroom(int(self._bytes_per_tile(block) * call.tiles))
            return _alone(block, call, new_store(capacity, self.device))
        if recomputing:  # Its backward comes next.
            return _alone(block, call, roomy_store(call.tiles, recomputing, self.device))

        stream = torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else 0
        lane = threading.get_ident(), stream
        current = self._passes.get(lane)
        if current and current.deaths and current.stack:
            self._rewind(current, call.serial)
        # Another thread, or the garbage collector, may end the top block at any moment.
        if current and current.stack and (below := (top := current.stack[-1]).store):
            call.below = below.counters
            entry = Entry(block, call, current, Store(below.values, below.counters.clone()), top.tiles + call.tiles)
        else:
            self._learn(call.serial)
            capacity = with_headroom(self._demand.expected(call.tiles))
            self._passes = {key: other for key, other in self._passes.items() if any(e.store for e in other.stack)}
            self._passes[lane] = _Pass(Buffer(capacity), call.serial, call.tiles, -1, current.deaths if current else [])
            entry = Entry(block, call, self._passes[lane], new_store(capacity, self.device), call.tiles)
        entry.owner.stack.append(entry)
        return entry

    def _rewind(self, current: _Pass, serial: int) -> None:
        """Takes the dead blocks off the stack, or all of them if the pass is not to go on."""
        self._request_reading(current, current.stack[-1].call.serial)
        dead = {current.deaths.pop() for _ in range(len(current.deaths))}
        while current.stack and current.stack[-1].call.serial in dead:
            dead.remove(current.stack.pop().call.serial)
        if dead or serial - current.first_serial > _PINNED_STEPS * self._blocks_per_step:
            current.stack.clear()

    def _request_reading(self, current: _Pass, serial: int) -> None:
        """Of the stack up to this block. One above it may still be packing, in another thread."""
        if current.read_serial is not None and current.read_serial < serial and current.stack:
            entries = [entry for entry in current.stack if entry.call.serial <= serial]
            counters = torch.cat([entry.call.counters for entry in entries if entry.call.counters is not None])
            label = current.first_tiles, [(entry.block, entry.call.tiles) for entry in entries]
            current.read_serial, current.reading = serial, self._readings.request(counters, label)

    def _learn(self, serial: int) -> None:
        """Takes in the readings that have arrived."""
        for reading in self._readings.take():
            first_tiles, blocks = reading.label
            self._taken.pop(blocks[0][0], None)  # so that the newest comes last
            self._taken[blocks[0][0]] = reading
            # Under a compiled checkpoint every layer is a pass, so an epoch is counted in blocks as well as in passes.
            elapsed = serial - self._epoch_serial
            if self._epoch_readings >= _EPOCH_STEPS and elapsed >= _EPOCH_STEPS * self._blocks_per_step:
                self._demand, self._epoch = self._epoch, _Demand()
                self._epoch_serial, self._epoch_readings = serial, 0
            nbytes = reading.counts[CURSOR - COUNTERS] * UNIT_BYTES
            latest = nbytes, first_tiles, nbytes / first_tiles
            self._epoch, self._demand = self._epoch.merge(latest), self._demand.merge(latest)
            self._epoch_readings += 1

    def _bytes_per_tile(self, block: int) -> float:
        """In the latest reading that has this block: the most, if it ran several times."""
        for reading in reversed([*self._taken.values(), *self._readings.arrived()]):
            ends = [units * UNIT_BYTES for units in reading.counts[CURSOR::COUNTERS]]
            spans = zip(reading.label[1], itertools.pairwise([0, *ends]), strict=True)
            if shares := [(end - start) / tiles for (other, tiles), (start, end) in spans if other == block]:
                return max(shares)
        return 0


def _alone(block: int, call: Call, store: Store) -> Entry:
    """In a pass of its own, which is never read."""
    owner = _Pass(Buffer(store.values.nbytes), call.serial, call.tiles, None)
    return Entry(block, call, owner, store, call.tiles)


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

    def _reserve(self, mask: Tensor, x: Tensor) -> tuple[Store, Tensor]:
        rows, width = x.shape
        call = Call(next(self.arenas.serials), rows, width, mask.shape[0])
        tag, recomputing = new_tag(self._id, call.serial), compat.in_backward()
        entry = self.arenas.on(x.device).reserve(self._id, call, tag, x.dtype if recomputing else None)
        entry.mask = weakref.ref(mask.untyped_storage())
        if recomputing:
            self.record.note_checkpoint()
        else:
            self.record.add(call)
        assert entry.store is not None
        return entry.store, tag

    def _lookup(self, tag: Tensor) -> tuple[Store, bool] | None:
        ledger, serial = self.arenas.ledger, tag.tolist()[1]
        ledger.note_backward()
        for arena in list(self.arenas.by_device.values()):
            if (entry := arena.live.get(serial)) and (found := arena.reopen(entry)):
                if entry.mask and entry.mask() is None:
                    entry.call.offloaded, entry.call.remark = True, _OFFLOADED
                return found
        if call := self.record.find(serial):
            call.reached, call.lost, call.offloaded, call.remark = True, True, True, _LOST
        ledger.warn("saves nothing on a block", _LOST)
        return None
