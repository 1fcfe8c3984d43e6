"""The soft-capped softmax over one chunk of logits. The cap bounds the exponentials, so no maximum is taken out."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...reference.head import IGNORED, Cap, Factors, Walk, columns_of
from ...reference.hidden import Up
from .norm import load_wide

LOG2_E = tl.constexpr(1.4426950408889634)
_IGNORED = tl.constexpr(IGNORED)
_COLUMNS = tl.constexpr(2048)
_ROWS = tl.constexpr(2)
_STEPS = tl.constexpr(32)


def as_constants(cap: Cap) -> Cap:
    return Cap._make(map(tl.constexpr, cap))


@triton.jit
def capped_exp(z: tl.tensor, cap: Cap, lift: tl.tensor = 0.0) -> tl.tuple:
    """exp(cap(z)) · 2^lift, and the cap's slope in units of `slope_unit`."""
    if cap.shift != 0:
        z += cap.shift
    if cap.is_tanh:
        root = tl.rsqrt(1 + tl.exp2(z * (-2 * LOG2_E / cap.width)))  # quicker than a division
        sigmoid = root * root
        e = tl.exp2(sigmoid * (2 * cap.limit * LOG2_E) + (lift - cap.limit * LOG2_E))
        slope = sigmoid - sigmoid * sigmoid
    else:
        root = tl.rsqrt(z * z + cap.width * cap.width)
        e = tl.exp2(z * root * (cap.limit * LOG2_E) + lift)
        slope = root * root * root
    return e, slope


@triton.jit
def slope_unit(cap: Cap) -> tl.tensor:
    return 4 * cap.limit / cap.width if cap.is_tanh else cap.limit * cap.width * cap.width


@triton.jit
def lift_of(token: tl.tensor) -> tl.tensor:
    """As an exponent of 2."""
    return (token & 63).to(tl.float32) / 64


@triton.jit
def left_factor_kernel(logits: tl.tensor, totals: tl.tensor, VOCABULARY: tl.constexpr, cap: Cap) -> None:
    token = tl.program_id(0).to(tl.int64)
    lift = lift_of(token)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for first in range(0, VOCABULARY, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)
        at = logits + token * VOCABULARY + column
        e, slope = capped_exp(load_wide(at, column < VOCABULARY), cap, lift)
        tl.store(at, e * slope, mask=column < VOCABULARY)
        total += tl.where(column < VOCABULARY, e, 0.0)
    tl.store(totals + token, tl.sum(total) * tl.exp2(-lift))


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
    lift = lift_of(token)
    total = tl.load(totals + token) * tl.exp2(lift)
    e, slope = capped_exp(tl.load(hits + token), cap, lift)
    tl.store(at_target + token, (e - total) * slope)
    factor = tl.where(tl.load(targets + token) == _IGNORED, 0.0, slope_unit(cap) / total)
    tl.store(factors + token, factor)
    inputs = tl.where(column == WIDTH, 1.0, load_wide(x + token * WIDTH + column, column < WIDTH)) * factor
    inputs = tl.where(column == WIDTH + 1, factor - factor.to(x.dtype.element_ty).to(tl.float32), inputs)
    tl.store(folded + token * INPUTS + column, inputs, mask=column < INPUTS)


@triton.jit
def totals_kernel(logits: tl.tensor, totals: tl.tensor, VOCABULARY: tl.constexpr, cap: Cap) -> None:
    token = tl.program_id(0).to(tl.int64)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for first in range(0, VOCABULARY, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)
        weight, _ = capped_exp(load_wide(logits + token * VOCABULARY + column, column < VOCABULARY), cap)
        total += tl.where(column < VOCABULARY, weight, 0.0)
    tl.store(totals + token, tl.sum(total))


@triton.jit(do_not_specialize=["tokens"])
def logit_gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int64,
    VOCABULARY: tl.constexpr,
    cap: Cap,
) -> None:
    column, band = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.program_id(1).to(tl.int64)
    column_sums = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for step in range(_STEPS):
        token = (band * _STEPS + step) * _ROWS + tl.arange(0, _ROWS)[:, None]
        at, inside = logits + token * VOCABULARY + column[None, :], (token < tokens) & (column < VOCABULARY)[None, :]
        weight, slope = capped_exp(load_wide(at, inside), cap)
        # A row that is ignored, or past the end, has no probability and no target.
        target = tl.load(targets + token, mask=token < tokens, other=-1).to(tl.int32)
        share = 1 / tl.load(totals + token, mask=target >= 0, other=float("inf"))
        d_capped = weight * share - (column[None, :] == target).to(tl.float32)
        grad = d_capped * (slope * slope_unit(cap))
        tl.store(at, grad, mask=inside)
        column_sums += grad
    tl.store(sums + band * VOCABULARY + column, tl.sum(column_sums, 0), mask=column < VOCABULARY)


def factorize(up: Up, targets: Tensor, walk: Walk) -> Factors:
    logits = F.linear(*up)
    hits = logits.gather(1, columns_of(targets))[:, 0].float()
    totals = torch.empty_like(hits)
    left_factor_kernel[(len(logits),)](logits, totals, len(up.weight), as_constants(walk.cap))
    return with_right_factor(up.x, targets, walk, logits, hits, totals)


def with_right_factor(x: Tensor, targets: Tensor, walk: Walk, left: Tensor, hits: Tensor, totals: Tensor) -> Factors:
    """Also puts the left factor right at the targets, whose logits are `hits`."""
    tokens, width = x.shape
    inputs = walk.inputs(x)
    if walk.padding:
        totals -= walk.excess
    at_target = x.new_empty(tokens, 1)
    right = torch.empty_like(hits)
    folded = x.new_empty(tokens, inputs)
    constants = width, inputs, triton.next_power_of_2(inputs), as_constants(walk.cap)
    right_factor_kernel[(tokens,)](x, targets, hits, totals, at_target, right, folded, *constants)
    left.scatter_(1, columns_of(targets), at_target)  # which also refuses a target outside the vocabulary
    return Factors(hits, totals, left, right, folded)


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, cap: Cap) -> tuple[Tensor, Tensor]:
    logits, totals = F.linear(x, weight, bias), x.new_empty(len(x), dtype=torch.float32)
    totals_kernel[(len(x),)](logits, totals, len(weight), as_constants(cap))
    return logits, totals


def differentiate_logits(logits: Tensor, targets: Tensor, totals: Tensor, cap: Cap) -> Tensor:
    tokens, vocabulary = logits.shape
    sums = totals.new_empty(triton.cdiv(tokens, _ROWS.value * _STEPS.value), vocabulary)
    grid = triton.cdiv(vocabulary, _COLUMNS.value), len(sums)
    tensors = logits, targets.contiguous(), totals, sums
    logit_gradient_kernel[grid](*tensors, tokens, vocabulary, as_constants(cap), num_warps=8)
    return sums.sum(0)


def add_product(total: Tensor, a: Tensor, b: Tensor, fresh: bool) -> None:
    torch.addmm(total, a, b, out_dtype=torch.float32, beta=0 if fresh else 1, out=total)
