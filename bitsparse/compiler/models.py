"""The compiled model: the user's own, under a class whose calls go to a runner.

It shares the original's `__dict__`, so parameters, buffers, hooks, modes and attributes are the same objects under the
same names. The original stays plain PyTorch.
"""

import functools
from dataclasses import asdict
from typing import Any, SupportsIndex, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn

from . import compat
from .causal import Deterministic
from .runner import AttentionCache, Choices, FFNCache, Runner

Model = TypeVar("Model", bound=nn.Module)

_runners: "WeakKeyDictionary[nn.Module, Runner]" = WeakKeyDictionary()
_classes: dict[type[nn.Module], type[nn.Module]] = {}


def compile(
    model: Model,
    *,
    ffn_cache: FFNCache = "bitsparse",
    lean: bool = True,
    attention_cache: AttentionCache = "keep",
    fp8: bool = False,
    replay: bool = True,
    arena_density: float = 0.25,
    sign_packing: bool = False,
    inductor: bool = True,
    deterministic: Deterministic = "auto",
) -> Model:
    """Use this where you would use `torch.compile(model)`. The first call with each shape traces the model.

    ffn_cache: what ReLU and squared-ReLU MLPs keep of their hidden tensor: its nonzero values, all of it, or nothing.
    lean: let kernels that keep less stand in for the pieces of the model that they provably compute.
    attention_cache: keep q, k and v, or with lean recompute them.
    fp8: with lean, run the MLPs' and the head's matmuls in FP8. This changes the results.
    replay: run passes with gradients as CUDA graphs, so that the host does not set the pace.
    arena_density: the arena's size, as a share of the MLPs' dense hidden tensors. What finds no room is recomputed.
    sign_packing: store the nonzero values in 15 bits.
    inductor: compile the code that no kernel stands in for. Otherwise it runs as plain PyTorch.
    deterministic: with lean, give causal attention a backward that repeats to the bit, as all the kernels do. With
        "auto" it gets one where that costs no time: on a Hopper GPU, in rows of up to 4,096 tokens.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"bitsparse.compile takes an nn.Module, not a {type(model).__name__}")
    choices = Choices(
        ffn_cache, lean, attention_cache, fp8, replay, arena_density, sign_packing, inductor, deterministic
    )
    plain = plain_model(compat.uncompiled(model))
    compiled = _alias(plain, _compiled_class(type(plain)))
    _runners[compiled] = Runner(plain, choices)
    return cast(Model, compiled)


def compile_in_place(model: nn.Module, choices: Choices) -> Runner:
    plain = _alias(model, type(plain_model(model)))
    model.__class__ = _compiled_class(type(plain))
    _runners[model] = Runner(plain, choices)
    return _runners[model]


def plain_model(model: nn.Module) -> nn.Module:
    return _runners[model].model if model in _runners else model


def find_runner(model: nn.Module) -> Runner | None:
    """Of a compiled model, or of the newest one that was made from this model."""
    if model in _runners:
        return _runners[model]
    return next((runner for runner in reversed(list(_runners.values())) if runner.model is model), None)


def runner_of(model: nn.Module) -> Runner:
    if runner := find_runner(model):
        return runner
    raise ValueError(f"this {type(model).__name__} is not compiled: call model = bitsparse.compile(model) first")


def _alias(model: nn.Module, kind: type[nn.Module]) -> nn.Module:
    alias = object.__new__(kind)
    object.__setattr__(alias, "__dict__", model.__dict__)
    return alias


def _compiled_class(kind: type[nn.Module]) -> type[nn.Module]:
    if kind not in _classes:
        _classes[kind] = _subclass(kind)
    return _classes[kind]


def _subclass(kind: type[nn.Module]) -> type[nn.Module]:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self not in _runners:  # as a replica of nn.DataParallel's is not
            return kind.__call__(self, *args, **kwargs)
        return _runners[self].call_model(*args, **kwargs)

    def reduce(self: nn.Module, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A copy or a pickle is the plain model, compiled again with the same choices."""
        runner = _runners[self]
        return functools.partial(compile, **asdict(runner.choices)), (runner.model,)

    members = {"__call__": call, "__reduce_ex__": reduce, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), members)
