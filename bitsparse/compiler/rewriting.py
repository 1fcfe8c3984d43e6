"""Rewrites a traced graph: a stand-in goes wherever the graph computes just what that stand-in does."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..blocks import attention, chunked, embedding, head, mlp
from ..blocks.options import Options
from ..reference.lean import IGNORED
from . import rotary, segments, tokenwise
from .canonical import Form
from .compat import example
from .linking import link_residual_stream
from .patterns import MAX_WIDTH, MLP, Linear, Mismatch, Norm, Recogniser
from .pieces import HEAD_IN_CHUNKS, PART_OF_AN_MLP, PART_OF_QKV, Miss, Pieces, location
from .placing import Editor, Operand, Output
from .terms import Term, unrounded

# Makes the call for an MLP alone, from `mlp.packed`'s arguments by name.
CacheMLP = Callable[[dict[str, Any]], fx.Node]


class _Layer(NamedTuple):
    linear: Linear
    result: fx.Node


class _Heads(NamedTuple):
    """q, k or v."""

    linear: Linear
    result: fx.Node
    heads_first: bool = False


def stand_in(graph: fx.Graph, form: Form, options: fx.Node, inductor: bool) -> Pieces:
    """With lean. The larger pieces come first, since an MLP ends in a projection and an addition."""
    rewriter = _Rewriter(graph, form, options)
    if not form.operations.unknown_switch:
        rewriter.at_each_result("head", rewriter.head)
        rewriter.at_each_result(HEAD_IN_CHUNKS, functools.partial(rewriter.head_in_chunks, inductor))
        rewriter.at_each_result("MLP", rewriter.added_mlp)
        rewriter.at_each_result("MLP", rewriter.mlp)
        rewriter.all_qkv()
        rewriter.all_normed_layers()
        rewriter.at_each_result("projection", rewriter.projection)
        rewriter.at_each_result("embedding", rewriter.embedding)
        link_residual_stream(graph)
    return rewriter.finish(["embedding", "qkv", "MLP", "head"])


def cache_mlps(graph: fx.Graph, form: Form, options: fx.Node, cache_mlp: CacheMLP) -> Pieces:
    """Without lean, only what the MLPs keep changes."""
    rewriter = _Rewriter(graph, form, options)
    if not form.operations.unknown_switch:
        rewriter.at_each_result("MLP", lambda term, node: rewriter.mlp_alone(term, node, cache_mlp))
    return rewriter.finish(["MLP"])


def _looks_like(term: Term, layer_sizes: set[tuple[int, ...]]) -> str | None:
    """The piece that a user would take this term to be a part of. The sizes are each linear layer's fan in and out."""
    if term.kind == "linear":
        x, _, hidden, width = term.operands
        has_up_layer = width < hidden and layer_sizes & {(width, hidden), (width, 2 * hidden)}  # twice, for a gate
        return "MLP" if has_up_layer or x.kind == "relu" else None
    return {"cross_entropy": "head", "attention": "qkv", "embedding": "embedding"}.get(term.kind)


def _loss(
    options: Options, targets: Tensor, is_mean: bool, ignore_index: int, dtype: torch.dtype, **arguments: Any
) -> tuple[Tensor]:
    if ignore_index != IGNORED:
        targets = targets.masked_fill(targets == ignore_index, IGNORED)
    (total,) = head.loss(options, targets=targets, **arguments)
    if is_mean:
        total = total / (targets != IGNORED).sum()
    return (total.to(dtype),)


class _Rewriter:
    """A method for a piece takes the term and the node of its result, and replaces the piece or raises Mismatch."""

    def __init__(self, graph: fx.Graph, form: Form, options: fx.Node) -> None:
        self._graph = graph
        self._form = form
        self._options = options
        self._editor = Editor(graph, form)
        self._pieces = Pieces()
        self._done: set[Term] = set()  # those that `_looks_like` goes by, in the pieces that were replaced
        self._in_chunks: set[Term] = set()
        self._needed_whole: dict[fx.Node, Mismatch] = {}  # why each layer's result cannot be made in chunks
        self._reasons: dict[tuple[str, Term], Mismatch] = {}  # why each term is not the result of each piece

    def at_each_result(self, piece: str, replace: Callable[[Term, fx.Node], None]) -> None:
        for term, node in self._editor.results():
            if node is self._editor.result(term) and node in self._form.operations.runs:
                try:
                    replace(term, node)
                except Mismatch as mismatch:
                    self._reasons[piece, term] = mismatch

    def head(self, term: Term, node: fx.Node) -> None:
        reader = self._reader()
        loss = reader.loss(term)
        operands = self._normed_input(reader, loss.layer, loss.layer.product.dtype)
        operands |= self._layer(loss.layer, "weight", "bias")
        operands |= {"targets": self._editor.indices(loss.targets), "softcap": loss.softcap, "dtype": term.dtype}
        operands |= {"is_mean": loss.is_mean, "ignore_index": loss.ignore_index}
        self._require_type(reader, loss.layer.product.dtype)
        self._replace("head", _loss, [Output(node, ())], [loss.layer], operands)
        self._done.add(term)

    def head_in_chunks(self, inductor: bool, term: Term, node: fx.Node) -> None:
        """Any layer that widens may be a head. If it is not, some later code needs its whole result."""
        reader = self._reader()
        layer = reader.linear(term)
        tokens = term.numel // layer.fan_out
        if layer.fan_out <= layer.fan_in or tokens == 1 or example(node).size(-1) != layer.fan_out:
            return
        self._require_type(reader, term.dtype, layer.product)
        try:
            found = tokenwise.read(self._form, node)
        except Mismatch as mismatch:
            self._needed_whole[term.origin.node] = mismatch
            return
        if not found.outputs:
            return
        function = functools.partial(segments.run_compiled, found.module) if inductor else found.module
        scorer = chunked.Scorer(function, found.is_per_token, found.results)

        def score_in_chunks(options: Options, *tensors: Any) -> tuple[Tensor, ...]:
            return chunked.score(options, scorer, *tensors)

        def make_call(arguments: dict[str, Any]) -> fx.Node:
            return self._graph.call_function(score_in_chunks, (self._options, *arguments.values()))

        x = self._editor.activation(layer.x, term.dtype, layer.fan_in, [tokens])
        operands = {"x": x, "weight": None, "bias": None} | self._layer(layer, "weight", "bias")
        operands |= {f"operand_{at}": operand for at, operand in enumerate(found.operands)}
        shapes = [() if result.is_sum else (tokens, 1) for result in found.results]
        outputs = [Output(*pair) for pair in zip(found.outputs, shapes, strict=True)]
        terms = {self._form.term_of[each] for each in found.followed}
        self._editor.replace(outputs, [layer.product], operands, make_call)
        self._editor.erase_unused(found.followed)
        self._in_chunks |= terms
        self._pieces.counts[HEAD_IN_CHUNKS] += 1

    def added_mlp(self, term: Term, node: fx.Node) -> None:
        reader = self._reader()
        found, stream = reader.added(term, reader.mlp)
        self._mlp(reader, found, term, node, stream)

    def mlp(self, term: Term, node: fx.Node) -> None:
        reader = self._reader()
        self._mlp(reader, reader.mlp(term), term, node, None)

    def _mlp(self, reader: Recogniser, found: MLP, term: Term, node: fx.Node, stream: Term | None) -> None:
        self._require_type(reader, term.dtype, found.up.product, found.down.product)
        lacks: Mismatch | None = None
        try:
            norm_reader = self._reader()
            operands = self._normed_input(norm_reader, found.up, term.dtype)
            self._require_type(norm_reader, term.dtype)
        except Mismatch as mismatch:
            lacks = mismatch
            operands = {"x": self._editor.activation(found.up.x, term.dtype, found.up.fan_in)}
        leading = operands["x"].shape[:-1]
        if stream is not None:
            operands["stream"] = self._stream(stream, term.dtype, found.down, leading)
        elif lacks is None:
            user = next(iter(node.users), node)
            following = self._form.term_of.get(user, term)
            lacks = Mismatch(following, "the addition to a residual stream of the same type")
        name = "MLP" if lacks is None else PART_OF_AN_MLP
        operands |= self._mlp_operands(found)
        output = Output(node, (*leading, found.down.fan_out))
        self._replace(name, mlp.mlp, [output], [found.up, found.down], operands)
        self._note_mlp(found)
        if lacks:
            self._miss(name, lacks)

    def mlp_alone(self, term: Term, node: fx.Node, cache_mlp: CacheMLP) -> None:
        reader = self._reader()
        found = reader.mlp(term)
        self._require_type(reader, term.dtype, found.up.product, found.down.product)
        x = self._editor.activation(found.up.x, term.dtype, found.up.fan_in)
        operands = {"x": x} | self._mlp_operands(found)
        for name, operand in operands.items():
            if isinstance(operand, Operand):  # They are cast outside the cache, so that backward does not cast again.
                operands[name] = operand._replace(dtype=term.dtype)
        output = Output(node, (*x.shape[:-1], found.down.fan_out))
        self._editor.replace([output], [found.up.product, found.down.product], operands, cache_mlp)
        self._pieces.counts["MLP"] += 1
        self._note_mlp(found)

    def all_qkv(self) -> None:
        """q and k are any two rotated layers of one input, or the first two thirds of one layer."""
        by_input: defaultdict[Term, list[tuple[rotary.Rotated, fx.Node]]] = defaultdict(list)
        for term, node in self._editor.results():
            try:
                reader = self._reader()
                found = rotary.rotated(reader, term)
                self._require_type(reader, term.dtype, found.layer.product)
                by_input[found.layer.x].insert(0, (found, node))
                self._reasons["qkv", term] = Mismatch(term, "q, k and v of one input and size", "another arrangement")
            except Mismatch as mismatch:
                self._reasons["qkv", term] = mismatch
        layers = self._layers_by_input()
        for x, candidates in by_input.items():
            candidates.sort(key=lambda candidate: candidate[0].part)
            for (q, q_node), (k, k_node) in itertools.combinations(candidates, 2):
                terms = self._form.term_of[q_node], self._form.term_of[k_node]
                if v := self._v_beside(q, k, layers[x]):
                    heads = [_Heads(q.layer, q_node, q.heads_first), _Heads(k.layer, k_node, k.heads_first), v]
                    try:
                        self._qkv(q.rotation, heads)
                        self._done.update(terms)
                    except Mismatch as mismatch:
                        self._reasons["qkv", terms[0]] = mismatch

    def _layers_by_input(self) -> defaultdict[Term, list[_Layer]]:
        """The linear layers that no stand-in has taken, in the graph's order."""
        layers: dict[Term, _Layer] = {}
        for term, node in self._editor.results():  # From the end, so a layer is met with its bias first.
            with suppress(Mismatch):
                reader = self._reader()
                linear = reader.linear(term)
                self._require_type(reader, term.dtype, linear.product)
                layers.setdefault(linear.product, _Layer(linear, node))
        by_input: defaultdict[Term, list[_Layer]] = defaultdict(list)
        for product, layer in reversed(layers.items()):
            if product not in self._editor.replaced:
                by_input[layer.linear.x].append(layer)
        return by_input

    def _v_beside(self, q: rotary.Rotated, k: rotary.Rotated, layers: list[_Layer]) -> _Heads | None:
        """The last third of a merged layer, or else any third layer of the same size."""
        taken = self._editor.replaced
        if q.rotation != k.rotation or q.layer.product in taken or k.layer.product in taken:
            return None
        if q.is_merged and q.layer == k.layer and (q.part, k.part) == (0, 1):
            last_third = rotary.Heads.in_layer(q.layer_result, q.layer, q.rotation.shape, part=2)
            for heads_first in (False, True):
                if node := self._editor.result(last_third.read(self._form.terms, q.rotation.shape, heads_first)):
                    return _Heads(q.layer, node, heads_first)
        if q.is_merged or k.is_merged or q.layer == k.layer:
            return None
        free = [layer for layer in layers if layer.linear.product not in taken]
        others = [layer for layer in free if layer.linear not in (q.layer, k.layer)]
        return next((_Heads(*layer) for layer in others if layer.linear.fan_out == q.layer.fan_out), None)

    def _qkv(self, rotation: rotary.Rotation, heads: list[_Heads]) -> None:
        nodes = [each.result for each in heads]
        for node in nodes:  # The call's results share one buffer.
            self._editor.require_inside(node)
        layers = list(dict.fromkeys(each.linear for each in heads))
        operands = self._normed_layers(layers, leading=rotation.shape[:2])
        frequencies = self._editor.parameter(rotation.angular_freq, rotation.angular_freq.numel)
        if example(frequencies.node).requires_grad:
            raise Mismatch(self._form.term_of[nodes[0]], "a fixed one", found="a rotary with trained frequencies")
        operands |= {"angular_freq": frequencies._replace(dtype=torch.float32), "head_eps": rotation.head_eps}
        outputs = [Output(each.result, tuple(rotation.shape), each.heads_first) for each in heads]
        self._replace("qkv", attention.qkv, outputs, layers, operands)

    def all_normed_layers(self) -> None:
        """Whatever has three parts is taken for q, k and v: three layers of one norm, or fewer that are sliced."""
        views = [term for term in self._form.holders if term.kind == "view"]
        slices = Counter(view.operands[0] for view in views if view.numel < view.operands[0].numel)
        for found in self._layers_by_input().values():
            if sum(max(1, slices[self._form.term_of[layer.result]]) for layer in found) < 3:
                continue
            with suppress(Mismatch):
                layers = [layer.linear for layer in found]
                operands = self._normed_layers(layers)
                leading = operands["x"].shape[:-1]
                outputs = [Output(layer.result, (*leading, layer.linear.fan_out)) for layer in found]
                self._replace(PART_OF_QKV, attention.normed_layers, outputs, layers, operands)

    def _normed_layers(self, layers: list[Linear], leading: Sequence[int] | None = None) -> dict[str, Any]:
        reader = self._reader()
        dtype = layers[0].product.dtype
        operands = self._normed_input(reader, layers[0], dtype, leading) | {"count": len(layers)}
        self._require_type(reader, dtype, *(layer.product for layer in layers))
        for at, layer in enumerate(layers):
            if layer.fan_in != layers[0].fan_in:
                raise Mismatch(layer.product, "layers of one input", found="a reshape")
            operands |= self._layer(layer, f"weight_{at}", f"bias_{at}")
        return operands

    def projection(self, term: Term, node: fx.Node) -> None:
        reader = self._reader()

        def unclaimed(branch: Term) -> Linear:
            layer = reader.linear(branch)
            if layer.product in self._editor.replaced:
                raise Mismatch(branch, "a linear layer of its own")
            return layer

        layer, stream = reader.added(term, unclaimed)
        self._require_type(reader, term.dtype, layer.product)
        residual = self._stream(stream, term.dtype, layer, None)
        y = self._editor.activation(layer.x, term.dtype, layer.fan_in, residual.shape[:-1])
        operands = {"y": y, "stream": residual} | self._layer(layer, "weight", "bias")
        self._replace("projection", attention.project, [Output(node, residual.shape)], [layer], operands)

    def embedding(self, term: Term, node: fx.Node) -> None:
        reader = self._reader()
        found = reader.embedding(term)
        self._require_type(reader, term.dtype, found.table)
        width = found.norm.width
        tokens = self._editor.indices(found.tokens)
        table = self._editor.parameter(found.table, found.table.numel // width, width)
        operands = {"tokens": tokens, "table": table} | self._norm(found.norm)
        self._replace("embedding", embedding.embed, [Output(node, (*tokens.shape, width))], [], operands)
        self._done.add(found.norm.x)

    def finish(self, wanted: list[str]) -> Pieces:
        """Adds a miss wherever the graph has what looks like one of these pieces, still as written."""
        if switch := self._form.operations.unknown_switch:
            reason = f"{location(switch)}: the kernels cannot run under {switch.name}"
            self._pieces.misses += [Miss(piece, reason) for piece in wanted]
            return self._pieces
        terms = list(self._form.terms.all.values())
        layer_sizes = {term.operands[2:] for term in terms if term.kind == "linear"}
        for term in terms:
            if (piece := _looks_like(term, layer_sizes)) in wanted and (mismatch := self._why_not(piece, term)):
                self._miss(HEAD_IN_CHUNKS if term in self._in_chunks else piece, mismatch)
        return self._pieces

    def _why_not(self, piece: str, term: Term) -> Mismatch | None:
        if term in self._done:
            return None
        if piece == "qkv":
            return self._why_not_qkv(term.operands[0])
        if piece == "head" and term not in self._in_chunks:  # Whole logits cost more than a lost kernel.
            for node in self._since_matmuls(term.origin.node):
                if node in self._needed_whole:
                    return self._needed_whole[node]
        if piece == "embedding":
            alone = Mismatch(term, "an embedding and its norm", found="an embedding alone")
            return None if self._pieces.counts[piece] else alone
        result = self._form.term_of.get(term.origin.node, term) if piece == "MLP" else term  # with the bias
        return self._reasons.get((piece, result)) or Mismatch(term, f"the end of its {piece}")

    def _why_not_qkv(self, q: Term) -> Mismatch | None:
        """Code between the kernel and attention, such as a scale, is no miss."""
        if q in self._done:
            return None
        if any(self._form.term_of.get(node) in self._done for node in self._since_matmuls(q.origin.node)):
            return None
        while unrounded(q).kind == "scale":
            q = unrounded(q).operands[0]
        return self._reasons.get(("qkv", q)) or Mismatch(q, "the end of its qkv")

    def _since_matmuls(self, last: fx.Node) -> list[fx.Node]:
        """This node and those that lead to it, back to the nearest linear layers and stand-ins."""
        matmuls = {term.origin.node for term in self._form.terms.all.values() if term.kind == "linear"}
        nodes = [last]
        for node in nodes:
            if node in self._form.operations.runs and node not in matmuls:
                nodes += [source for source in node.all_input_nodes if source not in nodes]
        return nodes

    def _reader(self) -> Recogniser:
        return Recogniser(self._form.terms)

    def _miss(self, piece: str, mismatch: Mismatch) -> None:
        self._pieces.misses.append(Miss(piece, f"{location(mismatch.term.origin.node)}: {mismatch}"))

    def _require_type(self, reader: Recogniser, dtype: torch.dtype, *terms: Term) -> None:
        """A piece runs in one type. In bf16 a kernel may keep more precision, but in fp32 a rounding is mathematics."""
        differing = [term for term in terms if term.dtype != dtype]
        if dtype != torch.bfloat16:
            differing += reader.roundings
        if differing:
            raise Mismatch(differing[0], "one type throughout", found="a change of type")

    def _norm(self, norm: Norm) -> dict[str, Any]:
        gains = {"gains": self._editor.parameter(norm.gains, norm.width)} if norm.gains else {}
        return {"eps": norm.eps} | gains

    def _normed_input(
        self, reader: Recogniser, layer: Linear, dtype: torch.dtype, leading: Sequence[int] | None = None
    ) -> dict[str, Any]:
        norm = reader.norm_before(layer)
        return {"x": self._editor.activation(norm.x, dtype, norm.width, leading)} | self._norm(norm)

    def _layer(self, layer: Linear, weight_name: str, bias_name: str) -> dict[str, Any]:
        operands = {weight_name: self._editor.parameter(layer.weight, layer.fan_out, layer.fan_in)}
        if layer.bias:
            operands[bias_name] = self._editor.parameter(layer.bias, layer.fan_out)
        return operands

    def _mlp_operands(self, found: MLP) -> dict[str, Any]:
        layers = self._layer(found.up, "w_up", "b_up") | self._layer(found.down, "w_down", "b_down")
        return {"squared": found.squared} | layers

    def _stream(self, stream: Term, dtype: torch.dtype, layer: Linear, leading: Sequence[int] | None) -> Operand:
        if layer.fan_out > MAX_WIDTH:
            raise Mismatch(layer.product, f"at most {MAX_WIDTH}", found=f"a width of {layer.fan_out}")
        return self._editor.activation(stream, dtype, layer.fan_out, leading)

    def _note_mlp(self, found: MLP) -> None:
        hidden = found.up.product
        self._done.add(found.down.product)
        self._pieces.device = example(hidden.origin.node).device
        self._pieces.hidden_values += hidden.numel
        self._pieces.hidden_bytes += hidden.numel * hidden.dtype.itemsize

    def _replace(
        self,
        piece: str,
        function: Callable[..., Any],
        outputs: list[Output],
        layers: list[Linear],
        operands: dict[str, Any],
    ) -> None:
        def make_call(arguments: dict[str, Any]) -> fx.Node:
            return self._graph.call_function(function, (self._options,), arguments)

        matmuls = [layer.product for layer in layers]
        self._editor.replace(outputs, matmuls, operands, make_call)
        self._pieces.counts[piece] += 1
