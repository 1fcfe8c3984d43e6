"""The head on Hopper, with no pass over the logits outside its matmuls.

With e = exp(cap(z)), the gradient of a token's logit z is

    (e - total, at the target) · slope(z)  ×  1 / total
    (e, elsewhere)

The left factor needs the total at one place in a row, so the first matmul's epilogue writes it instead of the logits,
and that place is put right afterwards. The right factor is one number per token. It is folded into x for the
weight's gradient, and scales the gradient of x. The bias is the weight of one more input that is always 1.

A logit in bf16 takes few values, and each would round the left factor the same way in every token. Those errors would
add up over the batch. So each token moves a number of its own, its lift, from the right factor to the left.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.head import IGNORED, Cap, HeadResults, Walk, columns_of
from ...reference.hidden import Up
from ...storage.format import aligned
from ..matmul import Epilogue, matmul, ptx, tiles
from ..matmul.tiles import Tile
from ..portable.head import add_product, as_constants, capped_exp, slope_unit
from ..portable.norm import load_wide

_IGNORED = tl.constexpr(IGNORED)
_EXTRA_INPUTS = 8  # two for the bias, and zeros that keep rows a multiple of 16 bytes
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


@triton.jit
def _lift_of(token: tl.tensor) -> tl.tensor:
    """As an exponent of 2."""
    return (token & 63).to(tl.float32) / 64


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
            lift = _lift_of(tile.row) + (q // 4 * 16 + q % 4) / 64 if operands.LIFTS else 0.0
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
    unlift = tl.exp2(-_lift_of(token)) if LIFTS else 1.0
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


@triton.jit
def right_factor_kernel(
    x: tl.tensor,
    targets: tl.tensor,
    hits: tl.tensor,
    totals: tl.tensor,
    at_target: tl.tensor,
    factors: tl.tensor,
    folded: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    cap: Cap,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    lift = _lift_of(token)
    total = tl.load(totals + token) * tl.exp2(lift)
    e, slope = capped_exp(tl.load(hits + token), cap, lift)
    tl.store(at_target + token, (e - total) * slope)
    factor = tl.where(tl.load(targets + token) == _IGNORED, 0.0, slope_unit(cap) / total)
    tl.store(factors + token, factor)
    inputs = tl.where(column == WIDTH, 1.0, load_wide(x + token * WIDTH + column, column < WIDTH)) * factor
    # The bias's second input is what rounding takes from its first.
    inputs = tl.where(column == WIDTH + 1, factor - factor.to(tl.bfloat16).to(tl.float32), inputs)
    tl.store(folded + token * INPUTS + column, inputs, mask=column < INPUTS)


def _inputs(x: Tensor, walk: Walk) -> int:
    return x.size(1) + (_EXTRA_INPUTS if walk.trains_bias else 0)


def factorize(up: Up, targets: Tensor, walk: Walk) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The targets' logits, the totals, both factors, and x with its extra inputs times the right factor."""
    x = up.x
    tokens, width = x.shape
    inputs = _inputs(x, walk)
    left = x.new_empty(tokens, len(up.weight))
    hits = x.new_empty(tokens, dtype=torch.float32)
    totals = multiply(up, walk.cap, Outputs(left, hits=hits), targets)
    if walk.padding:
        totals -= walk.excess
    at_target = x.new_empty(tokens, 1)
    right = torch.empty_like(hits)
    folded = x.new_empty(tokens, inputs)
    constants = width, inputs, triton.next_power_of_2(inputs), as_constants(walk.cap)
    right_factor_kernel[(tokens,)](x, targets, hits, totals, at_target, right, folded, *constants)
    left.scatter_(1, columns_of(targets), at_target)  # which also refuses a target outside the vocabulary
    return hits, totals, left, right, folded


def differentiate_head(up: Up, targets: Tensor, walk: Walk) -> HeadResults:
    """x becomes its own gradient, but for the right factor. The bias gets a gradient only if the weight does."""
    x, weight, _ = up
    width = x.size(1)
    sums = x.new_empty(len(weight), _inputs(x, walk), dtype=torch.float32) if walk.trains_weight else None
    per_chunk = []
    for chunk in walk.chunks:
        target_logits, totals, left, right, folded = factorize(up._replace(x=x[chunk]), targets[chunk], walk)
        per_chunk.append((target_logits, totals, right))
        torch.mm(left, weight, out=x[chunk])
        if sums is not None:
            add_product(sums, left.T, folded, fresh=chunk.start == 0)
        del left  # before the next chunk's is made
    target_logits, totals, right = map(torch.cat, zip(*per_chunk, strict=True))
    if sums is None:
        return HeadResults(target_logits, totals, right, None, None)
    d_bias = sums[:, width] + sums[:, width + 1] if walk.trains_bias else None
    return HeadResults(target_logits, totals, right, sums[:, :width], d_bias)
