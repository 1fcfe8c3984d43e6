"""Ways to pack a sparse matrix and unpack it again: the tile kernels, plain PyTorch and CSR."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitsparse.kernels.interface import Kernels
from bitsparse.storage.format import BITS_DTYPE, CURSOR, UNIT_BYTES, Tiles, new_index, roomy_store, tile_count


class Packer(NamedTuple):
    """For one matrix, which has been packed once when this is made."""

    pack: Callable[[], object]
    unpack: Callable[[], Tensor]
    stored_bytes: int
    before_pack: Callable[[], object] = lambda: None


def sparse_matrix(rows: int, columns: int, nonzero: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values from 1 to 4, which no type rounds to zero, at independent random places."""
    values = torch.empty(rows, columns, device=device).uniform_(1, 4)
    return values.mul_(torch.rand_like(values) < nonzero).to(dtype)


def bits(matrix: Tensor) -> Tensor:
    return matrix.view(BITS_DTYPE[matrix.dtype])


def tiled(matrix: Tensor, backend: Kernels, sign_packing: bool) -> Packer:
    """The bare kernels, into a store that is already there, as an arena's is."""
    count, out = tile_count(*matrix.shape), torch.empty_like(matrix)
    tiles = Tiles(*new_index(count, matrix), roomy_store(count, matrix.dtype, matrix.device), sign_packing)
    bits(out).fill_(-1)  # so that what unpack leaves unwritten shows
    backend.pack(matrix, tiles)

    def unpack() -> Tensor:
        backend.unpack(out, tiles)
        return out

    stored = tiles.mask.nbytes + tiles.prefix.nbytes + int(tiles.store.counters[CURSOR]) * UNIT_BYTES
    return Packer(lambda: backend.pack(matrix, tiles), unpack, stored, tiles.store.counters.zero_)


def plain_pytorch(matrix: Tensor) -> Packer:
    """A bitmask, masked_select and masked_scatter."""
    flat = bits(matrix).flatten()
    places = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=matrix.device)

    def pack() -> tuple[Tensor, Tensor]:
        kept = flat != 0
        return (kept.view(-1, 8) * places).sum(1, dtype=torch.uint8), flat.masked_select(kept)

    def unpack() -> Tensor:
        kept = (mask[:, None] & places).flatten() != 0
        return torch.zeros_like(flat).masked_scatter_(kept, values).view(matrix.dtype).view(matrix.shape)

    mask, values = pack()
    return Packer(pack, unpack, mask.nbytes + values.nbytes)


def csr(matrix: Tensor) -> Packer:
    """PyTorch's own conversions. It makes 64-bit indices; the bytes are counted for the 32 bits that would do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        packed = matrix.to_sparse_csr()
    stored = packed.values().nbytes + 4 * (packed.crow_indices().numel() + packed.col_indices().numel())
    return Packer(matrix.to_sparse_csr, packed.to_dense, stored)
