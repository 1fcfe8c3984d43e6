"""The head on Hopper, where the first matmul's epilogue writes the left factor, so the logits take no pass.

`reference.head` explains the factors.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.head import Cap, Factors, Walk
from ...reference.hidden import Up
from ...storage.format import aligned
from ..matmul import Epilogue, matmul, ptx, tiles
from ..matmul.tiles import Tile
from ..portable.head import as_constants, capped_exp, lift_of, slope_unit, with_right_factor
from ..portable.norm import load_wide

_SUMMED_TOKENS = tl.constexpr(32)


class Outputs(NamedTuple):
    out: Tensor  # the left factor if there are targets, or else the logits
    transposed: Tensor | None = None  # in FP8, where both are e5m2 and the left factor includes the slope's unit
    hits: Tensor | None = None  # each token's logit for its target


class _Softmax(NamedTuple):
    out: Tensor
    transposed: Tensor | None
    hits: Tensor | None
    totals: Tensor  # in parts
    targets: Tensor | None
    cap: Cap
    LIFTS: gl.constexpr


@gluon.jit
def _softmax(tile: Tile, operands: _Softmax) -> None:
    DTYPE: gl.constexpr = operands.out.dtype.element_ty if operands.transposed is None else gl.bfloat16
    top, own_rows = tile.row & -64, (ptx.lane(), ptx.lane() + 32)
    if operands.targets is not None:
        # Each lane also looks for the targets of two rows. Those loads are answered while it works on its quads.
        wanted = [gl.load(operands.targets + gl.minimum(top + own, tile.rows - 1)) for own in own_rows]

    quads, results = tiles.staged(tile), ()
    for band in gl.static_range(4):
        totals: gl.tuple = ()
        for q in gl.static_range(4 * band, 4 * band + 4):
            logits, total, left = ptx.widen_quad(quads[q], DTYPE), gl.to_tensor(0.0), ()
            lift = lift_of(tile.row) + (q // 4 * 16 + q % 4) / 64 if operands.LIFTS else 0.0
            for j in gl.static_range(8):
                e, slope = capped_exp(logits[j], operands.cap, lift)
                total += e
                left += (e * (slope if operands.transposed is None else slope * slope_unit(operands.cap)),)
            if operands.transposed is not None:
                results += (ptx.narrow_to_fp8(left, "e5m2"),)
            else:
                results += (quads[q] if operands.targets is None else ptx.narrow_quad(left, DTYPE),)
            tiles.store_quad(operands.out, tile, results[q], q)
            totals += (total,)
        tiles.store_row_sums(operands.totals, totals, tile, band)

    if operands.transposed is not None:
        tiles.store_transposed(operands.transposed, tile, results)
    if operands.targets is not None:
        for i in gl.static_range(2):
            target, token = gl.maximum(wanted[i].to(gl.int32), 0), top + own_rows[i]
            z = tiles.staged_value(tile, own_rows[i], target & 63) << 16
            ptx.store_word(operands.hits + token, z, (target >> 6 == tile.column >> 6) & (token < tile.rows))


@triton.jit
def sum_parts_kernel(
    parts: tl.tensor, sums: tl.tensor, tokens: tl.tensor, PARTS: tl.constexpr, LIFTS: tl.constexpr
) -> None:
    token, total = tl.program_id(0) * _SUMMED_TOKENS + tl.arange(0, _SUMMED_TOKENS), 0.0
    for first in tl.static_range(0, PARTS, 128):
        part = first + tl.arange(0, 128)[:, None].to(tl.int64)
        total += load_wide(parts + part * tokens + token, (part < PARTS) & (token < tokens))
    unlift = tl.exp2(-lift_of(token)) if LIFTS else 1.0
    tl.store(sums + token, tl.sum(total, 0) * unlift, mask=token < tokens)


def multiply(up: Up, cap: Cap, outputs: Outputs, targets: Tensor | None = None, scales: Tensor | None = None) -> Tensor:
    """Fills the outputs, and returns each softmax's total."""
    x, weight, bias = up
    assert bias is not None
    totals = x.new_empty(len(weight) // 64, len(x), dtype=torch.float32)
    lifts = targets is not None and outputs.transposed is None  # FP8 has no range to spare
    epilogue = Epilogue(_softmax, _Softmax(*outputs, totals, targets, as_constants(cap), gl.constexpr(lifts)))
    matmul(aligned(x), weight, epilogue, b_by_rows=True, row_scales=scales, bias=bias, dtype=bias.dtype)
    sums = totals.new_empty(len(x))
    sum_parts_kernel[(-(-len(x) // _SUMMED_TOKENS.value),)](totals, sums, len(x), len(totals), lifts)
    return sums


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, cap: Cap) -> tuple[Tensor, Tensor]:
    logits = x.new_empty(len(x), len(weight))
    return logits, multiply(Up(x, weight, bias), cap, Outputs(logits))


def factorize(up: Up, targets: Tensor, walk: Walk) -> Factors:
    left = up.x.new_empty(len(up.x), len(up.weight))
    hits = up.x.new_empty(len(up.x), dtype=torch.float32)
    totals = multiply(up, walk.cap, Outputs(left, hits=hits), targets)
    return with_right_factor(up.x, targets, walk, left, hits, totals)
