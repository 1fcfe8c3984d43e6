"""Puts one call in the place of a recognised piece, if the graph around the piece allows that."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .canonical import CASTS, VIEWS, Form
from .compat import example
from .operations import Call, storages_of
from .patterns import Mismatch
from .terms import Term

# Methods that read only the type or the shape of their argument, and those that take the type or the shape itself.
_TYPED_LIKE = {"type_as", "to"}
_SHAPED_LIKE = {"view_as": "view", "reshape_as": "reshape", "expand_as": "expand"}

_MATMULS = {"linear", "matmul", "mm", "addmm"}
_RESHAPES = {"reshape", "flatten", "unflatten", "contiguous", "clone"}
_FOR_ANY_STRIDES = {*VIEWS, *_RESHAPES, *CASTS, *_MATMULS, "scaled_dot_product_attention"}


class Operand(NamedTuple):
    """A node of the graph, and what a stand-in wants it reshaped and cast to."""

    node: fx.Node
    shape: tuple[int, ...]
    dtype: torch.dtype


class Output(NamedTuple):
    """A node of the graph, and the shape of the stand-in's result that takes its place."""

    node: fx.Node
    shape: tuple[int, ...]
    is_transposed: bool = False  # the node has the result's dimensions 1 and 2 the other way round


class Editor:
    def __init__(self, graph: fx.Graph, form: Form) -> None:
        self._graph = graph
        self._form = form
        self._erased: set[fx.Node] = set()
        self.replaced: set[Term] = set()  # the matmuls that stand-ins have taken over
        for node in form.operations.runs:
            self._spell_out(node)

    def _spell_out(self, node: fx.Node) -> None:
        """Turns `a.type_as(b)` into `a.to(dtype)`, and likewise for shapes, so that b does not count as used."""
        if len(node.args) != 2:
            return
        tensor, like = map(example, node.args)
        if not isinstance(like, Tensor) or self._form.operations.changer_of(like):
            return
        if node.target in _TYPED_LIKE and tensor.device == like.device:
            node.target = "to"
            node.update_arg(1, like.dtype)
        elif node.target in _SHAPED_LIKE:
            node.target = _SHAPED_LIKE[str(node.target)]
            node.update_arg(1, tuple(like.shape))

    def holders(self, term: Term) -> list[fx.Node]:
        return [node for node in self._form.holders.get(term, ()) if node not in self._erased]

    def results(self) -> list[tuple[Term, fx.Node]]:
        """Each term with the first node that holds it in its own type, from the end of the graph."""
        pairs = [(term, node) for node in reversed(self._graph.nodes) if (term := self._form.term_of.get(node))]
        return [(term, node) for term, node in pairs if self.result(term) == node]

    def result(self, term: Term) -> fx.Node | None:
        return next((node for node in self.holders(term) if example(node).dtype == term.dtype), None)

    def activation(self, term: Term, dtype: torch.dtype, width: int, leading: Sequence[int] | None = None) -> Operand:
        """By default it keeps the leading dimensions that it has in the user's code."""
        if term.dtype not in (dtype, torch.bfloat16):
            raise Mismatch(term, f"one in {_spelled(dtype)}", found=f"a tensor in {_spelled(term.dtype)}")
        nodes = self._sources(term)
        node = next((node for node in nodes if example(node).shape[1:][-1:] == (width,)), nodes[0])
        if leading is None:
            shape = example(node).shape
            leading = shape[:-1] if shape[1:][-1:] == (width,) else [term.numel // width]
        return Operand(node, (*leading, width), dtype)

    def source(self, term: Term) -> fx.Node:
        """The first node that holds the term."""
        return self._sources(term)[0]

    def parameter(self, term: Term, *shape: int) -> Operand:
        node = self.source(term)
        if not example(node).is_contiguous() or term.dtype not in (torch.bfloat16, torch.float32):
            raise Mismatch(term, "a contiguous one in bf16 or fp32", found="a parameter of another layout or type")
        return Operand(node, shape, term.dtype)

    def indices(self, term: Term) -> Operand:
        node = self.source(term)
        return Operand(node, tuple(example(node).shape), term.dtype)

    def require_inside(self, node: fx.Node) -> None:
        returned = storages_of([example(each) for each in self._graph.output_node().all_input_nodes])
        if example(node).untyped_storage() in set(returned):
            found = "a tensor that the model returns or keeps"
            raise Mismatch(self._form.term_of[node], "one that stays inside", found)

    def _sources(self, term: Term) -> list[fx.Node]:
        nodes = self.holders(term)
        if not nodes and term.kind == "round":  # Autocast rounds inside a node.
            return self._sources(term.operands[0])
        if not nodes or term.kind == "changed":
            raise Mismatch(term, "a tensor of its own", found="a transposed or broadcast tensor")
        return nodes

    def replace(
        self,
        outputs: Sequence[Output],
        matmuls: Sequence[Term],
        operands: dict[str, Any],
        make_call: Callable[[dict[str, Any]], fx.Node],
    ) -> None:
        """The call's results take the outputs' place. Nodes that other code uses stay."""
        nodes = [output.node for output in outputs]
        inputs = {operand.node for operand in operands.values() if isinstance(operand, Operand)}
        place = self._place(nodes, inputs)
        for matmul in matmuls:
            if matmul in self.replaced or self._is_used_elsewhere(matmul.origin.node, set(nodes), inputs):
                raise Mismatch(matmul, "one that it alone reads", found="a matmul whose result other code uses")
        for output in outputs:
            if output.is_transposed or not example(output.node).is_contiguous():
                self._allow_other_strides(output.node)
        self.replaced.update(matmuls)

        with self._graph.inserting_before(place):
            prepared: dict[Operand, fx.Node] = {}
            for operand in operands.values():
                if isinstance(operand, Operand) and operand not in prepared:
                    prepared[operand] = self._converted(*operand)
            call = make_call({name: prepared.get(value, value) for name, value in operands.items()})
            for index, output in enumerate(outputs):
                self._hand_over(output.node, self._result(call, index, output))
        self.erase_unused(nodes)

    def _result(self, call: fx.Node, index: int, output: Output) -> fx.Node:
        wanted = example(output.node)
        tensor = _converted_example(wanted, output.shape, wanted.dtype)
        result = self._graph.call_function(operator.getitem, (call, index))
        if output.is_transposed:
            result.meta["example_value"] = tensor
            result = self._graph.call_method("transpose", (result, 1, 2))
            tensor = tensor.transpose(1, 2)
        result.meta["example_value"] = tensor
        return self._converted(result, tuple(wanted.shape), wanted.dtype)

    def _allow_other_strides(self, start: fx.Node) -> None:
        """Strides pass from tensor to tensor as far as the next matmul, and nothing on the way may notice them."""
        waiting = list(start.users)
        seen: set[fx.Node] = set()
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            run = self._form.operations.runs.get(node)
            is_changed = self._form.operations.changer_of(example(node))
            if run is None or is_changed or not all(_ignores_strides(node, call) for call in run.calls):
                raise Mismatch(self._form.term_of[start], "a contiguous one", found="a result of another layout")
            if node.target == "view":
                node.target = "reshape"
            if not any(call.name.removeprefix("aten.") in _MATMULS for call in run.calls):
                waiting.extend(node.users)

    def _place(self, outputs: Sequence[fx.Node], inputs: set[fx.Node]) -> fx.Node:
        """The node before which the call goes: the first output, unless an input comes later."""
        place = max(min(outputs), max(inputs).next)
        for output in outputs:
            term = self._form.term_of[output]
            tensor = example(output)
            if any(example(node).device != tensor.device for node in inputs):
                raise Mismatch(term, "tensors on one device", found="a tensor on another device")
            if any(user < place for user in output.users) or place in self._form.operations.other_grad_mode:
                raise Mismatch(term, "all inputs before any result", found="an early use of a result")
        return place

    def _is_used_elsewhere(self, start: fx.Node, outputs: set[fx.Node], inputs: set[fx.Node]) -> bool:
        """Whether the node would still have to run once the outputs are replaced."""
        waiting = [start]
        seen = set(outputs)
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            if node in inputs or node not in self._form.operations.runs:
                return True
            seen.add(node)
            waiting.extend(node.users)
        return False

    def _converted(self, node: fx.Node, shape: tuple[int, ...], dtype: torch.dtype) -> fx.Node:
        tensor = example(node)
        if tensor.shape != shape:
            node = self._graph.call_method("reshape", (node, shape))
            node.meta["example_value"] = _converted_example(tensor, shape, tensor.dtype)
        if tensor.dtype != dtype:
            node = self._graph.call_method("to", (node, dtype))
            node.meta["example_value"] = _converted_example(tensor, shape, dtype)
        return node

    def _hand_over(self, output: fx.Node, result: fx.Node) -> None:
        output.replace_all_uses_with(result)
        result.meta = dict(output.meta)
        term = self._form.term_of[result] = self._form.term_of[output]
        holders = self._form.holders[term]
        holders[holders.index(output)] = result

    def erase_unused(self, nodes: Sequence[fx.Node]) -> None:
        """These nodes, and the pure ones that only they used."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node not in self._erased and not node.users and node in self._form.operations.runs:
                waiting.extend(node.all_input_nodes)
                self._erased.add(node)
                self._graph.erase_node(node)


def _ignores_strides(node: fx.Node, call: Call) -> bool:
    """Whether the call gives the same numbers for any strides. A `view` does once it is written as a `reshape`."""
    name = call.name.removeprefix("aten.")
    if name == "view":
        return node.target in ("view", "reshape") and call.result.dtype == call.arguments["self"].dtype
    return name in _FOR_ANY_STRIDES or (call.name.startswith("aten.") and torch.Tag.pointwise in call.operator.tags)


def _converted_example(fake: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return fake.reshape(shape).to(dtype)


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
