"""The tile operations as kernels of their own, one warp a tile. They have the signatures of `reference`."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.hidden import Hidden
from ...storage.format import Tiles, tile_count
from ..common import CURSOR, MISS, SIGNED, as_unsigned
from ..matmul import ptx
from ..matmul.tiles import STAGE_BYTES, Tile, load, locate
from . import warp

_STAGES = gl.constexpr(4)  # in a program's shared memory, so six programs share a processor


@gluon.jit
def _own_tile(like: gl.tensor, rows: gl.tensor, COLUMNS: gl.constexpr) -> tuple[Tile, gl.tensor]:
    """This warp's tile, and whether it exists."""
    BYTES: gl.constexpr = STAGE_BYTES * like.dtype.element_ty.primitive_bitwidth // 16
    number = gl.program_id(0) * gl.num_warps() + ptx.warp()
    stage = ptx.own_shared_memory(_STAGES * BYTES) + ptx.warp() * BYTES
    down = number // (COLUMNS // 64)
    return locate(down, number % (COLUMNS // 64), rows, COLUMNS, stage), down * 64 < rows


@gluon.jit(do_not_specialize=["rows"])
def pack_kernel(
    matrix: gl.tensor,
    cache: warp.Cache,
    rows: gl.int32,
    COLUMNS: gl.constexpr,
    ACTIVATE: gl.constexpr,
    SQUARED: gl.constexpr,
) -> None:
    tile, exists = _own_tile(matrix, rows, COLUMNS)
    quads = load(matrix, tile)  # zeros, if the tile does not exist
    if ACTIVATE:
        quads = warp.store_activation(quads, matrix, tile, SQUARED)
    elif cache.SIGN_PACKING:
        _count_signed(quads, cache)

    # An atomic for each tile would be slower than reading an FP8 tile. So the warps claim their room together.
    index, board, lane = warp.index_of(quads, cache), ptx.own_shared_memory(4 * _STAGES + 4), ptx.lane()
    ptx.store_shared_value(board + 4 * ptx.warp(), index.units, 32)
    ptx.sync_program()
    units = gl.where(lane < _STAGES, ptx.load_shared_value(board + 4 * (lane % _STAGES), 32), 0)
    first = ptx.fetch_and_add(cache.counters + CURSOR, ptx.warp_sum(units), ptx.thread() == 0)
    if exists:
        warp.scatter(quads, index, tile, cache)
    if ptx.thread() == 0:  # no store reaches the largest prefix
        ptx.store_shared_value(board + 4 * _STAGES, gl.minimum(first, 0xFFFFFFFF).to(gl.int32), 32)
    ptx.sync_program()
    start = as_unsigned(ptx.load_shared_value(board + 4 * _STAGES, 32))
    start += ptx.warp_sum(gl.where(lane < ptx.warp(), units, 0))
    if exists:
        warp.store_values(gl.where(index.units > 0, start, 0), index, tile, cache, 4 * len(quads[0]))


@gluon.jit
def _count_signed(quads: gl.tuple, cache: warp.Cache) -> None:
    WORDS: gl.constexpr = len(quads[0])
    bits = gl.to_tensor(0)
    for i in gl.static_range(16 * WORDS):
        bits |= quads[i // WORDS][i % WORDS]
    signs = (bits >> 15) & 0x10001 if WORDS == 4 else bits & ~0x7F7F7F7F
    signed = ptx.warp_sum((signs != 0).to(gl.int32)) > 0
    ptx.count_one(cache.counters + SIGNED, signed & (ptx.lane() == 0))


@gluon.jit(do_not_specialize=["rows"])
def unpack_kernel(hidden: Hidden, cache: warp.Cache, rows: gl.int32, COLUMNS: gl.constexpr) -> None:
    tile, exists = _own_tile(hidden.activation if hidden.grad is None else hidden.grad, rows, COLUMNS)
    if exists:
        start, words = warp.load_index(tile, cache)
        grads = warp.load_grads(tile, hidden)
        if start != MISS:
            warp.unpack_and_differentiate(start, words, grads, tile, cache, hidden)


def pack(matrix: Tensor, tiles: Tiles) -> None:
    _launch_pack(matrix, tiles, activate=False, squared=False)


def activate_and_pack(z: Tensor, tiles: Tiles, squared: bool) -> None:
    _launch_pack(z, tiles, activate=True, squared=squared)


def _launch_pack(matrix: Tensor, tiles: Tiles, activate: bool, squared: bool) -> None:
    warps = _STAGES.value
    pack_kernel[_grid(matrix, warps)](matrix, warp.cache_of(tiles), *matrix.shape, activate, squared, num_warps=warps)


def unpack(matrix: Tensor, tiles: Tiles) -> None:
    """An activation that is not squared is the values, bit for bit."""
    unpack_and_differentiate(Hidden(matrix, None, None, squared=False), tiles)


def unpack_and_differentiate(hidden: Hidden, tiles: Tiles) -> None:
    assert hidden.scaled is None
    # With no gradient to read the kernel mostly writes, and memory takes that faster from fewer warps.
    warps = 2 if hidden.grad is None else _STAGES.value
    grid = _grid(hidden.like, warps)
    unpack_kernel[grid](warp.operands_of(hidden), warp.cache_of(tiles), *hidden.like.shape, num_warps=warps)


def _grid(matrix: Tensor, warps: int) -> tuple[int]:
    return (-(-tile_count(*matrix.shape) // warps),)
