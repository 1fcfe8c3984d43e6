"""The norm and the rotary of q and k, as the epilogue of their matmul.

Two neighbouring tiles hold one head of 128 channels or two of 64. Each of their warps takes 32 rows of both tiles, so
that a lane holds both partners of a pair.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.hidden import Up
from ...reference.rotary import Heads
from ..matmul import Epilogue, matmul, ptx, tiles
from ..matmul.tiles import Tile
from ..portable.rotary import Sizes, new_results, sizes_of
from .lean import sum_of_squares


class _Rotation(NamedTuple):
    turns: Tensor
    qkv: Tensor
    head_scales: Tensor
    positions: int
    eps: float
    sizes: Sizes


def suits(heads: Heads) -> bool:
    """q, k and v must each fill whole pairs of tiles."""
    return heads.width in (64, 128) and not any(count * heads.width % 128 for count in heads.counts)


@gluon.jit
def _load_eight(at: gl.tensor) -> gl.tuple:
    words = ptx.load_quad(at, gl.to_tensor(True))
    if at.dtype.element_ty == gl.float32:
        words += ptx.load_quad(at + 4, gl.to_tensor(True))
    return words


@gluon.jit
def _widen_eight(words: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    if DTYPE == gl.float32:
        values = [word.to(gl.float32, bitcast=True) for word in words]
    else:
        values = ptx.widen_quad(words, DTYPE)
    return values


@gluon.jit
def _turn(a: gl.tuple, b: gl.tuple, turns: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    cos, sin = _widen_eight(turns[0], DTYPE), _widen_eight(turns[1], DTYPE)
    turned_a, turned_b = (), ()
    for j in gl.static_range(8):
        turned_a += (a[j] * cos[j] + b[j] * sin[j],)
        turned_b += (b[j] * cos[j] - a[j] * sin[j],)
    return turned_a, turned_b


@gluon.jit
def _scale_of(a: gl.tuple, b: gl.tuple, eps: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    squares = sum_of_squares(a) + sum_of_squares(b)
    for step in gl.static_range(3 if HALF == 64 else 2):  # over the lanes that share the head
        squares += ptx.from_lane(squares, ptx.lane() ^ (1 << step))
    return gl.rsqrt(squares * (0.5 / HALF) + eps)


@gluon.jit
def _store_scaled(out: gl.tensor, tile: Tile, values: gl.tuple, scale: gl.tensor, QUAD: gl.constexpr) -> None:
    scaled: gl.tuple = ()
    for j in gl.static_range(8):
        scaled += (values[j] * scale,)
    tiles.store_quad(out, tile, ptx.narrow_quad(scaled, out.dtype.element_ty), QUAD)


@gluon.jit
def _rotate(tile: Tile, operands: _Rotation) -> None:
    DTYPE: gl.constexpr = operands.qkv.dtype.element_ty
    TURNS: gl.constexpr = operands.turns.dtype.element_ty
    HALF: gl.constexpr = operands.sizes.HALF
    Q_WIDTH: gl.constexpr = 2 * HALF * operands.sizes.QUERIES
    K_WIDTH: gl.constexpr = 2 * HALF * operands.sizes.KEYS
    AHEAD: gl.constexpr = 4 if TURNS == gl.float32 else 8  # rows whose turns fit in the registers
    is_query = tile.column < Q_WIDTH
    is_value = tile.column >= Q_WIDTH + K_WIDTH
    start = gl.where(is_query, 0, gl.where(is_value, Q_WIDTH + K_WIDTH, Q_WIDTH))
    out = operands.qkv + start.to(gl.int64) * tile.rows
    width = gl.where(is_query, Q_WIDTH, K_WIDTH)

    second = tile.column >> 6 & 1
    row = tile.row + 32 * second
    channel = tile.column & (HALF - 1)
    column = (tile.column & -128) + 2 * (tile.column & 63 & -HALF) + channel
    stage = tile.stage - second * (tiles.STAGE_BYTES // 2) + (column >> 6 & 1) * tiles.STAGE_BYTES
    low = Tile(tile.number, row, column - start, tile.rows, width, stage)
    high = Tile(tile.number, row, column - start + HALF, tile.rows, width, stage + HALF // 64 * tiles.STAGE_BYTES)
    if is_value:
        for q in gl.static_range(8):
            tiles.store_quad(out, low, tiles.staged_unit(low, low.column >> 3, q), q)
            tiles.store_quad(out, high, tiles.staged_unit(high, high.column >> 3, q), q)
    else:
        first = operands.turns + row % operands.positions * 2 * HALF + channel
        scales = operands.head_scales + (column // (2 * HALF)).to(gl.int64) * tile.rows
        factor = gl.where(is_query, operands.sizes.Q_FACTOR, operands.sizes.K_FACTOR)
        for batch in gl.static_range(0, 8, AHEAD):
            turns: gl.tuple = ()
            for q in gl.static_range(batch, batch + AHEAD):
                at = first + (q // 4 * 16 + q % 4) * 2 * HALF
                turns += ((_load_eight(at), _load_eight(at + HALF)),)
            for q in gl.static_range(batch, batch + AHEAD):
                a = ptx.widen_quad(tiles.staged_unit(low, low.column >> 3, q), DTYPE)
                b = ptx.widen_quad(tiles.staged_unit(high, high.column >> 3, q), DTYPE)
                if operands.sizes.NORM_IS_FIRST:
                    scale = _scale_of(a, b, operands.eps, HALF)
                a, b = _turn(a, b, turns[q - batch], TURNS)
                if not operands.sizes.NORM_IS_FIRST:
                    scale = _scale_of(a, b, operands.eps, HALF)
                token = row + (q // 4 * 16 + q % 4)
                ptx.store_word(scales + token, scale.to(gl.int32, bitcast=True), (channel == 0) & (token < tile.rows))
                _store_scaled(out, low, a, scale * factor, q)
                _store_scaled(out, high, b, scale * factor, q)


def rotated_qkv(up: Up, scales: Tensor, heads: Heads, turns: Tensor) -> tuple[Tensor, Tensor]:
    qkv, head_scales = new_results(up, heads)
    epilogue = Epilogue(_rotate, _Rotation(turns, qkv, head_scales, heads.positions, heads.eps, sizes_of(heads)))
    matmul(up.x, up.weight, epilogue, b_by_rows=True, row_scales=scales, bias=up.bias)
    return qkv, head_scales
