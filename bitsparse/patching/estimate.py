"""`estimate`: will it help my model? One forward pass, watched as autograd saves its tensors.

It counts as `report` does: a fused block by the shapes of its stages, and any other by packing what it saves.
"""

import contextlib
import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..storage.arena import BaseArena, with_headroom
from ..storage.format import CURSOR, UNIT_BYTES, Store, roomy_store
from .blocks import find_blocks
from .ledger import CHECKPOINTED
from .patch import patches, plan_unless_replaced
from .plans import Chain, Experts, Plan
from .report import mib, table
from .saved import is_computed, is_hidden, is_packable, is_parameter, pack_if_smaller, under_checkpoint_hooks

_IDLE = "kept no hidden tensor: frozen, checkpointed or not called"
_CANNOT_TELL_COMPILED = (
    "These are the figures of eager code. The compiler decides what it keeps unpatched, so estimate cannot tell the "
    "saving of a compiled block: compare torch.cuda.max_memory_allocated() with and without the patch."
)
_CANNOT_TELL_CHECKPOINTED = "estimate cannot tell what a checkpoint keeps, selective or not, and leaves that out."


class BlockEstimate(NamedTuple):
    path: str  # "fused", "hooks" or "pack_saved"; "unchanged" or "unused" if the patch would have no effect
    nonzero_share: float  # of the ReLU's output; NaN where the patch has no effect
    dense_bytes: int  # what the block keeps unpatched, leaving out what the patch does not touch
    packed_bytes: int  # what takes its place, the arena's headroom included
    share_of_kept: float  # dense_bytes over all that the model keeps for backward, parameters aside


def estimate(model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, BlockEstimate]:
    """Run `model(*args, **kwargs)`, print what `patch` would save in each block, and return the same by block name.

    The model may be patched or not. Call this as you train: in the same mode, under the same autocast. Nothing is kept
    for backward, so a batch that is too large to train on can still be measured. For a model that `patch` refuses, the
    one row is what `pack_saved` would save.
    """
    blocks, patched = find_blocks(model), patches(model)
    compiled = {inner for outer in model.modules() if compat.is_compiled(outer) for inner in outer.modules()}
    tallies = {}
    for name, (module, block) in blocks.items():
        replaced = patched[name].previous if name in patched else vars(module).get("forward")
        tallies[name] = _Tally(module, block.widths, replaced, module in compiled)
    if not blocks:
        tallies[""] = _Tally(model, frozenset(), None, model in compiled)

    watcher = _Watcher()
    with contextlib.ExitStack() as stack:
        for forward in patched.values():
            stack.callback(setattr, forward, "enabled", forward.enabled)
            forward.enabled = False
        for tally in tallies.values():
            enter = functools.partial(watcher.enter, tally)
            stack.enter_context(tally.module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(tally.module.register_forward_hook(watcher.leave))
        for module in model.modules():
            if getattr(module, "track_running_stats", False):  # Measuring is not training.
                for buffer in module.buffers():
                    stack.callback(buffer.data.copy_, buffer.clone())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(watcher.see, _refuse):
            model(*args, **kwargs)

    rows = {name: tally.result(watcher) for name, tally in tallies.items()}
    print(_table(rows, tallies, watcher.kept_bytes))
    return rows


@dataclass
class _Tally:
    module: nn.Module
    widths: frozenset[int]  # none for a model without blocks
    replaced: Any
    compiled: bool
    path: str = "unused"
    reason: str = _IDLE
    past_relu: bool = False
    values: int = 0
    nonzeros: int = 0
    dense_bytes: int = 0
    packed_bytes: int = 0
    expert_inputs: list[tuple[torch.UntypedStorage, int]] = field(default_factory=list)  # with the bytes counted

    def choose_path(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
        self.past_relu = False
        chosen = plan_unless_replaced(self.module, self.replaced, args, kwargs) if self.widths else "it has no block"
        if not torch.is_grad_enabled():
            self.path, self.reason = "unused", _IDLE
        elif under_checkpoint_hooks():
            self.path, self.reason = CHECKPOINTED[:2]
        elif isinstance(chosen, Plan):
            self.path, self.reason = "fused", chosen.reason
            return chosen
        elif self.compiled:
            self.path, self.reason = "unchanged", f"compiled code can only be fused, but {chosen}"
        else:
            self.path, self.reason = "hooks" if self.widths else "pack_saved", chosen
        return None

    def add_fused(self, plan: Plan) -> None:
        """Runs the block's stages to learn how many values they keep. All else follows from shapes."""
        # A layer before the first chain may work in place, and the real run comes after this one.
        x = plan.x if isinstance(plan.stages[0], Chain | Experts) else plan.x.clone()
        for stage in plan.stages:
            if not isinstance(stage, Chain | Experts):
                x = stage(x)
                continue
            probe = _Probe()
            row_bytes = stage.row_bytes(x)
            source = x
            x = stage.run(x, probe)
            if probe.packed is not None:
                store, mask, rows = probe.packed
                if isinstance(stage, Experts) and stage.dtype(source) == source.dtype:
                    self.expert_inputs.append((source.untyped_storage(), int(rows * row_bytes.extra)))
                self.dense_bytes += row_bytes.dense_bytes(rows)
                self.packed_bytes += row_bytes.kept_bytes(rows)
                self.packed_bytes += with_headroom(int(store.counters[CURSOR]) * UNIT_BYTES)
                self.values += rows * row_bytes.hidden
                self.nonzeros += sum(int((mask >> bit & 1).sum()) for bit in range(32))

    def add(self, tensor: Tensor) -> None:
        """Counts a storage that the block's own forward saves."""
        if self.path == "hooks" and is_packable(tensor) and is_hidden(self.widths, tensor):
            self._add_hidden(tensor)
        elif self.path == "pack_saved" and is_packable(tensor) and is_computed(tensor):
            if packed := pack_if_smaller(tensor):
                self._count_values(tensor)
                self.dense_bytes += tensor.nbytes
                self.packed_bytes += packed.nbytes

    def _add_hidden(self, tensor: Tensor) -> None:
        """Tensors before the ReLU only happen to be as wide."""
        if type(tensor.grad_fn).__name__ == "ReluBackward0" or not (self.past_relu or (tensor < 0).any()):
            self.past_relu = True
            self._count_values(tensor)
        if self.past_relu:
            self.dense_bytes += tensor.nbytes
            self.packed_bytes += (pack_if_smaller(tensor) or tensor).nbytes

    def _count_values(self, tensor: Tensor) -> None:
        self.values += tensor.numel()
        self.nonzeros += int(tensor.count_nonzero())

    def result(self, watcher: "_Watcher") -> BlockEstimate:
        if not self.values:
            path = "unused" if self.path in ("fused", "hooks") else self.path
            return BlockEstimate(path, float("nan"), 0, 0, 0.0)
        share = self.dense_bytes / max(watcher.kept_bytes, 1)
        kept_anyway = sum(nbytes for storage, nbytes in self.expert_inputs if storage in watcher.seen)
        packed_bytes = self.packed_bytes - kept_anyway
        return BlockEstimate(self.path, self.nonzeros / self.values, self.dense_bytes, packed_bytes, share)


class _Probe(BaseArena):
    """Has room for one fused stage, whatever its density."""

    def __init__(self) -> None:
        super().__init__()
        self.packed: tuple[Store, Tensor, int] | None = None  # with the mask and the number of rows

    def _reserve(self, mask: Tensor, x: Tensor) -> tuple[Store, Tensor]:
        self.packed = roomy_store(len(mask), x.dtype, x.device), mask, len(x)
        return self.packed[0], torch.zeros(2, dtype=torch.int64, device="cpu")


class _Watcher:
    """Counts each saved storage once, and drops it."""

    def __init__(self) -> None:
        self.kept_bytes, self.probing = 0, False
        self.inside: list[_Tally] = []
        self.seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def enter(self, tally: _Tally, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.probing:
            return
        plan = tally.choose_path(args, kwargs)
        if plan is not None:
            self.probing = True
            with torch.random.fork_rng([plan.x.device] if plan.x.is_cuda else []):
                tally.add_fused(plan)
            self.probing = False
        self.inside.append(tally)

    def leave(self, *_: Any) -> None:
        if not self.probing:
            self.inside.pop()

    def see(self, tensor: Tensor) -> None:
        if self.probing or is_parameter(tensor) or tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        if storage in self.seen:
            return
        self.seen.add(storage)
        self.kept_bytes += storage.nbytes()
        if self.inside:
            with torch.no_grad():
                self.inside[-1].add(tensor)


def _refuse(_: None) -> Tensor:
    raise RuntimeError("bitsparse.estimate keeps nothing for backward, so the forward pass cannot take gradients")


def _table(rows: dict[str, BlockEstimate], tallies: dict[str, _Tally], kept_bytes: int) -> str:
    lines = [("block", "path", "nonzero", "dense MiB", "packed MiB", "share of all kept", "why")]
    for name, row in rows.items():
        figures = f"{row.nonzero_share:.1%}", mib(row.dense_bytes), mib(row.packed_bytes), f"{row.share_of_kept:.1%}"
        shown = figures if tallies[name].values else ("", "", "", "")
        lines.append((name or "(the model)", row.path, *shown, _IDLE if row.path == "unused" else tallies[name].reason))
    dense, packed = sum(row.dense_bytes for row in rows.values()), sum(row.packed_bytes for row in rows.values())
    after, whole = kept_bytes - dense + packed, max(kept_bytes, 1)
    lines.append(("all blocks", "", "", mib(dense), mib(packed), f"{dense / whole:.1%}", ""))
    notes = [
        f"Kept for backward, parameters aside: {mib(kept_bytes)} MiB unpatched, {mib(after)} MiB patched "
        f"({(after - kept_bytes) / whole:+.1%})."
    ]
    notes += [_CANNOT_TELL_COMPILED] * any(tally.compiled for tally in tallies.values())
    notes += [_CANNOT_TELL_CHECKPOINTED] * any(tally.reason == CHECKPOINTED.reason for tally in tallies.values())
    return "\n".join([table(lines), *notes])
