"""Spares an eager call the planning and the checks of the last one, which are much of a small block's host time.

Only the commonest block is remembered: two plain layers and an activation, with nothing to cast or copy. A memo holds
all that `plans` and `ffn` read of such a block, so any change to it leads to a new plan.
"""

import operator
from collections.abc import ItemsView, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import compat
from ..backends import fused_backend, tile_backend
from ..ops import block
from .arena import BlockArena
from .ledger import RowBytes
from .plans import Chain, Plan
from .small import Form, small_block

_OF_CLASS = operator.attrgetter("forward", "forward.__code__", "__call__")
_OF_TENSOR = operator.attrgetter("dtype", "device", "layout", "is_nested")
_OF_PARAMETER = operator.attrgetter("dtype", "device", "layout", "shape", "requires_grad")


class Memo(NamedTuple):
    """It names the layers, and so keeps no replaced weight alive."""

    up: str
    down: str
    form: Form
    reason: str
    row_bytes: tuple[RowBytes, ...]
    facts: list[Any]
    attributes: Sequence[ItemsView[str, Any]]  # of each layer

    def run(self, module: nn.Module, x: Any, arena: BlockArena) -> Tensor | None:
        """The block's output, if this call is like the one that was remembered. Only for `compat.is_plain_eager`."""
        layers = compat.children(module)
        try:
            parameters = _parameters(layers[self.up], layers[self.down])
            own: list[Any] = [*map(vars, layers.values())]
            *leading, width = x.shape
            if _facts(module, layers, own, x, width, parameters) != self.facts or 0 in leading:
                return None
            if not all(map(operator.le, self.attributes, map(dict.items, own))):
                return None
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):  # something is missing, or not plain
            return None
        arena.record.route("fused", self.reason, self.row_bytes)
        rows = x.reshape(-1, width)
        if fused_backend(rows, parameters[0]) or not compat.on_current_device(x):
            return block(rows, *parameters, arena.handle, self.form.squared, False).view(*leading, -1)
        return small_block(rows, *parameters, arena, self.form).view(*leading, -1)


def remember(module: nn.Module, plan: Plan, row_bytes: tuple[RowBytes, ...]) -> Memo | None:
    """Of a plan that has run."""
    chain, x, layers = plan.stages[0], plan.x, compat.children(module)
    if len(plan.stages) > 1 or not isinstance(chain, Chain):
        return None
    if any(side.casts_weight or side.casts_bias or side.adapter for side in (chain.up, chain.down)):
        return None
    if not (chain.up.weight.requires_grad and x.numel() and chain.down.weight.numel()):
        return None
    if any(layer is None or compat.children(layer) or compat.has_hooks(layer) for layer in layers.values()):
        return None
    owners = [[name for name in layers if _owns(layers[name], side.weight)] for side in chain[:2]]
    if [len(names) for names in owners] != [1, 1]:
        return None
    (up,), (down,) = owners
    parameters = _parameters(layers[up], layers[down])
    if parameters[2] is not chain.up.bias or parameters[3] is not chain.down.bias:  # a layer ignores its bias
        return None
    form = Form(chain.activation == "relu2", tile_backend(chain.down.weight))  # which has the hidden width and type
    facts = _facts(module, layers, [*map(vars, layers.values())], x, x.shape[-1], parameters)
    attributes = [compat.attributes_as_they_are(layer).items() for layer in layers.values()]
    return Memo(up, down, form, plan.reason, row_bytes, facts, attributes)


def _owns(layer: nn.Module, weight: Tensor) -> bool:
    """Whether that is the layer's `weight`, and no code computes that attribute or the bias."""
    kind = type(layer)
    computed = hasattr(kind, "weight") or hasattr(kind, "bias") or kind.__getattr__ is not nn.Module.__getattr__
    return not computed and compat.parameters(layer).get("weight") is weight


def _parameters(up: nn.Module, down: nn.Module) -> tuple[Any, ...]:
    first, second = compat.parameters(up), compat.parameters(down)
    return first["weight"], second["weight"], first.get("bias"), second.get("bias")


def _facts(
    module: nn.Module, layers: dict[str, Any], own: list[Any], x: Tensor, width: int, parameters: tuple[Any, ...]
) -> list[Any]:
    kinds = type(module), *map(type, layers.values())
    facts = [type(x), _OF_TENSOR(x), width, *layers, *map(len, own), kinds, *map(_OF_CLASS, kinds)]
    for parameter in parameters:
        facts += (parameter is None or (type(parameter), _OF_PARAMETER(parameter)),)
    return facts
