"""The norm of q and k, and the rotary. `reference.rotary` has the mathematics.

A program takes one head at a few positions through several rows, so it loads its turns once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference import rotary
from ...reference.hidden import Up
from ...reference.rotary import Heads, Part, Turning
from .norm import load_wide

_POSITIONS = tl.constexpr(16)
_ROWS = tl.constexpr(16)
_SHORTEST = tl.constexpr(rotary.SHORTEST)


class Sizes(NamedTuple):
    """The constants among `Heads`."""

    HALF: tl.constexpr
    QUERIES: tl.constexpr
    KEYS: tl.constexpr
    NORM_IS_FIRST: tl.constexpr
    Q_FACTOR: tl.constexpr
    K_FACTOR: tl.constexpr


def sizes_of(heads: Heads) -> Sizes:
    constants = heads.width // 2, heads.queries, heads.keys, heads.norm_is_first, heads.q_factor, heads.k_factor
    return Sizes._make(map(tl.constexpr, constants))


class Way(NamedTuple):
    """A `Part` as kernels take it: the way from its gradient back to the layer's."""

    scales: Tensor
    bias: Tensor | None
    head_scales: Tensor | None
    turns: Tensor | None
    u: Tensor
    d_bias: Tensor | None
    products: Tensor
    eps: float
    HALF: tl.constexpr
    OUTPUTS: tl.constexpr  # of the whole layer
    FACTOR: tl.constexpr
    NORM_IS_FIRST: tl.constexpr


def way_of(part: Part) -> Way:
    u, d_bias, products = part.gradient
    heads = part.heads
    constants = map(tl.constexpr, (heads.width // 2, u.stride(0), part.factor, heads.norm_is_first))
    sums = None if part.bias is None else d_bias
    return Way(part.scales, part.bias, part.head_scales, part.turns, u, sums, products, heads.eps, *constants)


@triton.jit(do_not_specialize=["positions", "rows"])
def turns_kernel(
    angular_freq: tl.tensor,
    tables: tl.tuple,
    strides: tl.tuple,
    turns: tl.tensor,
    positions: tl.int32,
    rows: tl.int32,
    HALF: tl.constexpr,
    DIRECTION: tl.constexpr,
) -> None:
    row = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None]
    channel = tl.arange(0, HALF)[None, :]
    position = row % positions
    if angular_freq is not None:
        angle = position.to(tl.float32) * tl.load(angular_freq + channel)
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        cos = tl.load(tables[0] + position * strides[0] + channel).to(tl.float32)
        sin = tl.load(tables[1] + position * strides[1] + channel).to(tl.float32)
        cos = tl.where(tl.abs(cos) + tl.abs(sin) < _SHORTEST, _SHORTEST, cos)
    tl.store(turns + row * 2 * HALF + channel, cos, mask=row < rows)
    tl.store(turns + row * 2 * HALF + HALF + channel, sin * DIRECTION, mask=row < rows)


@triton.jit
def _halves(at: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return load_wide(at, inside), load_wide(at + HALF, inside)


@triton.jit
def _locate(rows: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    """This program's head, and its channels, positions and rows."""
    position = tl.program_id(0) // HEADS * _POSITIONS + tl.arange(0, _POSITIONS)
    first = tl.program_id(1).to(tl.int64) * _ROWS
    return tl.program_id(0) % HEADS, tl.arange(0, HALF)[None, :], position, first, tl.minimum(first + _ROWS, rows)


@triton.jit
def _part_of(head: tl.tensor, sizes: Sizes) -> tl.tuple:
    """The first head of q, k or v, their number of heads, and their factor."""
    is_query = head < sizes.QUERIES
    is_value = head >= sizes.QUERIES + sizes.KEYS
    start = tl.where(is_query, 0, tl.where(is_value, sizes.QUERIES + sizes.KEYS, sizes.QUERIES))
    factor = tl.where(is_query, sizes.Q_FACTOR, tl.where(is_value, 1.0, sizes.K_FACTOR))
    return start, tl.where(is_query, sizes.QUERIES, sizes.KEYS), factor


@triton.jit(do_not_specialize=["rows", "positions"])
def rotate_kernel(
    product: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    turns: tl.tensor,
    qkv: tl.tensor,
    head_scales: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    positions: tl.int64,
    sizes: Sizes,
) -> None:
    HALF: tl.constexpr = sizes.HALF
    HEADS: tl.constexpr = sizes.QUERIES + 2 * sizes.KEYS
    head, channel, position, first, last = _locate(rows, HEADS, HALF)
    position = position[:, None]
    start, count, factor = _part_of(head, sizes)
    inside = position < positions
    is_turned = head < sizes.QUERIES + sizes.KEYS
    tokens = rows * positions
    cos, sin = _halves(turns + position * 2 * HALF + channel, inside, HALF)
    bias_a, bias_b = _halves(bias + head * 2 * HALF + channel, channel < HALF, HALF)
    qkv += (start * tokens + head - start) * 2 * HALF + channel
    for row in tl.range(first, last, num_stages=3):
        token = row * positions + position
        a, b = _halves(product + (token * HEADS + head) * 2 * HALF + channel, inside, HALF)
        row_scale = load_wide(scales + token, inside)
        a, b = a * row_scale + bias_a, b * row_scale + bias_b
        turned_a, turned_b = a * cos + b * sin, b * cos - a * sin
        squares = a * a + b * b if sizes.NORM_IS_FIRST else turned_a * turned_a + turned_b * turned_b
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / (2 * HALF) + eps)
        at = qkv + token * count * 2 * HALF
        tl.store(at, tl.where(is_turned, turned_a * (scale * factor), a), mask=inside)
        tl.store(at + HALF, tl.where(is_turned, turned_b * (scale * factor), b), mask=inside)
        tl.store(head_scales + head * tokens + token, scale, mask=inside & is_turned)


@triton.jit
def load_turns_and_bias(
    way: Way, head: tl.tensor, position: tl.tensor, channel: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """Each as two halves. From here on `position`, `token` and `inside` are vectors, and `channel` is one row."""
    turns = (1.0, 0.0)
    if way.turns is not None:
        at = way.turns + tl.where(inside, position, 0)[:, None] * 2 * way.HALF + channel
        turns = tl.load(at), tl.load(at + way.HALF)
    bias = (0.0, 0.0)
    if way.bias is not None:
        at = way.bias + head * 2 * way.HALF + channel
        bias = tl.load(at), tl.load(at + way.HALF)
    return turns, bias


@triton.jit
def load_scales(way: Way, head: tl.tensor, token: tl.tensor, tokens: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Those of the two norms: before the layer, and of the head, which is 1 for v."""
    if way.turns is None:
        head_scale = inside.to(tl.float32)
    else:
        head_scale = load_wide(way.head_scales + head * tokens + token, inside)
    return load_wide(way.scales + token, inside), head_scale


@triton.jit
def _widened(halves: tl.tuple) -> tl.tuple:
    return halves[0].to(tl.float32), halves[1].to(tl.float32)


@triton.jit
def turn_back(way: Way, grad: tl.tuple, y: tl.tuple, turns: tl.tuple, bias: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """The gradient of the layer's output z as two halves, and its inner product with z less the bias.

    All three have yet to be multiplied by the head's scale and by `way.FACTOR`.
    """
    da, db = _widened(grad)
    a, b = _widened(y)
    inner = da * a + db * b
    if way.turns is not None:
        cos, sin = _widened(turns)
        along = (tl.sum(inner, 1) * (1 / (way.FACTOR * way.FACTOR * 2 * way.HALF)))[:, None]
        if way.NORM_IS_FIRST:
            shortening = tl.rsqrt(cos * cos + sin * sin)  # quicker than a division
            along = along * shortening * shortening
        ga = da - a * along
        gb = db - b * along
        da = ga * cos - gb * sin
        db = gb * cos + ga * sin
        inner *= (scale * way.eps / way.FACTOR)[:, None]  # A norm leaves no gradient along its input, but for epsilon.
    if way.bias is not None:
        bias_a, bias_b = _widened(bias)
        inner = inner - da * bias_a - db * bias_b
    # One sum of it all. Triton would take a sum with two uses twice, once in a layout that triples the time.
    return da, db, tl.sum(inner, 1)


@triton.jit
def store_gradient(
    way: Way,
    found: tl.tuple,  # as `turn_back` gives it
    scale: tl.tensor,  # what that lacks, times the scale of the norm before the layer
    head: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
) -> None:
    at = way.u + token[:, None] * way.OUTPUTS + head * 2 * way.HALF + channel
    tl.store(at, found[0] * scale[:, None], mask=inside[:, None])
    tl.store(at + way.HALF, found[1] * scale[:, None], mask=inside[:, None])
    tl.store(way.products + head * tokens + token, found[2] * scale, mask=inside)


@triton.jit(do_not_specialize=["rows", "positions"])
def rotate_backward_kernel(
    ys: tl.tensor, grads: tl.tensor, way: Way, rows: tl.int64, positions: tl.int64, HEADS: tl.constexpr
) -> None:
    head, channel, position, first, last = _locate(rows, HEADS, way.HALF)
    inside = position < positions
    tokens = rows * positions
    turns, bias = load_turns_and_bias(way, head, position, channel, inside)
    sum_a = tl.zeros((_POSITIONS, way.HALF), tl.float32)
    sum_b = tl.zeros_like(sum_a)
    for row in tl.range(first, last, num_stages=3):
        token = row * positions + position
        at = (token[:, None] * HEADS + head) * 2 * way.HALF + channel
        grad = _halves(grads + at, inside[:, None], way.HALF)
        y = _halves(ys + at, inside[:, None], way.HALF)
        row_scale, head_scale = load_scales(way, head, token, tokens, inside)
        found = turn_back(way, grad, y, turns, bias, head_scale)
        factor = head_scale * way.FACTOR
        store_gradient(way, found, factor * row_scale, head, token, tokens, channel, inside)
        sum_a += found[0] * factor[:, None]
        sum_b += found[1] * factor[:, None]
    if way.bias is not None:
        part = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) // HEADS
        d_bias = way.d_bias + part * way.OUTPUTS + head * 2 * way.HALF + channel
        tl.store(d_bias, tl.sum(sum_a, 0, keep_dims=True))
        tl.store(d_bias + way.HALF, tl.sum(sum_b, 0, keep_dims=True))


def make_turns(turning: Turning, positions: int, dtype: torch.dtype) -> Tensor:
    rows = positions + rotary.SPARE_POSITIONS
    half = turning.source.size(-1)
    turns = turning.source.new_empty(rows, 2 * half, dtype=turning.dtype_for(dtype))
    tables = turning.cos, turning.sin
    strides = tuple(0 if table is None else table.stride(0) for table in tables)
    grid = (triton.cdiv(rows, 4),)
    turns_kernel[grid](turning.angular_freq, tables, strides, turns, positions, rows, half, turning.direction)
    return turns


def new_results(up: Up, heads: Heads) -> tuple[Tensor, Tensor]:
    tokens = len(up.x)
    head_scales = up.x.new_empty(heads.queries + heads.keys, tokens, dtype=torch.float32)
    return up.x.new_empty(tokens * len(up.weight)), head_scales


def rotated_qkv(up: Up, scales: Tensor, heads: Heads, turns: Tensor) -> tuple[Tensor, Tensor]:
    qkv, head_scales = new_results(up, heads)
    rows = len(scales) // heads.positions
    tensors = up.x @ up.weight.T, scales, up.bias, turns, qkv, head_scales
    rotate_kernel[_grid(rows, heads, sum(heads.counts))](*tensors, heads.eps, rows, heads.positions, sizes_of(heads))
    return qkv, head_scales


def rotate_backward(part: Part, grad: Tensor) -> None:
    tokens, count, _ = part.y.shape
    rows = tokens // part.heads.positions
    grid = _grid(rows, part.heads, count)
    rotate_backward_kernel[grid](part.y, grad, way_of(part), rows, part.heads.positions, count)


def _grid(rows: int, heads: Heads, count: int) -> tuple[int, int]:
    return triton.cdiv(heads.positions, _POSITIONS.value) * count, triton.cdiv(rows, _ROWS.value)
