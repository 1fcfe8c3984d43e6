"""Proves what a `forward` computes.

Names prove nothing: BitNet's gated block has the same ones as Nemotron's plain block. So the function is run on a
symbol, with stand-ins for `self` and for its globals that offer nothing but the steps of a plain block. A proof belongs
to the function's code, not to a class or a module, so it lapses by itself when someone replaces a forward.

Compiled code calls these functions while it is traced, and guards on the forward that it passed.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional as F

from .. import compat

RELUS = F.relu, F.relu_, torch.relu, torch.relu_
_FUNCTIONS = *RELUS, torch.clamp, torch.clamp_min, torch.square, torch.pow, F.linear

Flags = tuple[tuple[str, bool | str | None], ...]
TENSOR = "tensor"  # the value of a flag that stands for a parameter


@compat.constant_when_compiled
def steps_of(forward: Any, children: tuple[str, ...], flags: Flags) -> tuple[str, ...] | None:
    """What `forward` does to its one argument, step by step, or None if it does anything else.

    A step is "relu", "clamp" (at 0), "square", ".name" for the call of a child, or "linear" and its operands, as in
    "linear, cast weight, bias". `flags` are the attributes that it may branch on, with their present values.
    """
    return _trace(forward, forward.__code__, children, flags) if isinstance(forward, types.FunctionType) else None


@compat.constant_when_compiled
def origin(forward: Any) -> str:
    """Where a function was written. Unlike `__qualname__`, a wrapper cannot copy this."""
    if not isinstance(forward, types.FunctionType):
        return ""
    return f"{forward.__globals__.get('__name__')}.{forward.__code__.co_qualname}"


@compat.constant_when_compiled
def names_in(forward: Any) -> tuple[str, ...]:
    """The attributes and globals that a function mentions."""
    return forward.__code__.co_names if isinstance(forward, types.FunctionType) else ()


@compat.constant_when_compiled
def input_name(forward: Any) -> str:
    return forward.__code__.co_varnames[1]


@functools.lru_cache(maxsize=1024)
def _trace(forward: Any, code: types.CodeType, children: tuple[str, ...], flags: Flags) -> tuple[str, ...] | None:
    # An exception table means `try` or `with`, which could hide that a stand-in refused something.
    if forward.__closure__ or code.co_argcount != 2 or code.co_kwonlyargcount or code.co_exceptiontable:
        return None
    offered = {name: _offer(forward.__globals__.get(name)) for name in code.co_names}
    scope = {name: value for name, value in offered.items() if value is not None}
    scope["__builtins__"] = {}
    before, log = dict(scope), list[str]()
    try:
        result = types.FunctionType(code, scope)(_StandIn(children, flags), _Symbol(log))
        plain = isinstance(result, _Symbol) and result.position == len(log) and scope == before
    except Exception:  # It wanted more than the stand-ins offer.
        return None
    return tuple(log) if plain else None


def _offer(value: Any) -> Any:
    """What the traced code gets for a global or for an attribute of torch, if anything."""
    if any(value is module for module in (torch, nn, F)):
        return _Namespace(value)
    return value if any(value is function for function in _FUNCTIONS) else None


class _Opaque:
    """Refuses every use that a subclass does not allow."""

    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError

    __bool__ = __eq__ = __setattr__ = _refuse


class _Namespace(_Opaque):
    def __init__(self, module: types.ModuleType) -> None:
        vars(self)["_module"] = module

    def __getattr__(self, name: str) -> Any:
        offered = _offer(vars(self._module).get(name))
        return self._refuse() if offered is None else offered


class _Symbol(_Opaque):
    """Stands for a tensor. Only the newest symbol can be operated on, so a gate or a residual ends the trace."""

    log: list[str]
    position: int
    dtype: _Opaque

    def __init__(self, log: list[str]) -> None:
        vars(self).update(log=log, position=len(log), dtype=_Opaque())

    def then(self, step: str, allowed: bool = True) -> "_Symbol":
        if not allowed or self.position != len(self.log):
            self._refuse()
        self.log.append(step)
        return _Symbol(self.log)

    def relu(self, inplace: bool = False) -> "_Symbol":
        return self.then("relu")

    def clamp(self, min: object = None, max: object = None) -> "_Symbol":
        return self.then("clamp", isinstance(min, int | float) and min == 0 and max is None)

    def square(self) -> "_Symbol":
        return self.then("square")

    def pow(self, exponent: object) -> "_Symbol":
        return self.then("square", isinstance(exponent, int | float) and exponent == 2)

    def linear(self, weight: "_Parameter", bias: "_Parameter | None" = None) -> "_Symbol":
        operands = [weight.as_operand("weight", self)] + ([] if bias is None else [bias.as_operand("bias", self)])
        return self.then(", ".join(["linear", *operands]))

    def __mul__(self, other: object) -> "_Symbol":
        return self.then("square", other is self)

    relu_ = relu
    clamp_min = clamp
    __pow__ = pow

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return getattr(args[0], func.__name__)(*args[1:], **(kwargs or {}))


class _Parameter(_Opaque):
    """Stands for a layer's weight or bias, which can be cast to the type of a symbol."""

    name: str
    cast_to: _Opaque | None

    def __init__(self, name: str, cast_to: _Opaque | None = None) -> None:
        vars(self).update(name=name, cast_to=cast_to)

    def to(self, dtype: _Opaque) -> "_Parameter":
        return _Parameter(self.name, dtype.dtype if isinstance(dtype, _Symbol) else dtype)

    def type_as(self, other: _Symbol) -> "_Parameter":
        return self.to(other.dtype)

    type = to

    def as_operand(self, name: str, x: _Symbol) -> str:
        if self.name != name or not (self.cast_to is None or self.cast_to is x.dtype):
            self._refuse()
        return name if self.cast_to is None else f"cast {name}"

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class _Child(_Opaque):
    name: str

    def __init__(self, name: str) -> None:
        vars(self)["name"] = name

    def __call__(self, x: _Symbol) -> _Symbol:
        return x.then(f".{self.name}")


class _StandIn(_Opaque):
    """Stands for `self`: its children can be called, and its flags read."""

    def __init__(self, children: tuple[str, ...], flags: Flags) -> None:
        vars(self).update({name: _Parameter(name) if value == TENSOR else value for name, value in flags})
        vars(self).update({name: _Child(name) for name in children})
