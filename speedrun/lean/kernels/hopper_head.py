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
def _store_and_total(
    stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr
) -> None:
    logits, parts, _ = operands
    _, row, column, rows_left = place
    quads, lane = warp.staged_tile(stage, place), ptx.lane()
    parts += (column // 64).to(gl.int64) * (row + rows_left) + row
    for q in gl.static_range(16):
        warp.store_quad(logits, place, quads[q], q, COLUMNS)
    for band in gl.static_range(4):
        own = gl.to_tensor(0.0)
        for i in gl.static_range(4):
            total = gl.to_tensor(0.0)
            for pair in gl.static_range(4):
                low, high = ptx.widen(quads[4 * band + i][pair], logits.dtype.element_ty)
                total += capped_exp(low, OPTIONS[0])[0] + capped_exp(high, OPTIONS[0])[0]
            for step in gl.static_range(3):  # eight lanes share a row
                total += ptx.from_lane(total, lane ^ (1 << step))
            own = gl.where(lane & 7 == i, total, own)
        offset = 16 * band + (lane & 7)
        ptx.store_word(parts + offset, own.to(gl.int32, bitcast=True), (lane & 7 < 4) & (offset < rows_left))


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    logits = x.new_empty(len(x), len(weight))
    parts = x.new_empty(tile_grid(*logits.shape)[1], len(x), dtype=torch.float32)
    epilogue = Epilogue(_store_and_total, (logits, parts), (softcap,))
    matmul(aligned(x), aligned(weight), epilogue, b_by_rows=True, bias=aligned(bias))
    return logits, parts.sum(0)
