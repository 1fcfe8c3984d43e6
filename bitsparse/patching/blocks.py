"""Finds the modules of a model that apply a ReLU between two matrices.

This is a guess, and may be generous: it only says which modules are worth patching. `plans` proves what may be fused.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import compat
from ..compat import children
from .layers import is_liger_activation, projection
from .proofs import RELUS, names_in

_RELU_NAMES = {"relu", "relu_", "ReLU"}


@dataclass(frozen=True)
class Block:
    widths: frozenset[int]  # last dimensions that a hidden tensor may have


def find_blocks(model: nn.Module) -> dict[str, tuple[nn.Module, Block]]:
    """Every module of `model` that applies a ReLU between two matrices."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule):
            continue
        widths = _hidden_widths(module)
        if widths and _uses_relu(module):
            found[name] = module, Block(widths)
    return found


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """The children, seen through containers that have no forward."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _members(child)
        else:
            yield child


def _features(module: nn.Module) -> tuple[int, int] | None:
    """Inputs and outputs of a linear layer of any make: plain, LoRA, quantised, or transformers' Conv1D."""
    for names in ("in_features", "out_features"), ("nx", "nf"):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    if "weight" in compat.parameters(module) and not isinstance(layer := projection(module), str):
        return layer.weight.shape[1], layer.weight.shape[0]
    return None


def _hidden_widths(module: nn.Module) -> frozenset[int]:
    matrices = [features for member in _members(module) if (features := _features(member))]
    matrices += [(p.shape[-1], p.shape[-2]) for p in module.parameters(recurse=False) if p.ndim in (2, 3)]
    # A lazy layer has 0 inputs until it first runs.
    joints = [(i < j, up[1]) for i, up in enumerate(matrices) for j, down in enumerate(matrices)
              if i != j and down[0] in (up[1], 0)]  # fmt: skip
    if not joints:
        return frozenset()
    # Layers are nearly always declared in the order they run. The widest input covers those that are not.
    return frozenset(width for in_order, width in joints if in_order) | {max(inputs for inputs, _ in matrices)}


def _uses_relu(module: nn.Module) -> bool:
    return (
        _names_relu(type(module).forward, tuple(children(module)))
        or any(value is relu for value in vars(module).values() for relu in RELUS)
        or any(is_relu_module(member) for member in _members(module))
    )


@compat.constant_when_compiled
def _names_relu(forward: Any, children: tuple[str, ...]) -> bool:
    return bool(_RELU_NAMES.intersection(names_in(inspect.unwrap(forward))).difference(children))


def is_relu_module(module: nn.Module | None) -> bool:
    if module is None or children(module) or compat.parameters(module):
        return False
    return _names_relu(type(module).forward, ()) or is_liger_activation(module)


def why_none(model: nn.Module) -> str:
    leaves = {type(module).__name__ for module in model.modules() if not children(module)}
    others = sorted(name for name in leaves if any(part in name.lower() for part in ("elu", "silu", "swish", "mish")))
    return (
        f"{type(model).__name__} has nothing to compress: none of its modules applies ReLU or squared ReLU between two "
        f"linear layers{' (its activations: ' + ', '.join(others) + ')' if others else ''}. BitSparse saves memory by "
        "leaving out exact zeros, and GELU, SiLU and SwiGLU produce almost none. For a ReLU anywhere else, "
        "run the forward pass under bitsparse.pack_saved(); bitsparse.estimate previews what that would save."
    )
