"""Causal attention whose backward gives the same bits every time."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.attention import Attended
from .gradients import Gradients, first_derivative_only
from .options import Options

HEAD_WIDTHS = 16, 32, 64, 128
MAX_ROWS = 65535  # that a launch takes


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        attended = kernels_for(q).attend(q, k, v, scale)
        ctx.save_for_backward(*attended)
        ctx.scale = scale
        return attended.out

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        with plain_context(grad):
            return *kernels_for(grad).attend_backward(Attended(*ctx.saved_tensors), ctx.scale, grad), None


def attend(options: Options, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All are [rows, heads, positions, channels], and are cast to bf16."""
    with plain_context(q):
        return _Attend.apply(q.bfloat16(), k.bfloat16(), v.bfloat16(), scale)
