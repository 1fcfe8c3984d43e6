"""The norm of q and k, and the rotary.

A program takes one head at a few positions through several rows, so it finds its angles once.
"""

import triton
import triton.language as tl
from torch import Tensor

from .norm import EPSILON, load_wide

_POSITIONS = tl.constexpr(16)
_ROWS = tl.constexpr(16)


@triton.jit
def _locate(
    angular_freq: tl.tensor, rows: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr
) -> tl.tuple:
    """Which of q, k and v this program has, its columns there, its positions and rows, and its angles."""
    HEADS: tl.constexpr = WIDTH // (2 * HALF)
    head, block = tl.program_id(0) % (PARTS * HEADS), tl.program_id(0) // (PARTS * HEADS)
    position, channel = block * _POSITIONS + tl.arange(0, _POSITIONS)[:, None], tl.arange(0, HALF)[None, :]
    angle = position.to(tl.float32) * tl.load(angular_freq + channel)
    first = tl.program_id(1).to(tl.int64) * _ROWS
    column = head % HEADS * (2 * HALF) + channel
    return head // HEADS, column, position, first, tl.minimum(first + _ROWS, rows), tl.cos(angle), tl.sin(angle)


@triton.jit
def _unit_halves(at: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    a, b = load_wide(at, inside), load_wide(at + HALF, inside)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + EPSILON)
    return a * scale, b * scale, scale


@triton.jit(do_not_specialize=["rows", "positions"])
def rotate_kernel(
    qkv: tl.tensor,
    angular_freq: tl.tensor,
    rotated: tl.tensor,
    rows: tl.int64,
    positions: tl.int64,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    part, column, position, first, last, cos, sin = _locate(angular_freq, rows, 2, WIDTH, HALF)
    inside = position < positions
    for row in tl.range(first, last, num_stages=3):
        token = row * positions + position
        a, b, _ = _unit_halves(qkv + (token * 3 + part) * WIDTH + column, inside, HALF)
        at = rotated + (part * rows * positions + token) * WIDTH + column
        tl.store(at, a * cos + b * sin, mask=inside)
        tl.store(at + HALF, b * cos - a * sin, mask=inside)


@triton.jit(do_not_specialize=["rows", "positions"])
def rotate_backward_kernel(
    qkv: tl.tensor,
    angular_freq: tl.tensor,
    grads: tl.tuple,
    d_qkv: tl.tensor,
    sums: tl.tensor,
    rows: tl.int64,
    positions: tl.int64,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    part, column, position, first, last, cos, sin = _locate(angular_freq, rows, 3, WIDTH, HALF)
    inside, turned = position < positions, part < 2
    grad = tl.where(part == 0, grads[0], tl.where(part == 1, grads[1], grads[2])) + column
    sum_a, sum_b = tl.zeros_like(cos), tl.zeros_like(cos)
    for row in tl.range(first, last, num_stages=3):
        token = row * positions + position
        at = (token * 3 + part) * WIDTH + column
        ga, gb = load_wide(grad + token * WIDTH, inside), load_wide(grad + token * WIDTH + HALF, inside)
        a, b, scale = _unit_halves(qkv + at, inside & turned, HALF)
        da, db = ga * cos - gb * sin, gb * cos + ga * sin
        along = tl.sum(da * a + db * b, 1, keep_dims=True) / (2 * HALF)
        da, db = tl.where(turned, (da - a * along) * scale, ga), tl.where(turned, (db - b * along) * scale, gb)
        tl.store(d_qkv + at, da, mask=inside)
        tl.store(d_qkv + at + HALF, db, mask=inside)
        sum_a += da
        sum_b += db
    block = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) // (3 * WIDTH // (2 * HALF))
    sums += (block * 3 + part) * WIDTH + column
    tl.store(sums, tl.sum(sum_a, 0, keep_dims=True))
    tl.store(sums + HALF, tl.sum(sum_b, 0, keep_dims=True))


def rotate(qkv: Tensor, angular_freq: Tensor) -> Tensor:
    rows, positions, _, heads, size = qkv.shape
    rotated = qkv.new_empty(2, rows, positions, heads, size)
    across, down = _blocks(qkv)
    grid = across * 2 * heads, down
    rotate_kernel[grid](qkv.contiguous(), angular_freq, rotated, rows, positions, heads * size, size // 2)
    return rotated


def rotate_backward(qkv: Tensor, angular_freq: Tensor, *grads: Tensor) -> tuple[Tensor, Tensor]:
    rows, positions, _, heads, size = qkv.shape
    across, down = _blocks(qkv)
    d_qkv, sums = qkv.new_empty(qkv.shape), angular_freq.new_empty(across * down, 3 * heads * size)
    grads = tuple(grad.contiguous() for grad in grads)
    grid = across * 3 * heads, down
    rotate_backward_kernel[grid](
        qkv.contiguous(), angular_freq, grads, d_qkv, sums, rows, positions, heads * size, size // 2
    )
    return d_qkv, sums.sum(0)


def _blocks(qkv: Tensor) -> tuple[int, int]:
    return triton.cdiv(qkv.size(1), _POSITIONS.value), triton.cdiv(len(qkv), _ROWS.value)
