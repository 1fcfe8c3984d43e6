"""The MLP, with the norm before it and the addition to the stream after it where the model has them.

All three caches run the same matmuls with the same folding. They differ in what they keep of the hidden tensor: its
nonzero values, all of it, or nothing.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.hidden import RowScaled, Up
from ..reference.lean import Layers
from ..storage import keeping
from ..storage.format import tile_grid
from . import core, gradients, sums
from .ffn import block_of_rows
from .fp8 import mlp as fp8_mlp
from .fp8.steps import suits
from .gradients import Gradients, first_derivative_only, rows_of, shaped
from .options import Options


class _Call(NamedTuple):
    cache: keeping.Cache
    squared: bool
    eps: float | None  # None without a norm
    adds_input: bool  # the stream is the input itself
    add_to_grad: bool


def _normed(x: Tensor, scales: Tensor | None, eps: float | None) -> Tensor:
    """The up projection's input. The gains are in its weight, and with `scales` so is the rest of the norm."""
    return x if eps is None or scales is not None else kernels_for(x).normalize(x, None, eps)


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, squares: Tensor | None, source: Tensor, stream: Tensor | None, *parameters: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        kernels = kernels_for(source)
        x = rows_of(source)
        up_layer = Layers.of(*parameters[:3])
        down_layer = Layers.of(None, *parameters[3:])
        w_up, b_up = kernels.fold(up_layer, x.dtype)
        w_down, b_down = kernels.fold(down_layer, x.dtype)
        scales = inverses = None
        # The norm is folded in only if the matmuls of both directions have epilogues.
        if call.eps is not None and len(w_down) % 8 == 0 and kernels.fused(x, w_up):
            if squares is None:
                squares = kernels.sum_squares(x)
            scales, inverses = kernels.row_scales(squares, x.size(1), call.eps)
        up = Up(_normed(x, scales, call.eps), w_up, b_up)
        activation, kept = core.activate(up, call.squared, call.cache, scales)

        watched = up_layer.gains, up_layer.weights[0]  # so that autograd notices a change to them
        ctx.save_for_backward(x, w_up, b_up, w_down, scales, inverses, *watched, *kept)
        ctx.set_materialize_grads(False)
        ctx.call = call
        ctx.up_layer = up_layer
        ctx.down_layer = down_layer
        ctx.shape = source.shape
        ctx.receiver = sums.receiver_of(source)
        ctx.adds_stream = stream is not None
        if stream is None and not call.adds_input:
            return shaped(F.linear(activation, w_down, b_down), source), None
        total, squares = kernels.add_to_stream(activation, w_down, b_down, x if stream is None else rows_of(stream))
        ctx.mark_non_differentiable(squares)
        return shaped(total, source), squares

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        x, w_up, b_up, w_down, scales, inverses, _gains, _weight, *kept = ctx.saved_tensors
        kernels = kernels_for(x)
        call: _Call = ctx.call
        dy = rows_of(grad)
        with plain_context(x):
            up = Up(_normed(x, scales, call.eps), w_up, b_up)
            scaled = None
            if scales is not None:
                _down, across = tile_grid(len(x), len(w_up))
                scaled = RowScaled(scales, inverses, b_up, products=scales.new_empty(across, len(x)))
            activation, dz, dz_sums = core.differentiate(up, call.squared, call.cache, kept, dy, w_down, scaled).tensors
            assert activation is not None and dz is not None and dz_sums is not None
            dy_sums = sums.receive(ctx, grad, ctx.down_layer)
            d_down = gradients.of_layers(ctx.down_layer, dy, activation, dy_sums, call.add_to_grad)
            del activation
            d_up = gradients.of_layers(ctx.up_layer, dz, up.x, dz_sums, call.add_to_grad)
            del dz_sums

            d_stream = dy if call.adds_input else None
            dx_sums = None
            if call.eps is None:
                dx = dz @ w_up if d_stream is None else torch.addmm(d_stream, dz, w_up)
            elif scaled is None:
                dx, dx_sums, _d_gains = kernels.normalize_backward(x, None, call.eps, dz @ w_up, d_stream)
            else:
                along = kernels.along(scaled.products, scales, x.size(1))
                dx, dx_sums = kernels.through_norm(dz, w_up, x, along, d_stream)
        dx = sums.send(ctx, ctx.receiver, dx.view(ctx.shape), dx_sums)
        return None, None, dx, grad if ctx.adds_stream else None, *d_up, *d_down[1:]


def mlp(
    options: Options,
    x: Tensor,
    squared: bool,
    eps: float | None = None,
    stream: Tensor | None = None,
    squares: Tensor | None = None,
    **parameters: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """The output, and its `sum_squares` if it was added to a stream."""
    flat = [parameters.get(name) for name in ("gains", "w_up", "b_up", "w_down", "b_down")]
    training = torch.is_grad_enabled()
    cache = keeping.Cache(options.ffn_cache if training else keeping.EMPTY, options.sign_packing, handle_of(options))
    adds_input = stream is x
    fp8 = options.fp8 if training else None
    with plain_context(x):
        if fp8 is not None and eps is not None and adds_input and suits(x, parameters["w_up"]):
            fp8_call = fp8_mlp.Call(cache, squared, eps, fp8.counter(x.device), options.add_to_grad)
            output, squares = fp8_mlp.MLP.apply(fp8_call, squares, x, *flat)
        else:
            if fp8 is not None:
                fp8.left_out.add("an MLP that lacks its norm, its addition, bf16, or widths that 64 divides")
            call = _Call(cache, squared, eps, adds_input, options.add_to_grad)
            output, squares = _MLP.apply(call, squares, x, None if adds_input else stream, *flat)
    sums.expect(output)
    return output, squares


def handle_of(options: Options) -> Tensor | None:
    return None if options.arena is None else options.arena.handle


def packed(handle: Tensor | None, sign_packing: bool, x: Tensor, squared: bool, **parameters: Tensor) -> tuple[Tensor]:
    """The MLP alone, as `bitsparse.ffn` runs it. Unlike `mlp`, this can be compiled with the code around it."""
    named = [parameters.get(name) for name in ("w_up", "w_down", "b_up", "b_down")]
    cast = tuple(None if parameter is None else parameter.type_as(x) for parameter in named)
    return (block_of_rows(x, *cast, handle, squared, sign_packing),)
