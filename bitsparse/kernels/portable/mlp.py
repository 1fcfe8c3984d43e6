"""The MLP with a dense cache. It keeps the activation alone, and for squared ReLU takes its root in backward."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...reference.hidden import Hidden, Up
from ...storage.format import tile_grid
from .norm import load_wide


@triton.jit
def _own_tile(rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    down, across = tl.program_id(0) // tl.cdiv(COLUMNS, 64), tl.program_id(0) % tl.cdiv(COLUMNS, 64)
    row, column = down.to(tl.int64) * 64 + tl.arange(0, 64)[:, None], across * 64 + tl.arange(0, 64)
    return down.to(tl.int64), column, row * COLUMNS + column, (row < rows) & (column < COLUMNS)


@triton.jit(do_not_specialize=["rows"])
def activate_kernel(z: tl.tensor, rows: tl.int64, COLUMNS: tl.constexpr, SQUARED: tl.constexpr) -> None:
    _, _, at, inside = _own_tile(rows, COLUMNS)
    r = tl.maximum(load_wide(z + at, inside), 0.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(z + at, r * r if SQUARED else r, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def differentiate_kernel(
    activation: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,
    rows: tl.int64,
    COLUMNS: tl.constexpr,
    SQUARED: tl.constexpr,
) -> None:
    down, column, at, inside = _own_tile(rows, COLUMNS)
    h = load_wide(activation + at, inside)
    slope = 2 * tl.sqrt(h).to(grad.dtype.element_ty).to(tl.float32) if SQUARED else 1.0
    dz = tl.where(h == 0, 0.0, load_wide(grad + at, inside) * slope)
    tl.store(grad + at, dz, mask=inside)
    tl.store(sums + down * COLUMNS + column, tl.sum(dz, 0), mask=column < COLUMNS)


def activate(up: Up, squared: bool, scales: Tensor | None) -> Tensor:
    assert scales is None
    z = F.linear(*up)
    activate_kernel[_grid(z)](z, *z.shape, squared)
    return z


def differentiate(activation: Tensor, hidden: Hidden, dy: Tensor, w_down: Tensor) -> None:
    torch.mm(dy, w_down, out=hidden.grad)
    differentiate_kernel[_grid(activation)](
        activation, hidden.grad, hidden.grad_sums, *activation.shape, hidden.squared
    )


def _grid(matrix: Tensor) -> tuple[int]:
    down, across = tile_grid(*matrix.shape)
    return (down * across,)
