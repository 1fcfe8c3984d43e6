"""The last norm and the loss, a chunk of tokens at a time.

Each chunk's gradients are taken in forward, while its logits exist. Nothing is computed twice, and backward only
scales the results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..kernels.choice import fused_backend
from ..ops import plain_context
from ..reference.lean import IGNORED, Layers, cap, columns_of
from ..storage.format import aligned
from . import gradients
from .backend import backend
from .fp8 import head as fp8_head
from .fp8.steps import suits
from .options import Options

MAX_SOFTCAP = 60  # for fp32 to hold the sum of the exponentials
_VALIDATION_CHUNK = 2048  # with no weight gradient to pass over, a small chunk costs nothing


def _from_logits(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, softcap: float, chunks: list[slice], training: bool
) -> tuple[Tensor, ...]:
    """For each token its target's logit, its softmax's total and 1; then the parameters' gradients; x's replaces x."""
    run, hits, totals = backend(x), [], []
    d_weight = x.new_empty(weight.shape if training else 0, dtype=torch.float32)
    d_bias = torch.zeros_like(bias, dtype=torch.float32)
    for chunk in chunks:
        logits, total = run.logits_and_totals(x[chunk], weight, bias, softcap)
        hits.append(logits.gather(1, columns_of(targets[chunk])))
        totals.append(total)
        if training:
            d_bias += run.differentiate_logits(logits, targets[chunk], total, softcap)
            run.add_product(d_weight, logits.T, x[chunk], fresh=chunk.start == 0)
            torch.mm(logits, weight, out=x[chunk])
        del logits  # before the next chunk's are made
    return torch.cat(hits)[:, 0].float(), torch.cat(totals), d_bias.new_ones(len(x)), d_weight, d_bias


class _Form(NamedTuple):
    eps: float
    softcap: float
    chunk: int
    training: bool
    fp8: bool


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, targets: Tensor, stream: Tensor, *flat: Any) -> Tensor:
        eps, softcap, size, training, fp8 = form
        run, x, layers = backend(stream), gradients.rows_of(stream), Layers.of(*flat)
        normed, chunks = run.normalize(x, layers.gains, eps), [slice(at, at + size) for at in range(0, len(x), size)]
        weight, bias = run.fold(layers._replace(gains=None), x.dtype)
        if fp8:
            hits, totals, *grads = fp8_head.differentiate(normed, weight, bias, targets, softcap, chunks)
        # Of 16-bit types, only bf16 has the range for a gradient that is not yet divided by the softmax's total.
        elif training and x.dtype == torch.bfloat16 and fused_backend(x[chunks[0]], weight):
            from ..kernels.hopper import head as hopper_head

            hits, totals, *grads = hopper_head.differentiate(normed, weight, bias, targets, softcap, chunks)
        else:
            hits, totals, *grads = _from_logits(normed, weight, bias, targets, softcap, chunks, training)
        ctx.save_for_backward(x, layers.gains, normed, *grads)
        ctx.parameters, ctx.eps, ctx.shape = flat[1:], eps, stream.shape
        return (totals.log() - cap(hits, softcap)).masked_fill_(targets == IGNORED, 0).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        x, gains, d_normed, factors, *grads = ctx.saved_tensors
        with plain_context(x):
            dx, sums, d_gains = backend(x).normalize_backward(x, gains, ctx.eps, d_normed, factors=d_loss * factors)
            results = [gradients.with_sums(dx.view(ctx.shape), sums), None if gains is None else d_gains.sum(0)]
            for parameter, grad in zip(ctx.parameters, grads, strict=True):
                if (total := None if parameter is None else gradients.addable(parameter)) is not None:
                    total.addcmul_(grad, d_loss)
                results.append(None if parameter is None or total is not None else grad * d_loss)
            return None, None, *results


def loss(
    options: Options, x: Tensor, targets: Tensor, eps: float, softcap: float, **parameters: Tensor
) -> tuple[Tensor]:
    """The summed cross-entropy of the soft-capped logits."""
    training, flat = torch.is_grad_enabled(), [parameters.get(name) for name in ("gains", "weight", "bias")]
    size = options.head_chunk if training else min(options.head_chunk, _VALIDATION_CHUNK)
    fp8 = training and options.fp8 is not None and suits(x, parameters["weight"]) and softcap <= fp8_head.MAX_SOFTCAP
    if training and options.fp8 is not None and not fp8:
        options.fp8.left_out.add("a head that lacks bf16, sizes that 64 divides, or a soft cap of at most 15")
    with plain_context(x):
        return (_Loss.apply(_Form(eps, float(softcap), size, training, fp8), aligned(targets.flatten()), x, *flat),)
