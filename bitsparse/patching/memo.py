"""Spares an eager call the planning and the checks of the last one, which are much of a small block's host time.

Only the commonest block is remembered: two plain layers and an activation, with nothing to cast or copy. `_facts` holds
all that `plans` and `ffn` read of such a block, so any change to it leads to a new plan.
"""

import operator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import compat
from ..ops import under_autocast
from .ledger import RowBytes
from .plans import Chain, Plan

_OF_CLASS = operator.attrgetter("forward", "forward.__code__", "__call__")
_OF_TENSOR = operator.attrgetter("dtype", "device", "layout", "is_nested")
_OF_PARAMETER = operator.attrgetter("dtype", "device", "layout", "shape", "requires_grad")


class Memo(NamedTuple):
    """It names the layers, and so keeps no replaced weight alive."""

    up: str
    down: str
    squared: bool
    reason: str
    row_bytes: tuple[RowBytes, ...]
    facts: list[Any]

    def parameters(self, module: nn.Module, x: Any) -> tuple[Any, ...] | None:
        """w_up, w_down, b_up and b_down, if this call is like the one that was remembered."""
        try:
            parameters = _parameters(module, self.up, self.down)
            return parameters if _facts(module, x, parameters) == self.facts else None
        except (AttributeError, KeyError, TypeError, RuntimeError):  # something is missing, or no plain tensor
            return None


def remember(module: nn.Module, plan: Plan, row_bytes: tuple[RowBytes, ...]) -> Memo | None:
    """Of a plan that has run."""
    chain, x, layers = plan.stages[0], plan.x, compat.children(module)
    if len(plan.stages) > 1 or not isinstance(chain, Chain):
        return None
    if any(side.casts_weight or side.casts_bias or side.adapter for side in (chain.up, chain.down)):
        return None
    if not (chain.up.weight.requires_grad and x.numel() and chain.down.weight.numel()) or under_autocast(x):
        return None
    if any(layer is None or compat.children(layer) for layer in layers.values()):
        return None
    owners = [[name for name in layers if getattr(layers[name], "weight", None) is side.weight] for side in chain[:2]]
    if [len(names) for names in owners] != [1, 1]:
        return None
    (up,), (down,) = owners
    parameters = _parameters(module, up, down)
    if parameters[2] is not chain.up.bias or parameters[3] is not chain.down.bias:  # a layer ignores its bias
        return None
    return Memo(up, down, chain.activation == "relu2", plan.reason, row_bytes, _facts(module, x, parameters))


def _parameters(module: nn.Module, up: str, down: str) -> tuple[Any, ...]:
    layers = compat.children(module)
    first, second = layers[up], layers[down]
    return first.weight, second.weight, getattr(first, "bias", None), getattr(second, "bias", None)


def _facts(module: nn.Module, x: Tensor, parameters: tuple[Any, ...]) -> list[Any]:
    facts = [type(x), _OF_TENSOR(x), x.shape[-1:], x.numel() > 0, under_autocast(x), _OF_CLASS(type(module))]
    for name, layer in compat.children(module).items():
        # Of a layer's own attributes, a proof reads only switches, and True and False keep their identity.
        own, kind = vars(layer), type(layer)
        facts += (
            name,
            _OF_CLASS(kind),
            compat.has_hooks(layer),
            len(compat.children(layer)),
            *own,
            *map(id, own.values()),
        )
    for parameter in parameters:
        facts.append(parameter is None or (type(parameter), _OF_PARAMETER(parameter)))
    return facts
