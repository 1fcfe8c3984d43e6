"""Dropping one tensor from what autograd keeps, whichever operation saves it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _View(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def recomputed(tensor: Tensor, recipe: Callable[[], Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    """Operations in this context that save `tensor`, or a view of it, get it from `recipe` in backward instead.

    The recipe runs once for all of them. The caller keeps `tensor` alive until the context ends.
    """
    address = tensor.untyped_storage().data_ptr()
    saves = loads = 0
    remade: Tensor | None = None

    def save(saved: Tensor) -> Tensor | _View:
        nonlocal saves
        if saved.untyped_storage().data_ptr() != address:
            return saved.detach()
        saves += 1
        return _View(saved.size(), saved.stride(), int(saved.storage_offset()))

    def load(saved: Tensor | _View) -> Tensor:
        nonlocal loads, remade
        if isinstance(saved, Tensor):
            return saved
        with torch.no_grad():
            whole = recipe() if remade is None else remade
        loads += 1
        remade = whole if loads % saves else None
        return whole.as_strided(*saved)

    return torch.autograd.graph.saved_tensors_hooks(save, load)
