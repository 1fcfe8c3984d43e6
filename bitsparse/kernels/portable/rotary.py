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
from ...reference.rotary import Heads, Turning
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
def _locate(rows: tl.tensor, sizes: Sizes) -> tl.tuple:
    """This program's head among those of q, k and v, and its channels, positions and rows."""
    HEADS: tl.constexpr = sizes.QUERIES + 2 * sizes.KEYS
    position = tl.program_id(0) // HEADS * _POSITIONS + tl.arange(0, _POSITIONS)[:, None]
    first = tl.program_id(1).to(tl.int64) * _ROWS
    return tl.program_id(0) % HEADS, tl.arange(0, sizes.HALF)[None, :], position, first, tl.minimum(first + _ROWS, rows)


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
    head, channel, position, first, last = _locate(rows, sizes)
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


@triton.jit(do_not_specialize=["rows", "positions"])
def rotate_backward_kernel(
    qkv: tl.tensor,
    head_scales: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    turns: tl.tensor,
    grads: tl.tuple,
    u: tl.tensor,
    d_bias: tl.tensor,
    products: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    positions: tl.int64,
    sizes: Sizes,
) -> None:
    HALF: tl.constexpr = sizes.HALF
    HEADS: tl.constexpr = sizes.QUERIES + 2 * sizes.KEYS
    head, channel, position, first, last = _locate(rows, sizes)
    start, count, factor = _part_of(head, sizes)
    inside = position < positions
    is_turned = head < sizes.QUERIES + sizes.KEYS
    tokens = rows * positions
    cos, sin = _halves(turns + position * 2 * HALF + channel, inside, HALF)
    cos, sin = tl.where(is_turned & inside, cos, 1.0), tl.where(is_turned, sin, 0.0)
    share = tl.where(is_turned, 1 / (factor * factor * 2 * HALF), 0.0)  # of ⟨g, y⟩ y, which the norm takes out
    if sizes.NORM_IS_FIRST:
        share /= cos * cos + sin * sin
    bias_a, bias_b = _halves(bias + head * 2 * HALF + channel, channel < HALF, HALF)
    column = (head - start) * 2 * HALF + channel
    grad = tl.where(head < sizes.QUERIES, grads[0], tl.where(is_turned, grads[1], grads[2])) + column
    qkv += start * tokens * 2 * HALF + column
    sum_a, sum_b = tl.zeros_like(cos), tl.zeros_like(cos)
    for row in tl.range(first, last, num_stages=3):
        token = row * positions + position
        ga, gb = _halves(grad + token * count * 2 * HALF, inside, HALF)
        a, b = _halves(qkv + token * count * 2 * HALF, inside, HALF)
        scale = tl.load(head_scales + head * tokens + token, mask=inside & is_turned, other=1.0)
        row_scale = load_wide(scales + token, inside)
        inner = ga * a + gb * b
        along = tl.sum(inner, 1, keep_dims=True) * share
        ga, gb = (ga - a * along) * (scale * factor), (gb - b * along) * (scale * factor)
        da, db = ga * cos - gb * sin, gb * cos + ga * sin
        at = u + (token * HEADS + head) * 2 * HALF + channel
        tl.store(at, da * row_scale, mask=inside)
        tl.store(at + HALF, db * row_scale, mask=inside)
        # A norm leaves no gradient along its input, but for epsilon.
        inner *= tl.where(is_turned, eps * scale * scale, 1.0)
        # One sum of it all. Triton would take a sum with two uses twice, once in a layout that triples the time.
        product = tl.sum(inner - da * bias_a - db * bias_b, 1, keep_dims=True)
        tl.store(products + head * tokens + token, product * row_scale, mask=inside)
        sum_a += da
        sum_b += db
    d_bias += (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * 2 * HALF + channel
    tl.store(d_bias, tl.sum(sum_a, 0, keep_dims=True))
    tl.store(d_bias + HALF, tl.sum(sum_b, 0, keep_dims=True))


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
    grid, sizes = _launch(len(scales), heads)
    rotate_kernel[grid](up.x @ up.weight.T, scales, up.bias, turns, qkv, head_scales, *sizes)
    return qkv, head_scales


def rotate_backward(
    qkv: Tensor,
    head_scales: Tensor,
    bias: Tensor,
    scales: Tensor,
    heads: Heads,
    turns: Tensor,
    grads: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = len(scales)
    count = sum(heads.counts)
    grid, sizes = _launch(tokens, heads)
    u = qkv.new_empty(tokens, len(bias))
    d_bias = scales.new_empty(grid[0] // count * grid[1], len(bias))
    products = scales.new_empty(count, tokens)
    rotate_backward_kernel[grid](qkv, head_scales, bias, scales, turns, grads, u, d_bias, products, *sizes)
    return u, d_bias, products


def _launch(tokens: int, heads: Heads) -> tuple[tuple[int, int], tuple[float, int, int, Sizes]]:
    rows = tokens // heads.positions
    grid = triton.cdiv(heads.positions, _POSITIONS.value) * sum(heads.counts), triton.cdiv(rows, _ROWS.value)
    return grid, (heads.eps, rows, heads.positions, sizes_of(heads))
