"""Spares an eager call the planning and the checks of the last one, which are much of a small block's host time.

Only the commonest block is remembered: two plain layers and an activation, with nothing to cast or copy. A memo holds
all that `plans` and `ffn` read of such a block, so any change to it leads to a new plan.
"""

import operator
from collections.abc import ItemsView, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import compat
from ..kernels.choice import FUSED_ROWS, fused_backend
from ..ops import block
from .arena import BlockArena
from .ledger import RowBytes
from .plans import Chain, Plan
from .small import Form, small_block

_OF_CLASS = operator.attrgetter("forward", "forward.__code__", "__call__")
_OF_TENSOR = operator.attrgetter("dtype", "device", "layout", "is_nested")
_OF_PARAMETER = operator.attrgetter("dtype", "device", "layout", "shape", "requires_grad")


class Memo(NamedTuple):
    """It knows the layers by their places, and so keeps no replaced weight alive."""

    places: tuple[int, int]  # of the up and the down projection
    form: Form
    reason: str
    row_bytes: tuple[RowBytes, ...]
    facts: list[Any]
    attributes: Sequence[ItemsView[str, Any]]  # of each layer

    def run(self, module: nn.Module, x: Any) -> Tensor | None:
        """The block's output, if this call is like the one that was remembered. Only for `compat.is_plain_eager`."""
        places, form, reason, row_bytes, known, attributes = self
        try:
            *leading, width = x.shape
            facts, own, parameters = _look(module, places, x, width)
            if facts != known or not all(map(operator.le, attributes, map(dict.items, own))):
                return None
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):  # something is missing, or not plain
            return None
        rows = x.reshape(-1, width)
        if not (count := rows.shape[0]):
            return None
        form.block.record.route("fused", reason, row_bytes)
        if count >= FUSED_ROWS and fused_backend(rows, parameters[0]):
            return block(rows, *parameters, form.block.handle, form.squared, False).view(*leading, -1)
        return small_block(rows, *parameters, form, count).view(*leading, -1)


def remember(module: nn.Module, plan: Plan, row_bytes: tuple[RowBytes, ...], arena: BlockArena) -> Memo | None:
    """Of a plan that has run."""
    chain, x, layers = plan.stages[0], plan.x, compat.children(module)
    if len(plan.stages) > 1 or not isinstance(chain, Chain):
        return None
    if any(side.casts_weight or side.casts_bias or side.adapter for side in (chain.up, chain.down)):
        return None
    if not (chain.up.weight.requires_grad and x.numel() and chain.down.weight.numel() and compat.on_current_device(x)):
        return None
    if any(layer is None or compat.children(layer) or compat.has_hooks(layer) for layer in layers.values()):
        return None
    owners = [[at for at, layer in enumerate(layers.values()) if _owns(layer, side.weight)] for side in chain[:2]]
    if [len(found) for found in owners] != [1, 1]:
        return None
    facts, _, parameters = _look(module, places := (owners[0][0], owners[1][0]), x, x.shape[-1])
    if parameters[2] is not chain.up.bias or parameters[3] is not chain.down.bias:  # a layer ignores its bias
        return None
    form = Form(arena, chain.up.weight, chain.activation == "relu2")
    attributes = [compat.attributes_as_they_are(layer).items() for layer in layers.values()]
    return Memo(places, form, plan.reason, row_bytes, facts, attributes)


def _owns(layer: nn.Module, weight: Tensor) -> bool:
    """Whether that is the layer's `weight`, and no code computes that attribute or the bias."""
    kind = type(layer)
    computed = hasattr(kind, "weight") or hasattr(kind, "bias") or kind.__getattr__ is not nn.Module.__getattr__
    return not computed and compat.parameters(layer).get("weight") is weight


def _look(module: nn.Module, places: tuple[int, int], x: Tensor, width: int) -> tuple[list[Any], list[Any], tuple]:
    """The facts that a plan rests on, each layer's attributes, and the two weights and biases."""
    layers = vars(module)[compat.CHILDREN]
    own: list[Any] = [*map(vars, layers.values())]
    up, down = own[places[0]][compat.PARAMETERS], own[places[1]][compat.PARAMETERS]
    parameters = up["weight"], down["weight"], up.get("bias"), down.get("bias")
    kinds = type(module), *map(type, layers.values())
    facts = [type(x), _OF_TENSOR(x), x.is_cuda and compat.current_gpu(), width]
    facts += *layers, *map(len, own), kinds, *map(_OF_CLASS, kinds)
    for parameter in parameters:
        facts += (parameter is None or (type(parameter), _OF_PARAMETER(parameter)),)
    return facts, own, parameters
