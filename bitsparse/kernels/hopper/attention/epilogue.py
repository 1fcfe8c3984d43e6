"""What a warp group does with a finished gradient: it stores that, or takes it back through the rotary and the norm."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....reference.rotary import Part
from ...matmul.pipeline import barrier
from ...portable import rotary
from .jobs import Place, Sizes


class Result(NamedTuple):
    """A gradient is stored in `grad`, or else goes on along `way`."""

    grad: Tensor | None
    strides: tuple[int, ...]
    way: rotary.Way | None


class Tokens(NamedTuple):
    """A group's own, as the functions of `rotary` take them."""

    position: gl.tensor
    token: gl.tensor
    tokens: gl.tensor  # in all
    channel: gl.tensor  # of half a head
    inside: gl.tensor


def result_for(y: Tensor, part: Part | None) -> Result:
    if part is not None:
        return Result(None, (0, 0, 0), rotary.way_of(part))
    grad = torch.empty_like(y)
    return Result(grad, grad.stride()[:3], None)


@gluon.jit
def widen(block: gl.tensor) -> gl.tensor:
    """From bf16, in two instructions for a pair where the compiler's cast takes three."""
    CODE: gl.constexpr = "{.reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000;}"
    return gl.inline_asm_elementwise(CODE, "=r,=r,r", [block], gl.float32, is_pure=True, pack=2)


@gluon.jit
def exchange(block: gl.shared_memory_descriptor, grad: gl.tensor, PAIRS: gl.constexpr) -> gl.tuple:
    """The block and its gradient, which changes its layout by passing through the block's memory."""
    y = block.load(PAIRS)
    barrier()
    block.store(grad.to(block.dtype))
    barrier()
    return y, block.load(PAIRS)


@gluon.jit
def _halves(block: gl.tensor) -> gl.tuple:
    LAYOUT: gl.constexpr = block.type.layout
    low, high = gl.split(gl.permute(gl.reshape(widen(block), (64, 2, block.shape[1] // 2)), (0, 2, 1)))
    return gl.convert_layout(low, LAYOUT, assert_trivial=True), gl.convert_layout(high, LAYOUT, assert_trivial=True)


@gluon.jit
def tokens_of(place: Place, sizes: Sizes, PAIRS: gl.constexpr) -> Tokens:
    position = place.first + gl.arange(0, 64, layout=gl.SliceLayout(1, PAIRS))
    token = place.row.to(gl.int64) * sizes.positions + position
    channel = gl.arange(0, sizes.WIDTH // 2, layout=gl.SliceLayout(0, PAIRS))[None, :]
    return Tokens(position, token, sizes.rows.to(gl.int64) * sizes.positions, channel, position < sizes.positions)


@gluon.jit
def load_operands(result: Result, place: Place, at: Tokens) -> gl.tuple:
    """What `finish` needs from global memory. It arrives while the group does other work."""
    operands = (0, 0)
    if result.grad is None:
        operands = rotary.load_turns_and_bias(result.way, place.head, at.position, at.channel, at.inside)
        operands += rotary.load_scales(result.way, place.head, at.token, at.tokens, at.inside)
    return operands


@gluon.jit
def _store_column_sums(way: rotary.Way, low: gl.tensor, high: gl.tensor, place: Place, sizes: Sizes) -> None:
    """A thread adds up its own rows, and then one column of what all threads have. That takes no shuffle."""
    SUMS: gl.constexpr = 4 * low.type.layout.threads_per_warp[0]
    COLUMNS: gl.constexpr = gl.BlockedLayout([SUMS, 1], [1, 32], [1, 4], [1, 0])
    both = gl.reshape(gl.permute(gl.join(low, high), (0, 2, 1)), (64 // SUMS, SUMS, sizes.WIDTH))
    sums = gl.sum(gl.convert_layout(gl.sum(both, 0), COLUMNS), 0)
    part = place.row.to(gl.int64) * ((sizes.positions + 63) // 64) + place.first // 64
    column = place.head * sizes.WIDTH + gl.arange(0, sizes.WIDTH, layout=gl.SliceLayout(0, COLUMNS))
    gl.store(way.d_bias + part * way.OUTPUTS + column, sums, mask=place.first < sizes.positions)


@gluon.jit
def finish(result: Result, exchanged: gl.tuple, operands: gl.tuple, place: Place, at: Tokens, sizes: Sizes) -> None:
    """Stores the gradient of y, or takes it on along its way."""
    y, grad = exchanged
    if result.grad is not None:
        start = place.row.to(gl.int64) * result.strides[0] + place.head.to(gl.int64) * result.strides[1]
        out = result.grad + start + at.position.to(gl.int64)[:, None] * result.strides[2] + at.channel
        low, high = _halves(grad)
        gl.store(out, low, mask=at.inside[:, None])
        gl.store(out + sizes.WIDTH // 2, high, mask=at.inside[:, None])
    else:
        turns, bias, row_scale, head_scale = operands
        found = rotary.turn_back(result.way, _halves(grad), _halves(y), turns, bias, head_scale)
        scale = head_scale * result.way.FACTOR
        both_scales = scale * row_scale
        rotary.store_gradient(result.way, found, both_scales, place.head, at.token, at.tokens, at.channel, at.inside)
        if result.way.bias is not None:
            _store_column_sums(result.way, found[0] * scale[:, None], found[1] * scale[:, None], place, sizes)
