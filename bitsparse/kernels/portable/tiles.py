"""The tile operations in plain Triton, for any GPU, type and shape. They have the signatures of `reference`.

A program handles one tile as [512, 8]: a row is one byte of the mask, and for 16-bit types one 16-byte load. Values
move as integers and are computed on in fp32, which also lets Triton's interpreter run these kernels.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.hidden import Hidden, Up
from ...storage.format import BITS_DTYPE, Tiles
from ..common import CURSOR, MISS, MISSED, SIGNED, TRITON_DTYPE, as_unsigned, processors, units_for
from .recompute import block_count, block_relu, by_quarter, find_block, missed_values


class Cache(NamedTuple):
    """`Tiles` as these kernels take it."""

    mask: tl.tensor  # as bytes
    prefix: tl.tensor
    buffer: tl.tensor  # the values; Triton's tuples have that name for themselves
    counters: tl.tensor


@triton.jit
def _locate(rows: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tile, the offset of its corner, its values' offsets from there, and which of them exist."""
    tile = tl.program_id(0).to(tl.int64)
    across = (COLUMNS + 63) // 64
    top, left = tile // across * 64, (tile % across * 64).to(tl.int32)
    byte = tl.arange(0, 512)[:, None]
    row, column = byte // 32 * 4 + byte % 4, byte // 4 % 8 * 8 + tl.arange(0, 8)[None, :]
    inside = (row < tl.minimum(rows - top, 64).to(tl.int32)) & (left + column < COLUMNS)
    if COLUMNS >= 2**25:
        row = row.to(tl.int64)
    return tile, top * COLUMNS + left, row * COLUMNS + column, inside


@triton.jit
def _popcount(byte: tl.tensor) -> tl.tensor:
    """Spreads the bits over nibbles and sums those by a multiplication; the interpreter has no popc."""
    nibbles = ((byte.to(tl.uint32) * 0x08040201) >> 3) & 0x11111111
    return (nibbles * 0x11111111 >> 28).to(tl.int32)


@triton.jit
def _ranks(byte: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of the tile's nonzero values precede each value, and how many there are."""
    counts, below = _popcount(byte), (1 << tl.arange(0, 8)[None, :]) - 1
    return (tl.cumsum(counts, 0) - counts)[:, None] + _popcount(byte[:, None] & below), tl.sum(counts)


@triton.jit
def _pack_tile(bits: tl.tensor, tile: tl.tensor, cache: Cache, capacity: tl.tensor, SIGN_PACKING: tl.constexpr) -> None:
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth
    byte = tl.sum((bits != 0).to(tl.int32) << tl.arange(0, 8)[None, :], 1)
    rank, count = _ranks(byte)
    units = units_for(count, WIDTH - SIGN_PACKING)
    start = tl.atomic_add(cache.counters + CURSOR, units.to(tl.int64), sem="relaxed")
    start = tl.where(units == 0, 0, start)
    fits = start + units <= capacity
    tl.store(cache.prefix + tile, tl.where(fits, start, MISS).to(tl.int32))
    mask = cache.mask + tile * 512
    if fits:
        # Flat, neighbouring threads hold neighbouring values, and their stores share memory sectors.
        flat, place = tl.reshape(bits, 4096), tl.reshape(rank.to(tl.int16), 4096).to(tl.int32)
        stored = flat != 0
        if SIGN_PACKING:
            # The tail is never longer than the mask, so it passes between threads through the mask's own memory.
            head = units * (128 // WIDTH)
            tail = mask.to(tl.pointer_type(bits.dtype))
            tl.store(tail + (place - head), flat, mask=stored & (place >= head))
            tl.debug_barrier()
            carries = stored & (place < (count - head) * (WIDTH - 1))
            carried = tl.load(tail + place // (WIDTH - 1), mask=carries, other=0, volatile=True).to(tl.int32)
            flat |= (carried >> place % (WIDTH - 1) << (WIDTH - 1)).to(bits.dtype)
            stored &= place < head
            tl.debug_barrier()
        tl.store(cache.buffer.to(tl.pointer_type(bits.dtype)) + start * (128 // WIDTH) + place, flat, mask=stored)
    else:
        tl.atomic_add(cache.counters + MISSED, 1, sem="relaxed")
    tl.store(mask + tl.arange(0, 512), byte.to(tl.uint8))


@triton.jit
def _unpack_tile(
    byte: tl.tensor, start: tl.tensor, values: tl.tensor, BITS: tl.constexpr, SIGN_PACKING: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = BITS.primitive_bitwidth
    values = values.to(tl.pointer_type(BITS)) + as_unsigned(start) * (128 // WIDTH)
    kept = (byte[:, None] >> tl.arange(0, 8)[None, :]) & 1 != 0
    rank, count = _ranks(byte)
    if SIGN_PACKING:
        head = units_for(count, WIDTH - 1) * (128 // WIDTH)
        index, place = tl.arange(0, 4096 // WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
        carries = (index < count - head) & (place < WIDTH - 1)
        heads = tl.load(values + index * (WIDTH - 1) + place, mask=carries, other=0)
        tail = tl.sum((heads < 0).to(tl.int32) << place, 1)
        from_tail = tl.reshape(tl.gather(tail, tl.reshape(tl.maximum(rank - head, 0), 4096), 0), (512, 8))
        from_head = tl.load(values + rank, mask=kept & (rank < head), other=0) & (2 ** (WIDTH - 1) - 1)
        bits = tl.where(kept & (rank >= head), from_tail.to(BITS), from_head)
    else:
        bits = tl.load(values + rank, mask=kept, other=0)
    return bits


@triton.jit
def _load_grad(grad: tl.tensor, at: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return 0.0 if grad is None else tl.load(grad + at, mask=chosen, other=0.0)


@triton.jit
def _differentiate(
    r: tl.tensor,
    dz: tl.tensor,
    activation: tl.tensor,
    grad: tl.tensor,
    at: tl.tensor,
    chosen: tl.tensor,
    SQUARED: tl.constexpr,
) -> tl.tensor:
    """Completes the chosen values of `Hidden`, and returns their gradient as stored."""
    dtype = r.dtype
    r = r.to(tl.float32)
    if activation is not None:
        tl.store(activation + at, (r * r if SQUARED else r).to(dtype), mask=chosen)
    if grad is not None:
        dz = dz.to(tl.float32)
        if SQUARED:
            dz *= (r + r).to(dtype).to(tl.float32)
        # A selection, since an infinite gradient must not get past a zero.
        dz = tl.where(chosen & (r != 0), dz, 0.0).to(dtype).to(tl.float32)
        tl.store(grad + at, dz.to(dtype), mask=chosen)
    return dz


@triton.jit(do_not_specialize=["rows", "capacity"])
def pack_kernel(
    matrix: tl.tensor,
    cache: Cache,
    capacity: tl.int64,
    rows: tl.int64,
    COLUMNS: tl.constexpr,
    ACTIVATE_AS: tl.constexpr,
    SQUARED: tl.constexpr,
    SIGN_PACKING: tl.constexpr,
) -> None:
    tile, corner, offsets, inside = _locate(rows, COLUMNS)
    at = matrix + corner + offsets
    bits = tl.load(at, mask=inside, other=0)
    if ACTIVATE_AS is not None:
        negative = bits.to(ACTIVATE_AS, bitcast=True).to(tl.float32) <= 0  # a NaN is not, and loses its sign
        bits = tl.where(negative, 0, bits & (2 ** (bits.dtype.primitive_bitwidth - 1) - 1))
        r = bits.to(ACTIVATE_AS, bitcast=True).to(tl.float32)
        tl.store(at, (r * r).to(ACTIVATE_AS).to(bits.dtype, bitcast=True) if SQUARED else bits, mask=inside)
    elif SIGN_PACKING:
        if tl.min(bits) < 0:
            tl.atomic_add(cache.counters + SIGNED, 1, sem="relaxed")
    _pack_tile(bits, tile, cache, capacity, SIGN_PACKING)


@triton.jit(do_not_specialize=["rows"])
def unpack_kernel(
    matrix: tl.tensor, cache: Cache, rows: tl.int64, COLUMNS: tl.constexpr, SIGN_PACKING: tl.constexpr
) -> None:
    tile, corner, offsets, inside = _locate(rows, COLUMNS)
    start, byte = tl.load(cache.prefix + tile), tl.load(cache.mask + tile * 512 + tl.arange(0, 512)).to(tl.int32)
    if start != MISS:
        bits = _unpack_tile(byte, start, cache.buffer, matrix.dtype.element_ty, SIGN_PACKING)
        tl.store(matrix + corner + offsets, bits, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def differentiate_kernel(
    activation: tl.tensor,
    grad: tl.tensor,
    grad_sums: tl.tensor,
    cache: Cache,
    rows: tl.int64,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
    SQUARED: tl.constexpr,
    SIGN_PACKING: tl.constexpr,
) -> None:
    tile, corner, offsets, inside = _locate(rows, COLUMNS)
    start, byte = tl.load(cache.prefix + tile), tl.load(cache.mask + tile * 512 + tl.arange(0, 512)).to(tl.int32)
    incoming = _load_grad(grad, corner + offsets, inside)  # on its way while the values are fetched
    if start != MISS:
        BITS: tl.constexpr = tl.int32 if DTYPE == tl.float32 else tl.int16
        r = _unpack_tile(byte, start, cache.buffer, BITS, SIGN_PACKING).to(DTYPE, bitcast=True)
        dz = _differentiate(r, incoming, activation, grad, corner + offsets, inside, SQUARED)
        if grad_sums is not None:
            # Within each warp first. In the other order, the whole kernel takes 40% longer.
            sums = tl.reshape(tl.sum(tl.sum(tl.reshape(dz, (16, 8, 4, 8)), 2), 0), 64)
            across = (COLUMNS + 63) // 64
            column = tile % across * 64 + tl.arange(0, 64)
            tl.store(grad_sums + tile // across * COLUMNS + column, sums, mask=column < COLUMNS)


@triton.jit(do_not_specialize=["rows"])
def recompute_kernel(
    activation: tl.tensor,
    grad: tl.tensor,
    grad_sums: tl.tensor,
    prefix: tl.tensor,
    counters: tl.tensor,
    up: tl.tuple,
    rows: tl.int64,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SQUARED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    for block in range(tl.program_id(0).to(tl.int64), block_count(counters, rows, COLUMNS), tl.num_programs(0)):
        top, left, missed = find_block(block, prefix, rows, COLUMNS)
        if missed[0] | missed[1] | missed[2] | missed[3]:
            r = block_relu(up, 1.0, top, left, rows, COLUMNS, WIDTH, PRECISION).to(up[0].dtype.element_ty)
            at, chosen = missed_values(top, left, missed, rows, COLUMNS)
            dz = _differentiate(r, _load_grad(grad, at, chosen), activation, grad, at, chosen, SQUARED)
            if grad_sums is not None:
                half, column = tl.arange(0, 2)[:, None], tl.arange(0, 128)[None, :]
                sums_at = grad_sums + (top // 64 + half) * COLUMNS + left + column
                sums = tl.sum(tl.reshape(dz, (2, 64, 128)), 1)
                tl.store(sums_at, sums, mask=by_quarter(missed, half == 0, column < 64) & (left + column < COLUMNS))


def pack(matrix: Tensor, tiles: Tiles) -> None:
    _launch_pack(matrix, tiles, activate_as=None, squared=False)


def activate_and_pack(z: Tensor, tiles: Tiles, squared: bool) -> None:
    _launch_pack(z, tiles, TRITON_DTYPE[z.dtype], squared)


def _launch_pack(matrix: Tensor, tiles: Tiles, activate_as: tl.dtype | None, squared: bool) -> None:
    pack_kernel[(len(tiles.prefix),)](
        matrix.view(BITS_DTYPE[matrix.dtype]),
        _cache(tiles),
        tiles.store.capacity,
        *matrix.shape,
        ACTIVATE_AS=activate_as,
        SQUARED=squared,
        SIGN_PACKING=tiles.sign_packing,
    )


def unpack(matrix: Tensor, tiles: Tiles) -> None:
    bits = matrix.view(BITS_DTYPE[matrix.dtype])
    unpack_kernel[(len(tiles.prefix),)](bits, _cache(tiles), *matrix.shape, SIGN_PACKING=tiles.sign_packing)


def unpack_and_differentiate(hidden: Hidden, tiles: Tiles) -> None:
    differentiate_kernel[(len(tiles.prefix),)](
        *hidden.tensors,
        _cache(tiles),
        *hidden.like.shape,
        DTYPE=TRITON_DTYPE[hidden.like.dtype],
        SQUARED=hidden.squared,
        SIGN_PACKING=tiles.sign_packing,
    )


def recompute_and_differentiate(hidden: Hidden, tiles: Tiles, up: Up) -> None:
    tf32 = up.x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    recompute_kernel[(2 * processors(up.x.device),)](
        *hidden.tensors,
        tiles.prefix,
        tiles.store.counters,
        tuple(up),
        *hidden.like.shape,
        WIDTH=up.x.size(1),
        SQUARED=hidden.squared,
        PRECISION="tf32" if tf32 else "ieee",
        num_warps=8,
        num_stages=3,
    )


def _cache(tiles: Tiles) -> Cache:
    return Cache(tiles.mask.view(torch.uint8), tiles.prefix, *tiles.store)
