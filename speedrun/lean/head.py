"""The loss head, a chunk of tokens at a time.

Each chunk's gradients are taken in forward, while its logits exist. Nothing is computed twice, and backward only
scales the results.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bitsparse.backends import fused_backend

from .backend import backend
from .reference import cap

# Each chunk reads and writes the whole fp32 weight gradient, which the matmul hides at this size.
CHUNK_TOKENS = 8192


def _from_logits(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, softcap: float, chunks: list[slice], training: bool
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Each token's logit for its target and its softmax's total, and if `training` the gradients of the first three."""
    run, hits, totals = backend(x), [], []
    grads: tuple[Tensor, ...] = ()
    if training:
        dx, d_weight, d_bias = grads = torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(bias)
    weight, bias = weight.type_as(x), bias.type_as(x)
    for chunk in chunks:
        logits, total = run.logits_and_totals(x[chunk], weight, bias, softcap)
        hits.append(logits.gather(1, targets[chunk, None]))
        totals.append(total)
        if training:
            d_bias += run.differentiate_logits(logits, targets[chunk], total, softcap)
            torch.mm(logits, weight, out=dx[chunk])
            run.add_product(d_weight, logits.T, x[chunk])
        del logits  # before the next chunk's are made
    return torch.cat(hits)[:, 0].float(), torch.cat(totals), grads


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, softcap: float, training: bool
    ) -> Tensor:
        chunks = [slice(start, start + CHUNK_TOKENS) for start in range(0, len(x), CHUNK_TOKENS)]
        # Of 16-bit types, only bf16 has the range for a gradient that is not yet divided by the softmax's total.
        if training and x.dtype == torch.bfloat16 and fused_backend(x[chunks[0]], weight):
            from .kernels import folded_head

            hits, totals, grads = folded_head.differentiate(x, weight, bias, targets, softcap, chunks)
        else:
            hits, totals, grads = _from_logits(x, weight, bias, targets, softcap, chunks, training)
        ctx.save_for_backward(*grads)
        return (totals.log() - cap(hits, softcap)).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * d_loss for grad in ctx.saved_tensors), None, None, None


def head_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, softcap: float) -> Tensor:
    """The summed cross-entropy of the soft-capped logits. `weight` and `bias` are the fp32 parameters."""
    if not 0 < softcap <= 60:
        raise ValueError(f"softcap must be above 0 and at most 60, for fp32 to hold its exponentials, not {softcap}")
    return _HeadLoss.apply(x.flatten(0, -2), weight, bias, targets.flatten(), softcap, torch.is_grad_enabled())
