"""Finds the modules of a model that apply a ReLU between two matrices.

This is a guess, and may be generous: it only says which modules are worth patching. `plans` proves what may be fused.
"""

import dis
import inspect
import itertools
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import compat
from ..compat import children
from .layers import is_liger_activation, projection
from .proofs import RELUS

_RELU_NAMES = {"relu", "relu_", "ReLU"}
_CLAMP_NAMES = {"clamp", "clamp_", "clamp_min", "clamp_min_", "clip", "clip_"}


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


def features(module: nn.Module) -> tuple[int, int] | None:
    """Inputs and outputs of a linear layer of any make: plain, LoRA, quantised, or transformers' Conv1D."""
    for names in ("in_features", "out_features"), ("nx", "nf"):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    if "weight" in compat.parameters(module) and not isinstance(layer := projection(module), str):
        return layer.weight.shape[1], layer.weight.shape[0]
    return None


def _hidden_widths(module: nn.Module) -> frozenset[int]:
    matrices = [sizes for member in _members(module) if (sizes := features(member))]
    bare = [(p.shape[-1], p.shape[-2]) for p in module.parameters(recurse=False) if p.ndim in (2, 3)]
    matrices += bare
    # A lazy layer has 0 inputs until it first runs.
    joints = [(i < j, up[1]) for i, up in enumerate(matrices) for j, down in enumerate(matrices)
              if i != j and down[0] in (up[1], 0)]  # fmt: skip
    if not joints:  # A bare matrix may be used transposed, so any size that it shares with another will do.
        shared = [size for sizes in bare for size in sizes if sum(size in other for other in matrices) > 1]
        return frozenset([max(shared)] if shared else [])
    # Layers are nearly always declared in the order they run. The widest input covers those that are not.
    return frozenset(width for in_order, width in joints if in_order) | {max(inputs for inputs, _ in matrices)}


def _uses_relu(module: nn.Module) -> bool:
    cls = type(module)
    return (
        _names_relu(cls.forward, cls, tuple(children(module)))
        or any(_reaches_relu(value, cls, (), set()) for name, value in vars(module).items() if name != "forward")
        or any(is_relu_module(member) for member in _members(module))
    )


@compat.constant_when_compiled
def _names_relu(forward: Any, cls: type, children: tuple[str, ...]) -> bool:
    return _reaches_relu(forward, cls, children, set())


def _reaches_relu(function: object, cls: type, children: tuple[str, ...], seen: set[types.CodeType]) -> bool:
    """Whether it is a ReLU or mentions one, or a function or a method of `cls` that it mentions does."""
    if any(function is relu for relu in RELUS):
        return True
    if not isinstance(function, types.FunctionType):
        return False
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType) or function.__code__ in seen:
        return False
    seen.add(function.__code__)
    names = set(function.__code__.co_names).difference(children)
    if names & _RELU_NAMES or (names & _CLAMP_NAMES and _clamps_at_zero(function.__code__)):
        return True
    mentioned = [function.__globals__.get(name) for name in names]
    modules = [value for value in mentioned if isinstance(value, types.ModuleType) and not _is_torchs(value.__name__)]
    mentioned += [vars(module).get(name) for module in modules for name in names]
    mentioned += [getattr(cls, name, None) for name in names if not hasattr(nn.Module, name)]
    return any(_reaches_relu(value, cls, children, seen) for value in mentioned)


def _is_torchs(module_name: str) -> bool:
    return module_name.partition(".")[0] == "torch"


def _clamps_at_zero(code: types.CodeType) -> bool:
    """Whether a line has a clamp and the number 0. Models without a ReLU clamp too, to keep float16 finite."""
    lines: defaultdict[int | None, set[object]] = defaultdict(set)
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        is_index = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        is_zero = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and instruction.argval == 0 and not is_index
        if is_zero or isinstance(instruction.argval, str):
            lines[instruction.positions.lineno if instruction.positions else None].add(instruction.argval)
    return any(0 in words and words & _CLAMP_NAMES for words in lines.values())


def is_relu_module(module: nn.Module | None) -> bool:
    if module is None or children(module) or compat.parameters(module):
        return False
    return _names_relu(type(module).forward, type(module), ()) or is_liger_activation(module)


def why_none(model: nn.Module) -> str:
    leaves = {type(module).__name__ for module in model.modules() if not children(module)}
    others = sorted(name for name in leaves if any(part in name.lower() for part in ("elu", "silu", "swish", "mish")))
    activations = f" (its activations: {', '.join(others)})" if others else ""
    return (
        f"{type(model).__name__} has nothing to compress: no module was found that applies ReLU or squared ReLU "
        f"between two linear layers{activations}. BitSparse saves memory by "
        "leaving out exact zeros, and GELU, SiLU and SwiGLU produce almost none. For a ReLU anywhere else, "
        "run the forward pass under bitsparse.pack_saved(); bitsparse.estimate previews what that would save."
    )
