"""The last norm and the loss, a chunk of tokens at a time.

Each chunk's gradients are taken in forward, while its logits exist. Nothing is computed twice, and backward only
scales the results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.hidden import Up
from ..reference.lean import IGNORED, HeadResults, Layers, cap, columns_of
from ..storage.format import aligned
from . import gradients, sums
from .fp8 import head as fp8_head
from .fp8.steps import suits
from .gradients import Gradients, first_derivative_only, is_trained
from .options import Options

MAX_SOFTCAP = 60  # for fp32 to hold the sum of the exponentials
_VALIDATION_CHUNK = 2048  # with no weight gradient to pass over, a small chunk costs nothing


class _Call(NamedTuple):
    eps: float
    softcap: float
    chunk: int
    training: bool
    trains_weight: bool
    from_logits: bool  # whether the logits themselves must be made, which the faster forms avoid
    fp8: bool
    add_to_grad: bool


def _from_logits(up: Up, targets: Tensor, chunks: list[slice], call: _Call) -> HeadResults:
    """In training, x becomes its own gradient."""
    x, weight, bias = up
    assert bias is not None
    kernels = kernels_for(x)
    d_weight = x.new_empty(weight.shape, dtype=torch.float32) if call.trains_weight else None
    d_bias = torch.zeros_like(bias, dtype=torch.float32)
    target_logits = []
    totals = []
    for chunk in chunks:
        logits, total = kernels.logits_and_totals(x[chunk], weight, bias, call.softcap)
        target_logits.append(logits.gather(1, columns_of(targets[chunk])))
        totals.append(total)
        if call.training:
            d_bias += kernels.differentiate_logits(logits, targets[chunk], total, call.softcap)
            if d_weight is not None:
                kernels.add_product(d_weight, logits.T, x[chunk], fresh=chunk.start == 0)
            torch.mm(logits, weight, out=x[chunk])
        del logits  # before the next chunk's are made
    return HeadResults(
        torch.cat(target_logits)[:, 0].float(), torch.cat(totals), d_bias.new_ones(len(x)), d_weight, d_bias
    )


def _walk_logits(up: Up, targets: Tensor, call: _Call) -> HeadResults:
    chunks = [slice(start, start + call.chunk) for start in range(0, len(up.x), call.chunk)]
    if call.fp8:
        return fp8_head.differentiate(up, targets, call.softcap, chunks, call.trains_weight)
    if not call.from_logits and (fused := kernels_for(up.x).fused(up.x[chunks[0]], up.weight)):
        return fused.differentiate_head(up, targets, call.softcap, chunks, call.trains_weight)
    return _from_logits(up, targets, chunks, call)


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
        kernels = kernels_for(stream)
        x = gradients.rows_of(stream)
        normed = kernels.normalize(x, gains, call.eps)
        found = _walk_logits(Up(normed, *kernels.fold(Layers((weight,), (bias,)), x.dtype)), targets, call)
        ctx.save_for_backward(x, gains, normed, found.factors, found.d_weight, found.d_bias)
        ctx.call = call
        ctx.weight = weight
        ctx.bias = bias
        ctx.shape = stream.shape
        ctx.receiver = sums.receiver_of(stream)
        losses = found.totals.log() - cap(found.target_logits, call.softcap)
        return losses.masked_fill_(targets == IGNORED, 0).sum()

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, d_loss: Tensor) -> Gradients:
        x, gains, d_normed, factors, d_weight, d_bias = ctx.saved_tensors
        call: _Call = ctx.call
        with plain_context(x):
            kernels = kernels_for(x)
            dx, dx_sums, d_gains = kernels.normalize_backward(x, gains, call.eps, d_normed, factors=d_loss * factors)
            return (
                None,
                None,
                sums.send(ctx, ctx.receiver, dx.view(ctx.shape), dx_sums),
                None if gains is None else d_gains.sum(0),
                gradients.scaled(ctx.weight, d_weight, d_loss, call.add_to_grad),
                gradients.scaled(ctx.bias, d_bias, d_loss, call.add_to_grad),
            )


def loss(
    options: Options, x: Tensor, targets: Tensor, eps: float, softcap: float, **parameters: Tensor
) -> tuple[Tensor]:
    """The summed cross-entropy of the soft-capped logits."""
    weight = parameters["weight"]
    bias = parameters.get("bias")
    training = torch.is_grad_enabled()
    # The faster forms get the bias's gradient from the weight's matmul, which a frozen weight is spared.
    trains_only_bias = is_trained(bias) and not is_trained(weight)
    fp8 = False
    if training and options.fp8 is not None:
        if trains_only_bias:
            options.fp8.left_out.add("a head that trains its bias but not its weight")
        elif not suits(x, weight) or softcap > fp8_head.MAX_SOFTCAP:
            options.fp8.left_out.add("a head that lacks bf16, sizes that 64 divides, or a soft cap of at most 15")
        else:
            fp8 = True
    call = _Call(
        eps=eps,
        softcap=float(softcap),
        chunk=options.head_chunk if training else min(options.head_chunk, _VALIDATION_CHUNK),
        training=training,
        trains_weight=training and is_trained(weight),
        # Of 16-bit types, only bf16 has the range for a gradient that is not yet divided by the softmax's total.
        from_logits=not training or trains_only_bias or x.dtype != torch.bfloat16,
        fp8=fp8,
        add_to_grad=options.add_to_grad,
    )
    with plain_context(x):
        return (_Loss.apply(call, aligned(targets.flatten()), x, parameters.get("gains"), weight, bias),)
