"""a·x + b·y with scalars a and b, in one pass forward and one backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.lean import Mix, MixGradient
from .norm import BACKWARD_STEPS, ROWS, launch_for, load_wide, own_rows


@triton.jit(do_not_specialize=["rows"])
def mix_kernel(
    mix: Mix, total: tl.tensor, squares: tl.tensor, rows: tl.int64, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, at, inside = own_rows(tl.program_id(0), rows, tl.arange(0, COLUMNS), WIDTH)
    a, b = tl.load(mix.a).to(tl.float32), tl.load(mix.b).to(tl.float32)
    rounded = (a * load_wide(mix.x + at, inside) + b * load_wide(mix.y + at, inside)).to(total.dtype.element_ty)
    tl.store(total + at, rounded, mask=inside)
    values = rounded.to(tl.float32)
    tl.store(squares + row, tl.sum(values * values, 1, keep_dims=True), mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def mix_backward_kernel(
    mix: Mix,
    grad: tl.tensor,
    later_dy: tl.tensor,
    results: MixGradient,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    a, b = tl.load(mix.a).to(tl.float32), tl.load(mix.b).to(tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    da, db = tl.zeros_like(sums), tl.zeros_like(sums)
    for step in tl.range(BACKWARD_STEPS, num_stages=3 if COLUMNS <= 1024 else 1):
        _, at, inside = own_rows(tl.program_id(0) * BACKWARD_STEPS + step, rows, column, WIDTH)
        g = load_wide(grad + at, inside)
        da += g * load_wide(mix.x + at, inside)
        db += g * load_wide(mix.y + at, inside)
        dy = b * g if later_dy is None else b * g + load_wide(later_dy + at, inside)
        tl.store(results.dx + at, a * g, mask=inside)
        tl.store(results.dy + at, dy, mask=inside)
        sums += g
    part = tl.program_id(0).to(tl.int64)
    tl.store(results.dx_sums + part * WIDTH + column, a * tl.sum(sums, 0), mask=column < WIDTH)
    tl.store(results.d_scalars + 2 * part, tl.sum(da))
    tl.store(results.d_scalars + 2 * part + 1, tl.sum(db))


def mix(operands: Mix) -> tuple[Tensor, Tensor]:
    x = operands.x
    total = torch.empty_like(x)
    squares = x.new_empty(1, len(x), dtype=torch.float32)
    mix_kernel[(triton.cdiv(len(x), ROWS.value),)](operands, total, squares, *x.shape, **launch_for(x))
    return total, squares


def mix_backward(operands: Mix, grad: Tensor, later_dy: Tensor | None) -> MixGradient:
    parts = triton.cdiv(len(grad), ROWS.value * BACKWARD_STEPS.value)
    results = MixGradient(
        dx=torch.empty_like(grad),
        dy=torch.empty_like(grad),
        dx_sums=grad.new_empty(parts, grad.size(1), dtype=torch.float32),
        d_scalars=grad.new_empty(parts, 2, dtype=torch.float32),
    )
    mix_backward_kernel[(parts,)](operands, grad, later_dy, results, *grad.shape, **launch_for(grad))
    return results
