"""What the rewriting of every piece shares: the graph's editor, the operands of a stand-in, and what has been found."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .canonical import Form
from .patterns import MAX_WIDTH, Linear, Mismatch, Norm, Recogniser
from .pieces import Miss, Pieces, location
from .placing import Editor, Operand, Output
from .terms import Term

Operands = dict[str, Any]  # a stand-in's arguments by name: `Operand`s and constants


class Rewriter:
    def __init__(self, graph: fx.Graph, form: Form, options: fx.Node) -> None:
        self.graph = graph
        self.form = form
        self.options = options
        self.editor = Editor(graph, form)
        self.pieces = Pieces()
        # The rest is for `misses`.
        self.done: set[Term] = set()  # the terms that it goes by, in the pieces that were replaced
        self.in_chunks: set[Term] = set()
        self.needed_whole: dict[fx.Node, Mismatch] = {}  # why each layer's result cannot be made in chunks
        self.reasons: dict[tuple[str, Term], Mismatch] = {}  # why each term is not the result of each piece

    def at_each_result(self, piece: str, replace: Callable[["Rewriter", Term, fx.Node], None]) -> None:
        """`replace` takes a term and its node, and replaces the piece that ends there or raises Mismatch."""
        for term, node in self.editor.results():
            if node is self.editor.result(term) and node in self.form.operations.runs:
                try:
                    replace(self, term, node)
                except Mismatch as mismatch:
                    self.reasons[piece, term] = mismatch

    def reader(self) -> Recogniser:
        return Recogniser(self.form.terms)

    def miss(self, piece: str, mismatch: Mismatch) -> None:
        self.pieces.misses.append(Miss(piece, f"{location(mismatch.term.origin.node)}: {mismatch}"))

    def norm(self, norm: Norm) -> Operands:
        gains = {"gains": self.editor.parameter(norm.gains, norm.width)} if norm.gains else {}
        return {"eps": norm.eps} | gains

    def normed_input(self, layer: Linear, leading: Sequence[int] | None = None) -> Operands:
        """The input of the norm before the layer, with that norm's epsilon and gains."""
        reader = self.reader()
        dtype = layer.product.dtype
        norm = reader.norm_before(layer)
        x = self.editor.activation(norm.x, dtype, norm.width, leading)
        reader.require_type(dtype)
        return {"x": x} | self.norm(norm)

    def input_of(self, layer: Linear, leading: Sequence[int] | None = None) -> tuple[Operands, Mismatch | None]:
        """The same, or else the layer's own input and the reason why the norm cannot be taken along."""
        try:
            return self.normed_input(layer, leading), None
        except Mismatch as mismatch:
            return {"x": self.editor.activation(layer.x, layer.product.dtype, layer.fan_in, leading)}, mismatch

    def layer(self, layer: Linear, weight_name: str = "weight", bias_name: str = "bias") -> Operands:
        operands = {weight_name: self.editor.parameter(layer.weight, layer.fan_out, layer.fan_in)}
        if layer.bias:
            operands[bias_name] = self.editor.parameter(layer.bias, layer.fan_out)
        return operands

    def stream(self, stream: Term, dtype: torch.dtype, width: int, leading: Sequence[int] | None = None) -> Operand:
        if width > MAX_WIDTH:
            raise Mismatch(stream, f"at most {MAX_WIDTH}", found=f"a width of {width}")
        return self.editor.activation(stream, dtype, width, leading)

    def replace(
        self,
        piece: str,
        function: Callable[..., Any],
        outputs: list[Output],
        layers: list[Linear],
        operands: Operands,
        lacks: Mismatch | None = None,
    ) -> None:
        """`lacks` is why the stand-in takes only a part of its piece, if it does."""

        def make_call(arguments: dict[str, Any]) -> fx.Node:
            return self.graph.call_function(function, (self.options,), arguments)

        self.editor.replace(outputs, [layer.product for layer in layers], operands, make_call)
        self.pieces.counts[piece] += 1
        if lacks:
            self.miss(piece, lacks)
