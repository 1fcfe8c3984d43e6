"""`estimate`: will it help my model? One forward pass, watched as autograd saves its tensors."""

import contextlib
import functools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..arena import with_headroom
from ..packed import pack
from .blocks import Block, Chain, find_blocks
from .patch import can_fuse, only_input, patches
from .saved import is_hidden, is_packable, is_parameter, pack_if_smaller


class BlockEstimate(NamedTuple):
    path: str  # "fused" or "hooks", as `patch` would run the block now; "unused" if it kept no hidden tensor
    nonzero_share: float  # of the ReLU's output; NaN if unused
    dense_bytes: int  # of its hidden tensors, without the patch
    packed_bytes: int  # what takes their place, the arena's headroom included
    share_of_kept: float  # dense_bytes over all that the model keeps for backward, parameters aside


def estimate(model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, BlockEstimate]:
    """Run `model(*args, **kwargs)`, print what `patch` would save in each block, and return the same by block name.

    The model may be patched or not. Call this as you train: in the same mode, under the same autocast. Nothing is kept
    for backward, so a batch that is too large to train on can still be measured.
    """
    tallies = {name: _Tally(module, block) for name, (module, block) in find_blocks(model).items()}
    watcher = _Watcher()
    with contextlib.ExitStack() as stack:
        for name, forward in patches(model).items():
            stack.callback(setattr, forward, "enabled", forward.enabled)
            forward.enabled = False
            if name in tallies:
                tallies[name].overridden = forward.previous is not None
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

    rows = {name: tally.result(watcher.kept_bytes) for name, tally in tallies.items()}
    print(_table(rows, watcher.kept_bytes))
    return rows


@dataclass
class _Tally:
    module: nn.Module
    block: Block
    overridden: bool | None = None  # whether someone else has replaced the forward; None: look at the module
    fused: bool = False
    past_relu: bool = False
    values: int = 0
    nonzeros: int = 0
    dense_bytes: int = 0
    packed_bytes: int = 0

    def start_call(self, x: Any) -> None:
        overridden = "forward" in vars(self.module) if self.overridden is None else self.overridden
        self.fused = not overridden and can_fuse(self.module, self.block, x)
        self.past_relu = False

    def add(self, tensor: Tensor) -> None:
        """Counts a saved tensor of a hidden width. Those before the ReLU only happen to be as wide."""
        is_relu = type(tensor.grad_fn).__name__ == "ReluBackward0" or not (self.past_relu or (tensor < 0).any())
        if is_relu:
            self.past_relu = True
            self.values += tensor.numel()
            self.nonzeros += int(tensor.count_nonzero())
        if not self.past_relu or (self.fused and (tensor < 0).any()):
            return
        self.dense_bytes += tensor.nbytes
        if not self.fused:
            self.packed_bytes += (pack_if_smaller(tensor) or tensor).nbytes
        elif is_relu:
            packed = pack(tensor)
            self.packed_bytes += packed.nbytes - packed.values.nbytes + with_headroom(packed.values.nbytes)
            self.packed_bytes += self._extra_input_bytes(tensor)

    def _extra_input_bytes(self, relu: Tensor) -> int:
        """The fused path keeps the block's input even for a frozen layer, which autograd would not."""
        for step in self.block.steps:
            up: Any = compat.children(self.module)[step.up] if isinstance(step, Chain) else None
            if up is not None and up.out_features == relu.shape[-1] and not up.weight.requires_grad:
                return relu.nbytes // up.out_features * up.in_features
        return 0

    def result(self, kept_bytes: int) -> BlockEstimate:
        if not self.values:
            return BlockEstimate("unused", float("nan"), 0, 0, 0.0)
        path, share = "fused" if self.fused else "hooks", self.dense_bytes / kept_bytes
        return BlockEstimate(path, self.nonzeros / self.values, self.dense_bytes, self.packed_bytes, share)


class _Watcher:
    """Counts each saved storage once, and drops it."""

    def __init__(self) -> None:
        self.kept_bytes = 0
        self.inside: list[_Tally] = []
        self.seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def enter(self, tally: _Tally, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tally.start_call(only_input(tally.block, args, kwargs))
        self.inside.append(tally)

    def leave(self, *_: Any) -> None:
        self.inside.pop()

    def see(self, tensor: Tensor) -> None:
        if is_parameter(tensor) or tensor.layout != torch.strided or tensor.untyped_storage() in self.seen:
            return
        self.seen.add(tensor.untyped_storage())
        self.kept_bytes += tensor.untyped_storage().nbytes()
        if self.inside and is_packable(tensor) and is_hidden(self.inside[-1].block.widths, tensor):
            with torch.no_grad():
                self.inside[-1].add(tensor)


def _refuse(_: None) -> Tensor:
    raise RuntimeError("bitsparse.estimate keeps nothing for backward, so the forward pass cannot take gradients")


def _table(rows: dict[str, BlockEstimate], kept_bytes: int) -> str:
    width = max(len("(the model)"), *map(len, rows))
    lines = [f"{'block':<{width}}  path    nonzero  dense MiB  packed MiB  share of all kept"]
    for name, row in rows.items():
        figures = (
            f"{row.nonzero_share:7.1%}  {row.dense_bytes / 2**20:9.2f}  {row.packed_bytes / 2**20:10.2f}  "
            f"{row.share_of_kept:17.1%}"
        )
        note = "kept no hidden tensor: frozen, checkpointed or not called"
        lines.append(f"{name or '(the model)':<{width}}  {row.path:<6}  {note if row.path == 'unused' else figures}")
    dense, packed = sum(row.dense_bytes for row in rows.values()), sum(row.packed_bytes for row in rows.values())
    after, whole = kept_bytes - dense + packed, max(kept_bytes, 1)
    lines += [
        f"{'all blocks':<{width}}  {'':15}  {dense / 2**20:9.2f}  {packed / 2**20:10.2f}  {dense / whole:17.1%}",
        f"Kept for backward, parameters aside: {kept_bytes / 2**20:.2f} MiB unpatched, {after / 2**20:.2f} MiB patched "
        f"({(after - kept_bytes) / whole:+.1%}).",
    ]
    return "\n".join(lines)
