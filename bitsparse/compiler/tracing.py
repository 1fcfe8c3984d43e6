"""Has torch.compile's tracer read a function of a model, and guard the Python values that it depends on.

The function is traced as one graph if it can be, and otherwise in parts. The two are kept apart because the tracer
never again tries a function in which it once met a break. A model must get its kernels back when the cause is gone.
"""

import functools
import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from . import compat, programs, replay
from .classes import Watch
from .programs import Plan, Program

Function = Callable[..., Any]  # of a model, then its inputs

# Code that is traced this often within this many passes, for one shape, reads a Python value that keeps changing.
_RECOMPILATIONS = 3
_RECENT_PASSES = 512
_SHAPES = {True: 64, False: 8}  # that are traced, with gradients and without. Generating text makes one for each token.
_FIRST_WAIT = 64  # passes, before a function that was not traced as one graph is tried again
_NOT_TRACED = "no trace holds"


class Trace(NamedTuple):
    program: Program
    obstacle: str  # why it cannot be replayed, or nothing


RunTrace = Callable[[Trace, tuple[Any, ...]], Any]
Say = Callable[[str], None]


@dataclass
class _Refusal:
    """Why a function is traced in parts, and until when."""

    reason: str
    hooks: list[int]
    wait: int
    next_attempt: int


class _Call(NamedTuple):
    tracing: "Tracing"
    objects: list[object]  # that the traced code is handed
    run: RunTrace
    say: Say


_call: ContextVar[_Call] = ContextVar("call")


def _scope_of(kind: type[nn.Module]) -> dict[str, Any]:
    """The globals of the model's own code."""
    scope = getattr(inspect.unwrap(kind.forward), "__globals__", {})
    return globals() if scope.get("__name__", "torch").partition(".")[0] == "torch" else scope


def _is_importable(scope: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(scope["__name__"]), "__dict__", None) is scope


def _entry(function: Function, scope: dict[str, Any]) -> FunctionType:
    """Calls the function while it is traced, and otherwise does nothing.

    The tracer finds the globals of any other scope than its entry's by importing the module's name. For a file that was
    loaded from a path, that fails or finds another module. So the entry lives in the model's scope, and uses no global.
    """
    is_compiling = torch.compiler.is_compiling
    not_traced = _NOT_TRACED

    def whole(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(model, *args, **kwargs) if is_compiling() else not_traced

    own_code = whole.__code__.replace()  # The tracer keeps its traces on the code object.
    return FunctionType(own_code, scope, closure=whole.__closure__)


class _Traces:
    """Those of one function, which all models of one class and plan share."""

    def __init__(self, plan: Plan, kind: type[nn.Module], function: Function) -> None:
        scope = _scope_of(kind)
        whole = _entry(function, scope)
        self._plan = plan
        self._whole_code = whole.__code__
        self._watches: defaultdict[CodeType, Watch] = defaultdict(Watch)
        self.run_if_traced = compat.without_tracing(whole)
        self.run_whole = compat.traced_whole(whole, self._backend)
        is_traceable = function is kind.__call__ or _is_importable(scope)  # A call's first traced part is `forward`.
        self.run_in_parts = torch.compile(function, backend=self._backend, dynamic=False) if is_traceable else function

    def forget_stale(self) -> None:
        for code in [code for code, watch in self._watches.items() if watch.has_changed()]:
            compat.forget_traces(code)
            del self._watches[code]

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        call = _call.get()
        code = compat.traced_code()
        self._watches[code].add(call.objects, [code, *compat.inlined_code()])
        if code is self._whole_code:
            obstacle = replay.obstacle(module)
        else:
            obstacle = "the model is not traced as one graph"
            call.tracing.note_part(code, inputs, call.say)
        trace = Trace(programs.build(self._plan, module), obstacle)
        return lambda *inputs: _call.get().run(trace, inputs)


@functools.cache
def _traces_of(plan: Plan, kind: type[nn.Module], function: Function) -> _Traces:
    return _Traces(plan, kind, function)


class Tracing:
    """One model's use of the traces of one function."""

    def __init__(self, plan: Plan, model: nn.Module, function: Function) -> None:
        kind: type = type(model)
        self._traces = _traces_of(plan, kind, function)
        self._model = model
        self._function = function
        self._passes = 0
        self._traced_in: defaultdict[Hashable, set[int]] = defaultdict(set)  # the passes in which each thing was traced
        self._shapes: dict[bool, set[Hashable]] = {True: set(), False: set()}
        self._refusals: dict[bool, _Refusal] = {}  # like the shapes, with gradients and without
        self._recompiling: list[CodeType] = []
        self.why_not_whole = ""  # in the last pass

    def __call__(self, run: RunTrace, say: Say, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._passes += 1
        self.why_not_whole = ""
        if compat.in_dispatch_mode():  # The tracer would skip every function that it met, now and for good.
            self.why_not_whole = "it runs under a dispatch mode, such as a FLOP counter"
            return self._function(self._model, *args, **kwargs)
        self._traces.forget_stale()
        before = _call.set(_Call(self, [self._function, self._model, args, kwargs], run, say))
        try:
            result = self._traces.run_if_traced(self._model, *args, **kwargs)
            return self._trace(args, kwargs) if result is _NOT_TRACED else result
        finally:
            _call.reset(before)
            while self._recompiling:  # not during the trace, whose end would undo it
                compat.stop_tracing(self._recompiling.pop())

    def note_part(self, code: CodeType, inputs: list[Any], say: Say) -> None:
        data = [each for each in inputs if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
        if self._keeps_recompiling(code, self._kind_of([each for each in data if each.ndim > 1])):
            self._recompiling.append(code)
            say(
                f"{code.co_qualname} reads a Python value that keeps changing, so it now runs as Python, with kernels "
                "only in what it calls. Keep that value in a buffer to get the speed back."
            )

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = self._kind_of((args, kwargs))
        shapes = self._shapes[torch.is_grad_enabled()]
        if kind not in shapes and len(shapes) >= _SHAPES[torch.is_grad_enabled()]:
            self.why_not_whole = f"the model has met more than {len(shapes)} shapes, and further ones are not traced"
            return self._function(self._model, *args, **kwargs)
        shapes.add(kind)
        with compat.tracer_settings():
            result = self._trace_whole(kind, args, kwargs)
            return self._traces.run_in_parts(self._model, *args, **kwargs) if result is _NOT_TRACED else result

    def _trace_whole(self, kind: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooks = [hook for module in self._model.modules() for hook in compat.forward_hooks(module)]
        refusal = self._refusals.get(torch.is_grad_enabled())
        if refusal and refusal.hooks == hooks and self._passes < refusal.next_attempt:
            self.why_not_whole = refusal.reason
            return _NOT_TRACED
        if self._keeps_recompiling(None, kind):
            self.why_not_whole = "it reads a Python value that keeps changing"
        else:
            try:
                return self._traces.run_whole(self._model, *args, **kwargs)
            except compat.tracer_refusals() as error:
                self.why_not_whole = compat.explain_refusal(error)
        wait = 4 * refusal.wait if refusal else _FIRST_WAIT
        self._refusals[torch.is_grad_enabled()] = _Refusal(self.why_not_whole, hooks, wait, self._passes + wait)
        return _NOT_TRACED

    def _kind_of(self, inputs: Any) -> Hashable:
        """What may differ between two calls without any Python value having changed."""
        tensors = [leaf for leaf in compat.leaves(inputs) if isinstance(leaf, Tensor)]
        layouts = Counter((tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in tensors)
        return frozenset(layouts.items()), compat.global_modes(), self._model.training

    def _keeps_recompiling(self, code: CodeType | None, kind: Hashable) -> bool:
        passes = self._traced_in[code, kind]
        recent = {earlier for earlier in passes if 0 < self._passes - earlier < _RECENT_PASSES}
        passes.add(self._passes)
        return len(recent) >= _RECOMPILATIONS
