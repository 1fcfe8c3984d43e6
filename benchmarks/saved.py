"""Counts some of what a model keeps for backward, by watching autograd. A patched model's arena is included."""

import contextlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import bitsparse
from bitsparse.patching.patch import patches
from bitsparse.storage.format import MASK_WORDS


def hidden(values: int, model: nn.Module, forward: Callable[[], Tensor]) -> int:
    """The bytes of the tensors with this many values, and of what the patch keeps in their place."""

    def counts(tensor: Tensor) -> bool:
        mask = tensor.dtype == torch.int32 and tensor.shape[1:] in ((MASK_WORDS,), ())
        bits = tensor.dtype == torch.uint8 and tensor.numel() == -(-values // 8)
        return tensor.numel() == values or mask or bits

    return _saved_bytes(counts, model, forward)


def within(modules: Iterable[nn.Module], model: nn.Module, forward: Callable[[], Tensor]) -> int:
    """The bytes that these modules keep. They must hold all of the model's patched blocks."""
    inside: list[None] = []
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: inside.append(None)))
            hooks.enter_context(module.register_forward_hook(lambda *_: inside.pop()))
        return _saved_bytes(lambda _: bool(inside), model, forward)


def _saved_bytes(counts: Callable[[Tensor], bool], model: nn.Module, forward: Callable[[], Tensor]) -> int:
    sizes = {parameter.untyped_storage().data_ptr(): 0 for parameter in model.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if counts(tensor):
            sizes.setdefault(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    arenas = bitsparse.arena_stats(model).values() if patches(model) else ()
    return sum(sizes.values()) + sum(stats.capacity_bytes for stats in arenas)
