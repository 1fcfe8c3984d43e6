"""From fp32 parameters to a matmul's operands, and from its product to their gradients, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.lean import Layers
from .norm import load_wide

_ROWS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)


@triton.jit
def _own_part(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    row, column = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    at = row[:, None].to(tl.int64) * WIDTH + column[None, :]
    return row, column, at, (row < ROWS)[:, None] & (column < WIDTH)[None, :]


@triton.jit
def fold_kernel(layers: Layers, weight: tl.tensor, bias: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, column, at, inside = _own_part(ROWS, WIDTH)
    gains = 1.0 if layers.gains is None else load_wide(layers.gains + column, column < WIDTH)[None, :]
    for i in tl.static_range(len(layers.weights)):
        tl.store(weight + i * ROWS * WIDTH + at, load_wide(layers.weights[i] + at, inside) * gains, mask=inside)
        if tl.program_id(1) == 0:
            own = 0.0 if layers.biases[i] is None else load_wide(layers.biases[i] + row, row < ROWS)
            tl.store(bias + i * ROWS + row, own, mask=row < ROWS)


@triton.jit(do_not_specialize=["parts"])
def unfold_kernel(
    d_folded: tl.tensor,
    d_bias: tl.tensor,
    parts: tl.int32,
    layers: Layers,
    grads: Layers,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FRESH: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = len(layers.weights)
    row, column, at, inside = _own_part(ROWS, WIDTH)
    d_gains = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for i in tl.static_range(COUNT):
        grad = load_wide(d_folded + i * ROWS * WIDTH + at, inside)
        if layers.gains is not None:
            d_gains += grad * load_wide(layers.weights[i] + at, inside)
            grad *= load_wide(layers.gains + column, column < WIDTH)[None, :]
        if not FRESH:
            grad += tl.load(grads.weights[i] + at, mask=inside)
        tl.store(grads.weights[i] + at, grad, mask=inside)
        if grads.biases[i] is not None:  # the programs of a row share out the parts
            total = tl.zeros((64, _ROWS), tl.float32)
            for first in range(tl.program_id(1) * 64, parts, tl.num_programs(1) * 64):
                part = first + tl.arange(0, 64)[:, None].to(tl.int64)
                total += load_wide(d_bias + (part * COUNT + i) * ROWS + row, (part < parts) & (row < ROWS))
            tl.atomic_add(grads.biases[i] + row, tl.sum(total, 0), mask=row < ROWS, sem="relaxed")
    if layers.gains is not None:
        tl.atomic_add(grads.gains + column, tl.sum(d_gains, 0), mask=column < WIDTH, sem="relaxed")


def fold(layers: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    first = layers.weights[0]
    (rows, width), count = first.shape, len(layers.weights)
    weight, bias = first.new_empty(count * rows, width, dtype=dtype), first.new_empty(count * rows, dtype=dtype)
    fold_kernel[_grid(first)](layers, weight, bias, rows, width)
    return weight, bias


def unfold(d_folded: Tensor, d_bias: Tensor, layers: Layers, grads: Layers, fresh: bool) -> None:
    first = layers.weights[0]
    unfold_kernel[_grid(first)](d_folded, d_bias, len(d_bias), layers, grads, *first.shape, fresh)


def _grid(weight: Tensor) -> tuple[int, int]:
    return -(-weight.size(0) // _ROWS.value), -(-weight.size(1) // _COLUMNS.value)
