"""On Hopper the softmax's totals come from the head matmul's epilogue, which saves one pass over the logits."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bitsparse.format import aligned, tile_grid
from bitsparse.kernels.hopper import ptx, warp
from bitsparse.kernels.hopper.matmul import Epilogue, matmul

from .head import capped_exp


@gluon.jit
def store_totals(parts: gl.tensor, totals: gl.tuple, place: gl.tuple, BAND: gl.constexpr) -> None:
    """Adds up a band's four rows over the eight lanes that share them. `parts` has a row for each column of tiles."""
    _, row, column, rows_left = place
    lane = ptx.lane()
    # Each exchange halves the rows that a lane is left with.
    odd, upper = lane & 1 == 1, lane & 2 == 2
    pairs: gl.tuple = ()
    for i in gl.static_range(0, 4, 2):
        given = ptx.from_lane(gl.where(odd, totals[i], totals[i + 1]), lane ^ 1)
        pairs += (gl.where(odd, totals[i + 1], totals[i]) + given,)
    own = gl.where(upper, pairs[1], pairs[0]) + ptx.from_lane(gl.where(upper, pairs[0], pairs[1]), lane ^ 2)
    own += ptx.from_lane(own, lane ^ 4)
    offset = 16 * BAND + (lane & 7)
    at = parts + (column // 64).to(gl.int64) * (row + rows_left) + row + offset
    ptx.store_word(at, own.to(gl.int32, bitcast=True), (lane & 7 < 4) & (offset < rows_left))


@gluon.jit
def _store_and_total(
    stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr
) -> None:
    logits, parts, _ = operands
    quads = warp.staged_tile(stage, place)
    for q in gl.static_range(16):
        warp.store_quad(logits, place, quads[q], q, COLUMNS)
    for band in gl.static_range(4):
        totals: gl.tuple = ()
        for i in gl.static_range(4):
            total = gl.to_tensor(0.0)
            for pair in gl.static_range(4):
                low, high = ptx.widen(quads[4 * band + i][pair], logits.dtype.element_ty)
                total += capped_exp(low, OPTIONS[0])[0] + capped_exp(high, OPTIONS[0])[0]
            totals += (total,)
        store_totals(parts, totals, place, band)


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    logits = x.new_empty(len(x), len(weight))
    parts = x.new_empty(tile_grid(*logits.shape)[1], len(x), dtype=torch.float32)
    epilogue = Epilogue(_store_and_total, (logits, parts), (softcap,))
    matmul(aligned(x), aligned(weight), epilogue, b_by_rows=True, bias=aligned(bias))
    return logits, parts.sum(0)
