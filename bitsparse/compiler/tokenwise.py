"""Reads the code after the head's matmul as a function of a chunk of tokens, if it treats each token's logits alone.

It follows the logits down the graph, and copies each operation into a graph of its own, where a tensor is either
[tokens, values] or a sum over tokens. Whatever it cannot follow stays outside. That is fine for a sum or for one value
a token, which then becomes a result of the function. For anything wider it raises `Mismatch`.

Sums are followed only through linear operations, so that the chunks' results add up to the whole.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..blocks.chunked import Result
from .canonical import CASTS, RESHAPES, Form, is_last
from .compat import example, is_plain
from .operations import Call, tensors_of
from .patterns import Mismatch
from .placing import Operand

_UNTAGGED_POINTWISE = {"where", "detach", "gelu", "log_sigmoid"}
_SAME_ORDER = RESHAPES | {"alias", "squeeze", "unsqueeze", "slice"}  # if the size stays the same
_ALONG_CLASSES = {"log_softmax", "softmax", "logsumexp", "sum", "mean", "amax", "amin", "argmax", "slice", "gather"}
_NO_REDUCTION, _MEAN = 0, 1  # as ATen numbers them


class _Kind(enum.Enum):
    PER_TOKEN = enum.auto()
    CLASSES_FIRST = enum.auto()  # the same, but the user's tensor is [rows, classes, positions], for cross_entropy
    SUM = enum.auto()


class _Part(NamedTuple):
    """A chunk's part of one of the user's tensors."""

    node: fx.Node
    kind: _Kind


class _CannotFollow(Exception):
    pass


class ChunkFunction(NamedTuple):
    module: fx.GraphModule  # of a chunk's logits, then the operands
    operands: list[Operand]
    is_per_token: tuple[bool, ...]  # of each operand. The others serve every chunk whole
    outputs: list[fx.Node]  # of the user's graph
    results: tuple[Result, ...]  # one for each of those
    followed: list[fx.Node]


def read(form: Form, logits: fx.Node) -> ChunkFunction:
    """`logits` is [..., classes]."""
    reader = _Reader(form, logits)
    for node in logits.graph.nodes:
        if node > logits:
            reader.follow(node)
    return reader.finish()


class _Reader:
    def __init__(self, form: Form, logits: fx.Node) -> None:
        self._form = form
        self._tokens = example(logits).shape[:-1].numel()
        self._graph = fx.Graph()
        self._parts = {logits: _Part(self._graph.placeholder("logits"), _Kind.PER_TOKEN)}
        self._downstream = {logits}
        self._outputs: dict[fx.Node, None] = {}
        self._operands: dict[tuple[Operand, bool], fx.Node] = {}
        # For the node that is being read, by the id of each fake tensor in its run:
        self._own: dict[int, _Part] = {}
        self._outside: dict[int, fx.Node] = {}

    def follow(self, node: fx.Node) -> None:
        if self._downstream.isdisjoint(node.all_input_nodes):
            return
        sources = [source for source in node.all_input_nodes if source in self._parts]
        try:
            self._parts[node] = self._read_node(node)
        except _CannotFollow:
            for source in sources:
                if self._is_wide(example(source)) and self._parts[source].kind is not _Kind.SUM:
                    raise self._mismatch(node, source) from None
                self._outputs[source] = None
        self._downstream.add(node)

    def finish(self) -> ChunkFunction:
        parts = [self._parts[output] for output in self._outputs]
        self._graph.output(tuple(part.node for part in parts))
        module = fx.GraphModule({}, self._graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        results = [
            Result(part.kind is _Kind.SUM, example(output).dtype, example(output).requires_grad)
            for output, part in zip(self._outputs, parts, strict=True)
        ]
        operands = [operand for operand, _ in self._operands]
        is_per_token = tuple(is_per_token for _, is_per_token in self._operands)
        return ChunkFunction(module, operands, is_per_token, list(self._outputs), tuple(results), list(self._parts))

    def _mismatch(self, node: fx.Node, source: fx.Node) -> Mismatch:
        expected = "code that treats each token's logits alone"
        if node in self._form.term_of:
            return Mismatch(self._form.term_of[node], expected)
        return Mismatch(self._form.term_of[source], expected, found="a use of all the logits")

    def _read_node(self, node: fx.Node) -> _Part:
        operations = self._form.operations
        run = operations.runs.get(node)
        if run is None or node in operations.other_grad_mode or not is_plain(example(node)):
            raise _CannotFollow
        self._own = {}
        self._outside = {}
        for source, fake in run.inputs.items():
            if operations.changer_of(example(source)):
                raise _CannotFollow
            if source in self._parts:
                self._own[id(fake)] = self._parts[source]
            elif source in self._downstream:
                raise _CannotFollow
            else:
                self._outside[id(fake)] = source
        for call in run.calls:
            self._own[id(call.result)] = self._read_call(call)
        if id(run.result) not in self._own:
            raise _CannotFollow
        return self._own[id(run.result)]

    def _read_call(self, call: Call) -> _Part:
        name = call.name.removeprefix("aten.")
        kinds = {self._own[id(fake)].kind for fake in tensors_of(call.arguments) if id(fake) in self._own}
        if len(kinds) != 1 or not isinstance(call.result, Tensor):
            raise _CannotFollow
        if _Kind.SUM in kinds:
            return _Part(self._linear_in_sums(name, call), _Kind.SUM)
        if name in ("cross_entropy_loss", "nll_loss_nd"):
            return self._loss(call)
        x = call.arguments.get("self")
        if name in CASTS and id(x) in self._own and x is not None and x.device == call.result.device:
            return _Part(self._graph.call_method("to", (self._own[id(x)].node, call.result.dtype)), kinds.pop())
        if _Kind.CLASSES_FIRST in kinds:
            raise _CannotFollow
        if name == "transpose" and self._swaps_positions_and_classes(call):
            return _Part(self._own[id(x)].node, _Kind.CLASSES_FIRST)
        if name in ("sum", "mean") and not call.arguments.get("dim") and call.result.is_floating_point():
            return _Part(self._total(name, call), _Kind.SUM)
        return _Part(self._per_token(name, call), _Kind.PER_TOKEN)

    def _per_token(self, name: str, call: Call) -> fx.Node:
        result = call.result
        x: Any = call.arguments.get("self")
        if result.numel() != self._tokens and (not result.ndim or result.shape[:-1].numel() != self._tokens):
            raise _CannotFollow
        if name in _SAME_ORDER and id(x) in self._own and (x.numel(), x.dtype) == (result.numel(), result.dtype):
            return self._own[id(x)].node
        if name in _ALONG_CLASSES:
            return self._along_classes(call)
        is_pointwise = torch.Tag.pointwise in call.operator.tags or name in _UNTAGGED_POINTWISE
        if not is_pointwise or torch.Tag.nondeterministic_seeded in call.operator.tags:
            raise _CannotFollow
        return self._copy(call, lambda fake: self._broadcast_to(fake, result))

    def _along_classes(self, call: Call) -> fx.Node:
        x = call.arguments["self"]
        given = call.arguments.get("dim")
        dimensions = [given] if isinstance(given, int) else given or []
        if id(x) not in self._own or not self._is_wide(x) or len(dimensions) != 1 or not is_last(dimensions[0], x):
            raise _CannotFollow
        changes: dict[str, Any] = {"dim": 1 if isinstance(given, int) else [1]}
        if "keepdim" in call.arguments:
            changes["keepdim"] = True
        return self._copy(call, self._of_each_token, changes)

    def _swaps_positions_and_classes(self, call: Call) -> bool:
        x = call.arguments["self"]
        swapped = {call.arguments["dim0"] % x.ndim, call.arguments["dim1"] % x.ndim}
        return self._is_wide(x) and x.ndim == 3 and swapped == {1, 2}

    def _total(self, name: str, call: Call) -> fx.Node:
        x = call.arguments["self"]
        if call.result.ndim or call.result.dtype != x.dtype or x.dtype not in (torch.bfloat16, torch.float32):
            raise _CannotFollow
        total = self._graph.call_method("sum", (self._own[id(x)].node,), {"dtype": torch.float32})
        return total if name == "sum" else self._graph.call_method("div", (total, x.numel()))

    def _loss(self, call: Call) -> _Part:
        scores, targets, weights = (call.arguments[name] for name in ("self", "target", "weight"))
        part = self._own.get(id(scores))
        if part is None or part.kind is not {2: _Kind.PER_TOKEN, 3: _Kind.CLASSES_FIRST}.get(scores.ndim):
            raise _CannotFollow
        if not self._is_wide(scores) or targets.dtype != torch.int64 or scores.dtype == torch.float64:
            raise _CannotFollow
        graph = self._graph
        whole_weights = None if weights is None else graph.call_method("float", (self._whole(weights),))
        changes = {
            "self": graph.call_method("float", (part.node,)),
            "target": graph.call_method("flatten", (self._of_each_token(targets),)),
            "weight": whole_weights,
            "reduction": _NO_REDUCTION,
        }
        losses = self._copy(call, self._of_each_token, changes)
        if call.arguments["reduction"] == _NO_REDUCTION:
            column = graph.call_method("unsqueeze", (losses, 1))
            return _Part(graph.call_method("to", (column, call.result.dtype)), _Kind.PER_TOKEN)
        total = graph.call_method("sum", (losses,))
        if call.arguments["reduction"] == _MEAN:
            counted = self._whole(targets), whole_weights, call.arguments["ignore_index"]
            total = graph.call_method("div", (total, graph.call_function(_counted_weight, counted)))
        return _Part(total, _Kind.SUM)

    def _linear_in_sums(self, name: str, call: Call) -> fx.Node:
        is_sum = tuple(id(call.arguments.get(side)) in self._own for side in ("self", "other"))
        is_linear = {
            "add": all(is_sum),
            "sub": all(is_sum),
            "mul": not all(is_sum),
            "div": is_sum == (True, False) and not call.arguments.get("rounding_mode"),
            "neg": True,
            "detach": True,
        }
        if call.result.ndim or not is_linear.get(name):
            raise _CannotFollow
        return self._copy(call, lambda fake: self._own[id(fake)].node if id(fake) in self._own else self._whole(fake))

    def _copy(
        self, call: Call, node_for: Callable[[Tensor], fx.Node], changes: dict[str, Any] | None = None
    ) -> fx.Node:
        arguments = call.arguments | (changes or {})
        arguments = {name: node_for(each) if isinstance(each, Tensor) else each for name, each in arguments.items()}
        first = arguments.pop(next(iter(arguments)))
        return self._graph.call_function(call.operator, (first,), arguments)

    def _broadcast_to(self, fake: Tensor, result: Tensor) -> fx.Node:
        """An operand of a pointwise operation."""
        if not self._is_wide(result):
            return self._whole(fake) if fake.numel() == 1 else self._of_each_token(fake)
        if fake.shape[:-1] == result.shape[:-1]:
            return self._of_each_token(fake)
        if fake.shape[:-1].numel() == 1:
            return self._whole(fake)
        raise _CannotFollow

    def _of_each_token(self, fake: Tensor) -> fx.Node:
        """As [tokens, values]."""
        if id(fake) in self._own:
            return self._own[id(fake)].node
        if fake.numel() != self._tokens and fake.shape[:-1].numel() != self._tokens:
            raise _CannotFollow
        return self._operand(fake, (self._tokens, fake.numel() // self._tokens), is_per_token=True)

    def _whole(self, fake: Tensor) -> fx.Node:
        """A tensor from outside, as a scalar or a vector."""
        return self._operand(fake, (fake.numel(),) if fake.ndim else (), is_per_token=False)

    def _operand(self, fake: Tensor, shape: tuple[int, ...], is_per_token: bool) -> fx.Node:
        if id(fake) not in self._outside:
            raise _CannotFollow
        key = Operand(self._outside[id(fake)], shape, fake.dtype), is_per_token
        if key not in self._operands:
            with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
                self._operands[key] = self._graph.placeholder(f"operand_{len(self._operands)}")
        return self._operands[key]

    def _is_wide(self, tensor: Tensor) -> bool:
        return tensor.numel() > self._tokens


def _counted_weight(targets: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    """What cross-entropy's mean divides by."""
    is_counted = targets != ignore_index
    if class_weights is None:
        return is_counted.sum()
    return (class_weights[targets * is_counted] * is_counted).sum()
