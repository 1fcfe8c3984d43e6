"""The matmuls on either side of attention, with the norms, the rotary and the addition to the stream folded in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.hidden import Up
from ..reference.lean import Heads, Layers
from . import gradients, recompute, sums
from .gradients import Gradients, first_derivative_only, is_trained, rows_of, shaped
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


class _NormedLayers(torch.autograd.Function):
    """A norm and any linear layers after it. The normed tensor is not kept: backward makes it again."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, eps: float, stream: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, ...]:
        kernels = kernels_for(stream)
        x = rows_of(stream)
        together = Layers.of(*parameters)
        layers = [Layers((weight,), (bias,)) for weight, bias in zip(together.weights, together.biases, strict=True)]
        normed = kernels.normalize(x, together.gains, eps)
        weights = []
        results = []
        for layer in layers:
            weight, bias = kernels.fold(layer, x.dtype)
            weights.append(weight)
            results.append(shaped(F.linear(normed, weight, None if layer.biases[0] is None else bias), stream))
        ctx.save_for_backward(x, together.gains, *weights)
        ctx.set_materialize_grads(False)
        ctx.layers = layers
        ctx.eps = eps
        ctx.shape = stream.shape
        ctx.receiver = sums.receiver_of(stream)
        ctx.add_to_grad = options.add_to_grad
        return *results, stream.detach()

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        x, gains, *weights = ctx.saved_tensors
        kernels = kernels_for(x)
        *d_results, d_stream = grads
        d_weights: list[Tensor | None] = [None] * len(weights)
        d_biases: list[Tensor | None] = [None] * len(weights)
        d_normed = None
        with plain_context(x):
            normed = kernels.normalize(x, gains, ctx.eps)
            for at, (layer, weight, d_result) in enumerate(zip(ctx.layers, weights, d_results, strict=True)):
                if d_result is None:
                    continue
                dz = rows_of(d_result)
                d_bias = dz.new_zeros(1, len(weight), dtype=torch.float32)
                if is_trained(layer.biases[0]):
                    d_bias += dz.sum(0, dtype=torch.float32)
                _, d_weights[at], d_biases[at] = gradients.of_layers(layer, dz, normed, d_bias, ctx.add_to_grad)
                d_normed = dz @ weight if d_normed is None else d_normed.addmm_(dz, weight)
            del normed
            if d_normed is None:
                return None, None, d_stream, None, *d_weights, *d_biases
            if d_stream is not None:
                d_stream = rows_of(d_stream)
            dx, dx_sums, d_gains = kernels.normalize_backward(x, gains, ctx.eps, d_normed, d_stream)
        dx = sums.send(ctx, ctx.receiver, dx.view(ctx.shape), dx_sums)
        return None, None, dx, None if gains is None else d_gains.sum(0), *d_weights, *d_biases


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
    count: int,
    squares: Tensor | None = None,
    **parameters: Tensor,
) -> tuple[Tensor, ...]:
    """q, k, v, and x again, from three layers or one merged layer.

    `squares` is x's `sum_squares`, if the stand-in before this one has them.
    """
    heads = Heads(angular_freq, x.size(1), head_eps)
    with plain_context(x):
        return _QKV.apply(options, heads, eps, squares, x, *_flat(parameters, count))


def normed_layers(options: Options, x: Tensor, eps: float, count: int, **parameters: Tensor) -> tuple[Tensor, ...]:
    """The result of each layer, and x again."""
    with plain_context(x):
        return _NormedLayers.apply(options, eps, x, *_flat(parameters, count))


def _flat(parameters: dict[str, Tensor], count: int) -> tuple[Tensor | None, ...]:
    """As `Layers.flat` has them."""
    weights = tuple(parameters[f"weight_{at}"] for at in range(count))
    biases = tuple(parameters.get(f"bias_{at}") for at in range(count))
    return Layers(weights, biases, parameters.get("gains")).flat


def project(
    options: Options, y: Tensor, stream: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The new stream, and its `sum_squares`."""
    with plain_context(y):
        total, squares = _Project.apply(options, y, stream, None, weight, bias)
    sums.expect(total)
    return total, squares
