"""Scalars on the residual stream: a·x + b·y, with the sums of squares that the next norm needs."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.lean import Mix
from . import sums
from .gradients import Gradients, first_derivative_only, rows_of, shaped
from .options import Options


class _Mix(torch.autograd.Function):
    """y passes through, so that its gradient from later layers is added in the same pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        operands = Mix(rows_of(x), rows_of(y), a, b)
        total, squares = kernels_for(x).mix(operands)
        ctx.save_for_backward(*operands)
        ctx.mark_non_differentiable(squares)
        ctx.set_materialize_grads(False)
        ctx.receiver = sums.receiver_of(x)
        return shaped(total, x), squares, y.detach()

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor | None, _: None, later_dy: Tensor | None) -> Gradients:
        if grad is None:
            return None, later_dy, None, None
        with plain_context(grad):
            later_rows = None if later_dy is None else rows_of(later_dy)
            found = kernels_for(grad).mix_backward(Mix(*ctx.saved_tensors), rows_of(grad), later_rows)
            dx = sums.send(ctx, ctx.receiver, found.dx.view(grad.shape), found.dx_sums)
            return dx, found.dy.view(grad.shape), *found.d_scalars.sum(0)


def mix(options: Options, x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, its `sum_squares`, and y again."""
    with plain_context(x):
        return _Mix.apply(x, y, a, b)
