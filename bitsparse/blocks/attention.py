"""The matmuls on either side of attention, with the norms, the rotary and the addition to the stream folded in."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import plain_context
from ..reference.hidden import Up
from ..reference.lean import Heads, Layers
from . import gradients, recompute
from .backend import backend
from .gradients import rows_of, shaped
from .options import Options


class _QKV(torch.autograd.Function):
    """The stream passes through, so that its gradient from later layers is added inside the last matmul of backward."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, heads: Heads, eps: float, squares: Tensor | None, stream: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        run, x, layers = backend(stream), rows_of(stream), Layers.of(*parameters)
        scales = run.row_scales(run.sum_squares(x) if squares is None else squares, x.size(1), eps).scales
        up = Up(x, *run.fold(layers, x.dtype))
        qkv, head_scales = run.rotated_qkv(up, scales, heads)
        if options.recompute_attention:
            recompute.offer(qkv, lambda x, w, b, r: run.rotated_qkv(Up(x, w, b), r, heads)[0], *up, scales)  # type: ignore[arg-type]
        ctx.save_for_backward(x, up.weight, up.bias, scales, qkv, head_scales, heads.angular_freq, *parameters[:4])
        ctx.layers, ctx.heads, ctx.eps, ctx.shape = layers, heads, eps, stream.shape
        ctx.set_materialize_grads(False)
        shape = *stream.shape[:2], -1, 2 * len(heads.angular_freq)
        return *(part.view(shape).detach() for part in qkv.unbind()), stream.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, scales, qkv, head_scales, *_ = ctx.saved_tensors
        run, d_stream = backend(x), None if grads[3] is None else rows_of(grads[3])
        with plain_context(x):
            d_qkv = tuple(torch.zeros_like(qkv[0]) if grad is None else rows_of(grad.flatten(2)) for grad in grads[:3])
            u, d_bias, products = run.rotate_backward(qkv, head_scales, bias, scales, ctx.heads, d_qkv)
            d_layers = gradients.of_layers(ctx.layers, u, x, d_bias)
            dx, sums = run.through_norm(u, weight, x, scales, ctx.eps, products, d_stream)
            return None, None, None, None, gradients.with_sums(dx.view(ctx.shape), sums), *d_layers


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, y: Tensor, stream: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
        run, layers = backend(y), Layers.of(*parameters)
        inputs = rows_of(y), *run.fold(layers, y.dtype), rows_of(stream)
        total, squares = run.add_to_stream(*inputs)
        # The end of an edited MLP comes here too, and is left alone: its matmul is four times the size.
        if options.recompute_attention and y.size(-1) <= stream.size(-1):
            recompute.offer(total, lambda *inputs: run.add_to_stream(*inputs)[0], *inputs)
        ctx.save_for_backward(*inputs[:2])
        ctx.layers = layers
        ctx.mark_non_differentiable(squares)
        ctx.set_materialize_grads(False)
        return shaped(total, stream), squares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        (y, weight), rows = ctx.saved_tensors, rows_of(grad)
        with plain_context(y):
            d_layers = gradients.of_layers(ctx.layers, rows, y, gradients.column_sums(grad))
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
        return _Project.apply(options, y, stream, None, weight, bias)
