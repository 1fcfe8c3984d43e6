"""How a warp holds a tile of 64 x 64 values.

A tile is four bands of 16 rows, and a band is 32 fragments of 4 x 8. A lane holds one fragment of each band, so 16
quads in all: quad 4 * band + i is row i of that fragment. Rows past the matrix's end read as zero and are not written.
In an FP8 matrix, two words take the place of a quad.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx

STAGE_BYTES = gl.constexpr(8192)


class Tile(NamedTuple):
    number: gl.tensor  # in row-major order
    row: gl.tensor  # this lane's first
    column: gl.tensor  # likewise
    rows: gl.tensor  # of the matrix
    columns: gl.tensor  # likewise
    stage: gl.tensor  # the address of the warp's shared memory, where the matmul leaves the tile


@gluon.jit
def locate(down: gl.tensor, across: gl.tensor, rows: gl.tensor, columns: gl.tensor, stage: gl.tensor) -> Tile:
    row, column = down * 64 + (ptx.lane() >> 3) * 4, across * 64 + (ptx.lane() & 7) * 8
    return Tile(down.to(gl.int64) * (columns // 64) + across, row, column, rows, columns, stage)


@gluon.jit
def _quad_pointer(matrix: gl.tensor, tile: Tile, QUAD: gl.constexpr) -> gl.tuple:
    ROW: gl.constexpr = QUAD // 4 * 16 + QUAD % 4
    first = matrix + (tile.row.to(gl.int64) * tile.columns + tile.column)
    return first + ROW * tile.columns, ROW < tile.rows - tile.row


@gluon.jit
def load(matrix: gl.tensor, tile: Tile, FIRST: gl.constexpr = 0, END: gl.constexpr = 16) -> gl.tuple:
    """The same tile of another matrix, or some of its quads."""
    quads: gl.tuple = ()
    for q in gl.static_range(FIRST, END):
        pointer, inside = _quad_pointer(matrix, tile, q)
        if matrix.dtype.element_ty.primitive_bitwidth == 8:
            quads += (ptx.load_two_words(pointer, inside),)
        else:
            quads += (ptx.load_quad(pointer, inside),)
    return quads


@gluon.jit
def prefetch(matrix: gl.tensor, tile: Tile) -> None:
    for half in gl.static_range(2):
        row = (tile.row & -64) + 32 * half + ptx.lane()
        ptx.prefetch(matrix + (row.to(gl.int64) * tile.columns + (tile.column & -64)), row < tile.rows)


@gluon.jit
def store_quad(matrix: gl.tensor, tile: Tile, quad: ptx.Quad, QUAD: gl.constexpr) -> None:
    pointer, inside = _quad_pointer(matrix, tile, QUAD)
    if len(quad) == 2:
        ptx.store_two_words(pointer, quad, inside)
    else:
        ptx.store_quad(pointer, quad, inside)


@gluon.jit
def add_quad(matrix: gl.tensor, tile: Tile, values: gl.tuple, QUAD: gl.constexpr) -> None:
    """Adds eight values to an fp32 matrix."""
    pointer, inside = _quad_pointer(matrix, tile, QUAD)
    ptx.add_four(pointer, values[:4], inside)
    ptx.add_four(pointer + 4, values[4:], inside)


@gluon.jit
def store_transposed(matrix: gl.tensor, tile: Tile, quads: gl.tuple) -> None:
    """All 16 quads of an FP8 tile, to a matrix with a row for each column, which is padded to a multiple of 64.

    A lane's 16 values of a column go out as one unit, so the tile's row 16a + 4b + c stands at 16b + 4a + c.
    A matmul over the rows does not mind, if its other operand has the same order.
    """
    padded = (tile.rows + 63 & -64).to(gl.int64)
    first = matrix + (tile.column * padded + ((tile.row & -64) + 4 * (tile.row & 63)))
    for half in gl.static_range(2):
        bands: gl.tuple = ()
        for band in gl.static_range(4):
            bands += (_transpose_bytes([quad[half] for quad in quads[4 * band : 4 * band + 4]]),)
        for i in gl.static_range(4):
            ptx.store_quad(first + (4 * half + i) * padded, [words[i] for words in bands], gl.to_tensor(True))


@gluon.jit
def _transpose_bytes(words: gl.tuple) -> gl.tuple:
    columns: gl.tuple = ()
    for i in gl.static_range(2):
        upper = ptx.choose_bytes(words[0], words[1], 0x5140 + 0x2222 * i)
        lower = ptx.choose_bytes(words[2], words[3], 0x5140 + 0x2222 * i)
        columns += (ptx.choose_bytes(upper, lower, 0x5410), ptx.choose_bytes(upper, lower, 0x7632))
    return columns


@gluon.jit
def staged_unit(tile: Tile, unit: gl.tensor, QUAD: gl.constexpr) -> ptx.Quad:
    """Any eight values of one of this lane's rows. The stage has rows of 128 bytes, their units swizzled by the row."""
    ROW: gl.constexpr = QUAD // 4 * 16 + QUAD % 4
    row = (ptx.lane() >> 3) * 4 + QUAD % 4
    swizzled = (unit ^ row) & 7
    return ptx.load_shared_quad(tile.stage + row * 128 + swizzled * 16 + QUAD // 4 * 2048, ROW < tile.rows - tile.row)


@gluon.jit
def staged_quad(tile: Tile, QUAD: gl.constexpr) -> ptx.Quad:
    return staged_unit(tile, ptx.lane(), QUAD)


@gluon.jit
def staged_value(tile: Tile, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """The bits of any one value of the tile."""
    return ptx.load_shared_value(tile.stage + row * 128 + (column ^ (row & 7) * 8) * 2)


@gluon.jit
def staged_band(tile: Tile, BAND: gl.constexpr) -> gl.tuple:
    quads: gl.tuple = ()
    for q in gl.static_range(4 * BAND, 4 * BAND + 4):
        quads += (staged_quad(tile, q),)
    return quads


@gluon.jit
def staged(tile: Tile) -> gl.tuple:
    """All 16 quads. From here on, the stage may be overwritten."""
    quads = staged_band(tile, 0) + staged_band(tile, 1) + staged_band(tile, 2) + staged_band(tile, 3)
    ptx.sync_warp()
    return quads


@gluon.jit
def row_values(vector: gl.tensor, tile: Tile, BAND: gl.constexpr) -> gl.tuple:
    """A band's four entries of an fp32 vector with one for each row, whose storage is padded to a multiple of four."""
    row = tile.row + 16 * BAND
    return [word.to(gl.float32, bitcast=True) for word in ptx.load_quad(vector + row, row < tile.rows)]


@gluon.jit
def store_row_sums(parts: gl.tensor, sums: gl.tuple, tile: Tile, BAND: gl.constexpr) -> None:
    """Adds up a band's four rows over the eight lanes that share them. `parts` has a row for each column of tiles."""
    lane = ptx.lane()
    odd, upper = lane & 1 == 1, lane & 2 == 2
    pairs: gl.tuple = ()
    for i in gl.static_range(0, 4, 2):  # each exchange halves the rows that a lane is left with
        given = ptx.from_lane(gl.where(odd, sums[i], sums[i + 1]), lane ^ 1)
        pairs += (gl.where(odd, sums[i + 1], sums[i]) + given,)
    own = gl.where(upper, pairs[1], pairs[0]) + ptx.from_lane(gl.where(upper, pairs[0], pairs[1]), lane ^ 2)
    own += ptx.from_lane(own, lane ^ 4)
    row = tile.row + 16 * BAND + (lane & 7)
    at = parts + (tile.column // 64).to(gl.int64) * tile.rows + row
    ptx.store_word(at, own.to(gl.int32, bitcast=True), (lane & 7 < 4) & (row < tile.rows))


@gluon.jit
def no_sums() -> gl.tuple:
    return (gl.to_tensor(0.0),) * 8


@gluon.jit
def add_to_sums(sums: gl.tuple, values: gl.tuple) -> gl.tuple:
    added: gl.tuple = ()
    for i in gl.static_range(8):
        added += (sums[i] + values[i],)
    return added


@gluon.jit
def store_column_sums(parts: gl.tensor, sums: gl.tuple, tile: Tile) -> None:
    """Adds up eight columns over the four lanes that share them. `parts` has a row for each row of tiles."""
    lane = ptx.lane()
    for step in gl.static_range(2):  # each exchange halves the columns that a lane is left with
        upper = lane & (16 >> step) != 0
        halved: gl.tuple = ()
        for i in gl.static_range(4 >> step):
            low, high = sums[i], sums[i + (4 >> step)]
            halved += (gl.where(upper, high, low) + ptx.from_lane(gl.where(upper, low, high), lane ^ (16 >> step)),)
        sums = halved
    at = parts + tile.number * 64 + (lane & 7) * 8 + (lane >> 3) * 2
    for i in gl.static_range(2):
        ptx.store_word(at + i, sums[i].to(gl.int32, bitcast=True), gl.to_tensor(True))
