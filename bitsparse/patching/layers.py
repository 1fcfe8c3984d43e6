"""What a single layer would compute if it were called now: a projection, an activation, or something unknown.

An unknown layer gets a string that says why, for the report. This runs at every call of a block, and under the
compiler, which then guards on all that it read.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..blocks.ffn import DTYPES
from ..blocks.lora import Adapter
from .proofs import TENSOR, Flags, names_in, origin, steps_of

# Code of other libraries that cannot be run on a symbol is known by where it was written.
_DROPOUT = "torch.nn.modules.dropout.Dropout.forward"
_LIGER_RELU2 = "liger_kernel.transformers.relu_squared.LigerReLUSquared.forward"
_PEFT_LORA = "peft.tuners.lora.layer.Linear.forward"
# A later PEFT whose forward mentions anything else has a feature that `_adapted` does not know.
_PEFT_NAMES = frozenset(
    "_cast_input_dtype _check_forward_args _mixed_batch_forward active_adapters base_layer disable_adapters dtype "
    "forward keys lora_A lora_B lora_dropout lora_variant merged pop scaling to unmerge weight "
    "VARIANT_KWARG_KEYS".split()
)


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    casts_weight: bool  # to the type of the input
    casts_bias: bool
    adapter: Adapter | None = None

    def parameters(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias that the layer uses for an input of this type."""
        bias = self.bias.to(dtype) if self.bias is not None and self.casts_bias else self.bias
        return self.weight.to(dtype) if self.casts_weight else self.weight, bias


def projection(layer: Any) -> Projection | str:
    if why := interference(layer):
        return why
    if compat.children(layer):
        return _adapted(layer) if origin(type(layer).forward) == _PEFT_LORA else _unknown(layer)
    bias = getattr(layer, "bias", None)
    steps = _leaf_steps(layer, (("weight", TENSOR), ("bias", None if bias is None else TENSOR)))
    if steps is None or len(steps) != 1 or not steps[0].startswith("linear"):
        return _unknown(layer)
    weight, bias = layer.weight, bias if "bias" in steps[0] else None
    why = unfit(weight) or (None if bias is None else unfit(bias))
    if why or weight.ndim != 2:
        return f"has a weight or bias that {why or 'is no matrix'}"
    return Projection(weight, bias, "cast weight" in steps[0], "cast bias" in steps[0])


def activation_steps(layer: Any) -> tuple[str, ...] | str:
    if why := interference(layer):
        return why
    if origin(type(layer).forward) == _DROPOUT:
        return () if layer.p == 0 or not layer.training else "is a dropout"
    steps = ("relu", "square") if is_liger_activation(layer) else _leaf_steps(layer, ())
    return _unknown(layer) if steps is None else steps


def is_liger_activation(layer: nn.Module) -> bool:
    return origin(type(layer).forward) == _LIGER_RELU2


def interference(layer: Any) -> str | None:
    """What calling the layer would run besides the forward of its class."""
    if not isinstance(layer, nn.Module):
        return "is no module"
    if compat.has_hooks(layer):
        return "has hooks, as a sharded or watched layer does"
    if "forward" in layer.__dict__ or type(layer).__call__ is not nn.Module.__call__:
        return "has had its forward replaced or wrapped"
    return None


def unfit(tensor: Any) -> str | None:
    """Why the kernels cannot take a tensor. Quantised and tensor-parallel ones are subclasses."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return f"is a {type(tensor).__name__}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested"
    if tensor.dtype not in DTYPES:
        return f"is {tensor.dtype}"
    return None if tensor.is_cuda or tensor.device.type == "cpu" else f"is on the {tensor.device.type} device"


def _leaf_steps(layer: nn.Module, flags: Flags) -> tuple[str, ...] | None:
    forward, attributes = type(layer).forward, layer.__dict__
    switches = [(n, attributes[n]) for n in names_in(forward) if n in attributes and isinstance(attributes[n], bool)]
    return steps_of(forward, (), (*flags, *switches))


def _unknown(layer: nn.Module) -> str:
    return f"is a {type(layer).__name__} whose forward is not known to be plain"


def _adapted(layer: Any) -> Projection | str:
    """A linear layer under PEFT's LoRA."""
    if not _is_known_peft(type(layer).forward) or (layer.disable_adapters and layer.merged):
        return _unknown(layer)
    base = projection(layer.base_layer)
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    if isinstance(base, str) or layer.disable_adapters or layer.merged or not active:
        return base
    name = active[0]
    if len(active) > 1 or base.adapter is not None or name in layer.lora_variant:
        return "has several active adapters, or a variant of LoRA such as DoRA"
    a, b, share = projection(layer.lora_A[name]), projection(layer.lora_B[name]), _dropped(layer.lora_dropout[name])
    if isinstance(a, str) or isinstance(b, str):
        return f"has an adapter that {a if isinstance(a, str) else b}"
    if share is None or a.bias is not None or b.bias is not None or a.casts_weight or b.casts_weight:
        return "has an adapter that is more than dropout and two matrices"
    casts_input = getattr(layer, "cast_input_dtype_enabled", True)
    return Projection(*base[:4], Adapter(a.weight, b.weight, layer.scaling[name], share, casts_input))


@compat.constant_when_compiled
def _is_known_peft(forward: Any) -> bool:
    return _PEFT_NAMES.issuperset(names_in(forward))


def _dropped(layer: Any) -> float | None:
    """The share of its input that a dropout layer now drops, or None if it is something else."""
    if interference(layer):
        return None
    if origin(type(layer).forward) == _DROPOUT and not layer.inplace and layer.p < 1:
        return layer.p if layer.training else 0.0
    return 0.0 if _leaf_steps(layer, ()) == () else None
