"""`pack` and `unpack`: any tensor in the tile format, at its exact size."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import kernels_for
from .storage import format
from .storage.format import BITS_DTYPE, CURSOR, SIGNED, TILE, UNIT_BYTES, Store, Tiles


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor's nonzero values and where they stood. The layout is for memory only, and may change."""

    shape: torch.Size
    dtype: torch.dtype
    sign_packing: bool
    mask: Tensor
    prefix: Tensor
    values: Tensor

    @property
    def nbytes(self) -> int:
        return self.mask.nbytes + self.prefix.nbytes + self.values.nbytes


def pack(x: Tensor, sign_packing: bool = False) -> Packed:
    """Store `x` without its zeros. This waits once for the device, and briefly takes as much memory again as `x`.

    `sign_packing` saves one more bit a value, and refuses a tensor in which a sign bit is set.
    """
    if x.dtype not in BITS_DTYPE:
        raise TypeError(f"cannot pack {x.dtype}; the types are {', '.join(map(str, BITS_DTYPE))}")
    # As a matrix of one tile's width, any shape has whole tiles but for its last.
    flat = format.aligned(x.detach().resolve_neg()).view(-1)
    if ragged := -len(flat) % TILE:
        flat = F.pad(flat.view(BITS_DTYPE[x.dtype]), (0, ragged)).view(x.dtype)
    matrix = flat.view(-1, TILE)
    count = format.tile_count(*matrix.shape)
    tiles = Tiles(*format.new_index(count, x), format.roomy_store(count, x.dtype, x.device), sign_packing)
    if count:
        with torch.cuda.device_of(matrix):
            kernels_for(matrix).pack(matrix, tiles)
    counters = tiles.store.counters.tolist()
    if counters[SIGNED]:
        raise ValueError("sign packing needs every sign bit clear, but x holds a negative value, -0.0 or a signed NaN")
    values = tiles.store.values[: counters[CURSOR] * UNIT_BYTES].clone()
    return Packed(x.shape, x.dtype, sign_packing, tiles.mask, tiles.prefix, values)


def unpack(packed: Packed) -> Tensor:
    """A contiguous tensor with the very bits that were packed."""
    numel = packed.shape.numel()
    matrix = packed.mask.new_empty(-(-numel // TILE), TILE, dtype=packed.dtype)
    if numel:
        store = Store(packed.values, packed.mask.new_empty(0, dtype=torch.int64))  # unpacking counts nothing
        with torch.cuda.device_of(matrix):
            kernels_for(matrix).unpack(matrix, Tiles(packed.mask, packed.prefix, store, packed.sign_packing))
    return matrix.view(-1)[:numel].view(packed.shape)
