"""What one warp does with one tile.

A tile is four bands of 32 patches. A lane holds one patch of each band, so 16 quads in all: quad 4 * band + i is row i
of that patch. The warp has a stage, 8 KiB of shared memory, in which the tile's nonzero values lie side by side on
their way to or from the store. That is room for any density, and no warp ever waits for another.

`cache` is the tuple (mask, prefix, values, counters, capacity), and `hidden` is (activation, grad, grad_sums).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import CURSOR, MISS, MISSED, as_unsigned, units_for
from . import ptx

STAGE_BYTES = gl.constexpr(8192)


@gluon.jit
def locate(tile_row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    """A place: the tile's number, this lane's first row and column, and the rows that exist from there on."""
    row, column = tile_row * 64 + (ptx.lane() >> 3) * 4, tile_column * 64 + (ptx.lane() & 7) * 8
    return tile_row.to(gl.int64) * (COLUMNS // 64) + tile_column, row, column, rows - row


@gluon.jit
def _quad_pointer(matrix: gl.tensor, place: gl.tuple, QUAD: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    ROW: gl.constexpr = QUAD // 4 * 16 + QUAD % 4
    _, row, column, rows_left = place
    return matrix + (row.to(gl.int64) * COLUMNS + column) + ROW * COLUMNS, ROW < rows_left


@gluon.jit
def load_tile(matrix: gl.tensor, place: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    quads: gl.tuple = ()
    for q in gl.static_range(16):
        pointer, inside = _quad_pointer(matrix, place, q, COLUMNS)
        quads += (ptx.load_quad(pointer, inside),)
    return quads


@gluon.jit
def load_grads(hidden: gl.tuple, place: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    """The tile of `grad`, or 16 placeholders if there is none."""
    return (gl.to_tensor(0),) * 16 if hidden[1] is None else load_tile(hidden[1], place, COLUMNS)


@gluon.jit
def store_quad(matrix: gl.tensor, place: gl.tuple, quad: ptx.Quad, QUAD: gl.constexpr, COLUMNS: gl.constexpr) -> None:
    pointer, inside = _quad_pointer(matrix, place, QUAD, COLUMNS)
    ptx.store_quad(pointer, quad, inside)


@gluon.jit
def staged_quad(stage: gl.tensor, place: gl.tuple, QUAD: gl.constexpr) -> ptx.Quad:
    """From a stage in which the matmul has left a dense tile: rows of 128 bytes, their units swizzled by the row."""
    ROW: gl.constexpr = QUAD // 4 * 16 + QUAD % 4
    row = (ptx.lane() >> 3) * 4 + QUAD % 4
    unit = (ptx.lane() ^ row) & 7
    return ptx.load_shared_quad(stage + row * 128 + unit * 16 + QUAD // 4 * 2048, ROW < place[3])


@gluon.jit
def staged_value(stage: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """The bits of any one value of that tile."""
    return ptx.load_shared_value(stage + row * 128 + (column ^ (row & 7) * 8) * 2)


@gluon.jit
def staged_tile(stage: gl.tensor, place: gl.tuple) -> gl.tuple:
    quads: gl.tuple = ()
    for q in gl.static_range(16):
        quads += (staged_quad(stage, place, q),)
    ptx.sync_warp()  # from here on, the stage may be overwritten
    return quads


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
        bits = gl.to_tensor(0)
        for i in gl.static_range(8):
            bits += ptx.nonzero_bits(quads[4 * BAND + 2 * half + i // 4][i % 4]) << (2 * i)
        halves += (bits | (bits >> 15),)  # the high values' bits go between the low values'
    return ptx.pair_of(halves[0], halves[1])


@gluon.jit
def _ranks(words: gl.tuple) -> tuple[gl.tuple, gl.tensor]:
    """How many of the tile's values precede each of this lane's patches, and how many there are."""
    ranks: gl.tuple = ()
    count = gl.to_tensor(0)
    for band in gl.static_range(0, 4, 2):  # two bands a scan, since each has at most 1,024 values
        own = ptx.pair_of(ptx.popcount(words[band]), ptx.popcount(words[band + 1]))
        through = ptx.warp_cumsum(own)
        before, totals = through - own, ptx.from_lane(through, 31)
        ranks += (count + (before & 0xFFFF), count + (totals & 0xFFFF) + (before >> 16))
        count += (totals & 0xFFFF) + (totals >> 16)
    return ranks, count


@gluon.jit
def pack(quads: gl.tuple, stage: gl.tensor, place: gl.tuple, cache: gl.tuple, SIGN_PACKING: gl.constexpr) -> None:
    mask, prefix, values, counters, capacity = cache
    tile, lane, always = place[0], ptx.lane(), gl.to_tensor(True)
    words = _mask_word(quads, 0), _mask_word(quads, 1), _mask_word(quads, 2), _mask_word(quads, 3)
    ranks, count = _ranks(words)
    units = units_for(count, 16 - SIGN_PACKING)
    start = ptx.fetch_and_add(counters + CURSOR, units, (lane == 0) & (units > 0))  # it answers during the scatter

    for band in gl.static_range(4):
        ptx.store_word(mask + tile * 128 + band * 32 + lane, words[band], always)
        at = stage + 2 * ranks[band]
        for bit in gl.static_range(32):
            at = ptx.push(at, words[band], bit, quads[4 * band + bit // 8][bit % 8 // 2] >> (bit % 2 * 16))
    ptx.sync_warp()

    start = ptx.from_lane(gl.where(start + units <= capacity, start, MISS).to(gl.int32), 0)
    ptx.store_word(prefix + tile, start, lane == 0)
    if start == MISS:
        ptx.count_one(counters + MISSED, lane == 0)
    else:
        if SIGN_PACKING:
            for borrower in range(lane, count - 8 * units, 32):
                value = ptx.load_shared_value(stage + 16 * units + 2 * borrower)
                lenders = _lenders(stage, borrower)
                for bit in gl.static_range(15):
                    lent = lenders[bit] | ((value << (15 - bit)) & 0x8000)
                    ptx.store_shared_value(stage + 30 * borrower + 2 * bit, lent)
            ptx.sync_warp()
        for unit in range(lane, units, 32):
            quad = ptx.load_shared_quad(stage + 16 * unit, always)
            ptx.store_quad(values + (as_unsigned(start) + unit) * 16, quad, always)


@gluon.jit
def _lenders(stage: gl.tensor, borrower: gl.tensor) -> gl.tuple:
    """The 15 head values whose sign bits hold one value of the tail."""
    lenders: gl.tuple = ()
    for bit in gl.static_range(15):
        lenders += (ptx.load_shared_value(stage + 30 * borrower + 2 * bit),)
    return lenders


@gluon.jit
def load_index(place: gl.tuple, cache: gl.tuple) -> tuple[gl.tensor, gl.tuple]:
    """The tile's prefix, and this lane's word of each band."""
    words = cache[0] + place[0] * 128 + ptx.lane()
    return gl.load(cache[1] + place[0]), (gl.load(words), gl.load(words + 32), gl.load(words + 64), gl.load(words + 96))


@gluon.jit
def prefetch_values(start: gl.tensor, words: gl.tuple, cache: gl.tuple) -> None:
    count = ptx.popcount(words[0]) + ptx.popcount(words[1]) + ptx.popcount(words[2]) + ptx.popcount(words[3])
    nbytes = 16 * units_for(ptx.warp_sum(count), 15)  # no more than the tile has, with sign packing or without
    for line in gl.static_range(2):
        offset = (line * 32 + ptx.lane()) * 128
        ptx.prefetch(cache[2] + as_unsigned(start) * 16 + offset, (start != MISS) & (offset < nbytes))


@gluon.jit
def stage_values(
    start: gl.tensor, words: gl.tuple, stage: gl.tensor, cache: gl.tuple, SIGN_PACKING: gl.constexpr
) -> gl.tuple:
    """Brings the tile's values to the stage, and returns the address of this lane's first in each band."""
    lane = ptx.lane()
    ranks, count = _ranks(words)
    units = units_for(count, 16 - SIGN_PACKING)
    for unit in range(lane, units, 32):
        ptx.start_copy(stage + 16 * unit, cache[2] + (as_unsigned(start) + unit) * 16)
    ptx.finish_copies()
    ptx.sync_warp()
    if SIGN_PACKING:
        for borrower in range(lane, count - 8 * units, 32):
            lenders, value = _lenders(stage, borrower), gl.to_tensor(0)
            for bit in gl.static_range(15):
                value |= (lenders[bit] & 0x8000) >> (15 - bit)
            ptx.store_shared_value(stage + 16 * units + 2 * borrower, value)
        ptx.sync_warp()
    return [stage + 2 * rank for rank in ranks]


@gluon.jit
def gather_band(word: gl.tensor, at: gl.tensor, SIGN_PACKING: gl.constexpr) -> gl.tuple:
    """This lane's four quads of one band, from staged values."""
    quads: gl.tuple = ()
    for row in gl.static_range(4):
        quad: gl.tuple = ()
        for column in gl.static_range(0, 8, 2):
            at, low = ptx.pull(at, word, 8 * row + column)
            at, high = ptx.pull(at, word, 8 * row + column + 1)
            quad += (ptx.pair_of(low, high) & (0x7FFF7FFF if SIGN_PACKING else -1),)
        quads += (quad,)
    return quads


@gluon.jit
def activate_and_pack(
    z: gl.tuple,
    activation: gl.tensor,
    stage: gl.tensor,
    place: gl.tuple,
    cache: gl.tuple,
    COLUMNS: gl.constexpr,
    SQUARED: gl.constexpr,
    SIGN_PACKING: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = activation.dtype.element_ty
    r = [relu(quad, DTYPE) for quad in z]
    for q in gl.static_range(16):
        store_quad(activation, place, activate(r[q], SQUARED, DTYPE), q, COLUMNS)
    pack(r, stage, place, cache, SIGN_PACKING)


@gluon.jit
def no_sums() -> gl.tuple:
    return (gl.to_tensor(0.0),) * 8


@gluon.jit
def add_to_sums(sums: gl.tuple, quad: ptx.Quad, DTYPE: gl.constexpr) -> gl.tuple:
    added: gl.tuple = ()
    for i in gl.static_range(4):
        low, high = ptx.widen(quad[i], DTYPE)
        added += (sums[2 * i] + low, sums[2 * i + 1] + high)
    return added


@gluon.jit
def store_sums(grad_sums: gl.tensor, sums: gl.tuple, place: gl.tuple) -> None:
    """Adds up the four lanes that share 8 columns."""
    lane = ptx.lane()
    totals: gl.tuple = ()
    for i in gl.static_range(8):
        total = sums[i]
        for distance in gl.static_range(8, 17, 8):
            total += ptx.from_lane(total, lane ^ distance)
        totals += (total.to(gl.int32, bitcast=True),)
    grad_sums += place[0] * 64 + (lane & 7) * 8  # a row of sums has 64 for each tile of its row of tiles
    ptx.store_quad(grad_sums, totals[:4], lane < 8)
    ptx.store_quad(grad_sums + 4, totals[4:], lane < 8)


@gluon.jit
def differentiate(
    r: ptx.Quad,
    grads: ptx.Quad,
    sums: gl.tuple,
    place: gl.tuple,
    hidden: gl.tuple,
    QUAD: gl.constexpr,
    COLUMNS: gl.constexpr,
    SQUARED: gl.constexpr,
) -> gl.tuple:
    """Completes one quad of `hidden`, and returns the column sums with it added."""
    if hidden[0] is not None:
        store_quad(hidden[0], place, activate(r, SQUARED, hidden[0].dtype.element_ty), QUAD, COLUMNS)
    if hidden[1] is not None:
        DTYPE: gl.constexpr = hidden[1].dtype.element_ty
        dz: gl.tuple = ()
        for i in gl.static_range(4):
            grad = grads[i]
            if SQUARED:
                grad = ptx.pairwise("mul", grad, ptx.pairwise("add", r[i], r[i], DTYPE), DTYPE)
            # A selection, since an infinite gradient must not get past a zero.
            dz += (grad & ptx.pairwise("set.neu.u32", r[i], 0, DTYPE),)
        store_quad(hidden[1], place, dz, QUAD, COLUMNS)
        if hidden[2] is not None:
            sums = add_to_sums(sums, dz, DTYPE)
    return sums


@gluon.jit
def unpack_and_differentiate(
    start: gl.tensor,
    words: gl.tuple,
    grads: gl.tuple,
    stage: gl.tensor,
    place: gl.tuple,
    cache: gl.tuple,
    hidden: gl.tuple,
    COLUMNS: gl.constexpr,
    SQUARED: gl.constexpr,
    SIGN_PACKING: gl.constexpr,
) -> None:
    firsts, sums = stage_values(start, words, stage, cache, SIGN_PACKING), no_sums()
    for band in gl.static_range(4):
        r = gather_band(words[band], firsts[band], SIGN_PACKING)
        for i in gl.static_range(4):
            sums = differentiate(r[i], grads[4 * band + i], sums, place, hidden, 4 * band + i, COLUMNS, SQUARED)
    if hidden[2] is not None:
        store_sums(hidden[2], sums, place)
