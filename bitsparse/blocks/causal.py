"""Causal attention whose backward gives the same bits every time."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.attention import Attended
from ..reference.rotary import LayerGradient, Rotated, parts_of
from ..storage.format import aligned
from .attention import Handover
from .gradients import Gradients, first_derivative_only
from .options import Options

HEAD_WIDTHS = 16, 32, 64, 128
MAX_ROWS = 65535  # that a launch takes


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scale: float, handover: Handover | None, q: Tensor, k: Tensor, v: Tensor, *_: Tensor
    ) -> Tensor:
        attended = kernels_for(q).attend(q, k, v, scale)
        ctx.save_for_backward(*attended, *(handover.rotated if handover else ()))
        ctx.scale = scale
        ctx.heads = handover.heads if handover else None
        ctx.count = handover.count if handover else 0
        return attended.out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        attended = Attended(*saved[: len(Attended._fields)])
        kernels = kernels_for(grad)
        with plain_context(grad):
            if not ctx.count:
                return None, None, *kernels.attend_backward(attended, ctx.scale, grad, (None, None, None))
            rotated = Rotated(*saved[len(attended) :])
            gradient = LayerGradient.empty(rotated, ctx.heads)
            q, k, v = parts_of(rotated, ctx.heads, gradient)
            parts = q, k, v if ctx.count == 3 else None
            grads = kernels.attend_backward(attended, ctx.scale, grad, parts)
            for part, dy in zip(parts, grads, strict=True):
                if part is not None and dy is not None:
                    kernels.rotate_backward(part, aligned(dy.transpose(1, 2).flatten(0, 1)))
            return None, None, None, None, None if ctx.count == 3 else grads[2], *gradient


def attend(options: Options, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All are [rows, heads, positions, channels], and are cast to bf16."""
    with plain_context(q):
        return _Attend.apply(scale, None, q.bfloat16(), k.bfloat16(), v.bfloat16())


def attend_handed_over(options: Options, handover: Handover, v: Tensor | None, scale: float) -> Tensor:
    """The same, for q and k that come straight from their stand-in. So does v, if it is None."""
    heads = handover.heads
    parts = heads.parts(handover.rotated.qkv)
    q, k, own_v = (part.unflatten(0, (-1, heads.positions)).transpose(1, 2) for part in parts)
    with plain_context(q):
        return _Attend.apply(scale, handover, q, k, own_v if v is None else v.bfloat16(), *handover.stubs)
