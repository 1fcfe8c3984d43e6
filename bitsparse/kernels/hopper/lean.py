"""A block's norms, rotary, additions and dense activation, as epilogues of the library's matmul."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.hidden import Hidden, Up
from ...reference.lean import Heads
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
            squares += (_sum_of_squares(ptx.widen_quad(total, DTYPE)),)
        tiles.store_row_sums(operands.squares, squares, tile, band)


@gluon.jit
def _sum_of_squares(values: gl.tuple) -> gl.tensor:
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


# ----------------------------------------------------------------------------------------------------------- q, k and v


class _Rotation(NamedTuple):
    angles: Tensor  # fp16, 64 cosines and 64 sines a position. It goes on past the last, as the next row would
    qkv: Tensor
    head_scales: Tensor
    positions: int
    eps: float


@triton.jit(do_not_specialize=["positions"])
def angles_kernel(angular_freq: tl.tensor, angles: tl.tensor, positions: tl.int32) -> None:
    position, channel = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None], tl.arange(0, 64)[None, :]
    angle = (position % positions).to(tl.float32) * tl.load(angular_freq + channel)
    tl.store(angles + position * 128 + channel, tl.cos(angle))
    tl.store(angles + position * 128 + 64 + channel, tl.sin(angle))


@gluon.jit
def _rotate(tile: Tile, operands: _Rotation) -> None:
    """A head is two tiles, and each of their warps takes 32 rows of both. A lane then holds both partners of a pair."""
    DTYPE: gl.constexpr = operands.qkv.dtype.element_ty
    second, width = tile.column >> 6 & 1, tile.columns // 3
    part, row = tile.column // width, tile.row + 32 * second
    column, stage = tile.column % width & ~64, tile.stage - second * (tiles.STAGE_BYTES // 2)
    low = Tile(tile.number, row, column, tile.rows, width, stage)
    high = Tile(tile.number, row, column + 64, tile.rows, width, stage + tiles.STAGE_BYTES)
    out = operands.qkv + part.to(gl.int64) * tile.rows * width
    if part == 2:
        for q in gl.static_range(8):
            tiles.store_quad(out, low, tiles.staged_quad(low, q), q)
            tiles.store_quad(out, high, tiles.staged_quad(high, q), q)
    else:
        first, turns = operands.angles + row % operands.positions * 128 + (column & 63), ()
        for q in gl.static_range(8):
            at = first + (q // 4 * 16 + q % 4) * 128
            turns += ((ptx.load_quad(at, gl.to_tensor(True)), ptx.load_quad(at + 64, gl.to_tensor(True))),)
        scales = operands.head_scales + (tile.column >> 7).to(gl.int64) * tile.rows
        for q in gl.static_range(8):
            a, b = ptx.widen_quad(tiles.staged_quad(low, q), DTYPE), ptx.widen_quad(tiles.staged_quad(high, q), DTYPE)
            squares = _sum_of_squares(a) + _sum_of_squares(b)
            for step in gl.static_range(3):
                squares += ptx.from_lane(squares, ptx.lane() ^ (1 << step))
            scale, token = gl.rsqrt(squares * (1 / 128) + operands.eps), row + (q // 4 * 16 + q % 4)
            ptx.store_word(scales + token, scale.to(gl.int32, bitcast=True), (column & 63 == 0) & (token < tile.rows))
            cos, sin = ptx.widen_quad(turns[q][0], gl.float16), ptx.widen_quad(turns[q][1], gl.float16)
            turned_a, turned_b = (), ()
            for j in gl.static_range(8):
                turned_a += ((a[j] * cos[j] + b[j] * sin[j]) * scale,)
                turned_b += ((b[j] * cos[j] - a[j] * sin[j]) * scale,)
            tiles.store_quad(out, low, ptx.narrow_quad(turned_a, DTYPE), q)
            tiles.store_quad(out, high, ptx.narrow_quad(turned_b, DTYPE), q)


def rotated_qkv(up: Up, scales: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    tokens = len(up.x)
    width = len(up.weight) // 3
    qkv = up.x.new_empty(3, tokens, width)
    head_scales = scales.new_empty(2 * (width // heads.width), tokens)
    angles = qkv.new_empty((heads.positions + 23) & -4, 128, dtype=torch.float16)
    angles_kernel[(len(angles) // 4,)](heads.angular_freq, angles, heads.positions)
    epilogue = Epilogue(_rotate, _Rotation(angles, qkv, head_scales, heads.positions, heads.eps))
    matmul(up.x, up.weight, epilogue, b_by_rows=True, row_scales=scales, bias=up.bias)
    return qkv, head_scales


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
