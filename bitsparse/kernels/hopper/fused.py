"""The tile operations as epilogues of the block's matmuls, so that z and its gradient make no trip through memory."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...format import Tiles
from ...hidden import Hidden, Up
from ..common import MISS
from . import warp
from .matmul import Epilogue, matmul


@gluon.jit
def _pack(stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr) -> None:
    activation, store, capacity = operands
    z = warp.staged_tile(stage, place)
    warp.activate_and_pack(z, activation, stage, place, store + (capacity,), COLUMNS, OPTIONS[0], OPTIONS[1])


@gluon.jit
def _prefetch(upper: gl.tuple, lower: gl.tuple, operands: gl.tuple) -> None:
    upper_start, upper_words = warp.load_index(upper, operands[1])
    lower_start, lower_words = warp.load_index(lower, operands[1])
    warp.prefetch_values(upper_start, upper_words, operands[1])
    warp.prefetch_values(lower_start, lower_words, operands[1])


@gluon.jit
def _unpack(
    stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr
) -> None:
    start, words = warp.load_index(place, operands[1])
    grads = warp.staged_tile(stage, place)
    if start == MISS:
        for q in gl.static_range(16):
            warp.store_quad(operands[0][1], place, grads[q], q, COLUMNS)
    else:
        warp.unpack_and_differentiate(
            start, words, grads, stage, place, operands[1], operands[0], COLUMNS, OPTIONS[0], OPTIONS[1]
        )


@gluon.jit
def _recompute(
    stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr
) -> None:
    if gl.load(operands[1] + place[0]) == MISS:
        DTYPE: gl.constexpr = operands[0][0 if operands[0][1] is None else 1].dtype.element_ty
        grads = warp.load_grads(operands[0], place, COLUMNS)
        sums = warp.no_sums()
        for q in gl.static_range(16):
            r = warp.relu(warp.staged_quad(stage, place, q), DTYPE)
            sums = warp.differentiate(r, grads[q], sums, place, operands[0], q, COLUMNS, OPTIONS[0])
        if operands[0][2] is not None:
            warp.store_sums(operands[0][2], sums, place)


def up_and_pack(up: Up, tiles: Tiles, squared: bool) -> Tensor:
    """Packs relu(z) and returns the activation."""
    activation = up.x.new_empty(len(up.x), len(up.weight))
    epilogue = Epilogue(_pack, (activation, tiles.tensors), (squared, tiles.sign_packing))
    matmul(up.x, up.weight, epilogue, b_by_rows=True, bias=up.bias, capacity=tiles.store.capacity)
    return activation


def down_and_unpack(hidden: Hidden, tiles: Tiles, dy: Tensor, w_down: Tensor) -> None:
    """Completes `hidden` for the tiles that the store holds, and leaves dy @ w_down as the others' `grad`."""
    epilogue = Epilogue(_unpack, (hidden.tensors, tiles.tensors), (hidden.squared, tiles.sign_packing), _prefetch)
    matmul(dy, w_down, epilogue, b_by_rows=False)


def recompute_and_differentiate(hidden: Hidden, tiles: Tiles, up: Up) -> None:
    """Completes `hidden` for the tiles that missed."""
    epilogue = Epilogue(_recompute, (hidden.tensors, tiles.prefix), (hidden.squared,))
    matmul(up.x, up.weight, epilogue, b_by_rows=True, bias=up.bias, only_missed=tiles)
