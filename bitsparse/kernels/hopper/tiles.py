"""The tile operations as kernels of their own, one warp a tile. They have the signatures of `reference`."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...format import Tiles
from ...hidden import Hidden
from ..common import MISS, SIGNED
from ..portable import recompute_and_differentiate
from . import ptx, warp

__all__ = ["activate_and_pack", "pack", "recompute_and_differentiate", "unpack", "unpack_and_differentiate"]

_STAGES = gl.constexpr(4)  # in a program's shared memory, so six programs share a processor


@gluon.jit
def _own_tile(rows: gl.tensor, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tuple, gl.tensor]:
    """This warp's stage and place, and whether there is a tile for it."""
    tile = gl.program_id(0) * gl.num_warps() + ptx.warp()
    stage = ptx.own_shared_memory(_STAGES * warp.STAGE_BYTES) + ptx.warp() * warp.STAGE_BYTES
    tile_row = tile // (COLUMNS // 64)
    return stage, warp.locate(tile_row, tile % (COLUMNS // 64), rows, COLUMNS), tile_row * 64 < rows


@gluon.jit(do_not_specialize=["rows", "capacity"])
def pack_kernel(
    matrix: gl.tensor,
    store: gl.tuple,
    capacity: gl.int64,
    rows: gl.int32,
    COLUMNS: gl.constexpr,
    ACTIVATE: gl.constexpr,
    SQUARED: gl.constexpr,
    SIGN_PACKING: gl.constexpr,
) -> None:
    stage, place, exists = _own_tile(rows, COLUMNS)
    cache = store + (capacity,)
    if exists:
        quads = warp.load_tile(matrix, place, COLUMNS)
        if ACTIVATE:
            warp.activate_and_pack(quads, matrix, stage, place, cache, COLUMNS, SQUARED, SIGN_PACKING)
        else:
            if SIGN_PACKING:
                bits = gl.to_tensor(0)
                for i in gl.static_range(64):
                    bits |= quads[i // 4][i % 4]
                signed = ptx.warp_sum(((bits >> 15) & 0x10001 != 0).to(gl.int32)) > 0
                ptx.count_one(cache[3] + SIGNED, signed & (ptx.lane() == 0))
            warp.pack(quads, stage, place, cache, SIGN_PACKING)


@gluon.jit(do_not_specialize=["rows"])
def unpack_kernel(
    hidden: gl.tuple,
    store: gl.tuple,
    rows: gl.int32,
    COLUMNS: gl.constexpr,
    SQUARED: gl.constexpr,
    SIGN_PACKING: gl.constexpr,
) -> None:
    stage, place, exists = _own_tile(rows, COLUMNS)
    if exists:
        start, words = warp.load_index(place, store)
        grads = warp.load_grads(hidden, place, COLUMNS)
        if start != MISS:
            warp.unpack_and_differentiate(
                start, words, grads, stage, place, store, hidden, COLUMNS, SQUARED, SIGN_PACKING
            )


def pack(matrix: Tensor, tiles: Tiles) -> None:
    _launch_pack(matrix, tiles, activate=False, squared=False)


def activate_and_pack(z: Tensor, tiles: Tiles, squared: bool) -> None:
    _launch_pack(z, tiles, activate=True, squared=squared)


def _launch_pack(matrix: Tensor, tiles: Tiles, activate: bool, squared: bool) -> None:
    pack_kernel[_grid(tiles, _STAGES.value)](
        matrix,
        tiles.tensors,
        tiles.store.capacity,
        *matrix.shape,
        ACTIVATE=activate,
        SQUARED=squared,
        SIGN_PACKING=tiles.sign_packing,
        num_warps=_STAGES.value,
    )


def unpack(matrix: Tensor, tiles: Tiles) -> None:
    """An activation that is not squared is the values, bit for bit."""
    unpack_and_differentiate(Hidden(matrix, None, None, squared=False), tiles)


def unpack_and_differentiate(hidden: Hidden, tiles: Tiles) -> None:
    # With no gradient to read the kernel mostly writes, and memory takes that faster from fewer warps.
    warps = 2 if hidden.grad is None else _STAGES.value
    unpack_kernel[_grid(tiles, warps)](
        hidden.tensors,
        tiles.tensors,
        *hidden.like.shape,
        SQUARED=hidden.squared,
        SIGN_PACKING=tiles.sign_packing,
        num_warps=warps,
    )


def _grid(tiles: Tiles, warps: int) -> tuple[int]:
    return (-(-len(tiles.prefix) // warps),)
