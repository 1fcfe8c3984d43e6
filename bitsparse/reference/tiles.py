"""The tile operations in plain PyTorch: the CPU path, and the oracle that the kernels are tested against.

Matrices are contiguous and results are written in place.
"""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor

from ..storage.format import BITS_DTYPE, CURSOR, MISS, MISSED, SIGNED, TILE, UNIT_BYTES, Tiles, tile_grid, units_for
from .hidden import Hidden, Up, activate, unsigned_relu
from .routing import Routing
from .scaled import E4M3, Scaled, matmul, round_to

_counting = threading.Lock()  # for threads that share a store, as the kernels add atomically


def pack(matrix: Tensor, tiles: Tiles) -> None:
    """Append the matrix to the store and write its mask and prefix."""
    store, size = tiles.store, matrix.itemsize
    values = _to_tiles(matrix.view(BITS_DTYPE[matrix.dtype]))
    kept = values != 0
    bits = kept.view(-1, 8).to(torch.uint8) << _range(8, kept, torch.uint8)
    tiles.mask.view(torch.uint8).view(-1).copy_(bits.sum(1, dtype=torch.uint8))

    counts = kept.sum(1)
    units = units_for(counts, size, tiles.sign_packing)
    with _counting:
        ends = store.counters[CURSOR] + units.cumsum(0)
        fits = (ends <= store.capacity) | (units == 0)
        store.counters[CURSOR] += units.sum()
        store.counters[MISSED] += (~fits).sum()
    tiles.prefix.copy_(torch.where(fits, torch.where(units == 0, 0, ends - units), MISS))

    room = units * fits * (UNIT_BYTES // size)
    compact = torch.zeros_like(values).masked_scatter_(_first(counts), values.masked_select(kept))
    if tiles.sign_packing:
        store.counters[SIGNED] += (values < 0).any(1).sum()
        width = 8 * size - 1
        tail = compact.gather(1, _tail_places(room, width))
        signs = ((tail[..., None] >> _range(width, tail, tail.dtype)) << width).flatten(1)
        compact[:, : signs.shape[1]] |= signs
    stream = compact.masked_select(_first(room))
    start = int(ends[0] - units[0]) * UNIT_BYTES
    store.values[start : start + stream.nbytes] = stream.view(torch.uint8)


def unpack(matrix: Tensor, tiles: Tiles) -> None:
    """Fill the matrix. What stands in a tile that missed is unspecified."""
    size, bits_dtype = matrix.itemsize, BITS_DTYPE[matrix.dtype]
    mask = tiles.mask.view(torch.uint8)
    kept = ((mask[..., None] >> _range(8, mask, torch.uint8)) & 1).flatten(1).bool() & (tiles.prefix != MISS)[:, None]
    counts = kept.sum(1)
    units = units_for(counts, size, tiles.sign_packing)
    room = units * (UNIT_BYTES // size)

    shifts = (tiles.prefix.long() & 0xFFFFFFFF) - (units.cumsum(0) - units)
    places = shifts.repeat_interleave(units) + _range(int(units.sum()), units)
    stream = tiles.store.values.view(-1, UNIT_BYTES)[places].view(bits_dtype)
    compact = torch.zeros_like(kept, dtype=bits_dtype).masked_scatter_(_first(room), stream)
    if tiles.sign_packing:
        width = 8 * size - 1
        places = _tail_places(room, width)
        signs = (compact[:, : places.shape[1] * width] < 0).to(bits_dtype).unflatten(1, (-1, width))
        tail = (signs << _range(width, signs, bits_dtype)).sum(2, dtype=bits_dtype)
        compact = compact.bitwise_and_(torch.iinfo(bits_dtype).max).scatter_(1, places, tail)
    values = torch.zeros_like(compact).masked_scatter_(kept, compact.masked_select(_first(counts)))
    matrix.view(bits_dtype).copy_(_from_tiles(values, matrix))


def activate_and_pack(z: Tensor, tiles: Tiles, squared: bool) -> None:
    """Pack relu(z), and turn z into the activation."""
    pack(z.masked_fill_(z <= 0, 0).abs_(), tiles)  # abs, since a NaN may have its sign bit set
    if squared:
        z.square_()


def unpack_and_differentiate(hidden: Hidden, tiles: Tiles) -> None:
    """Complete `hidden` for the tiles that the store holds."""
    r = torch.empty_like(hidden.like)
    unpack(r, tiles)
    _differentiate(r, hidden, tiles.prefix != MISS)


def recompute_and_differentiate(hidden: Hidden, tiles: Tiles, up: Up) -> None:
    """Complete `hidden` for the tiles that missed."""
    if tiles.store.counters[MISSED]:
        _differentiate(F.linear(*up).relu_(), hidden, tiles.prefix == MISS)


def recompute_e4m3(r: Scaled, tiles: Tiles, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> None:
    """Fill in r = relu(z) for the tiles that missed. `dtype` is the type that z had."""
    if tiles.store.counters[MISSED]:
        remade = round_to(unsigned_relu(matmul(x, weight.T, dtype, bias)), r.scale, E4M3)
        r.data.copy_(with_misses_from(remade, r.data, tiles))


def drop(matrix: Tensor, bits: Tensor, keep: Tensor | None = None) -> None:
    """Zero the values whose bit is clear. With `keep`, which has a flag for each value, write the bits first."""
    shifts = _range(8, bits, torch.uint8)
    if keep is not None:
        flags = F.pad(keep.flatten(), (0, -keep.numel() % 8)).view(-1, 8)
        torch.sum(flags.to(torch.uint8) << shifts, 1, dtype=torch.uint8, out=bits)
    matrix.view(-1).masked_fill_((bits[:, None] >> shifts & 1).flatten()[: matrix.numel()] == 0, 0)


def combine(matrix: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
    """The weighted sum of each token's rows."""
    chosen = matrix[routing.rows].float() * (1 if weights is None else weights[..., None])
    return torch.where(routing.has_expert[routing.rows, None], chosen, 0).sum(1).to(matrix.dtype)


def differentiate_routed(hidden: Tensor, grad: Tensor, routing: Routing, weights: Tensor, squared: bool) -> Tensor:
    """Turn relu(z) into the weighted activation, and the activation's unweighted gradient into that of z.

    Returns the gradient of the weights. What stands in a row without an expert is unspecified, before and after.
    """
    r, g, weight = hidden.float(), grad.float(), weights.flatten()[routing.choices, None].float()
    products = torch.where(routing.has_expert, (g * activate(r, squared)).sum(1), 0)
    grad.copy_(torch.where(r != 0, g * weight * (2 * r if squared else 1), 0))
    hidden.copy_(activate(r, squared) * weight)
    return products[routing.rows].to(weights.dtype)


def recompute_routed(hidden: Tensor, tiles: Tiles, x: Tensor, w_up: Tensor, ends: Tensor) -> None:
    """Fill in relu(z) for the tiles that missed."""
    if tiles.store.counters[MISSED]:
        r = F.grouped_mm(x, w_up.mT, offs=ends).relu_()
        torch.where(_spread_over_values(tiles.prefix == MISS, r), r, hidden, out=hidden)


def with_misses_from(remade: Tensor, held: Tensor, tiles: Tiles) -> Tensor:
    """The unpacked matrix `held`, with the tiles that missed taken from `remade`."""
    bits = BITS_DTYPE[held.dtype]
    missed = _spread_over_values(tiles.prefix == MISS, held)
    return torch.where(missed, remade.view(bits), held.view(bits)).view(held.dtype)


def _spread_over_values(flags: Tensor, like: Tensor) -> Tensor:
    """One flag for each tile, as one for each value of the matrix."""
    grid = flags.view(tile_grid(*like.shape))
    return grid.repeat_interleave(TILE, 1)[:, : like.shape[1]].repeat_interleave(TILE, 0)[: len(like)]


def _differentiate(r: Tensor, hidden: Hidden, chosen: Tensor) -> None:
    inside = _spread_over_values(chosen, r)
    if hidden.activation is not None:
        torch.where(inside, activate(r, hidden.squared), hidden.activation, out=hidden.activation)
    if hidden.grad is not None:
        grad = (hidden.grad * (2 * r) if hidden.squared else hidden.grad).masked_fill(r == 0, 0)
        torch.where(inside, grad, hidden.grad, out=hidden.grad)
        if hidden.grad_sums is not None:
            sums = F.pad(grad, (0, 0, 0, -len(r) % TILE)).unflatten(0, (-1, TILE)).sum(1, dtype=torch.float32)
            torch.where(inside[::TILE], sums, hidden.grad_sums, out=hidden.grad_sums)


def _to_tiles(matrix: Tensor) -> Tensor:
    """[tiles, 4096], each tile in the order of its mask."""
    down, across = tile_grid(*matrix.shape)
    padded = F.pad(matrix, (0, -matrix.shape[1] % TILE, 0, -len(matrix) % TILE))
    return padded.view(down, 16, 4, across, 8, 8).permute(0, 3, 1, 4, 2, 5).reshape(-1, TILE * TILE)


def _from_tiles(values: Tensor, like: Tensor) -> Tensor:
    down, across = tile_grid(*like.shape)
    padded = values.view(down, across, 16, 8, 4, 8).permute(0, 2, 4, 1, 3, 5).reshape(down * TILE, across * TILE)
    return padded[: len(like), : like.shape[1]]


def _tail_places(room: Tensor, width: int) -> Tensor:
    """Where the longest possible tail would stand among each tile's values."""
    return room[:, None] + _range(TILE * TILE // (width + 1), room)


def _first(counts: Tensor) -> Tensor:
    """Selects the first `counts` places of each tile."""
    return _range(TILE * TILE, counts) < counts[:, None]


def _range(length: int, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.arange(length, dtype=dtype, device=like.device)
