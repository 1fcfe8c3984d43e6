"""Recognises q or k: a linear layer whose heads are normed, turned by their position, and perhaps scaled.

The norm may come before the turn or after it. Each of the two steps may see the heads before the positions or after
them, and the layer may be one matrix for q, k and v.
"""

import itertools
from collections import Counter
from typing import NamedTuple

import torch

from ..blocks.attention import Table
from .patterns import Linear, Mismatch, Product, Recogniser
from .terms import Layout, Term, Terms

Strides = tuple[int, int, int, int]  # of rows, positions, heads and channels

_TURN = "a·cos + b·sin and b·cos - a·sin"


class Shape(NamedTuple):
    rows: int
    seq_len: int
    heads: int
    width: int  # of a head

    @property
    def channels(self) -> int:
        return self.heads * self.width

    def strides(self, heads_first: bool) -> Strides:
        """Those of a contiguous tensor."""
        row = self.seq_len * self.channels
        if heads_first:
            return row, self.width, self.seq_len * self.width, 1
        return row, self.channels, self.width, 1


class Heads(NamedTuple):
    """Where in a term the heads lie."""

    term: Term
    strides: Strides
    offset: int = 0

    @classmethod
    def in_layer(cls, result: Term, layer: Linear, shape: Shape, first_output: int) -> "Heads":
        return cls(result, (shape.seq_len * layer.fan_out, layer.fan_out, shape.width, 1), first_output)

    def read(self, terms: Terms, shape: Shape, heads_first: bool, first_channel: int = 0) -> Term:
        order = (0, 2, 1, 3) if heads_first else (0, 1, 2, 3)
        sizes = [shape[at] for at in order]
        strides = [self.strides[at] for at in order]
        return terms.view(self.term, Layout.of(sizes, strides, self.offset + first_channel))


class Wave(NamedTuple):
    """The cosines or the sines, with one for each position and pair of channels."""

    term: Term
    table: Table


class Rotation(NamedTuple):
    """What q and k have in common."""

    seq_len: int
    width: int
    head_eps: float
    norm_is_first: bool
    direction: int
    turning: Term | tuple[Wave, Wave]  # the frequencies, where the angles are positions times those


class Rotated(NamedTuple):
    layer: Linear
    layer_result: Term
    first_output: int  # of the layer's that it takes
    shape: Shape
    rotation: Rotation
    factor: float
    heads_first: bool

    @property
    def is_merged(self) -> bool:
        return self.layer.fan_out != self.shape.channels


class _Turn(NamedTuple):
    """Two halves, each a sum of two products, which may be a cos + b sin and b cos - a sin."""

    result: Term
    first_sum: Term
    products: list[list[Product]]
    source: Term  # of which a and b are views
    offset: int  # of a in it
    waves: list[Wave]  # cos and sin, in either order
    seq_len: int


def rotated(reader: Recogniser, term: Term) -> Rotated:
    term, factor, shift = reader.affine(term)
    if shift or not factor:
        raise Mismatch(term, "a scale other than 0", found="a constant")
    norm_is_last = term.kind == "norm"
    turn = _turn(reader, _unviewed(reader.exact(term.operands[0])) if norm_is_last else term)
    normed = term if norm_is_last else reader.expect(turn.source, "norm", "an RMS norm of each head, without gains")
    norm_input, norm_width, eps = normed.operands
    norm_input = reader.exact(norm_input)
    layer_result = turn.source if norm_is_last else _unviewed(norm_input)
    first_output = turn.offset if norm_is_last else _layout_of(norm_input).offset
    layer = reader.linear(layer_result)

    width = turn.result.operands[2]
    if norm_width != width or layer.fan_out % width or width.bit_count() != 1:
        raise Mismatch(normed, "normed heads whose size is a power of 2", found=f"a head size of {width}")
    tokens = layer_result.numel // layer.fan_out
    shape = Shape(tokens // turn.seq_len, turn.seq_len, term.numel // (tokens * width), width)
    in_layer = Heads.in_layer(layer_result, layer, shape, first_output)

    for norm_order, turn_order in itertools.product((False, True), repeat=2):
        to_norm = Heads(turn.result, shape.strides(turn_order)) if norm_is_last else in_layer
        to_turn = in_layer if norm_is_last else Heads(normed, shape.strides(norm_order))
        if norm_input is not to_norm.read(reader.terms, shape, norm_order):
            continue
        for (cos, sin), direction in itertools.product(itertools.permutations(turn.waves), (1, -1)):
            if _turns(reader.terms, turn, to_turn, shape, turn_order, (cos, sin), direction):
                turning = _frequencies(reader.terms, cos, sin, shape) or (cos, sin)
                rotation = Rotation(shape.seq_len, width, eps, not norm_is_last, direction, turning)
                heads_first = norm_order if norm_is_last else turn_order
                return Rotated(layer, layer_result, first_output, shape, rotation, float(factor), heads_first)
    raise Mismatch(turn.first_sum, _TURN, found="another rotation")


def _unviewed(term: Term) -> Term:
    return term.operands[0] if term.kind == "view" else term


def _layout_of(term: Term) -> Layout:
    return term.operands[1] if term.kind == "view" else Layout.of([term.numel], [1])


def _turn(reader: Recogniser, term: Term) -> _Turn:
    joined = reader.expect(term, "cat", "the two halves of a rotary embedding")
    sums = [reader.expect(half, "add", "a rotation") for half in joined.operands[:2]]
    products = [[reader.product(summand) for summand in total.operands] for total in sums]
    factors = [factor for _, found in products[0] for factor in found]
    sources = [_unviewed(factor) for factor in factors]
    shared = [source for source in sources if sources.count(source) == 2]
    if len(factors) != 4 or not shared:
        raise Mismatch(sums[0], _TURN, found="another rotation")
    # Both tables may lie in one tensor too.
    source = next((source for source in shared if source.kind in ("norm", "linear", "add")), shared[0])
    offset = min(_layout_of(factor).offset for factor in factors if _unviewed(factor) is source)
    tables = [factor for factor in factors if _unviewed(factor) is not source]
    pairs = joined.operands[2] // 2
    waves = []
    for table in tables:
        layout = _layout_of(table)
        moving = Layout(tuple(dimension for dimension in layout.dimensions if dimension[1]))  # not the broadcast ones
        strides = [stride for _, stride in moving.dimensions if stride > 1]
        waves.append(Wave(_unviewed(table), Table(layout.offset, min(strides, default=pairs))))
    return _Turn(joined, sums[0], products, source, offset, waves, seq_len=max(1, moving.numel // pairs))


def _turns(
    terms: Terms, turn: _Turn, heads: Heads, shape: Shape, heads_first: bool, waves: tuple[Wave, Wave], direction: int
) -> bool:
    """Whether it is the rotary embedding of these heads, with these cosines and sines."""
    half = shape._replace(width=shape.width // 2)
    cos, sin = (
        Heads(term, (0, table.stride, 0, 1), table.offset).read(terms, half, heads_first) for term, table in waves
    )
    a = heads.read(terms, half, heads_first)
    b = heads.read(terms, half, heads_first, first_channel=half.width)
    wanted = [
        [(1, Counter([a, cos])), (direction, Counter([b, sin]))],
        [(1, Counter([b, cos])), (-direction, Counter([a, sin]))],
    ]
    return all(found in (summands, summands[::-1]) for found, summands in zip(turn.products, wanted, strict=True))


def _frequencies(terms: Terms, cos: Wave, sin: Wave, shape: Shape) -> Term | None:
    """If the angles are positions from 0 times frequencies, in fp32. Here a rounding would matter."""
    sizes = shape.seq_len, shape.width // 2
    if cos.term.kind != "cos" or cos.table != Table(0, sizes[1]):
        return None
    angles = cos.term.operands[0]
    if sin != Wave(terms.make("sin", angles), cos.table) or angles.kind != "mul" or angles.dtype != torch.float32:
        return None
    for first, second in angles.operands, angles.operands[::-1]:
        positions = terms.source(first, Layout.of(sizes, [1, 0]))
        frequencies = terms.source(second, Layout.of(sizes, [0, 1]))
        if positions and positions.kind == "arange" and positions.dtype != torch.bfloat16 and frequencies:
            return frequencies
    return None
