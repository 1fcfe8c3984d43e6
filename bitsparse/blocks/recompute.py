"""Dropping a tensor from what autograd keeps, whichever operation saves it, and making it again in backward."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ..compat import forbid_saved_hooks, version


class _Recipe:
    """It holds on to its result, until the last operation that saved the tensor lets go of it."""

    def __init__(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...], offered_at: int) -> None:
        self._function, self._inputs, self.offered_at = function, [_save(each) for each in inputs], offered_at
        self._result: Tensor | None = None

    def remake(self) -> Tensor:
        if self._result is None:
            with torch.no_grad():
                self._result = self._function(*map(_load, self._inputs))
        return self._result


class _Dropped(NamedTuple):
    recipe: _Recipe
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


_recipes: WeakKeyDictionary[torch.UntypedStorage, _Recipe] = WeakKeyDictionary()


def offer(tensor: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> None:
    """Declares that function(*inputs) gives this tensor again. Inside `dropping`, no view of it is kept."""
    _recipes[tensor.untyped_storage()] = _Recipe(function, inputs, version(tensor))


def allows_dropping(traced: fx.GraphModule) -> bool:
    """Whether a traced graph can run inside `dropping`. `torch.func.grad` refuses to start under its hooks."""
    graphs = [module.graph for module in traced.modules() if isinstance(module, fx.GraphModule)]
    return not any(node.target is forbid_saved_hooks for graph in graphs for node in graph.nodes)


def dropping() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_save, _load)


def _save(tensor: Tensor) -> tuple[Tensor, int] | _Dropped:
    recipe = _recipes.get(tensor.untyped_storage())
    if recipe is None or recipe.offered_at != version(tensor):
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach(), version(tensor)  # or it makes a cycle
    return _Dropped(recipe, tensor.size(), tensor.stride(), int(tensor.storage_offset()))


def _load(saved: tuple[Tensor, int] | _Dropped) -> Tensor:
    if isinstance(saved, _Dropped):
        return saved.recipe.remake().as_strided(saved.size, saved.stride, saved.offset)
    tensor, saved_at = saved
    if version(tensor) != saved_at:  # autograd leaves this check to hooks
        raise RuntimeError(f"backward needs a tensor of shape {tuple(tensor.shape)} that was changed in place")
    return tensor
