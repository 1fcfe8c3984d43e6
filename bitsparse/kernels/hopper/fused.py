"""The tile operations as epilogues of the block's matmuls, so that z and its gradient make no trip through memory."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.hidden import Hidden, Up
from ...storage.format import MISSED, Tiles
from ..common import MISS
from ..matmul import Epilogue, Marked, matmul, tiles
from ..matmul.tiles import Tile
from . import warp


class _Forward(NamedTuple):
    activation: Tensor
    cache: warp.Cache
    SQUARED: gl.constexpr


class _Backward(NamedTuple):
    hidden: Hidden
    cache: warp.Cache


@gluon.jit
def _pack(tile: Tile, operands: _Forward) -> None:
    r = warp.store_activation(tiles.staged(tile), operands.activation, tile, operands.SQUARED)
    warp.pack(r, tile, operands.cache)


@gluon.jit
def _prefetch(upper: Tile, lower: Tile, operands: _Backward) -> None:
    warp.prefetch_values(upper, lower, operands.cache, 16)


@gluon.jit
def _unpack(tile: Tile, operands: _Backward) -> None:
    start, words = warp.load_index(tile, operands.cache)
    grads = tiles.staged(tile)
    if start == MISS:
        for q in gl.static_range(16):
            tiles.store_quad(operands.hidden.grad, tile, grads[q], q)
    else:
        warp.unpack_and_differentiate(start, words, grads, tile, operands.cache, operands.hidden)


@gluon.jit
def _prefetch_grads(upper: Tile, lower: Tile, operands: _Backward) -> None:
    if operands.hidden.grad is not None:
        tiles.prefetch(operands.hidden.grad, upper)
        tiles.prefetch(operands.hidden.grad, lower)


@gluon.jit
def _recompute(tile: Tile, operands: _Backward) -> None:
    if gl.load(operands.cache.prefix + tile.number) == MISS:
        like = operands.hidden.activation if operands.hidden.grad is None else operands.hidden.grad
        grads, totals = warp.load_grads(tile, operands.hidden), warp.start_totals(tile, operands.hidden)
        for band in gl.static_range(4):
            r = [warp.relu(quad, like.dtype.element_ty) for quad in tiles.staged_band(tile, band)]
            totals = warp.differentiate(r, grads[4 * band : 4 * band + 4], totals, tile, operands.hidden, band)


def up_and_pack(up: Up, packed: Tiles, squared: bool, row_scales: Tensor | None = None) -> Tensor:
    """Packs relu(z) and returns the activation."""
    activation = up.x.new_empty(len(up.x), len(up.weight))
    epilogue = Epilogue(_pack, _Forward(activation, warp.cache_of(packed), gl.constexpr(squared)))
    matmul(up.x, up.weight, epilogue, b_by_rows=True, row_scales=row_scales, bias=up.bias)
    return activation


def down_and_unpack(hidden: Hidden, packed: Tiles, dy: Tensor, w_down: Tensor) -> None:
    """Completes `hidden` for the tiles that the store holds, and leaves dy @ w_down as the others' `grad`."""
    epilogue = Epilogue(_unpack, _Backward(warp.operands_of(hidden), warp.cache_of(packed)), _prefetch)
    matmul(dy, w_down, epilogue, b_by_rows=False, row_scales=hidden.row_scales)


def recompute_and_differentiate(hidden: Hidden, packed: Tiles, up: Up) -> None:
    """Completes `hidden` for the tiles that missed."""
    epilogue = Epilogue(_recompute, _Backward(warp.operands_of(hidden), warp.cache_of(packed)), _prefetch_grads)
    scales, missed = hidden.row_scales, Marked(packed.prefix, packed.store.counters[MISSED:])
    matmul(up.x, up.weight, epilogue, b_by_rows=True, row_scales=scales, bias=up.bias, only=missed)
