"""Dropping a tensor from what autograd keeps, whichever operation saves it, and making it again in backward."""

import functools
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bitsparse.compat import version


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class _Dropped(NamedTuple):
    remake: Callable[[], Tensor]  # it holds on to its result, until the last operation that saved the tensor lets go
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


_recipes: WeakKeyDictionary[torch.UntypedStorage, tuple[Callable[[], Tensor], int]] = WeakKeyDictionary()


def offer(tensor: Tensor, recipe: Callable[..., Tensor], *inputs: Tensor) -> None:
    """Declares that recipe(*inputs) gives this tensor again. Inside `dropping`, neither it nor a view of it is kept."""
    saved = [_save(each) for each in inputs]

    @functools.cache
    @torch.no_grad()
    def remake() -> Tensor:
        return recipe(*map(_load, saved))

    _recipes[tensor.untyped_storage()] = remake, version(tensor)


def dropping() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_save, _load)


def _save(tensor: Tensor) -> _Kept | _Dropped:
    remake, offered_at = _recipes.get(tensor.untyped_storage(), (None, None))
    if remake is None or offered_at != version(tensor):
        return _Kept(tensor.detach(), version(tensor))
    return _Dropped(remake, tensor.size(), tensor.stride(), int(tensor.storage_offset()))


def _load(saved: _Kept | _Dropped) -> Tensor:
    if isinstance(saved, _Dropped):
        return saved.remake().as_strided(saved.size, saved.stride, saved.offset)
    if version(saved.tensor) != saved.version:  # autograd leaves this check to hooks
        raise RuntimeError(f"backward needs a tensor of shape {tuple(saved.tensor.shape)} that was changed in place")
    return saved.tensor
