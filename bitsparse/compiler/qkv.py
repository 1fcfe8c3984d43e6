"""Finds q, k and v among a graph's linear layers, and puts one stand-in in their place."""

import itertools
from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import fx

from ..blocks import attention
from ..reference.rotary import Heads
from . import rotary
from .compat import example
from .patterns import Linear, Mismatch
from .pieces import PART_OF_QKV, QKV_WITHOUT_NORM
from .placing import Output
from .rewriter import Operands, Rewriter
from .rotary import Rotated, Rotation
from .terms import Layout, Term, unrounded


class _Layer(NamedTuple):
    linear: Linear
    result: fx.Node
    heads_first: bool = False


class _Candidate(NamedTuple):
    """For q or k."""

    rotated: Rotated
    term: Term
    result: fx.Node


def replace_rotated(rewriter: Rewriter) -> None:
    """q and k are any two rotated layers of one input, or the first two parts of one layer."""
    by_input: defaultdict[Term, list[_Candidate]] = defaultdict(list)
    for term, node in reversed(rewriter.editor.results()):
        try:
            reader = rewriter.reader()
            found = rotary.rotated(reader, term)
            reader.require_type(term.dtype, found.layer.product)
            by_input[found.layer.x].append(_Candidate(found, term, node))
            rewriter.reasons["qkv", term] = Mismatch(term, "q, k and v of one input", "another arrangement")
        except Mismatch as mismatch:
            rewriter.reasons["qkv", term] = mismatch
    layers = _layers_by_input(rewriter)
    for x, candidates in by_input.items():
        candidates.sort(key=_precedence)
        for q, k in itertools.combinations(candidates, 2):
            if v := _v_beside(rewriter, q.rotated, k.rotated, layers[x]):
                try:
                    _replace(rewriter, q, k, v)
                    rewriter.done.update([q.term, k.term])
                except Mismatch as mismatch:
                    rewriter.reasons["qkv", q.term] = mismatch


def _precedence(candidate: _Candidate) -> tuple[int, int, bool]:
    """q comes before k in a merged layer, and has at least its heads. A scale is taken along if it can be."""
    found = candidate.rotated
    return found.first_output, -found.shape.heads, found.factor == 1


def _layers_by_input(rewriter: Rewriter) -> defaultdict[Term, list[_Layer]]:
    """The linear layers that no stand-in has taken, in the graph's order."""
    layers: dict[Term, _Layer] = {}
    for term, node in rewriter.editor.results():  # From the end, so a layer is met with its bias first.
        with suppress(Mismatch):
            reader = rewriter.reader()
            linear = reader.linear(term)
            reader.require_type(term.dtype, linear.product)
            layers.setdefault(linear.product, _Layer(linear, node))
    by_input: defaultdict[Term, list[_Layer]] = defaultdict(list)
    for product, layer in reversed(layers.items()):
        if product not in rewriter.editor.replaced:
            by_input[layer.linear.x].append(layer)
    return by_input


def _v_beside(rewriter: Rewriter, q: Rotated, k: Rotated, layers: list[_Layer]) -> _Layer | None:
    """The last part of a merged layer, or else any third layer of k's size."""
    taken = rewriter.editor.replaced
    if q.rotation != k.rotation or q.layer.product in taken or k.layer.product in taken:
        return None
    v_start = q.shape.channels + k.shape.channels
    are_in_order = (q.first_output, k.first_output) == (0, q.shape.channels)
    if q.layer == k.layer and are_in_order and q.layer.fan_out == v_start + k.shape.channels:
        last_part = rotary.Heads.in_layer(q.layer_result, q.layer, k.shape, v_start)
        for heads_first in (False, True):
            if node := rewriter.editor.result(last_part.read(rewriter.form.terms, k.shape, heads_first)):
                return _Layer(q.layer, node, heads_first)
    if q.is_merged or k.is_merged or q.layer == k.layer:
        return None
    free = [layer for layer in layers if layer.linear.product not in taken]
    others = [layer for layer in free if layer.linear not in (q.layer, k.layer)]
    return next((layer for layer in others if layer.linear.fan_out == k.layer.fan_out), None)


def _replace(rewriter: Rewriter, q: _Candidate, k: _Candidate, v: _Layer) -> None:
    rotation = q.rotated.rotation
    outputs = [
        Output(q.result, tuple(q.rotated.shape), q.rotated.heads_first),
        Output(k.result, tuple(k.rotated.shape), k.rotated.heads_first),
        Output(v.result, tuple(k.rotated.shape), v.heads_first),
    ]
    for output in outputs:  # The call's results share one buffer.
        rewriter.editor.require_inside(output.node)
    layers = list(dict.fromkeys([q.rotated.layer, k.rotated.layer, v.linear]))
    operands, lacks_norm = rewriter.input_of(layers[0], leading=q.rotated.shape[:2])
    operands |= _parameters(rewriter, layers) | _turning(rewriter, rotation, q.term)
    operands["heads"] = Heads(
        width=rotation.width,
        queries=q.rotated.shape.heads,
        keys=k.rotated.shape.heads,
        positions=rotation.seq_len,
        eps=rotation.head_eps,
        norm_is_first=rotation.norm_is_first,
        q_factor=q.rotated.factor,
        k_factor=k.rotated.factor,
    )
    if lacks_norm:
        rewriter.replace(QKV_WITHOUT_NORM, attention.qkv, outputs, layers, operands, lacks_norm)
        return
    for channels, output in _slices_of_input(rewriter, layers[0]):
        with suppress(Mismatch):
            return rewriter.replace("qkv", attention.qkv, [*outputs, output], layers, operands | {"channels": channels})
    rewriter.replace("qkv", attention.qkv, outputs, layers, operands)


def _slices_of_input(rewriter: Rewriter, layer: Linear) -> list[tuple[tuple[int, int], Output]]:
    """A gate often reads a few channels of the normed input, which would have the whole norm run a second time."""
    tokens = layer.x.numel // layer.fan_in
    found = []
    for term in list(rewriter.form.holders):
        view = unrounded(term)
        if view.kind != "view" or view.operands[0] is not unrounded(layer.x) or term.dtype != layer.product.dtype:
            continue
        layout = view.operands[1]
        count = term.numel // tokens
        node = rewriter.editor.result(term)
        if node and layout == Layout.of([tokens, count], [layer.fan_in, 1], layout.offset):
            found.append(((layout.offset, layout.offset + count), Output(node, (tokens, count))))
    return found


def _turning(rewriter: Rewriter, rotation: Rotation, q: Term) -> Operands:
    operands: Operands = {"direction": rotation.direction}
    if isinstance(rotation.turning, Term):
        terms = {"angular_freq": rotation.turning}
    else:
        cos, sin = rotation.turning
        terms = {"cos": cos.term, "sin": sin.term}
        operands["tables"] = cos.table, sin.table
    for name, term in terms.items():
        operand = rewriter.editor.parameter(term, term.numel)
        if example(operand.node).requires_grad:
            raise Mismatch(q, "a fixed one", found="a rotary with trained frequencies")
        operands[name] = operand._replace(dtype=torch.float32) if name == "angular_freq" else operand
    return operands


def _parameters(rewriter: Rewriter, layers: list[Linear]) -> Operands:
    rewriter.reader().require_type(layers[0].product.dtype, *(layer.product for layer in layers))
    operands: Operands = {"count": len(layers)}
    for at, layer in enumerate(layers):
        if layer.fan_in != layers[0].fan_in:
            raise Mismatch(layer.product, "layers of one input", found="a reshape")
        operands |= rewriter.layer(layer, f"weight_{at}", f"bias_{at}")
    return operands


def replace_normed_layers(rewriter: Rewriter) -> None:
    """Whatever has three parts is taken for q, k and v: three layers of one norm, or fewer that are sliced."""
    form = rewriter.form
    views = [term for term in form.holders if term.kind == "view"]
    slices = Counter(view.operands[0] for view in views if view.numel < view.operands[0].numel)
    for found in _layers_by_input(rewriter).values():
        if sum(max(1, slices[form.term_of[layer.result]]) for layer in found) < 3:
            continue
        with suppress(Mismatch):
            layers = [layer.linear for layer in found]
            operands = rewriter.normed_input(layers[0]) | _parameters(rewriter, layers)
            leading = operands["x"].shape[:-1]
            outputs = [Output(layer.result, (*leading, layer.linear.fan_out)) for layer in found]
            rewriter.replace(PART_OF_QKV, attention.normed_layers, outputs, layers, operands)
