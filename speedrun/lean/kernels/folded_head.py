"""The head's gradients on Hopper, with no pass over the logits outside its three matmuls.

With c the cap and e = exp(c z / sqrt(z² + c²)), the gradient of a token's logit z is

    (e - total, at the target) / (z² + c²)^1.5  ×  c³ / total
    (e, elsewhere)

The left factor needs the total at one place in a row, so the first matmul's epilogue writes it instead of the logits,
and that place is put right afterwards. The right factor is one number a token. It is folded into x for the weight's
gradient, and scales the gradient of x. The bias is the weight of one more input that is always 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bitsparse.format import aligned, tile_grid
from bitsparse.kernels.hopper import ptx, warp
from bitsparse.kernels.hopper.matmul import Epilogue, matmul

from .head import add_product, capped_exp
from .hopper_head import store_totals
from .norm import load_wide

_EXTRA_INPUTS = 8  # the bias's, and zeros that keep rows a multiple of 16 bytes


@gluon.jit
def _store_left_factor(
    stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr
) -> None:
    left, parts, targets, hits, _ = operands
    _, row, column, rows_left = place
    # Each lane also looks for the targets of two rows. Those loads are answered while it works on its quads.
    top, rows = row & -64, row + rows_left
    own_rows = ptx.lane(), ptx.lane() + 32
    wanted = [gl.load(targets + gl.minimum(top + own, rows - 1)) for own in own_rows]

    quads = warp.staged_tile(stage, place)
    for band in gl.static_range(4):
        totals: gl.tuple = ()
        for i in gl.static_range(4):
            total = gl.to_tensor(0.0)
            quad: gl.tuple = ()
            for pair in gl.static_range(4):
                low, high = ptx.widen(quads[4 * band + i][pair], gl.bfloat16)
                low, low_root = capped_exp(low, OPTIONS[0])
                high, high_root = capped_exp(high, OPTIONS[0])
                total += low + high
                low, high = low * (low_root * low_root * low_root), high * (high_root * high_root * high_root)
                quad += (ptx.narrow(low, high, gl.bfloat16),)
            warp.store_quad(left, place, quad, 4 * band + i, COLUMNS)
            totals += (total,)
        store_totals(parts, totals, place, band)

    for i in gl.static_range(2):
        target, token = wanted[i].to(gl.int32), top + own_rows[i]
        z = warp.staged_value(stage, own_rows[i], target & 63) << 16
        ptx.store_word(hits + token, z, (target >> 6 == column >> 6) & (token < rows))


@triton.jit
def right_factor_kernel(
    x: tl.tensor,
    hits: tl.tensor,
    totals: tl.tensor,
    at_target: tl.tensor,
    factors: tl.tensor,
    folded: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    total = tl.load(totals + token)
    e, root = capped_exp(tl.load(hits + token), SOFTCAP)
    tl.store(at_target + token, (e - total) * (root * root * root))
    factor = SOFTCAP * SOFTCAP * SOFTCAP / total
    tl.store(factors + token, factor)
    inputs = tl.where(column == WIDTH, 1.0, load_wide(x + token * WIDTH + column, column < WIDTH))
    tl.store(folded + token * INPUTS + column, inputs * factor, mask=column < INPUTS)


def factorize(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, softcap: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The targets' logits, the totals, both factors, and x with its extra inputs times the right factor."""
    (tokens, width), inputs = x.shape, x.size(1) + _EXTRA_INPUTS
    left, at_target, folded = (x.new_empty(tokens, size) for size in (len(weight), 1, inputs))
    hits, right = (x.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    parts = hits.new_empty(tile_grid(*left.shape)[1], tokens)
    matmul(x, weight, Epilogue(_store_left_factor, (left, parts, targets, hits), (softcap,)), b_by_rows=True, bias=bias)
    totals, columns = parts.sum(0), triton.next_power_of_2(inputs)
    right_factor_kernel[(tokens,)](x, hits, totals, at_target, right, folded, width, inputs, columns, softcap)
    left.scatter_(1, targets[:, None], at_target)  # which also refuses a target outside the vocabulary
    return hits, totals, left, right, folded


def differentiate(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, softcap: float, chunks: list[slice]
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Each token's logit for its target and its softmax's total, and the gradients of x and the fp32 parameters."""
    x, targets, width, hits, totals = aligned(x), targets.contiguous(), x.size(1), [], []
    dx, sums = torch.empty_like(x), weight.new_zeros(len(weight), width + _EXTRA_INPUTS)
    weight, bias = aligned(weight.type_as(x)), aligned(bias.type_as(x))
    for chunk in chunks:
        hit, total, left, right, folded = factorize(x[chunk], weight, bias, targets[chunk], softcap)
        hits.append(hit)
        totals.append(total)
        torch.mul(torch.mm(left, weight, out_dtype=torch.float32), right[:, None], out=dx[chunk])
        add_product(sums, left.T, folded)
        del left  # before the next chunk's is made
    return torch.cat(hits), torch.cat(totals), (dx, sums[:, :width], sums[:, width])
