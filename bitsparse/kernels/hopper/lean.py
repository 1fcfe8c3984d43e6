"""A block's norms, additions and dense activation, as epilogues of the library's matmul."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.hidden import Hidden, Up
from ...storage.format import tile_grid
from ..matmul import Epilogue, matmul, ptx, tiles
from ..matmul.tiles import Tile
from . import warp

# ------------------------------------------------------------------------------------------- the addition to the stream


class _Addition(NamedTuple):
    stream: Tensor
    total: Tensor
    squares: Tensor


@gluon.jit
def _prefetch_stream(upper: Tile, lower: Tile, operands: _Addition) -> None:
    tiles.prefetch(operands.stream, upper)
    tiles.prefetch(operands.stream, lower)


@gluon.jit
def _add(tile: Tile, operands: _Addition) -> None:
    DTYPE: gl.constexpr = operands.total.dtype.element_ty
    stream = tiles.load(operands.stream, tile)
    for band in gl.static_range(4):
        squares: gl.tuple = ()
        for q in gl.static_range(4 * band, 4 * band + 4):
            branch, total = tiles.staged_quad(tile, q), ()
            for pair in gl.static_range(4):
                total += (ptx.pairwise("add", branch[pair], stream[q][pair], DTYPE),)
            tiles.store_quad(operands.total, tile, total, q)
            squares += (sum_of_squares(ptx.widen_quad(total, DTYPE)),)
        tiles.store_row_sums(operands.squares, squares, tile, band)


@gluon.jit
def sum_of_squares(values: gl.tuple) -> gl.tensor:
    total = values[0] * values[0]
    for i in gl.static_range(1, len(values)):
        total += values[i] * values[i]
    return total


def add_to_stream(
    x: Tensor, weight: Tensor, bias: Tensor, stream: Tensor, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total, squares = torch.empty_like(stream), x.new_empty(len(weight) // 64, len(x), dtype=torch.float32)
    epilogue = Epilogue(_add, _Addition(stream, total, squares), _prefetch_stream)
    matmul(x, weight, epilogue, b_by_rows=True, row_scales=scales, bias=bias, dtype=stream.dtype)
    return total, squares


# ------------------------------------------------------------------------------------------------- the norm's gradient


class _NormGradient(NamedTuple):
    x: Tensor
    along: Tensor  # how much of x leaves each row's gradient
    d_stream: Tensor | None
    dx: Tensor
    dx_sums: Tensor


@gluon.jit
def _through_norm(tile: Tile, operands: _NormGradient) -> None:
    DTYPE: gl.constexpr = operands.dx.dtype.element_ty
    sums = tiles.no_sums()
    for band in gl.static_range(4):
        along, xs = tiles.row_values(operands.along, tile, band), tiles.load(operands.x, tile, 4 * band, 4 * band + 4)
        if operands.d_stream is not None:
            d_streams = tiles.load(operands.d_stream, tile, 4 * band, 4 * band + 4)
        for i in gl.static_range(4):
            product, x = ptx.widen_quad(tiles.staged_quad(tile, 4 * band + i), DTYPE), ptx.widen_quad(xs[i], DTYPE)
            d_stream = tiles.no_sums() if operands.d_stream is None else ptx.widen_quad(d_streams[i], DTYPE)
            values: gl.tuple = ()
            for j in gl.static_range(8):
                values += (product[j] - x[j] * along[i] + d_stream[j],)
            tiles.store_quad(operands.dx, tile, ptx.narrow_quad(values, DTYPE), 4 * band + i)
            sums = tiles.add_to_sums(sums, values)
    tiles.store_column_sums(operands.dx_sums, sums, tile)


def through_norm(
    u: Tensor, weight: Tensor, x: Tensor, along: Tensor, d_stream: Tensor | None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """An FP8 weight comes transposed."""
    dx, dx_sums = torch.empty_like(x), along.new_empty(tile_grid(*x.shape)[0], x.size(1))
    epilogue = Epilogue(_through_norm, _NormGradient(x, along, d_stream, dx, dx_sums))
    matmul(u, weight, epilogue, b_by_rows=weight.itemsize == 1, row_scales=scales, dtype=x.dtype)
    return dx, dx_sums


# ------------------------------------------------------------------------------------------------- the dense activation


class _Dense(NamedTuple):
    activation: Tensor
    hidden: Hidden


@gluon.jit
def _activate(tile: Tile, hidden: Hidden) -> None:
    DTYPE: gl.constexpr = hidden.activation.dtype.element_ty
    z = tiles.staged(tile)
    for q in gl.static_range(16):
        tiles.store_quad(hidden.activation, tile, warp.activate(warp.relu(z[q], DTYPE), hidden.squared, DTYPE), q)


@gluon.jit
def _differentiate(tile: Tile, operands: _Dense) -> None:
    DTYPE: gl.constexpr = operands.activation.dtype.element_ty
    activations, totals = tiles.load(operands.activation, tile), warp.start_totals(tile, operands.hidden)
    for band in gl.static_range(4):
        r = activations[4 * band : 4 * band + 4]
        if operands.hidden.squared:
            r = [ptx.narrow_quad([ptx.root(value) for value in ptx.widen_quad(quad, DTYPE)], DTYPE) for quad in r]
        totals = warp.differentiate(r, tiles.staged_band(tile, band), totals, tile, operands.hidden, band)


def activate(up: Up, squared: bool, scales: Tensor | None) -> Tensor:
    activation = up.x.new_empty(len(up.x), len(up.weight))
    epilogue = Epilogue(_activate, warp.operands_of(Hidden(activation, None, None, squared)))
    matmul(up.x, up.weight, epilogue, b_by_rows=True, row_scales=scales, bias=up.bias)
    return activation


def differentiate(activation: Tensor, hidden: Hidden, dy: Tensor, w_down: Tensor) -> None:
    epilogue = Epilogue(_differentiate, _Dense(activation, warp.operands_of(hidden)))
    matmul(dy, w_down, epilogue, b_by_rows=False, row_scales=hidden.row_scales)
