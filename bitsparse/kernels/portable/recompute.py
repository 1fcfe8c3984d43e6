"""The portable matmul that finds missed tiles and computes their relu(z) again, in blocks of 2 x 2 tiles."""

import triton
import triton.language as tl

from ..common import MISS, MISSED


@triton.jit
def block_count(counters: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The blocks to look at: none, if nothing in the store has missed."""
    return tl.where(tl.load(counters + MISSED) == 0, 0, tl.cdiv(rows, 128) * ((COLUMNS + 127) // 128))


@triton.jit
def find_block(block: tl.tensor, prefix: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A block's first row and column, and whether each of its tiles missed.

    Blocks run down bands of 8, so that those in flight share their operands in L2.
    """
    ACROSS: tl.constexpr = (COLUMNS + 127) // 128
    first, within = block // (8 * ACROSS) * 8, block % (8 * ACROSS)
    height = tl.minimum(tl.cdiv(rows, 128) - first, 8)
    top, left = (first + within % height) * 128, (within // height).to(tl.int32) * 128
    missed: tl.tuple = ()
    for quarter in tl.static_range(4):
        row, column = top + quarter // 2 * 64, left + quarter % 2 * 64
        at = prefix + row // 64 * ((COLUMNS + 63) // 64) + column // 64
        missed += (tl.load(at, mask=(row < rows) & (column < COLUMNS), other=0) == MISS,)
    return top, left, missed


@triton.jit
def by_quarter(missed: tl.tuple, upper: tl.tensor, leftward: tl.tensor) -> tl.tensor:
    return tl.where(upper, tl.where(leftward, missed[0], missed[1]), tl.where(leftward, missed[2], missed[3]))


@triton.jit
def missed_values(
    top: tl.tensor, left: tl.tensor, missed: tl.tuple, rows: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The offsets of a block's values, and which of them lie in a tile that missed."""
    row, column = tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    inside = (top + row < rows) & (left + column < COLUMNS)
    return (top + row) * COLUMNS + left + column, inside & by_quarter(missed, row < 64, column < 64)


@triton.jit
def block_relu(
    up: tl.tuple,
    scale: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """One block of relu(scale * x @ weight.T + bias) in fp32. Past the edges, the last row and column repeat."""
    DEPTH: tl.constexpr = 1024 // up[0].dtype.element_ty.primitive_bitwidth
    k = tl.arange(0, DEPTH)
    row, column = tl.minimum(top + tl.arange(0, 128), rows - 1), tl.minimum(left + tl.arange(0, 128), COLUMNS - 1)
    x = up[0] + row[:, None] * WIDTH + k[None, :]
    weight = up[1] + column.to(tl.int64)[None, :] * WIDTH + k[:, None]
    z = tl.zeros((128, 128), tl.float32)
    for done in range(0, WIDTH, DEPTH):
        a = tl.load(x + done, mask=k[None, :] < WIDTH - done, other=0.0)
        b = tl.load(weight + done, mask=k[:, None] < WIDTH - done, other=0.0)
        z = tl.dot(a, b, z, input_precision=PRECISION, max_num_imprecise_acc=DEPTH)
    z *= scale
    if up[2] is not None:
        column = left + tl.arange(0, 128)
        z += tl.load(up[2] + column, mask=column < COLUMNS, other=0.0).to(tl.float32)[None, :]
    return tl.where(z <= 0, 0.0, z)
