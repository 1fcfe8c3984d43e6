"""The norm of q and k, and the rotary.

A program takes one head at a few positions through several rows, so it finds its angles once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.hidden import Up
from ...reference.lean import Heads
from .norm import load_wide

_POSITIONS = tl.constexpr(16)
_ROWS = tl.constexpr(16)


@triton.jit
def _locate(angular_freq: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    """This program's head among those of q, k and v, its channels, positions and rows, and its angles."""
    head, block = tl.program_id(0) % (3 * HEADS), tl.program_id(0) // (3 * HEADS)
    position, channel = block * _POSITIONS + tl.arange(0, _POSITIONS)[:, None], tl.arange(0, HALF)[None, :]
    angle = position.to(tl.float32) * tl.load(angular_freq + channel)
    first = tl.program_id(1).to(tl.int64) * _ROWS
    return head, channel, position, first, tl.minimum(first + _ROWS, rows), tl.cos(angle), tl.sin(angle)


@triton.jit
def _halves(at: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return load_wide(at, inside), load_wide(at + HALF, inside)


@triton.jit(do_not_specialize=["rows", "positions"])
def rotate_kernel(
    product: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    angular_freq: tl.tensor,
    qkv: tl.tensor,
    head_scales: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    positions: tl.int64,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    head, channel, position, first, last, cos, sin = _locate(angular_freq, rows, HEADS, HALF)
    inside, turned, tokens = position < positions, head < 2 * HEADS, rows * positions
    bias_a, bias_b = _halves(bias + head * 2 * HALF + channel, channel < HALF, HALF)
    qkv += (head // HEADS * tokens * HEADS + head % HEADS) * 2 * HALF + channel
    for row in tl.range(first, last, num_stages=3):
        token = row * positions + position
        a, b = _halves(product + (token * 3 * HEADS + head) * 2 * HALF + channel, inside, HALF)
        row_scale = load_wide(scales + token, inside)
        a, b = a * row_scale + bias_a, b * row_scale + bias_b
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
        at = qkv + token * HEADS * 2 * HALF
        tl.store(at, tl.where(turned, (a * cos + b * sin) * scale, a), mask=inside)
        tl.store(at + HALF, tl.where(turned, (b * cos - a * sin) * scale, b), mask=inside)
        tl.store(head_scales + head * tokens + token, scale, mask=inside & turned)


@triton.jit(do_not_specialize=["rows", "positions"])
def rotate_backward_kernel(
    qkv: tl.tensor,
    head_scales: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    angular_freq: tl.tensor,
    grads: tl.tuple,
    u: tl.tensor,
    d_bias: tl.tensor,
    products: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    positions: tl.int64,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    head, channel, position, first, last, cos, sin = _locate(angular_freq, rows, HEADS, HALF)
    inside, turned, tokens = position < positions, head < 2 * HEADS, rows * positions
    cos, sin = tl.where(turned, cos, 1.0), tl.where(turned, sin, 0.0)
    bias_a, bias_b = _halves(bias + head * 2 * HALF + channel, channel < HALF, HALF)
    column = head % HEADS * 2 * HALF + channel
    grad = tl.where(head < HEADS, grads[0], tl.where(turned, grads[1], grads[2])) + column
    qkv += head // HEADS * tokens * HEADS * 2 * HALF + column
    sum_a, sum_b = tl.zeros_like(cos), tl.zeros_like(cos)
    for row in tl.range(first, last, num_stages=3):
        token = row * positions + position
        ga, gb = _halves(grad + token * HEADS * 2 * HALF, inside, HALF)
        a, b = _halves(qkv + token * HEADS * 2 * HALF, inside, HALF)
        scale = tl.load(head_scales + head * tokens + token, mask=inside & turned, other=1.0)
        row_scale = load_wide(scales + token, inside)
        # The rotary keeps inner products, so the norm's gradient can be taken before it is undone.
        inner = tl.sum(ga * a + gb * b, 1, keep_dims=True)
        along = tl.where(turned, inner / (2 * HALF), 0.0)
        ga, gb = (ga - a * along) * scale, (gb - b * along) * scale
        da, db = ga * cos - gb * sin, gb * cos + ga * sin
        at = u + (token * 3 * HEADS + head) * 2 * HALF + channel
        tl.store(at, da * row_scale, mask=inside)
        tl.store(at + HALF, db * row_scale, mask=inside)
        # A norm leaves no gradient along its input, but for epsilon.
        inner *= tl.where(turned, eps * scale * scale, 1.0)
        inner -= tl.sum(da * bias_a + db * bias_b, 1, keep_dims=True)
        tl.store(products + head * tokens + token, inner * row_scale, mask=inside)
        sum_a += da
        sum_b += db
    d_bias += (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * 2 * HALF + channel
    tl.store(d_bias, tl.sum(sum_a, 0, keep_dims=True))
    tl.store(d_bias + HALF, tl.sum(sum_b, 0, keep_dims=True))


def rotated_qkv(up: Up, scales: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    qkv = up.x.new_empty(3, len(up.x), len(up.weight) // 3)
    grid, sizes = _launch(qkv, heads)
    head_scales = scales.new_empty(2 * sizes["HEADS"], len(up.x))
    rotate_kernel[grid](up.x @ up.weight.T, scales, up.bias, heads.angular_freq, qkv, head_scales, **sizes)
    return qkv, head_scales


def rotate_backward(
    qkv: Tensor, head_scales: Tensor, bias: Tensor, scales: Tensor, heads: Heads, grads: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    grid, sizes = _launch(qkv, heads)
    tokens, count = qkv.size(1), 3 * sizes["HEADS"]
    u, products = qkv.new_empty(tokens, len(bias)), scales.new_empty(count, tokens)
    d_bias = qkv.new_empty(grid[0] // count * grid[1], len(bias), dtype=torch.float32)
    kept = qkv, head_scales, bias, scales, heads.angular_freq
    rotate_backward_kernel[grid](*kept, grads, u, d_bias, products, **sizes)
    return u, d_bias, products


def _launch(qkv: Tensor, heads: Heads) -> tuple[tuple[int, int], dict]:
    rows, half = qkv.size(1) // heads.positions, len(heads.angular_freq)
    count = qkv.size(2) // (2 * half)
    grid = -(-heads.positions // _POSITIONS.value) * 3 * count, -(-rows // _ROWS.value)
    return grid, {"eps": heads.eps, "rows": rows, "positions": heads.positions, "HEADS": count, "HALF": half}
