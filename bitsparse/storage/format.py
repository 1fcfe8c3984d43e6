"""The tile format, which every back end reads and writes.

A matrix is cut into tiles of 64 x 64 values, in row-major order, with zeros past its edges. A tile is 128 fragments of
4 x 8 values, again in row-major order: a fragment is what one GPU thread holds after four 16-byte loads. Each tile has

- a mask: one 32-bit word per fragment, with bit 8 * row + column set where the value's bits are not all zero;
- its nonzero values, in the order of the mask's bits, in a whole number of 16-byte units;
- a prefix: the unit at which those values start, as an unsigned 32-bit number, or MISS if they found no room.

With sign packing, n values of b bits get only the units that n * (b - 1) bits need. The values that fill those units
are the head and the rest are the tail. The sign bit of head value i holds bit i % (b - 1) of tail value i // (b - 1).
"""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

TILE = 64
MASK_WORDS = 128
UNIT_BYTES = 16
MISS = -1
MAX_BYTES = (2**32 - 1) * UNIT_BYTES

# What a pack counts as it goes: units asked for, tiles that found no room, and tiles with a sign bit set.
COUNTERS = 3
CURSOR, MISSED, SIGNED = range(COUNTERS)

# Values move as integers of their own width, so that no bit pattern changes on the way.
BITS_DTYPE = {
    torch.bfloat16: torch.int16,
    torch.float16: torch.int16,
    torch.float32: torch.int32,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}

Count = TypeVar("Count", int, Tensor)


class Store(NamedTuple):
    """Room for values, which any number of matrices append to."""

    values: Tensor  # uint8
    counters: Tensor  # int64, indexed by CURSOR, MISSED and SIGNED

    @property
    def capacity(self) -> int:
        """The room in units."""
        return self.values.nbytes // UNIT_BYTES


class Tiles(NamedTuple):
    """One packed matrix."""

    mask: Tensor  # int32 [tiles, MASK_WORDS]
    prefix: Tensor  # int32 [tiles]
    store: Store
    sign_packing: bool
    complete: bool = False  # whether the host knows that no tile missed, and so need not launch a recomputation


def tile_grid(rows: int, columns: int) -> tuple[int, int]:
    return (rows + TILE - 1) // TILE, (columns + TILE - 1) // TILE


def tile_count(rows: int, columns: int) -> int:
    down, across = tile_grid(rows, columns)
    return down * across


def units_for(count: Count, itemsize: int, sign_packing: bool) -> Count:
    """The units that `count` values of one tile take."""
    return (count * (8 * itemsize - sign_packing) + 8 * UNIT_BYTES - 1) // (8 * UNIT_BYTES)


def new_store(nbytes: int, device: torch.device) -> Store:
    values = torch.empty(nbytes, dtype=torch.uint8, device=device)
    return Store(values, torch.zeros(COUNTERS, dtype=torch.int64, device=device))


def roomy_store(tiles: int, dtype: torch.dtype, device: torch.device) -> Store:
    """A store that holds `tiles` tiles at any density."""
    nbytes = tiles * TILE * TILE * dtype.itemsize
    if nbytes > MAX_BYTES:
        raise ValueError(f"cannot pack {nbytes:,} bytes at once: 32-bit prefixes address {MAX_BYTES:,}")
    return new_store(nbytes, device)


def new_index(tiles: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """An unwritten mask and prefix."""
    return like.new_empty(tiles, MASK_WORDS, dtype=torch.int32), like.new_empty(tiles, dtype=torch.int32)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor as kernels take it: contiguous, from a 16-byte boundary. A copy only where it is not."""
    if tensor.is_contiguous() and tensor.data_ptr() % UNIT_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
