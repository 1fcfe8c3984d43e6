"""The matmuls on either side of attention, with the norms, the rotary and the addition to the stream folded in."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.hidden import Up
from ..reference.lean import Heads, Layers
from . import gradients, recompute, sums
from .gradients import Gradients, first_derivative_only, rows_of, shaped
from .options import Options


class _QKV(torch.autograd.Function):
    """The stream passes through, so that its gradient from later layers is added inside the last matmul of backward."""

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        heads: Heads,
        eps: float,
        squares: Tensor | None,
        stream: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        kernels = kernels_for(stream)
        x = rows_of(stream)
        layers = Layers.of(*parameters)
        if squares is None:
            squares = kernels.sum_squares(x)
        scales = kernels.row_scales(squares, x.size(1), eps).scales
        weight, bias = kernels.fold(layers, x.dtype)
        qkv, head_scales = kernels.rotated_qkv(Up(x, weight, bias), scales, heads)

        def remake(x: Tensor, weight: Tensor, bias: Tensor, scales: Tensor) -> Tensor:
            return kernels.rotated_qkv(Up(x, weight, bias), scales, heads)[0]

        if options.recompute_attention:
            recompute.offer(qkv, remake, x, weight, bias, scales)
        watched = heads.angular_freq, layers.gains, *layers.weights  # so that autograd notices a change to them
        ctx.save_for_backward(x, weight, bias, scales, qkv, head_scales, *watched)
        ctx.set_materialize_grads(False)
        ctx.layers = layers
        ctx.heads = heads
        ctx.eps = eps
        ctx.shape = stream.shape
        ctx.receiver = sums.receiver_of(stream)
        ctx.add_to_grad = options.add_to_grad
        q, k, v = (part.view(*stream.shape[:2], -1, heads.width).detach() for part in qkv.unbind())
        return q, k, v, stream.detach()

    @staticmethod
    @first_derivative_only
    def backward(
        ctx: Any, dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, d_stream: Tensor | None
    ) -> Gradients:
        x, weight, bias, scales, qkv, head_scales, *_ = ctx.saved_tensors
        kernels = kernels_for(x)
        if d_stream is not None:
            d_stream = rows_of(d_stream)
        with plain_context(x):
            d_qkv = tuple(
                torch.zeros_like(qkv[0]) if grad is None else rows_of(grad.flatten(2)) for grad in (dq, dk, dv)
            )
            u, d_bias, products = kernels.rotate_backward(qkv, head_scales, bias, scales, ctx.heads, d_qkv)
            d_layers = gradients.of_layers(ctx.layers, u, x, d_bias, ctx.add_to_grad)
            dx, dx_sums = kernels.through_norm(u, weight, x, scales, ctx.eps, products, d_stream)
        return None, None, None, None, sums.send(ctx, ctx.receiver, dx.view(ctx.shape), dx_sums), *d_layers


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, y: Tensor, stream: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kernels = kernels_for(y)
        layers = Layers.of(*parameters)
        rows = rows_of(y)
        weight, bias = kernels.fold(layers, y.dtype)
        operands = rows, weight, bias, rows_of(stream)
        total, squares = kernels.add_to_stream(*operands)
        # The end of an edited MLP comes here too, and is left alone: its matmul is four times the size.
        if options.recompute_attention and y.size(-1) <= stream.size(-1):
            recompute.offer(total, lambda *operands: kernels.add_to_stream(*operands)[0], *operands)
        ctx.save_for_backward(rows, weight)
        ctx.mark_non_differentiable(squares)
        ctx.set_materialize_grads(False)
        ctx.layers = layers
        ctx.add_to_grad = options.add_to_grad
        return shaped(total, stream), squares

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        y, weight = ctx.saved_tensors
        rows = rows_of(grad)
        with plain_context(y):
            d_layers = gradients.of_layers(ctx.layers, rows, y, sums.receive(ctx, grad), ctx.add_to_grad)
            return None, shaped(rows @ weight, grad), grad, *d_layers


def qkv(
    options: Options,
    x: Tensor,
    eps: float,
    head_eps: float,
    angular_freq: Tensor,
    squares: Tensor | None = None,
    **parameters: Tensor,
) -> tuple[Tensor, ...]:
    """q, k, v, and x again. `squares` is x's `sum_squares`, if the stand-in before this one has them."""
    flat = [parameters.get(name) for name in ("gains", "w_q", "w_k", "w_v", "b_q", "b_k", "b_v")]
    with plain_context(x):
        return _QKV.apply(options, Heads(angular_freq, x.size(1), head_eps), eps, squares, x, *flat)


def project(
    options: Options, y: Tensor, stream: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The new stream, and its `sum_squares`."""
    with plain_context(y):
        total, squares = _Project.apply(options, y, stream, None, weight, bias)
    sums.expect(total)
    return total, squares
