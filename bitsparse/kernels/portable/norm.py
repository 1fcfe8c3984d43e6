"""The RMS norm and the addition to the stream."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...reference.lean import Scales

ROWS = tl.constexpr(2)
BACKWARD_STEPS = tl.constexpr(32)
_TOKENS = tl.constexpr(128)


@triton.jit
def own_rows(block: tl.tensor, rows: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row * WIDTH + column[None, :], (row < rows) & (column < WIDTH)[None, :]


@triton.jit
def load_wide(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def normalize_kernel(
    x: tl.tensor,
    gains: tl.tensor,
    normed: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    _, at, inside = own_rows(tl.program_id(0), rows, column, WIDTH)
    values = load_wide(x + at, inside)
    gain = 1.0 if gains is None else load_wide(gains + column, column < WIDTH)[None, :]
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(normed + at, values * scale * gain, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def normalize_backward_kernel(
    stream: tl.tensor,
    gains: tl.tensor,
    d_normed: tl.tensor,
    d_stream: tl.tensor,
    factors: tl.tensor,
    dx: tl.tensor,
    dx_sums: tl.tensor,
    d_gains: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    gain = 1.0 if gains is None else load_wide(gains + column, column < WIDTH)[None, :]
    d_gain, dx_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    # Wide rows would not fit three times in the shared memory of a small card.
    for step in tl.range(BACKWARD_STEPS, num_stages=3 if COLUMNS <= 1024 else 1):
        row, at, inside = own_rows(tl.program_id(0) * BACKWARD_STEPS + step, rows, column, WIDTH)
        x, dy = load_wide(stream + at, inside), load_wide(d_normed + at, inside)
        if factors is not None:
            dy *= load_wide(factors + row, row < rows)
        result = 0.0 if d_stream is None else load_wide(d_stream + at, inside)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        unit, d_unit = x * scale, dy * gain
        result += (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH)) * scale
        tl.store(dx + at, result, mask=inside)
        d_gain += dy * unit
        dx_sum += result
    part = tl.program_id(0).to(tl.int64) * WIDTH + column
    tl.store(dx_sums + part, tl.sum(dx_sum, 0), mask=column < WIDTH)
    tl.store(d_gains + part, tl.sum(d_gain, 0), mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def through_norm_kernel(
    dx: tl.tensor,  # which holds the matmul's product at first
    x: tl.tensor,
    along: tl.tensor,
    d_stream: tl.tensor,
    dx_sums: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(BACKWARD_STEPS, num_stages=3 if COLUMNS <= 1024 else 1):
        row, at, inside = own_rows(tl.program_id(0) * BACKWARD_STEPS + step, rows, column, WIDTH)
        result = load_wide(dx + at, inside) - load_wide(x + at, inside) * load_wide(along + row, row < rows)
        if d_stream is not None:
            result += load_wide(d_stream + at, inside)
        tl.store(dx + at, result, mask=inside)
        sums += result
    tl.store(dx_sums + tl.program_id(0).to(tl.int64) * WIDTH + column, tl.sum(sums, 0), mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def squares_kernel(
    x: tl.tensor, stream: tl.tensor, squares: tl.tensor, rows: tl.int64, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Adds the stream to x first, if there is one."""
    row, at, inside = own_rows(tl.program_id(0), rows, tl.arange(0, COLUMNS), WIDTH)
    values = load_wide(x + at, inside)
    if stream is not None:
        rounded = (values + load_wide(stream + at, inside)).to(x.dtype.element_ty)
        tl.store(x + at, rounded, mask=inside)
        values = rounded.to(tl.float32)
    tl.store(squares + row, tl.sum(values * values, 1, keep_dims=True), mask=row < rows)


@triton.jit
def _row_means(parts: tl.tensor, rows: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    row, total = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS), tl.zeros((_TOKENS,), tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=12):
        total += load_wide(parts + part * rows + row, row < rows)
    return row, total / WIDTH


@triton.jit(do_not_specialize=["rows"])
def scales_kernel(
    squares: tl.tensor,
    scales: tl.tensor,
    inverses: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, mean = _row_means(squares, rows, PARTS, WIDTH)
    tl.store(scales + row, tl.rsqrt(mean + eps), mask=row < rows)
    tl.store(inverses + row, tl.where(row < rows, tl.sqrt(mean + eps), 0.0), mask=row < (rows + 3) & -4)


@triton.jit(do_not_specialize=["rows"])
def along_kernel(
    products: tl.tensor, scales: tl.tensor, along: tl.tensor, rows: tl.int64, PARTS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row, mean = _row_means(products, rows, PARTS, WIDTH)
    tl.store(along + row, mean * load_wide(scales + row, row < rows), mask=row < (rows + 3) & -4)


def normalize(x: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    normed = torch.empty_like(x)
    normalize_kernel[(-(-len(x) // ROWS.value),)](x, gains, normed, eps, *x.shape, **launch_for(x))
    return normed


def normalize_backward(
    x: Tensor,
    gains: Tensor | None,
    eps: float,
    d_normed: Tensor,
    d_stream: Tensor | None = None,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    dx, parts = torch.empty_like(x), -(-len(x) // (ROWS.value * BACKWARD_STEPS.value))
    dx_sums, d_gains = (x.new_empty(parts, x.size(1), dtype=torch.float32) for _ in range(2))
    tensors = x, gains, d_normed, d_stream, factors, dx, dx_sums, d_gains
    normalize_backward_kernel[(parts,)](*tensors, eps, *x.shape, **launch_for(x))
    return dx, dx_sums, d_gains


def sum_squares(x: Tensor, stream: Tensor | None = None) -> Tensor:
    squares = x.new_empty(1, len(x), dtype=torch.float32)
    squares_kernel[(-(-len(x) // ROWS.value),)](x, stream, squares, *x.shape, **launch_for(x))
    return squares


def row_scales(squares: Tensor, width: int, eps: float) -> Scales:
    parts, rows = squares.shape
    result = Scales(squares.new_empty(rows), squares.new_empty((rows + 3) & -4))
    scales_kernel[(-(-rows // _TOKENS.value),)](squares, *result, eps, rows, parts, width)
    return result


def add_to_stream(x: Tensor, weight: Tensor, bias: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    total = F.linear(x, weight, bias)
    return total, sum_squares(total, stream)


def along(products: Tensor, scales: Tensor, width: int) -> Tensor:
    parts, rows = products.shape
    result = products.new_empty((rows + 3) & -4)
    along_kernel[(-(-rows // _TOKENS.value),)](products, scales, result, rows, parts, width)
    return result


def through_norm(u: Tensor, weight: Tensor, x: Tensor, along: Tensor, d_stream: Tensor | None) -> tuple[Tensor, Tensor]:
    dx = u @ weight
    dx_sums = along.new_empty(triton.cdiv(len(x), ROWS.value * BACKWARD_STEPS.value), x.size(1))
    through_norm_kernel[(len(dx_sums),)](dx, x, along, d_stream, dx_sums, *x.shape, **launch_for(x))
    return dx, dx_sums


def launch_for(x: Tensor) -> dict[str, int]:
    columns = triton.next_power_of_2(x.size(1))
    return {"COLUMNS": columns, "num_warps": max(4, min(16, columns // 256))}
