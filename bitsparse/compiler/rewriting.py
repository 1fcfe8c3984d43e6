"""Rewrites a traced graph: a stand-in goes wherever the graph computes just what that stand-in does."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..blocks import attention, chunked, embedding, head, mix, mlp
from ..blocks.options import Options
from ..reference.head import IGNORED
from . import causal, linking, qkv, segments, tokenwise
from .canonical import Form
from .compat import example
from .misses import add_misses
from .patterns import MLP, Linear, Mismatch, Recogniser
from .pieces import GATED_EMBEDDING, HEAD_IN_CHUNKS, HEAD_WITHOUT_NORM, MIX, PART_OF_AN_MLP, Pieces
from .placing import Operand, Output
from .rewriter import Operands, Rewriter
from .terms import Term

# Makes the call for an MLP alone, from `mlp.packed`'s arguments by name.
CacheMLP = Callable[[dict[str, Any]], fx.Node]


def stand_in(
    graph: fx.Graph, form: Form, options: fx.Node, inductor: bool, deterministic: causal.Deterministic
) -> Pieces:
    """With lean. The larger pieces come first, since an MLP ends in a projection and an addition."""
    rewriter = Rewriter(graph, form, options)
    if not form.operations.unknown_switch:
        rewriter.at_each_result("head", _head)
        rewriter.at_each_result(HEAD_IN_CHUNKS, functools.partial(_head_in_chunks, inductor))
        rewriter.at_each_result("MLP", _added_mlp)
        rewriter.at_each_result("MLP", _unadded_mlp)
        qkv.replace_rotated(rewriter)
        qkv.replace_normed_layers(rewriter)
        rewriter.at_each_result(GATED_EMBEDDING, _gated_embedding)
        rewriter.at_each_result("projection", _projection)
        rewriter.at_each_result(MIX, _mix)
        rewriter.at_each_result("embedding", _embedding)
        linking.link_residual_stream(graph)
        linking.share_sorted_tokens(graph, options)
    add_misses(rewriter, ["embedding", "qkv", "MLP", "head"])
    if deterministic is True or (deterministic and not form.operations.unknown_switch):
        causal.replace(rewriter, is_required=deterministic is True)
    return rewriter.pieces


def cache_mlps(graph: fx.Graph, form: Form, options: fx.Node, cache_mlp: CacheMLP) -> Pieces:
    """Without lean, only what the MLPs keep changes."""
    rewriter = Rewriter(graph, form, options)
    if not form.operations.unknown_switch:
        rewriter.at_each_result("MLP", functools.partial(_mlp_alone, cache_mlp))
    add_misses(rewriter, ["MLP"])
    return rewriter.pieces


def _loss(
    options: Options, targets: Tensor, reduction: str, ignore_index: int, dtype: torch.dtype, **arguments: Any
) -> tuple[Tensor]:
    if ignore_index != IGNORED:
        targets = targets.masked_fill(targets == ignore_index, IGNORED)
    (loss,) = head.loss(options, targets=targets, is_summed=reduction != "none", **arguments)
    if reduction == "mean":
        loss = loss / (targets != IGNORED).sum()
    return (loss.to(dtype),)


def _head(rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    reader = rewriter.reader()
    loss = reader.loss(term)
    if loss.reduction == "none" and example(node).requires_grad:
        raise Mismatch(term, "a plain sum or mean", found="cross-entropy with no reduction")
    reader.require_type(loss.layer.product.dtype)
    operands, lacks_norm = rewriter.input_of(loss.layer)
    operands |= rewriter.layer(loss.layer)
    operands |= {"targets": rewriter.editor.indices(loss.targets), "cap": loss.cap, "padding": loss.padding}
    operands |= {"reduction": loss.reduction, "ignore_index": loss.ignore_index, "dtype": term.dtype}
    output = Output(node, (term.numel,) if loss.reduction == "none" else ())
    rewriter.replace(HEAD_WITHOUT_NORM if lacks_norm else "head", _loss, [output], [loss.layer], operands, lacks_norm)
    rewriter.done.add(term)


def _head_in_chunks(inductor: bool, rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    """Any layer that widens may be a head. If it is not, some later code needs its whole result."""
    reader = rewriter.reader()
    layer = reader.linear(term)
    tokens = term.numel // layer.fan_out
    if layer.fan_out <= layer.fan_in or tokens == 1 or example(node).size(-1) != layer.fan_out:
        return
    reader.require_type(term.dtype, layer.product)
    try:
        found = tokenwise.read(rewriter.form, node)
    except Mismatch as mismatch:
        rewriter.needed_whole[term.origin.node] = mismatch
        return
    if not found.outputs:
        return
    function = functools.partial(segments.run_compiled, found.module) if inductor else found.module
    scorer = chunked.Scorer(function, found.is_per_token, found.results)

    def score_in_chunks(options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        return chunked.score(options, scorer, *tensors)

    def make_call(arguments: dict[str, Any]) -> fx.Node:
        return rewriter.graph.call_function(score_in_chunks, (rewriter.options, *arguments.values()))

    x = rewriter.editor.activation(layer.x, term.dtype, layer.fan_in, [tokens])
    operands = {"x": x, "weight": None, "bias": None} | rewriter.layer(layer)
    operands |= {f"operand_{at}": operand for at, operand in enumerate(found.operands)}
    shapes = [() if result.is_sum else (tokens, 1) for result in found.results]
    outputs = [Output(*pair) for pair in zip(found.outputs, shapes, strict=True)]
    terms = {rewriter.form.term_of[each] for each in found.followed}
    rewriter.editor.replace(outputs, [layer.product], operands, make_call)
    rewriter.editor.erase_unused(found.followed)
    rewriter.in_chunks |= terms
    rewriter.pieces.counts[HEAD_IN_CHUNKS] += 1


def _added_mlp(rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    reader = rewriter.reader()
    found, stream = reader.added(term, reader.mlp)
    _mlp(rewriter, reader, found, term, node, stream)


def _unadded_mlp(rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    reader = rewriter.reader()
    _mlp(rewriter, reader, reader.mlp(term), term, node, None)


def _mlp(rewriter: Rewriter, reader: Recogniser, found: MLP, term: Term, node: fx.Node, stream: Term | None) -> None:
    reader.require_type(term.dtype, found.up.product, found.down.product)
    operands, lacks = rewriter.input_of(found.up)
    leading = operands["x"].shape[:-1]
    if stream is not None:
        operands["stream"] = rewriter.stream(stream, term.dtype, found.down.fan_out, leading)
    elif lacks is None:
        user = next(iter(node.users), node)
        following = rewriter.form.term_of.get(user, term)
        lacks = Mismatch(following, "the addition to a residual stream of the same type")
    name = "MLP" if lacks is None else PART_OF_AN_MLP
    operands |= _mlp_operands(rewriter, found)
    output = Output(node, (*leading, found.down.fan_out))
    rewriter.replace(name, mlp.mlp, [output], [found.up, found.down], operands, lacks)
    _note_mlp(rewriter, found)


def _mlp_alone(cache_mlp: CacheMLP, rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    reader = rewriter.reader()
    found = reader.mlp(term)
    reader.require_type(term.dtype, found.up.product, found.down.product)
    x = rewriter.editor.activation(found.up.x, term.dtype, found.up.fan_in)
    operands = {"x": x} | _mlp_operands(rewriter, found)
    for name, operand in operands.items():
        if isinstance(operand, Operand):  # They are cast outside the cache, so that backward does not cast again.
            operands[name] = operand._replace(dtype=term.dtype)
    output = Output(node, (*x.shape[:-1], found.down.fan_out))
    rewriter.editor.replace([output], [found.up.product, found.down.product], operands, cache_mlp)
    rewriter.pieces.counts["MLP"] += 1
    _note_mlp(rewriter, found)


def _mlp_operands(rewriter: Rewriter, found: MLP) -> Operands:
    layers = rewriter.layer(found.up, "w_up", "b_up") | rewriter.layer(found.down, "w_down", "b_down")
    return {"squared": found.squared} | layers


def _note_mlp(rewriter: Rewriter, found: MLP) -> None:
    hidden = found.up.product
    rewriter.done.add(found.down.product)
    rewriter.pieces.device = example(hidden.origin.node).device
    rewriter.pieces.hidden_values += hidden.numel
    rewriter.pieces.hidden_bytes += hidden.numel * hidden.dtype.itemsize


def _projection(rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    reader = rewriter.reader()

    def unclaimed(branch: Term) -> Linear:
        layer = reader.linear(branch)
        if layer.product in rewriter.editor.replaced:
            raise Mismatch(branch, "a linear layer of its own")
        return layer

    layer, stream = reader.added(term, unclaimed)
    reader.require_type(term.dtype, layer.product)
    residual = rewriter.stream(stream, term.dtype, layer.fan_out)
    y = rewriter.editor.activation(layer.x, term.dtype, layer.fan_in, residual.shape[:-1])
    operands = {"y": y, "stream": residual} | rewriter.layer(layer)
    rewriter.replace("projection", attention.project, [Output(node, residual.shape)], [layer], operands)


def _mix(rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    """Only before another stand-in, since elsewhere Inductor fuses it with the code that follows."""
    if not any(user.target in linking.NORMING for user in node.users):
        return
    pairs = rewriter.reader().mix(term)
    # The tensor that was made first is the one that later layers are likely to mix in again.
    (b, y), (a, x) = sorted(pairs, key=lambda pair: rewriter.editor.source(pair[1]))
    *leading, width = example(node).shape
    operands = {name: rewriter.stream(tensor, term.dtype, width, leading) for name, tensor in (("x", x), ("y", y))}
    operands |= {"a": rewriter.editor.parameter(a), "b": rewriter.editor.parameter(b)}
    rewriter.replace(MIX, mix.mix, [Output(node, (*leading, width))], [], operands)


def _embedding(rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    reader = rewriter.reader()
    found = reader.embedding(term)
    reader.require_type(term.dtype, found.table)
    width = found.norm.width
    tokens = rewriter.editor.indices(found.tokens)
    table = rewriter.editor.parameter(found.table, found.table.numel // width, width)
    operands = {"tokens": tokens, "table": table} | rewriter.norm(found.norm)
    rewriter.replace("embedding", embedding.embed, [Output(node, (*tokens.shape, width))], [], operands)
    rewriter.done.add(found.norm.x)


def _gated_embedding(rewriter: Rewriter, term: Term, node: fx.Node) -> None:
    reader = rewriter.reader()
    found, x = reader.added(term, reader.gated_embedding)
    table, tokens, width = found.lookup.operands
    reader.require_type(term.dtype, table)
    editor = rewriter.editor
    operands = {
        "x": editor.activation(x, term.dtype, width, [tokens.numel]),
        "tokens": editor.indices(tokens),
        "table": editor.parameter(table, table.numel // width, width),
        "gates": editor.activation(found.gates, term.dtype, found.gates.numel // tokens.numel, [tokens.numel]),
    }
    rewriter.replace(GATED_EMBEDDING, embedding.add_gated, [Output(node, (tokens.numel, width))], [], operands)
    rewriter.done.add(found.lookup)
