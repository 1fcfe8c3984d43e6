"""The soft-capped softmax over one chunk of logits. The cap bounds the exponentials, so no maximum is taken out."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .norm import load_wide

LOG2_E = tl.constexpr(1.4426950408889634)
_COLUMNS = tl.constexpr(2048)
_ROWS = tl.constexpr(2)
_STEPS = tl.constexpr(32)


@triton.jit
def capped_exp(z: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tuple:
    """exp(cap * z / sqrt(z² + cap²)), and 1 / sqrt(z² + cap²)."""
    inverse = tl.rsqrt(z * z + SOFTCAP * SOFTCAP)
    return tl.exp2(z * inverse * (SOFTCAP * LOG2_E)), inverse


@triton.jit
def totals_kernel(logits: tl.tensor, totals: tl.tensor, VOCABULARY: tl.constexpr, SOFTCAP: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for first in range(0, VOCABULARY, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)
        weight, _ = capped_exp(load_wide(logits + token * VOCABULARY + column, column < VOCABULARY), SOFTCAP)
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
    SOFTCAP: tl.constexpr,
) -> None:
    column, band = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.program_id(1).to(tl.int64)
    column_sums = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for step in range(_STEPS):
        token = (band * _STEPS + step) * _ROWS + tl.arange(0, _ROWS)[:, None]
        at, inside = logits + token * VOCABULARY + column[None, :], (token < tokens) & (column < VOCABULARY)[None, :]
        weight, inverse = capped_exp(load_wide(at, inside), SOFTCAP)
        # A row that is ignored, or past the end, has no probability and no target.
        target = tl.load(targets + token, mask=token < tokens, other=-1).to(tl.int32)
        share = 1 / tl.load(totals + token, mask=target >= 0, other=float("inf"))
        d_capped = weight * share - (column[None, :] == target).to(tl.float32)
        inverse *= SOFTCAP
        grad = d_capped * (inverse * inverse * inverse)  # the cap's slope is cap³ / (z² + cap²)^1.5
        tl.store(at, grad, mask=inside)
        column_sums += grad
    tl.store(sums + band * VOCABULARY + column, tl.sum(column_sums, 0), mask=column < VOCABULARY)


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    logits, totals = F.linear(x, weight, bias), x.new_empty(len(x), dtype=torch.float32)
    totals_kernel[(len(x),)](logits, totals, len(weight), softcap)
    return logits, totals


def differentiate_logits(logits: Tensor, targets: Tensor, totals: Tensor, softcap: float) -> Tensor:
    tokens, vocabulary = logits.shape
    sums = totals.new_empty(triton.cdiv(tokens, _ROWS.value * _STEPS.value), vocabulary)
    grid = triton.cdiv(vocabulary, _COLUMNS.value), len(sums)
    logit_gradient_kernel[grid](logits, targets.contiguous(), totals, sums, tokens, vocabulary, softcap, num_warps=8)
    return sums.sum(0)


def add_product(total: Tensor, a: Tensor, b: Tensor, fresh: bool) -> None:
    torch.addmm(total, a, b, out_dtype=torch.float32, beta=0 if fresh else 1, out=total)
