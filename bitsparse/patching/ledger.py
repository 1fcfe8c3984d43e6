"""What the blocks of a patched model did in its last pass, and the warning when that saved nothing.

A pass is all that runs from the first block after a backward to the end of the next backward. Nothing here waits for
the device but `Record.row(read=True)`.
"""

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .. import compat
from ..storage.format import CURSOR, MASK_WORDS, MISSED, tile_count

_INDEX_BYTES = 4 * (MASK_WORDS + 1)  # a tile's mask and prefix
_FIRST_JUDGED, _JUDGED_EVERY = 4, 16  # passes; judging takes host time
_ABANDONED_CALLS = 16  # are remembered for each block, since offloading makes a call look abandoned

_ledgers: "weakref.WeakSet[Ledger]" = weakref.WeakSet()


class BlockReport(NamedTuple):
    path: str  # "fused", "hooks", "unchanged" if the block kept what it does unpatched, or "unused"
    reason: str
    dense_bytes: int = 0  # what the block keeps unpatched, leaving out what the patch does not touch
    kept_bytes: int = 0  # what took its place, the block's share of the arena included
    tiles: int = 0
    recomputed_tiles: int = 0


CHECKPOINTED = BlockReport("unchanged", "it is under gradient checkpointing, which keeps nothing for the patch to pack")
_UNUSED = BlockReport("unused", "it was not called, or nothing in it needed a gradient")


@dataclass(eq=False)
class Buffer:
    """The room that some fused calls share."""

    capacity: int
    counters: Tensor | None = None  # up to and including the latest of them
    tiles: int = 0  # likewise


@dataclass(eq=False, slots=True)
class Call:
    """One run of a block. The fused path fills in its tiles, and the hook path the bytes that it saw."""

    serial: int = -1
    rows: int = 0
    width: int = 0
    tiles: int = 0
    witness: "weakref.ref[Any] | None" = None  # of something that lives as long as the call's graph
    remark: str = ""
    dense_bytes: int = 0
    kept_bytes: int = 0
    abandoned: bool = False  # its graph was gone when the block ran again, and no backward has come for it
    buffer: Buffer | None = None
    counters: Tensor | None = None  # of the buffer, after this call
    below: Tensor | None = None  # and before it
    reached: bool = False  # by a backward pass
    lost: bool = False  # its values were gone in backward
    offloaded: bool = False  # hooks took away what it saved, as they would have the dense tensors

    def alive(self) -> bool:
        return self.witness is not None and self.witness() is not None

    def fused_figures(self, read: bool) -> tuple[int, int]:
        """Its share of the buffer and its recomputed tiles. Without a reading, as far as the host can tell."""
        assert self.buffer is not None and self.counters is not None and self.buffer.counters is not None
        if self.lost:
            return 0, self.tiles
        if not read:
            return self.buffer.capacity * self.tiles // max(self.buffer.tiles, self.tiles), 0
        own = (self.counters if self.below is None else self.counters - self.below).tolist()
        demand = max(int(self.buffer.counters[CURSOR]), own[CURSOR], 1)
        return self.buffer.capacity * own[CURSOR] // demand, own[MISSED]


class RowBytes(NamedTuple):
    """What one row of a fused stage keeps for backward, by the shapes and types of its tensors."""

    width: int
    hidden: int
    dense: float  # unpatched and eager, leaving out what the patch keeps too
    extra: float  # patched, besides the packed ReLU
    copied: int = 0  # patched, whatever the number of rows: copies of weights

    def dense_bytes(self, rows: int) -> int:
        return int(rows * self.dense)

    def kept_bytes(self, rows: int) -> int:
        """Besides the values in the arena."""
        return self.copied + int(rows * self.extra) + tile_count(rows, self.hidden) * _INDEX_BYTES


class Ledger:
    """Counts the passes of one model, and warns once for each cause."""

    def __init__(self) -> None:
        self.records: weakref.WeakSet[Record] = weakref.WeakSet()
        self.current_pass, self.warned, self._in_backward = 0, set[str](), False
        _ledgers.add(self)

    def note_forward(self) -> None:
        if self._in_backward:
            self.current_pass, self._in_backward = self.current_pass + 1, False

    def note_backward(self) -> None:
        if not self._in_backward and compat.in_backward():
            self._in_backward = True
            if self.current_pass < _FIRST_JUDGED or self.current_pass % _JUDGED_EVERY == 0:
                compat.after_backward(self._judge)

    def warn(self, verdict: str, cause: str) -> None:
        if not any(known in cause for known in self.warned):
            self.warned.add(cause)
            _warn(verdict, cause)

    def _judge(self) -> None:
        rows = [row for record in list(self.records) if (row := record.row(read=False)).path != "unused"]
        dense, kept = sum(row.dense_bytes for row in rows), sum(row.kept_bytes for row in rows)
        if rows and kept >= dense:
            worst = Counter(row.reason for row in rows if row.kept_bytes >= row.dense_bytes).most_common(1)[0][0]
            self.warn("keeps more than the unpatched model" if kept > dense else "saves nothing", worst)


class Record:
    """One block's calls in its latest pass. Compiled code can only set attributes, so `route` does nothing else."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        ledger.records.add(self)
        self.path, self.reason = _UNUSED[:2]
        self.row_bytes: tuple[RowBytes, ...] = ()  # for each fused stage
        self._calls: list[Call] = []
        self._pass, self._checkpointed = -1, False

    def route(self, path: str, reason: str, row_bytes: tuple[RowBytes, ...] = ()) -> None:
        self.path, self.reason, self.row_bytes = path, reason, row_bytes

    def add(self, call: Call) -> None:
        self._enter()
        self._checkpointed = False
        if self._calls and not self._calls[-1].alive():
            for earlier in self._calls:
                earlier.abandoned = not earlier.alive()
            recent = self._calls[-_ABANDONED_CALLS:]
            self._calls = [earlier for earlier in self._calls[:-_ABANDONED_CALLS] if not earlier.abandoned] + recent
        self._calls.append(call)

    def find(self, serial: int) -> Call | None:
        return next((call for call in reversed(self._calls) if call.serial == serial), None)

    def note_checkpoint(self) -> None:
        if compat.in_backward():
            self.ledger.note_backward()
            self._pass = self.ledger.current_pass
        else:
            self._enter()
        self._calls, self._checkpointed = [], True

    def _enter(self) -> None:
        self.ledger.note_forward()
        if self._pass != self.ledger.current_pass:
            self._pass, self._calls = self.ledger.current_pass, []

    def row(self, read: bool) -> BlockReport:
        """Without `read`, this is of the calls that backward has reached, and does not wait for the device."""
        if self.path == "unchanged":
            return BlockReport(self.path, self.reason)
        if self._pass != self.ledger.current_pass:
            return _UNUSED
        if self._checkpointed:
            return CHECKPOINTED
        dense = kept = tiles = recomputed = 0
        calls = [call for call in self._calls if call.reached or (read and not call.abandoned)]
        for call in calls:
            dense, kept = dense + call.dense_bytes, kept + call.kept_bytes
            if call.buffer is not None:
                share, missed = call.fused_figures(read)
                kept, tiles, recomputed = kept + share, tiles + call.tiles, recomputed + missed
                stage = self._stage_of(call)
                if stage is not None and not call.offloaded:
                    dense += stage.dense_bytes(call.rows)
                    kept += stage.kept_bytes(call.rows)
        if not (dense or kept or tiles):
            idle = BlockReport("unchanged", f"{self.reason}, and it saved no tensor of its hidden width")
            return idle if any(call.reached for call in calls) else _UNUSED
        remark = next((call.remark for call in calls if call.remark), self._remark(dense, kept, recomputed))
        reason = f"{self.reason}, and {remark}" if self.path == "hooks" and remark else remark or self.reason
        return BlockReport(self.path, reason, dense, kept, tiles, recomputed)

    def _stage_of(self, call: Call) -> RowBytes | None:
        """The widths need not be equal, since an adapter's low-rank activations are appended to the input."""
        fitting = [stage for stage in self.row_bytes if call.tiles == tile_count(call.rows, stage.hidden)]
        return min(fitting, key=lambda stage: abs(call.width - stage.width), default=None)

    def _remark(self, dense: int, kept: int, recomputed: int) -> str:
        if kept >= dense:
            frozen = self.path == "fused" and any(stage.extra for stage in self.row_bytes)
            return "its activations have too few zeros" + (" to pay for keeping its input" if frozen else "")
        return "the arena was too small, as it is until it has seen a pass or two" if recomputed else ""


@compat.constant_when_compiled
def warn_while_compiling(reason: str) -> None:
    """Compiled code runs no Python, so this runs as it is traced. Layers and models share graphs, hence no argument."""
    unwarned = [ledger for ledger in list(_ledgers) if reason not in ledger.warned]
    for ledger in unwarned:
        ledger.warned.add(reason)
    if unwarned:
        _warn("leaves a block as it is", reason)


def _warn(verdict: str, cause: str) -> None:
    message = f"The BitSparse patch {verdict}: {cause}. bitsparse.report(model) shows each block."
    warnings.warn(message, RuntimeWarning, stacklevel=3)
