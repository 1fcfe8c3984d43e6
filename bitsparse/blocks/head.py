"""The last norm and the loss, a chunk of tokens at a time.

Each chunk's gradients are taken in forward, while its logits exist. Nothing is computed twice, and backward only
scales the results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.head import IGNORED, Cap, HeadResults, Walk, columns_of
from ..reference.hidden import Up
from ..reference.lean import Layers
from ..storage.format import aligned
from . import gradients, sums
from .fp8 import head as fp8_head
from .fp8.steps import suits
from .gradients import Gradients, first_derivative_only, is_trained
from .options import Options

MAX_SOFTCAP = 60  # for fp32 to hold the sum of the exponentials
_VALIDATION_CHUNK = 2048  # with no weight gradient to pass over, a small chunk costs nothing
_LOWEST_LOGIT = -1e18  # whose square fp32 still holds


class _Call(NamedTuple):
    walk: Walk
    eps: float | None  # None without a norm
    training: bool
    is_summed: bool
    from_logits: bool  # whether the logits themselves must be made, which the faster forms avoid
    fp8: bool
    add_to_grad: bool


def _from_logits(up: Up, targets: Tensor, walk: Walk, training: bool) -> HeadResults:
    """In training, x becomes its own gradient."""
    x, weight, bias = up
    assert bias is not None
    kernels = kernels_for(x)
    d_weight = x.new_empty(weight.shape, dtype=torch.float32) if walk.trains_weight else None
    d_bias = torch.zeros_like(bias, dtype=torch.float32)
    target_logits = []
    totals = []
    for chunk in walk.chunks:
        logits, total = kernels.logits_and_totals(x[chunk], weight, bias, walk.cap)
        if walk.padding:
            total -= walk.excess
        target_logits.append(logits.gather(1, columns_of(targets[chunk])))
        totals.append(total)
        if training:
            d_bias += kernels.differentiate_logits(logits, targets[chunk], total, walk.cap)
            if d_weight is not None:
                kernels.add_product(d_weight, logits.T, x[chunk], fresh=chunk.start == 0)
            torch.mm(logits, weight, out=x[chunk])
        del logits  # before the next chunk's are made
    return HeadResults(
        torch.cat(target_logits)[:, 0].float(), torch.cat(totals), d_bias.new_ones(len(x)), d_weight, d_bias
    )


def _from_factors(up: Up, targets: Tensor, walk: Walk) -> HeadResults:
    """x becomes its own gradient, but for the right factor. The bias gets a gradient only if the weight does."""
    x, weight, _ = up
    kernels = kernels_for(x)
    width = x.size(1)
    products = x.new_empty(len(weight), walk.inputs(x), dtype=torch.float32) if walk.trains_weight else None
    per_chunk = []
    for chunk in walk.chunks:
        found = kernels.factorize(up._replace(x=x[chunk]), targets[chunk], walk)
        per_chunk.append((found.target_logits, found.totals, found.right))
        torch.mm(found.left, weight, out=x[chunk])
        if products is not None:
            kernels.add_product(products, found.left.T, found.folded, fresh=chunk.start == 0)
        del found  # before the next chunk's are made
    target_logits, totals, right = map(torch.cat, zip(*per_chunk, strict=True))
    if products is None:
        return HeadResults(target_logits, totals, right, None, None)
    d_bias = products[:, width] + products[:, width + 1] if walk.trains_bias else None
    return HeadResults(target_logits, totals, right, products[:, :width], d_bias)


def _walk_logits(x: Tensor, layer: Layers, targets: Tensor, call: _Call) -> HeadResults:
    walk = call.walk
    weight, bias = kernels_for(x).fold(layer, x.dtype)
    if walk.padding:
        classes = len(weight) - walk.padding
        bias[classes:].fill_(_LOWEST_LOGIT)
        targets = targets.masked_fill(targets >= classes, len(weight))  # so that the padding is out of range too
    up = Up(x, weight, bias)
    if call.fp8:
        return fp8_head.differentiate(up, targets, walk)
    if call.from_logits:
        return _from_logits(up, targets, walk, call.training)
    return _from_factors(up, targets, walk)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        targets: Tensor,
        stream: Tensor,
        gains: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        x = gradients.rows_of(stream)
        normed = x.clone() if call.eps is None else kernels_for(x).normalize(x, gains, call.eps)
        found = _walk_logits(normed, Layers((weight,), (bias,)), targets, call)
        kept = None if call.eps is None else x
        ctx.save_for_backward(kept, gains, normed, found.factors, found.d_weight, found.d_bias)
        ctx.call = call
        ctx.weight = weight
        ctx.bias = bias
        ctx.shape = stream.shape
        ctx.receiver = sums.receiver_of(stream)
        losses = found.totals.log() - call.walk.cap.of(found.target_logits)
        losses.masked_fill_(targets == IGNORED, 0)
        return losses.sum() if call.is_summed else losses

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, d_loss: Tensor) -> Gradients:
        x, gains, d_normed, factors, d_weight, d_bias = ctx.saved_tensors
        call: _Call = ctx.call
        with plain_context(d_normed):
            factors = d_loss * factors
            dx_sums = d_gains = None
            if call.eps is None:
                dx = torch.mul(d_normed, factors[:, None], out=torch.empty_like(d_normed))
            else:
                dx, dx_sums, parts = kernels_for(x).normalize_backward(x, gains, call.eps, d_normed, factors=factors)
                d_gains = None if gains is None else parts.sum(0)
            return (
                None,
                None,
                sums.send(ctx, ctx.receiver, dx.view(ctx.shape), dx_sums),
                d_gains,
                gradients.scaled(ctx.weight, d_weight, d_loss, call.add_to_grad),
                gradients.scaled(ctx.bias, d_bias, d_loss, call.add_to_grad),
            )


def _why_not_in_fp8(x: Tensor, weight: Tensor, walk: Walk) -> str:
    if walk.trains_only_bias:
        return "a head that trains its bias but not its weight"
    if walk.padding:
        return "a head whose last outputs are sliced off"
    if not suits(x, weight) or not fp8_head.takes(walk.cap):
        return "a head that lacks bf16, sizes that 64 divides, or a soft cap of at most 15 that is no tanh or sigmoid"
    return ""


def loss(
    options: Options,
    x: Tensor,
    targets: Tensor,
    cap: Cap,
    eps: float | None = None,
    padding: int = 0,
    is_summed: bool = True,
    **parameters: Tensor,
) -> tuple[Tensor]:
    """The cross-entropy of the capped logits, less their last `padding` columns. Only its sum has a gradient."""
    weight = parameters["weight"]
    bias = parameters.get("bias")
    training = torch.is_grad_enabled() and is_summed
    tokens = options.head_chunk if training else min(options.head_chunk, _VALIDATION_CHUNK)
    chunks = [slice(start, start + tokens) for start in range(0, targets.numel(), tokens)]
    walk = Walk(cap, chunks, training and is_trained(weight), training and is_trained(bias), padding)
    fp8 = False
    if training and options.fp8 is not None:
        if reason := _why_not_in_fp8(x, weight, walk):
            options.fp8.left_out.add(reason)
        fp8 = not reason
    call = _Call(
        walk=walk,
        eps=eps,
        training=training,
        is_summed=is_summed,
        # Of 16-bit types, only bf16 has the range for a gradient that is not yet divided by the softmax's total.
        # A CPU gains nothing from the factors, and from the logits it rounds as the plain model does.
        from_logits=not training or walk.trains_only_bias or x.dtype != torch.bfloat16 or not x.is_cuda,
        fp8=fp8,
        add_to_grad=options.add_to_grad,
    )
    with plain_context(x):
        return (_Loss.apply(call, aligned(targets.flatten()), x, parameters.get("gains"), weight, bias),)
