"""Runs a model's forward pass: traced, with stand-ins, compiled and replayed, as far as the settings ask."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from speedrun import compat, compiler, lean, ranks, replay

# Code that is traced in three passes this close together depends on a Python value that keeps changing.
_RESTLESS_PASSES = 512
# Passes are replayed below this many rows of the recipe, or as much work. From 48 on, the host keeps up on the whole,
# and an eager pass lets ranks sum gradients during backward. But it still holds up the short kernels of a lean forward.
_REPLAY_ROWS, _REPLAY_ROWS_LEAN_ON_ONE_RANK = 48, 80

# The settings of a run without lean, which rules out the switches that need it.
WITHOUT_LEAN: dict[str, Any] = {"lean": False, "attention_cache": "keep", "fp8": False}

_active: ContextVar["Runner"] = ContextVar("runner")


class Runner:
    """One model's share of the machinery. Traces belong to the code, so a second model of the same kind reuses them."""

    def __init__(self, settings: Any) -> None:
        cache = () if settings.lean else (settings.ffn_cache, settings.sign_packing)
        self.plan = compiler.Plan(settings.lean, settings.compile, *cache)
        recomputes = settings.attention_cache == "recompute"
        self.options = lean.Options(settings.ffn_cache, None, settings.sign_packing, recomputes, add_to_grad=True)
        self.options.fp8 = lean.FP8() if settings.fp8 else None
        rows = _REPLAY_ROWS_LEAN_ON_ONE_RANK if settings.lean and ranks.count() == 1 else _REPLAY_ROWS
        self.replay_below = rows * 1024 * 768**2 // settings.model_dim**2 if settings.replay else 0  # tokens
        self.pieces: Counter[str] = Counter()  # those that the last pass ran on stand-ins
        self._notes: dict[str, bool] = {}
        self.replay = replay.Replay(self.options)
        self._passes, self._wants_replay, self._forward = 0, False, None
        self._restless: list[CodeType] = []
        self._traced_in: defaultdict[Any, set[int]] = defaultdict(set)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"replay": replay.Replay(self.options), "_forward": None, "_traced_in": defaultdict(set)}

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        wants_replay = tokens is not None and tokens.is_cuda and tokens.numel() < self.replay_below
        if torch.compiler.is_compiling() or (self.plan[:3] == (False, False, "dense") and not wants_replay):
            return nn.Module.__call__(model, *args, **kwargs)
        if not self._passes:  # for each model, since a sweep restores the limits that it found
            compat.configure_tracer()
        self._passes, self._forward, self.pieces = self._passes + 1, type(model).forward.__code__, Counter()  # type: ignore[assignment]
        self._wants_replay = wants_replay and torch.is_grad_enabled() and model.training
        self.options.arena, before = model.arena, _active.set(self)
        try:
            return _traced_call(self.plan)(model, *args, **kwargs)
        finally:
            self.options.arena = None  # the model alone keeps it alive
            _active.reset(before)
            while self._restless:  # not during the trace, whose end would undo it
                compat.stop_tracing(self._restless.pop())

    @property
    def compiles_all(self) -> bool:
        return self.plan.compile and not self.plan.lean

    def without_recompiling(self) -> AbstractContextManager[Any]:
        """A model that is compiled whole runs eagerly in here. A lean one is quick to trace, and needs its head."""
        return nullcontext() if self.plan.lean else torch.compiler.set_stance("force_eager")

    def news(self) -> list[str]:
        """The notes for the log that have not been asked for yet."""
        fresh = [text for text, told in self._notes.items() if not told]
        self._notes = dict.fromkeys(self._notes, True)
        return fresh

    def _note(self, text: str) -> None:
        self._notes.setdefault(text, False)

    def _on_trace(self, code: CodeType, inputs: list[Any]) -> None:
        data = [each for each in inputs if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
        shapes = frozenset((each.shape, each.dtype, each.requires_grad) for each in data if each.ndim > 1)
        passes = self._traced_in[code, shapes, torch.is_grad_enabled()]
        passes.add(self._passes)
        if sum(self._passes - each < _RESTLESS_PASSES for each in passes) >= 3:
            self._restless.append(code)
            self._note(
                f"{code.co_qualname} reads a Python value that keeps changing, so it now runs as Python, with kernels "
                "only in what it calls. Keep that value in a buffer to get the speed back."
            )

    def _run(self, program: compiler.Program, code: CodeType, obstacle: str, inputs: tuple[Any, ...]) -> Any:
        self.pieces.update(program.pieces)
        obstacle = obstacle or ("" if code is self._forward else "the model is not traced as one graph")
        if self._wants_replay and obstacle:
            self._note(f"passes are not replayed, because {obstacle}")
            self._wants_replay = False
        return self.replay(program, inputs, self._note) if self._wants_replay else program(self.options, *inputs)


@functools.cache
def _traced_call(plan: compiler.Plan) -> Callable[..., Any]:
    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        code, obstacle = compat.traced_code(), replay.obstacle(module)
        _active.get()._on_trace(code, inputs)
        program = compiler.build(plan, module, inputs)
        return lambda *inputs: _active.get()._run(program, code, obstacle, inputs)

    return torch.compile(nn.Module.__call__, backend=backend, dynamic=False)
