"""From fp32 parameters to a matmul's operands, and from its product to their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.lean import Layers
from .norm import load_wide

_ROWS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_SUMMED_COLUMNS = tl.constexpr(16)
_SUMMED_PARTS = tl.constexpr(1024)


@triton.jit
def _own_part(WIDTH: tl.constexpr) -> tl.tuple:
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    return row, column, row[:, None].to(tl.int64) * WIDTH + column[None, :]


@triton.jit
def fold_kernel(layers: Layers, weight: tl.tensor, bias: tl.tensor, heights: tl.tuple, WIDTH: tl.constexpr) -> None:
    row, column, at = _own_part(WIDTH)
    gains = 1.0 if layers.gains is None else load_wide(layers.gains + column, column < WIDTH)[None, :]
    for i in tl.static_range(len(layers.weights)):
        inside = (row < heights[i])[:, None] & (column < WIDTH)[None, :]
        tl.store(weight + at, load_wide(layers.weights[i] + at, inside) * gains, mask=inside)
        if tl.program_id(1) == 0:
            own = 0.0 if layers.biases[i] is None else load_wide(layers.biases[i] + row, row < heights[i])
            tl.store(bias + row, own, mask=row < heights[i])
        weight += heights[i] * WIDTH
        bias += heights[i]


@triton.jit
def unfold_kernel(
    d_folded: tl.tensor,
    d_gains: tl.tensor,  # in parts, one for each row of programs
    layers: Layers,
    grads: Layers,
    heights: tl.tuple,
    WIDTH: tl.constexpr,
    FRESH: tl.constexpr,
) -> None:
    row, column, at = _own_part(WIDTH)
    products = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for i in tl.static_range(len(layers.weights)):
        inside = (row < heights[i])[:, None] & (column < WIDTH)[None, :]
        grad = load_wide(d_folded + at, inside)
        if layers.gains is not None:
            products += grad * load_wide(layers.weights[i] + at, inside)
            grad *= load_wide(layers.gains + column, column < WIDTH)[None, :]
        if not FRESH:
            grad += tl.load(grads.weights[i] + at, mask=inside)
        tl.store(grads.weights[i] + at, grad, mask=inside)
        d_folded += heights[i] * WIDTH
    if layers.gains is not None:
        tl.store(d_gains + tl.program_id(0) * WIDTH + column, tl.sum(products, 0), mask=column < WIDTH)


@triton.jit
def _add_up(
    grad: tl.tensor, parts: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, FRESH: tl.constexpr
) -> None:
    if tl.program_id(0) * _SUMMED_COLUMNS < SIZE:
        column = tl.program_id(0) * _SUMMED_COLUMNS + tl.arange(0, _SUMMED_COLUMNS)
        total = tl.zeros((_SUMMED_COLUMNS,), tl.float32)
        for first in range(0, count, _SUMMED_PARTS):
            part = first + tl.arange(0, _SUMMED_PARTS)[:, None].to(tl.int64)
            total += tl.sum(load_wide(parts + part * STRIDE + column, (part < count) & (column < SIZE)), 0)
        if not FRESH:
            total += tl.load(grad + column, mask=column < SIZE)
        tl.store(grad + column, total, mask=column < SIZE)


@triton.jit(do_not_specialize=["gain_parts", "bias_parts"])
def vectors_kernel(
    d_gains: tl.tensor,
    gain_parts: tl.int32,
    d_bias: tl.tensor,
    bias_parts: tl.int32,
    grads: Layers,
    heights: tl.tuple,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    FRESH: tl.constexpr,
) -> None:
    """A launch of its own, in which no two programs add to one value, so that the sums repeat to the bit."""
    for i in tl.static_range(len(grads.weights)):
        if grads.biases[i] is not None:  # noqa: SIM102  (this one is decided by the compiler)
            if tl.program_id(1) == i:
                _add_up(grads.biases[i], d_bias, bias_parts, OUTPUTS, heights[i], FRESH)
        d_bias += heights[i]
    if grads.gains is not None:  # noqa: SIM102
        if tl.program_id(1) == len(grads.weights):
            _add_up(grads.gains, d_gains, gain_parts, WIDTH, WIDTH, FRESH)


def fold(layers: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    first = layers.weights[0]
    weight = first.new_empty(sum(layers.heights), first.size(1), dtype=dtype)
    bias = weight.new_empty(len(weight))
    fold_kernel[_grid(layers)](layers, weight, bias, _heights(layers), first.size(1))
    return weight, bias


def unfold(d_folded: Tensor, d_bias: Tensor, layers: Layers, grads: Layers, fresh: bool) -> None:
    outputs, width = d_folded.shape
    grid = _grid(layers)
    heights = _heights(layers)
    d_gains = None if layers.gains is None else d_folded.new_empty(grid[0], width, dtype=torch.float32)
    unfold_kernel[grid](d_folded, d_gains, layers, grads, heights, width, fresh)
    if any(vector is not None for vector in (grads.gains, *grads.biases)):
        programs = triton.cdiv(max(width, *layers.heights), _SUMMED_COLUMNS.value), len(heights) + 1
        parts = d_gains, grid[0], d_bias, len(d_bias)
        vectors_kernel[programs](*parts, grads, heights, outputs, width, fresh, num_warps=8)


def _heights(layers: Layers) -> tuple[tl.constexpr, ...]:
    return tuple(map(tl.constexpr, layers.heights))


def _grid(layers: Layers) -> tuple[int, int]:
    return triton.cdiv(max(layers.heights), _ROWS.value), triton.cdiv(layers.weights[0].size(1), _COLUMNS.value)
