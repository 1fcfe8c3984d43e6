"""What one warp does with one tile, which it holds as `matmul.tiles` describes.

The warp has a stage, 8 KiB of shared memory, in which the tile's nonzero values lie side by side on their way to or
from the store. That is room for any density, and no warp waits for another here. Values have 16 BITS or 8.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.hidden import Hidden
from ...storage.format import Tiles
from ..common import CURSOR, MISS, MISSED, as_unsigned, units_for
from ..matmul import ptx, tiles
from ..matmul.tiles import Tile


class Cache(NamedTuple):
    """`Tiles`, as a kernel takes them."""

    mask: Tensor
    prefix: Tensor
    store: Tensor
    counters: Tensor
    nbytes: int  # a multiple of 16, so that a new size compiles no kernel
    SIGN_PACKING: gl.constexpr


def cache_of(packed: Tiles) -> Cache:
    values, counters = packed.store
    return Cache(packed.mask, packed.prefix, values, counters, values.nbytes & -16, gl.constexpr(packed.sign_packing))


def operands_of(hidden: Hidden) -> Hidden:
    return Hidden(*hidden.tensors, gl.constexpr(hidden.squared), hidden.scaled)


@gluon.jit
def relu(quad: ptx.Quad, DTYPE: gl.constexpr) -> ptx.Quad:
    """Never sets a sign bit: -0.0 counts as below 0.0, and any NaN becomes 0x7FFF."""
    return [ptx.pairwise("max.NaN", pair, 0, DTYPE) for pair in quad]


@gluon.jit
def activate(r: ptx.Quad, SQUARED: gl.constexpr, DTYPE: gl.constexpr) -> ptx.Quad:
    if SQUARED:
        r = [ptx.pairwise("mul", pair, pair, DTYPE) for pair in r]
    return r


@gluon.jit
def _mask_word(quads: gl.tuple, BAND: gl.constexpr) -> gl.tensor:
    halves: gl.tuple = ()
    for half in gl.static_range(2):
        rows = quads[4 * BAND + 2 * half : 4 * BAND + 2 * half + 2]
        if len(rows[0]) == 2:
            halves += (ptx.choose_bytes(_flags_on_top(rows[0]), _flags_on_top(rows[1]), 0x73),)
        else:
            bits = gl.to_tensor(0)
            for i in gl.static_range(8):
                bits += ptx.nonzero_bits(rows[i // 4][i % 4]) << (2 * i)
            halves += (bits | (bits >> 15),)  # the high values' bits go between the low values'
    return ptx.pair_of(halves[0], halves[1])


@gluon.jit
def _flags_on_top(words: gl.tuple) -> gl.tensor:
    """The top byte says which of eight bytes have any bit set. The product brings their flags together."""
    flags = [(((word & 0x7F7F7F7F) + 0x7F7F7F7F | word) & ~0x7F7F7F7F).to(gl.uint32) for word in words]
    return (((flags[0] >> 4) + flags[1]) * 0x00204081).to(gl.int32)


@gluon.jit
def _ranks(words: gl.tuple) -> tuple[gl.tuple, gl.tensor]:
    """How many of the tile's values precede each of this lane's fragments, and how many there are."""
    ranks: gl.tuple = ()
    count = gl.to_tensor(0)
    for band in gl.static_range(0, 4, 2):  # two bands a scan, since each has at most 1,024 values
        own = ptx.pair_of(ptx.popcount(words[band]), ptx.popcount(words[band + 1]))
        through = ptx.warp_cumsum(own)
        before, totals = through - own, ptx.from_lane(through, 31)
        ranks += (count + (before & 0xFFFF), count + (totals & 0xFFFF) + (before >> 16))
        count += (totals & 0xFFFF) + (totals >> 16)
    return ranks, count


class Index(NamedTuple):
    words: gl.tuple  # this lane's of the mask, one for each band
    ranks: gl.tuple
    count: gl.tensor
    units: gl.tensor


@gluon.jit
def index_of(quads: gl.tuple, cache: Cache) -> Index:
    words = _mask_word(quads, 0), _mask_word(quads, 1), _mask_word(quads, 2), _mask_word(quads, 3)
    ranks, count = _ranks(words)
    return Index(words, ranks, count, units_for(count, 4 * len(quads[0]) - cache.SIGN_PACKING))


@gluon.jit
def pack(quads: gl.tuple, tile: Tile, cache: Cache) -> None:
    index = index_of(quads, cache)
    # The answer comes during the scatter.
    start = ptx.fetch_and_add(cache.counters + CURSOR, index.units, (ptx.lane() == 0) & (index.units > 0))
    scatter(quads, index, tile, cache)
    store_values(start, index, tile, cache, 4 * len(quads[0]))


@gluon.jit
def scatter(quads: gl.tuple, index: Index, tile: Tile, cache: Cache) -> None:
    """Stores the mask, and lines the nonzero values up on the stage."""
    BITS: gl.constexpr = 4 * len(quads[0])
    for band in gl.static_range(4):
        ptx.store_word(cache.mask + tile.number * 128 + band * 32 + ptx.lane(), index.words[band], gl.to_tensor(True))
        at = tile.stage + BITS // 8 * index.ranks[band]
        for bit in gl.static_range(32):
            value = quads[4 * band + bit // 8][bit % 8 * BITS // 32] >> (bit * BITS % 32)
            at = ptx.push(at, index.words[band], bit, value, BITS)
    ptx.sync_warp()


@gluon.jit
def store_values(start: gl.tensor, index: Index, tile: Tile, cache: Cache, BITS: gl.constexpr) -> None:
    """From the stage to the units that begin at lane 0's `start`, if the store has them."""
    stage, lane, always, count, units = tile.stage, ptx.lane(), gl.to_tensor(True), index.count, index.units
    start = ptx.from_lane(gl.where(start + units <= cache.nbytes >> 4, start, MISS).to(gl.int32), 0)
    ptx.store_word(cache.prefix + tile.number, start, lane == 0)
    if start == MISS:
        ptx.count_one(cache.counters + MISSED, lane == 0)
    else:
        if cache.SIGN_PACKING:
            for tail in range(lane, count - 128 // BITS * units, 32):
                value = ptx.load_shared_value(stage + 16 * units + BITS // 8 * tail, BITS)
                carriers = _carriers(stage, tail, BITS)
                for bit in gl.static_range(BITS - 1):
                    carrier = carriers[bit] | ((value << (BITS - 1 - bit)) & (1 << BITS - 1))
                    ptx.store_shared_value(_carrier_at(stage, tail, bit, BITS), carrier, BITS)
            ptx.sync_warp()
        for unit in range(lane, units, 32):
            quad = ptx.load_shared_quad(stage + 16 * unit, always)
            ptx.store_quad(cache.store + (as_unsigned(start) + unit) * 16, quad, always)


@gluon.jit
def _carrier_at(stage: gl.tensor, tail: gl.tensor, BIT: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    return stage + BITS // 8 * (BITS - 1) * tail + BITS // 8 * BIT


@gluon.jit
def _carriers(stage: gl.tensor, tail: gl.tensor, BITS: gl.constexpr) -> gl.tuple:
    """The head values whose sign bits hold one value of the tail."""
    carriers: gl.tuple = ()
    for bit in gl.static_range(BITS - 1):
        carriers += (ptx.load_shared_value(_carrier_at(stage, tail, bit, BITS), BITS),)
    return carriers


@gluon.jit
def load_index(tile: Tile, cache: Cache) -> tuple[gl.tensor, gl.tuple]:
    """The tile's prefix, and this lane's word of each band."""
    at = cache.mask + tile.number * 128 + ptx.lane()
    return gl.load(cache.prefix + tile.number), (gl.load(at), gl.load(at + 32), gl.load(at + 64), gl.load(at + 96))


@gluon.jit
def prefetch_values(upper: Tile, lower: Tile, cache: Cache, BITS: gl.constexpr) -> None:
    indices = load_index(upper, cache), load_index(lower, cache)
    for half in gl.static_range(2):
        start, words = indices[half]
        count = ptx.popcount(words[0]) + ptx.popcount(words[1]) + ptx.popcount(words[2]) + ptx.popcount(words[3])
        nbytes = 16 * units_for(ptx.warp_sum(count), BITS - 1)  # no more than the tile has, sign-packed or not
        for line in gl.static_range(BITS // 8):
            offset = (line * 32 + ptx.lane()) * 128
            ptx.prefetch(cache.store + as_unsigned(start) * 16 + offset, (start != MISS) & (offset < nbytes))


@gluon.jit
def stage_values(start: gl.tensor, words: gl.tuple, stage: gl.tensor, cache: Cache, BITS: gl.constexpr) -> gl.tuple:
    """Brings the tile's values to the stage, and returns the address of this lane's first in each band."""
    lane = ptx.lane()
    ranks, count = _ranks(words)
    units = units_for(count, BITS - cache.SIGN_PACKING)
    for unit in range(lane, units, 32):
        ptx.start_copy(stage + 16 * unit, cache.store + (as_unsigned(start) + unit) * 16)
    ptx.finish_copies()
    ptx.sync_warp()
    if cache.SIGN_PACKING:
        for tail in range(lane, count - 128 // BITS * units, 32):
            carriers, value = _carriers(stage, tail, BITS), gl.to_tensor(0)
            for bit in gl.static_range(BITS - 1):
                value |= (carriers[bit] & (1 << BITS - 1)) >> (BITS - 1 - bit)
            ptx.store_shared_value(stage + 16 * units + BITS // 8 * tail, value, BITS)
        ptx.sync_warp()
    return [stage + BITS // 8 * rank for rank in ranks]


@gluon.jit
def gather_band(word: gl.tensor, at: gl.tensor, SIGN_PACKING: gl.constexpr, BITS: gl.constexpr) -> gl.tuple:
    """This lane's four quads of one band, from staged values."""
    quads: gl.tuple = ()
    for row in gl.static_range(4):
        quad: gl.tuple = ()
        for column in gl.static_range(0, 8, 2):
            at, low = ptx.pull(at, word, 8 * row + column, BITS)
            at, high = ptx.pull(at, word, 8 * row + column + 1, BITS)
            quad += (ptx.choose_bytes(low, high, 0x5410 if BITS == 16 else 0x40),)
        if BITS == 8:
            quad = ptx.pair_of(quad[0], quad[1]), ptx.pair_of(quad[2], quad[3])
        if SIGN_PACKING:
            quad = [values & (0x7FFF7FFF if BITS == 16 else 0x7F7F7F7F) for values in quad]
        quads += (quad,)
    return quads


@gluon.jit
def store_activation(z: gl.tuple, activation: gl.tensor, tile: Tile, SQUARED: gl.constexpr) -> gl.tuple:
    """Returns relu(z), which is what gets packed."""
    DTYPE: gl.constexpr = activation.dtype.element_ty
    r = [relu(quad, DTYPE) for quad in z]
    for q in gl.static_range(16):
        tiles.store_quad(activation, tile, activate(r[q], SQUARED, DTYPE), q)
    return r


class _Totals(NamedTuple):
    """What `differentiate` carries from band to band."""

    sums: gl.tuple  # of this lane's eight columns
    bias: ptx.Quad
    inverses: gl.tuple  # four for each band


@gluon.jit
def start_totals(tile: Tile, hidden: Hidden) -> _Totals:
    bias, inverses = gl.to_tensor(0), gl.to_tensor(0)
    if hidden.scaled is not None:
        bias, inverses = ptx.load_quad(hidden.scaled.bias + tile.column, gl.to_tensor(True)), ()
        for band in gl.static_range(4):
            inverses += (tiles.row_values(hidden.scaled.inverses, tile, band),)
    return _Totals(tiles.no_sums(), bias, inverses)


@gluon.jit
def differentiate(
    r: gl.tuple, grads: gl.tuple, totals: _Totals, tile: Tile, hidden: Hidden, BAND: gl.constexpr
) -> _Totals:
    """Completes one band of `hidden`, from its four quads of relu(z) and of the activation's gradient."""
    DTYPE: gl.constexpr = (hidden.activation if hidden.grad is None else hidden.grad).dtype.element_ty
    sums, dzs = totals.sums, ()
    for i in gl.static_range(4):
        if hidden.activation is not None:
            tiles.store_quad(hidden.activation, tile, activate(r[i], hidden.squared, DTYPE), 4 * BAND + i)
        if hidden.grad is not None:
            dzs += (_pull_back(r[i], grads[i], hidden.squared, hidden.scaled is None, DTYPE),)
            tiles.store_quad(hidden.grad, tile, dzs[i], 4 * BAND + i)
            if hidden.grad_sums is not None and hidden.scaled is None:
                sums = tiles.add_to_sums(sums, ptx.widen_quad(dzs[i], DTYPE))
    if hidden.scaled is not None:
        products: gl.tuple = ()
        for i in gl.static_range(4):
            products += (_inner_product(dzs[i], r[i], totals.bias, DTYPE),)
        tiles.store_row_sums(hidden.scaled.products, products, tile, BAND)
        sums = tiles.add_to_sums(sums, ptx.widen_quad(_weighted_sum(dzs, totals.inverses[BAND], DTYPE), DTYPE))
    if BAND == 3 and hidden.grad_sums is not None:
        tiles.store_column_sums(hidden.grad_sums, sums, tile)
    return _Totals(sums, totals.bias, totals.inverses)


@gluon.jit
def _pull_back(
    r: ptx.Quad, grads: ptx.Quad, SQUARED: gl.constexpr, STOPS_INFINITY: gl.constexpr, DTYPE: gl.constexpr
) -> ptx.Quad:
    dz: gl.tuple = ()
    for i in gl.static_range(4):
        grad = grads[i]
        if SQUARED:
            grad = ptx.pairwise("mul", grad, ptx.pairwise("add", r[i], r[i], DTYPE), DTYPE)
        if STOPS_INFINITY or not SQUARED:  # a product with zero would make a NaN of it
            grad &= ptx.pairwise("set.neu.u32", r[i], 0, DTYPE)
        dz += (grad,)
    return dz


@gluon.jit
def _weighted_sum(quads: gl.tuple, weights: gl.tuple, DTYPE: gl.constexpr) -> ptx.Quad:
    """Of four rows, in their own type. Most of the terms are zero, so it seldom rounds more than once."""
    total: gl.tuple = ()
    for pair in gl.static_range(4):
        own = gl.to_tensor(0)
        for i in gl.static_range(4):
            own = ptx.multiply_add(quads[i][pair], ptx.narrow(weights[i], weights[i], DTYPE), own, DTYPE)
        total += (own,)
    return total


@gluon.jit
def _inner_product(dz: ptx.Quad, r: ptx.Quad, bias: ptx.Quad, DTYPE: gl.constexpr) -> gl.tensor:
    """Of dz and z - bias. Where r is not z, dz is zero."""
    total = gl.to_tensor(0)
    for i in gl.static_range(4):
        total = ptx.multiply_add(dz[i], ptx.pairwise("sub", r[i], bias[i], DTYPE), total, DTYPE)
    low, high = ptx.widen(total, DTYPE)
    return low + high


@gluon.jit
def unpack_and_differentiate(
    start: gl.tensor, words: gl.tuple, grads: gl.tuple, tile: Tile, cache: Cache, hidden: Hidden
) -> None:
    BITS: gl.constexpr = 16 if hidden.activation is None else hidden.activation.dtype.element_ty.primitive_bitwidth
    totals = start_totals(tile, hidden)
    firsts = stage_values(start, words, tile.stage, cache, BITS)
    for band in gl.static_range(4):
        r = gather_band(words[band], firsts[band], cache.SIGN_PACKING, BITS)
        totals = differentiate(r, grads[4 * band : 4 * band + 4], totals, tile, hidden, band)


@gluon.jit
def load_grads(tile: Tile, hidden: Hidden) -> gl.tuple:
    """The tile of `grad`, or 16 placeholders if there is none."""
    return (gl.to_tensor(0),) * 16 if hidden.grad is None else tiles.load(hidden.grad, tile)
