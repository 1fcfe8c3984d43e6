"""Recognises q or k: a linear layer whose heads are normed, and turned by their position.

A turn keeps a head's length, so the norm may come before it or after it. Each of the two steps may see the heads before
the positions or after them, and the layer may be one matrix for q, k and v.
"""

import itertools
from collections import Counter
from typing import NamedTuple

import torch

from .patterns import Linear, Mismatch, Product, Recogniser
from .terms import Layout, Term, Terms

Strides = tuple[int, int, int, int]  # of rows, positions, heads and channels


class Shape(NamedTuple):
    rows: int
    seq_len: int
    heads: int
    width: int  # of a head

    def strides(self, heads_first: bool) -> Strides:
        """Those of a contiguous tensor."""
        row = self.seq_len * self.heads * self.width
        if heads_first:
            return row, self.width, self.seq_len * self.width, 1
        return row, self.heads * self.width, self.width, 1


class Heads(NamedTuple):
    """Where in a term the heads lie."""

    term: Term
    strides: Strides
    offset: int = 0

    @classmethod
    def in_layer(cls, result: Term, layer: Linear, shape: Shape, part: int) -> "Heads":
        strides = shape.seq_len * layer.fan_out, layer.fan_out, shape.width, 1
        return cls(result, strides, part * shape.heads * shape.width)

    def read(self, terms: Terms, shape: Shape, heads_first: bool, first_channel: int = 0) -> Term:
        order = (0, 2, 1, 3) if heads_first else (0, 1, 2, 3)
        sizes = [shape[at] for at in order]
        strides = [self.strides[at] for at in order]
        return terms.view(self.term, Layout.of(sizes, strides, self.offset + first_channel))


class Rotation(NamedTuple):
    """What q and k have in common."""

    shape: Shape
    head_eps: float
    angular_freq: Term


class Rotated(NamedTuple):
    layer: Linear
    layer_result: Term
    part: int  # which third of the layer's outputs it takes, if the layer is merged
    rotation: Rotation
    heads_first: bool

    @property
    def is_merged(self) -> bool:
        shape = self.rotation.shape
        return self.layer.fan_out != shape.heads * shape.width


class _Turn(NamedTuple):
    """Two halves, each a sum of two products, which may be a cos + b sin and b cos - a sin."""

    result: Term
    sums: list[Term]
    products: list[list[Product]]
    cos: Term
    source: Term  # of which a and b are views


def rotated(reader: Recogniser, term: Term) -> Rotated:
    term = reader.exact(term)
    norm_is_last = term.kind == "norm"
    turn = _turn(reader, _unviewed(reader.exact(term.operands[0])) if norm_is_last else term)
    normed = term if norm_is_last else reader.expect(turn.source, "norm", "an RMS norm of each head, without gains")
    norm_input, norm_width, eps = normed.operands
    norm_input = reader.exact(norm_input)
    layer_result = turn.source if norm_is_last else _unviewed(norm_input)
    layer = reader.linear(layer_result)

    width = turn.result.operands[2]
    if norm_width != width or layer.fan_out % width or width.bit_count() != 1:
        raise Mismatch(normed, "normed heads whose size is a power of 2", found=f"a head size of {width}")
    angular_freq, seq_len = _angles(reader.terms, turn.cos.operands[0], width // 2)
    tokens = layer_result.numel // layer.fan_out
    shape = Shape(tokens // seq_len, seq_len, term.numel // (tokens * width), width)
    parts = layer_result.numel / term.numel
    if parts not in (1, 3):
        raise Mismatch(layer_result, "one layer for q, k and v, or one for each", found="a part of another layer")

    for part, norm_order, turn_order in itertools.product(range(int(parts)), (False, True), (False, True)):
        in_layer = Heads.in_layer(layer_result, layer, shape, part)
        to_norm = Heads(turn.result, shape.strides(turn_order)) if norm_is_last else in_layer
        to_turn = in_layer if norm_is_last else Heads(normed, shape.strides(norm_order))
        is_normed = norm_input is to_norm.read(reader.terms, shape, norm_order)
        if is_normed and _turns(reader.terms, turn, to_turn, shape, turn_order):
            heads_first = norm_order if norm_is_last else turn_order
            return Rotated(layer, layer_result, part, Rotation(shape, eps, angular_freq), heads_first)
    raise Mismatch(turn.sums[0], "a·cos + b·sin and b·cos - a·sin", found="another rotation")


def _unviewed(term: Term) -> Term:
    return term.operands[0] if term.kind == "view" else term


def _turn(reader: Recogniser, term: Term) -> _Turn:
    joined = reader.expect(term, "cat", "the two halves of a rotary embedding")
    sums = [reader.expect(half, "add", "a rotation") for half in joined.operands[:2]]
    products = [[reader.product(summand) for summand in total.operands] for total in sums]
    sources = [_unviewed(factor) for _, factors in products[0] for factor in factors]
    cos = next((source for source in sources if source.kind == "cos"), None)
    if cos is None:
        raise Mismatch(sums[0], "the cosine and the sine of position times frequency", found="another rotation")
    source = next((source for source in sources if source.kind not in ("cos", "sin")), cos)
    return _Turn(joined, sums, products, cos, source)


def _turns(terms: Terms, turn: _Turn, heads: Heads, shape: Shape, heads_first: bool) -> bool:
    """Whether it is the rotary embedding of these heads."""
    half = shape._replace(width=shape.width // 2)
    by_position = 0, half.width, 0, 1
    cos = Heads(turn.cos, by_position).read(terms, half, heads_first)
    sin = Heads(terms.make("sin", turn.cos.operands[0]), by_position).read(terms, half, heads_first)
    a = heads.read(terms, half, heads_first)
    b = heads.read(terms, half, heads_first, first_channel=half.width)
    wanted = [[(1, Counter([a, cos])), (1, Counter([b, sin]))], [(1, Counter([b, cos])), (-1, Counter([a, sin]))]]
    return all(found in (summands, summands[::-1]) for found, summands in zip(turn.products, wanted, strict=True))


def _angles(terms: Terms, angles: Term, count: int) -> tuple[Term, int]:
    """The frequencies, and the number of positions. Here a rounding would matter."""
    seq_len = angles.numel // count
    if angles.kind == "mul" and angles.dtype == torch.float32:
        for first, second in angles.operands, angles.operands[::-1]:
            positions = terms.source(first, Layout.of([seq_len, count], [1, 0]))
            frequencies = terms.source(second, Layout.of([seq_len, count], [0, 1]))
            if positions and positions.kind == "arange" and positions.dtype != torch.bfloat16 and frequencies:
                return frequencies, seq_len
    raise Mismatch(angles, "positions from 0 times frequencies, in fp32", found="another angle")
