"""The matmuls on either side of attention, with the norms, the rotary and the addition to the stream folded in."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.hidden import Up
from ..reference.lean import Layers
from ..reference.rotary import Heads, LayerGradient, Rotated, Turning, parts_of
from ..storage.format import aligned
from . import gradients, recompute, sums
from .gradients import Gradients, first_derivative_only, is_trained, rows_of, shaped
from .options import Options


class Table(NamedTuple):
    """Where a rotary's cosines or sines lie in a flat tensor."""

    offset: int
    stride: int  # from one position to the next


class Handover(NamedTuple):
    """Lets attention's backward take the gradients of q and k, and perhaps of v, back through the norm and the rotary.

    The tensors of `stubs` hold no values. They are there for autograd to bring their gradients to `_QKV`.
    """

    heads: Heads
    count: int  # type: ignore[assignment]  # of the first among q, k and v that go to attention and nowhere else
    rotated: Rotated
    stubs: LayerGradient


class _Call(NamedTuple):
    heads: Heads
    eps: float | None  # None without a norm
    channels: slice | None  # of the normed input, which other code wants too
    handed_over: int  # as `Handover.count`, or 0


class _QKV(torch.autograd.Function):
    """The stream passes through, so that its gradient from later layers is added inside the last matmul of backward."""

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        call: _Call,
        turns: Tensor,
        squares: Tensor | None,
        stream: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor | Rotated | None, ...]:
        kernels = kernels_for(stream)
        heads = call.heads
        x = rows_of(stream)
        layers = Layers.of(*parameters)
        if call.eps is None:
            scales = x.new_ones(len(x), dtype=torch.float32)
        else:
            squares = kernels.sum_squares(x) if squares is None else squares
            scales = kernels.row_scales(squares, x.size(1), call.eps).scales
        weight, bias = kernels.fold(layers, x.dtype)
        qkv, head_scales = kernels.rotated_qkv(Up(x, weight, bias), scales, heads, turns)
        normed = None if call.channels is None else x[:, call.channels] * scales[:, None]

        def remake(x: Tensor, weight: Tensor, bias: Tensor, scales: Tensor, turns: Tensor) -> Tensor:
            return kernels.rotated_qkv(Up(x, weight, bias), scales, heads, turns)[0]

        if options.recompute_attention:
            recompute.offer(qkv, remake, x, weight, bias, scales, turns)
        has_bias = any(each is not None for each in layers.biases)
        rotated = Rotated(qkv, head_scales, bias if has_bias else None, scales, turns)
        watched = layers.gains, *layers.weights  # so that autograd notices a change to them
        ctx.save_for_backward(x, weight, *rotated, *watched)
        ctx.set_materialize_grads(False)
        ctx.layers = layers
        ctx.call = call
        ctx.shape = stream.shape
        ctx.receiver = sums.receiver_of(stream)
        ctx.add_to_grad = options.add_to_grad
        q, k, v = (part.unflatten(0, stream.shape[:2]).detach() for part in heads.parts(qkv))
        shapes = LayerGradient.empty(rotated, heads, "meta")
        stubs = [x.new_empty((), dtype=like.dtype).expand(like.shape).detach() for like in shapes]
        return q, k, v, normed, stream.detach(), *stubs, rotated

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        x, weight, *saved = ctx.saved_tensors
        rotated = Rotated(*saved[: len(Rotated._fields)])
        scales = rotated.scales
        d_q, d_k, d_v, d_normed, d_stream, *d_stubs, _ = grads
        if all(grad is None for grad in (d_q, d_k, d_v, d_normed, *d_stubs)):
            return None, None, None, None, d_stream, *[None] * len(ctx.layers.flat)
        kernels = kernels_for(x)
        call: _Call = ctx.call
        with plain_context(x):
            u, d_bias, products = _layer_gradient(rotated, call, (d_q, d_k, d_v), tuple(d_stubs))
            d_layers = gradients.of_layers(ctx.layers, u, x, d_bias, ctx.add_to_grad)
            if call.eps is None:
                assert d_stream is None
                return None, None, None, None, (u @ weight).view(ctx.shape), *d_layers
            if d_normed is not None:  # Those channels are like the outputs of one more layer, which copies them.
                u_normed = d_normed * scales[:, None]
                products[0].addcmul_((u_normed * x[:, call.channels]).sum(1), scales)
            along = kernels.along(products, scales, x.size(1))
            dx, dx_sums = kernels.through_norm(u, weight, x, along, None if d_stream is None else rows_of(d_stream))
            if d_normed is not None:
                dx[:, call.channels].add_(u_normed)
                if ctx.receiver is not None:
                    dx_sums[0, call.channels].add_(u_normed.sum(0))
        return None, None, None, None, sums.send(ctx, ctx.receiver, dx.view(ctx.shape), dx_sums), *d_layers


def _layer_gradient(rotated: Rotated, call: _Call, d_qkv: Gradients, d_stubs: Gradients) -> LayerGradient:
    """Fills in whatever attention's backward has not."""
    begun = [grad for grad in d_stubs if grad is not None]
    gradient = LayerGradient(*begun) if begun else LayerGradient.empty(rotated, call.heads)
    pairs = list(zip(parts_of(rotated, call.heads, gradient), d_qkv, strict=True))
    for part, grad in pairs[call.handed_over if begun else 0 :]:
        dy = torch.zeros_like(part.y) if grad is None else aligned(grad.flatten(0, 1))
        kernels_for(dy).rotate_backward(part, dy)
    return gradient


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
            d_layers = gradients.of_layers(ctx.layers, rows, y, sums.receive(ctx, grad, ctx.layers), ctx.add_to_grad)
            return None, shaped(rows @ weight, grad), grad, *d_layers


def qkv(
    options: Options,
    x: Tensor,
    heads: Heads,
    count: int,
    direction: int = 1,
    tables: tuple[Table, Table] | None = None,
    eps: float | None = None,
    channels: tuple[int, int] | None = None,
    squares: Tensor | None = None,
    handed_over: int = 0,
    **tensors: Tensor,
) -> tuple[Tensor | Handover | None, ...]:
    """q, k, v, this range of `channels` of the normed x, a `Handover` and x again, from three layers or a merged one.

    The tensors are the layers' parameters, and `angular_freq` or else `cos` and `sin`, in which the `tables` lie.
    `squares` is x's `sum_squares`, if the stand-in before this one has them.
    """
    if tables is None:
        turning = Turning(tensors["angular_freq"], direction=direction)
        if x.is_cuda:  # Angles keep lengths, so either order is right, and this one has the quicker kernels.
            heads = heads._replace(norm_is_first=False)
    else:
        cos = _read(tensors["cos"], tables[0], heads)
        sin = _read(tensors["sin"], tables[1], heads)
        turning = Turning(None, cos, sin, direction)
    with plain_context(x):
        turns = kernels_for(x).make_turns(turning, heads.positions, x.dtype)
        call = _Call(heads, eps, None if channels is None else slice(*channels), handed_over)
        q, k, v, normed, passed, *stubs, rotated = _QKV.apply(options, call, turns, squares, x, *_flat(tensors, count))
        handover = Handover(heads, handed_over, rotated, LayerGradient(*stubs))
        if normed is not None and "gains" in tensors:
            normed = normed * tensors["gains"][call.channels]
        return q, k, v, None if normed is None else normed.to(x.dtype), handover, passed


def _read(flat: Tensor, table: Table, heads: Heads) -> Tensor:
    return flat[table.offset :].as_strided((heads.positions, heads.width // 2), (table.stride, 1))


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
