"""Finds the ReLU feed-forward blocks of a model, and proves which of them are plain.

Names prove nothing: BitNet's gated block has the same ones as Nemotron's plain block. So a forward is run once on a
symbol, with a stand-in for `self`, and is plain only if all it does is linear, ReLU, perhaps a square, linear.
Whatever cannot be proved plain keeps its own forward, which is always safe.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional as F

from ..compat import children

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_)
_RELU_NAMES = {"relu", "relu_", "ReLU"}
# Besides its own children, these are the only names a traced forward may mention. That rules out flags, counters,
# autocast regions and anything else that a single trace would miss.
_TRACEABLE_NAMES = {"torch", "nn", "functional", "F", "relu", "relu_", "square", "pow"}
_ACTIVATIONS: dict[tuple[str, ...], Literal["relu", "relu2"]] = {("relu",): "relu", ("relu", "square"): "relu2"}


@dataclass(frozen=True)
class Chain:
    """Children of a block, by name, that together compute down(activation(up(x)))."""

    up: str
    down: str
    activation: Literal["relu", "relu2"]
    between: tuple[tuple[str, type], ...]  # the activation's modules, with the classes that were traced


@dataclass(frozen=True)
class Block:
    widths: frozenset[int]  # last dimensions that a hidden tensor may have
    children: tuple[str, ...]
    steps: tuple[Chain | str, ...]  # the whole forward as chains and other children; empty unless proved
    argument: str  # what the forward calls its input


def find_blocks(model: nn.Module) -> dict[str, tuple[nn.Module, Block]]:
    """Every module of `model` that applies a ReLU between two matrices. Raises ValueError if there is none."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule):
            continue
        widths = _hidden_widths(module)
        if widths and _uses_relu(module):
            found[name] = module, _describe(module, widths)
    if not found:
        raise ValueError(_why_not(model))
    return found


def _describe(module: nn.Module, widths: frozenset[int]) -> Block:
    names = tuple(children(module))
    if type(module).forward is nn.Sequential.forward:
        return Block(widths, names, _sequential_steps(module), "input")
    chain = _chain(module, _trace(module) or ())
    if chain is None:
        return Block(widths, names, (), "")
    return Block(widths, names, (chain,), type(module).forward.__code__.co_varnames[1])


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """The children, seen through containers that have no forward."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _members(child)
        else:
            yield child


def _features(module: nn.Module | None) -> tuple[int, int] | None:
    """Inputs and outputs of a linear layer of any make: plain, LoRA, quantised, or transformers' Conv1D."""
    for names in ("in_features", "out_features"), ("nx", "nf"):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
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
        _forward_names_relu(module)
        or any(value is relu for value in vars(module).values() for relu in _RELUS)
        or any(_is_relu_module(member) for member in _members(module))
    )


def _forward_names_relu(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and bool(_RELU_NAMES.intersection(code.co_names).difference(children(module)))


def _is_relu_module(module: nn.Module | None) -> bool:
    return module is not None and not children(module) and not list(module.parameters()) and _forward_names_relu(module)


def _why_not(model: nn.Module) -> str:
    leaves = {type(module).__name__ for module in model.modules() if not children(module)}
    others = sorted(name for name in leaves if any(part in name.lower() for part in ("elu", "silu", "swish", "mish")))
    return (
        f"{type(model).__name__} has nothing to compress: none of its modules applies ReLU or squared ReLU between two "
        f"linear layers{' (its activations: ' + ', '.join(others) + ')' if others else ''}. BitSparse saves memory by "
        "leaving out exact zeros, and GELU, SiLU and SwiGLU produce almost none. For a ReLU anywhere else, "
        "run the forward pass under bitsparse.pack_saved()."
    )


def _sequential_steps(module: nn.Module) -> tuple[Chain | str, ...]:
    """Groups the layers into chains. Empty if a ReLU is left over, because hooks can pack that one too."""
    names = list(children(module))
    steps: list[Chain | str] = []
    while names:
        chain = _chain(module, tuple("." + name for name in names[:3]))
        if chain is None and _is_relu_module(children(module)[names[0]]):
            return ()
        steps.append(chain or names[0])
        del names[: 3 if chain else 1]
    return tuple(steps) if any(isinstance(step, Chain) for step in steps) else ()


def _chain(module: nn.Module, operations: tuple[str, ...]) -> Chain | None:
    """The chain that these operations form, if they form one. A call of a child is written ".name"."""
    if len(operations) < 3:
        return None
    up, *middle, down = operations
    if not all(end[0] == "." and _features(children(module)[end[1:]]) for end in (up, down)):
        return None
    functions: list[str] = []
    between = []
    for operation in middle:
        if operation[0] != ".":
            functions.append(operation)
            continue
        child = children(module)[operation[1:]]
        inner = ("relu",) if type(child) is nn.ReLU else _trace(child)
        if not inner:
            return None
        functions += inner
        between.append((operation[1:], type(child)))
    activation = _ACTIVATIONS.get(tuple(functions))
    return Chain(up[1:], down[1:], activation, tuple(between)) if activation else None


def _trace(module: nn.Module | None) -> tuple[str, ...] | None:
    """What the forward does to its one argument, step by step, or None if it does anything else."""
    if module is None:
        return None
    forward = type(module).forward
    if not inspect.isfunction(forward) or forward.__closure__ or len(inspect.signature(forward).parameters) != 2:
        return None
    code = forward.__code__
    if code.co_argcount != 2 or not set(code.co_names) <= _TRACEABLE_NAMES.union(children(module)):
        return None
    log: list[str] = []
    try:
        result = forward(_StandIn(module), _Symbol(log))  # type: ignore[arg-type]
    except Exception:  # It wanted more of a tensor or of its module than the stand-ins offer.
        return None
    return tuple(log) if isinstance(result, _Symbol) and result.position == len(log) else None


class _Symbol:
    """Stands for a tensor. Only the newest symbol can be operated on, so a gate or a residual ends the trace."""

    def __init__(self, log: list[str]) -> None:
        self.log = log
        self.position = len(log)

    def then(self, operation: str, allowed: bool = True) -> "_Symbol":
        if not allowed or self.position != len(self.log):
            raise NotImplementedError
        self.log.append(operation)
        return _Symbol(self.log)

    def relu(self, inplace: bool = False) -> "_Symbol":
        return self.then("relu")

    def square(self) -> "_Symbol":
        return self.then("square")

    def pow(self, exponent: object) -> "_Symbol":
        return self.then("square", isinstance(exponent, int | float) and exponent == 2)

    def __mul__(self, other: object) -> "_Symbol":
        return self.then("square", other is self)

    def __bool__(self) -> bool:
        raise NotImplementedError

    relu_ = relu
    __pow__ = pow

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (*_RELUS, torch.square, torch.pow):
            return NotImplemented
        return getattr(args[0], func.__name__)(*args[1:], **(kwargs or {}))


class _StandIn:
    """Stands for `self`: its children can be called, and nothing else can be read or written."""

    __slots__ = ("_module",)

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[[_Symbol], _Symbol]:
        if children(self._module).get(name) is None:
            raise AttributeError(name)
        return lambda symbol: symbol.then("." + name)
