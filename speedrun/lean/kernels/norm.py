"""The RMS norm, with the addition to the stream before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference

EPSILON = tl.constexpr(reference.EPSILON)
_ROWS = tl.constexpr(2)
_BACKWARD_STEPS = tl.constexpr(32)


@triton.jit
def _rows(block: tl.tensor, rows: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    row = block.to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    return row * WIDTH + column[None, :], (row < rows) & (column < WIDTH)[None, :]


@triton.jit
def load_wide(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def normalize_kernel(
    stream: tl.tensor,
    pending: tl.tuple,
    gains: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    at, inside = _rows(tl.program_id(0), rows, column, WIDTH)
    x = load_wide(stream + at, inside)
    if pending is not None:
        x += load_wide(pending[0] + at, inside) + load_wide(pending[1] + column, column < WIDTH)[None, :]
        # Rounded first, so that backward finds the same norm from the stored stream.
        rounded = x.to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=inside)
        x = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
    tl.store(normed + at, x * scale * load_wide(gains + column, column < WIDTH)[None, :], mask=inside)


@triton.jit(do_not_specialize=["rows"])
def normalize_backward_kernel(
    stream: tl.tensor,
    gains: tl.tensor,
    d_normed: tl.tensor,
    d_stream: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    gain = load_wide(gains + column, column < WIDTH)[None, :]
    d_gain, d_bias = tl.zeros((_ROWS, COLUMNS), tl.float32), tl.zeros((_ROWS, COLUMNS), tl.float32)
    for step in tl.range(_BACKWARD_STEPS, num_stages=3):
        at, inside = _rows(tl.program_id(0) * _BACKWARD_STEPS + step, rows, column, WIDTH)
        x, dy = load_wide(stream + at, inside), load_wide(d_normed + at, inside)
        result = 0.0 if d_stream is None else load_wide(d_stream + at, inside)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
        unit, d_unit = x * scale, dy * gain
        # dx = (d_unit - unit * mean(d_unit * unit)) * scale
        result += (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH)) * scale
        tl.store(dx + at, result, mask=inside)
        d_gain += dy * unit
        d_bias += result
    sums += tl.program_id(0).to(tl.int64) * 2 * WIDTH + column
    tl.store(sums, tl.sum(d_gain, 0), mask=column < WIDTH)
    tl.store(sums + WIDTH, tl.sum(d_bias, 0), mask=column < WIDTH)


def add_and_normalize(stream: Tensor, pending: reference.Pending | None, gains: Tensor) -> tuple[Tensor, Tensor]:
    stream, width = stream.contiguous(), len(gains)
    total, normed = stream if pending is None else torch.empty_like(stream), torch.empty_like(stream)
    pending = pending and (pending[0].contiguous(), pending[1])
    rows = stream.numel() // width
    grid = (triton.cdiv(rows, _ROWS.value),)
    normalize_kernel[grid](stream, pending, gains, total, normed, rows, width, triton.next_power_of_2(width))
    return total, normed


def normalize_backward(
    stream: Tensor, gains: Tensor, d_normed: Tensor, d_stream: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = stream.numel() // len(gains), len(gains)
    dx = torch.empty_like(stream)
    sums = gains.new_empty(triton.cdiv(rows, _ROWS.value * _BACKWARD_STEPS.value), 2, width)
    grads = d_normed.contiguous(), None if d_stream is None else d_stream.contiguous()
    normalize_backward_kernel[(len(sums),)](stream, gains, *grads, dx, sums, rows, width, triton.next_power_of_2(width))
    d_gains, d_bias = sums.sum(0)
    return dx, d_gains, d_bias
