"""Finds a function in the graph that torch.compile traced, operation by operation and constant by constant.

The comparison is exact. It looks past spellings that give the same bits, such as `x.square()` for `x ** 2` and `a + b`
for `b + a`, and past nothing else.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from speedrun.compat import example


class Match(NamedTuple):
    arguments: dict[str, Any]  # nodes and numbers, by the function's names for them
    outputs: list[fx.Node]
    nodes: set[fx.Node]  # those that compute the outputs from the arguments, and the outputs


def either(*forms: Any) -> Any:
    """In a function to be found: any one of these, the earliest first."""
    return forms[0].tracer.create_proxy("call_function", either, forms, {})


def _cast(x: Any, dtype: Any) -> tuple[Any, ...]:
    return "cast", x, dtype


def _square_or(name: str, x: Any, other: Any, squares: bool) -> tuple[Any, ...]:
    return ("square", x) if squares else (name, x, other)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> tuple[Any, ...]:
    return "rms_norm", input, normalized_shape, weight, eps


def _with_defaults(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    def spell(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return function, *bound.args

    return spell


# An operation's name and operands, for each way to write it. A call that fits no signature keeps its own spelling.
_SPELLINGS: list[tuple[tuple[Any, ...], Callable[..., tuple[Any, ...]]]] = [
    ((operator.add, torch.add, "add"), lambda a, b: ("add", a, b)),
    ((operator.sub, torch.sub, "sub"), lambda a, b: ("sub", a, b)),
    ((operator.mul, torch.mul, "mul"), lambda a, b: _square_or("mul", a, b, a is b)),
    ((operator.pow, torch.pow, "pow"), lambda a, b: _square_or("pow", a, b, isinstance(b, int | float) and b == 2)),
    ((torch.square, "square"), lambda x: ("square", x)),
    ((torch.rsqrt, "rsqrt"), lambda x: ("rsqrt", x)),
    ((F.relu, torch.relu, "relu"), lambda x, inplace=False: ("relu", x, inplace)),
    ((F.linear,), lambda input, weight, bias=None: ("linear", input, weight, bias)),
    ((F.rms_norm, torch.rms_norm), _rms_norm),
    ((F.embedding,), _with_defaults(F.embedding)),
    ((F.cross_entropy,), _with_defaults(F.cross_entropy)),
    (("float",), lambda x: _cast(x, torch.float32)),
    (("to",), _cast),
    (("type_as",), lambda x, other: _cast(x, _TypeOf(other))),
]
_SPELLING = {target: spell for targets, spell in _SPELLINGS for target in targets}


class _TypeOf:
    def __init__(self, node: fx.Node) -> None:
        self.node = node


def _spelled(node: fx.Node) -> tuple[Any, ...]:
    if node.op not in ("call_function", "call_method"):
        return (node,)
    try:
        return _SPELLING[node.target](*node.args, **node.kwargs)
    except (KeyError, TypeError):
        return (
            (node.op, node.target, *sorted(node.kwargs)),
            *node.args,
            *(value for _, value in sorted(node.kwargs.items())),
        )


class Pattern:
    """A function's trace. Its positional arguments are free, and `fixed` gives the others."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], **fixed: Any) -> None:
        self._function, self.fixed = function, fixed

    @functools.cached_property
    def _outputs(self) -> list[fx.Node]:
        graph = fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        names = inspect.getfullargspec(self._function).args
        outputs: Any = self._function(*(fx.Proxy(graph.placeholder(name), tracer) for name in names), **self.fixed)
        return [output.node for output in outputs]

    def ending_at(self, node: fx.Node) -> Iterator[Match]:
        """Each way in which the node is the function's first output."""
        for state in _unify(self._outputs[0], node, _State({}, ())):
            for found, constants in self._with_other_outputs(1, node.graph, state):
                if all(_same(_evaluate(wanted, found), given) for wanted, given in constants):
                    arguments = {str(own.target): given for own, given in found.items() if own.op == "placeholder"}
                    nodes = {
                        given for own, given in found.items() if own.op != "placeholder" and own.target is not either
                    }
                    yield Match(arguments, [found[output] for output in self._outputs], nodes)

    def _with_other_outputs(self, at: int, graph: fx.Graph, state: "_State") -> Iterator["_State"]:
        if at == len(self._outputs):
            yield state
            return
        output, taken = self._outputs[at], {given for given in state.found.values() if isinstance(given, fx.Node)}
        for node in graph.nodes:
            if node not in taken:
                for extended in _unify(output, node, state):
                    yield from self._with_other_outputs(at + 1, graph, extended)


class _State(NamedTuple):
    found: dict[fx.Node, Any]  # what each node of the pattern stands for
    constants: tuple[tuple[Any, Any], ...]  # sizes and the like, to be compared once all nodes are found


def _unify(wanted: Any, given: Any, state: _State) -> Iterator[_State]:
    if isinstance(wanted, fx.Node) and wanted.target is either and wanted not in state.found:
        for form in wanted.args:
            yield from _unify(form, given, state._replace(found=state.found | {wanted: given}))
    elif isinstance(wanted, fx.Node) and wanted in state.found:
        if _same(state.found[wanted], given):
            yield state
    elif isinstance(wanted, fx.Node) and wanted.op == "placeholder":
        yield state._replace(found=state.found | {wanted: given})
    elif isinstance(wanted, fx.Node) and isinstance(given, fx.Node):
        (name, *operands), (given_name, *given_operands) = _spelled(wanted), _spelled(given)
        if name == given_name:
            state = state._replace(found=state.found | {wanted: given})
            yield from _unify(operands, given_operands, state)
            if name in ("add", "mul"):
                yield from _unify(operands, given_operands[::-1], state)
    elif isinstance(wanted, list | tuple):
        if isinstance(given, list | tuple) and len(wanted) == len(given):
            if not wanted:
                yield state
                return
            for extended in _unify(wanted[0], given[0], state):
                yield from _unify(wanted[1:], given[1:], extended)
    elif isinstance(wanted, fx.Node | _TypeOf):
        if _is_constant(wanted):
            yield state._replace(constants=(*state.constants, (wanted, given)))
    elif _same(wanted, given):
        yield state


def _is_constant(wanted: Any) -> bool:
    """Whether the tracer of torch.compile would have worked this out: a size, a type, or arithmetic on numbers."""
    if not isinstance(wanted, fx.Node) or wanted.target in (getattr, "size", operator.pow):
        return True
    return wanted.target in (operator.getitem, operator.mul) and all(map(_is_constant, wanted.args))


def _evaluate(wanted: Any, found: dict[fx.Node, Any]) -> Any:
    if isinstance(wanted, _TypeOf):
        return example(found[wanted.node]).dtype
    if not isinstance(wanted, fx.Node):
        return wanted
    if wanted in found:
        return example(found[wanted])
    first, *others = (_evaluate(argument, found) for argument in wanted.args)
    return getattr(first, wanted.target)(*others) if isinstance(wanted.target, str) else wanted.target(first, *others)


def _same(wanted: Any, given: Any) -> bool:
    if isinstance(given, _TypeOf):
        given = example(given.node).dtype
    if isinstance(wanted, list | tuple) and isinstance(given, list | tuple):
        return len(wanted) == len(given) and all(map(_same, wanted, given))
    return not isinstance(wanted, Tensor) and wanted == given
