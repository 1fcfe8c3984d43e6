"""The MLP with its norm and its addition to the stream. Its cache is the e4m3 activation, just as forward used it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import kernels_for
from ...ops import plain_context
from ...reference.fp8 import LARGEST, Activation, ceiling, gradient_unit, span
from ...reference.hidden import Up, activate
from ...reference.lean import Layers
from ...reference.scaled import E4M3, E5M2, Scaled, matmul, scale_for
from ...storage import keeping
from .. import gradients, sums
from ..gradients import Gradients, first_derivative_only, rows_of, shaped

# A normed row is sqrt(width) long, and in a wide model never near parallel to a row of weights. Allowing for that
# would push the other activations out of e4m3's range. So this much of it counts, and whatever is more saturates.
_LONGEST_REACH = 32


class Call(NamedTuple):
    cache: keeping.Cache
    squared: bool
    eps: float
    saturated: Tensor
    add_to_grad: bool


def _input_scale(scales: Tensor, width: int) -> Tensor:
    return scales.new_full((), width**0.5 / LARGEST)


class MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, squares: Tensor | None, source: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kernels = kernels_for(source)
        steps = kernels.fp8
        x = rows_of(source)
        tokens, width = x.shape
        up_layer = Layers.of(*parameters[:3])
        down_layer = Layers.of(None, *parameters[3:])
        w_up, b_up = kernels.fold(up_layer, x.dtype)
        w_down, b_down = kernels.fold(down_layer, x.dtype)
        if squares is None:
            squares = kernels.sum_squares(x)
        scales = kernels.row_scales(squares, width, call.eps).scales
        longest = steps.largest_norm(w_up)
        b_up = b_up.float()
        (x8,) = steps.quantize(x, _input_scale(scales, width), E4M3, ("plain",), scales)
        up8, up8_t = steps.quantize(w_up, scale_for(longest, E4M3), E4M3, ("plain", "transposed"))
        down_scale = scale_for(steps.largest_norm(w_down.T), E4M3)
        down8, down8_t = steps.quantize(w_down, down_scale, E4M3, ("plain", "transposed"))

        bound = b_up.amax().relu_().add_(longest, alpha=min(width**0.5, _LONGEST_REACH))
        unit = bound.clamp_(min=1e-12) / ceiling(call.squared)  # of z
        bias = (b_up / unit).clamp_(min=-span(call.squared)).half()  # a lower one leaves the activation zero too
        up_scales = (x8.scale * up8.scale).expand(tokens) / unit
        activation = Activation(Up(x8.data, up8.data, bias), up_scales, call.squared)
        h, kept = call.cache.keep(lambda tiles: steps.activate(activation, tiles, call.saturated), x8.data, len(w_up))

        watched = up_layer.gains, up_layer.weights[0]  # so that autograd notices a change to them
        ctx.save_for_backward(x, scales, up_scales, unit, up8.data, *up8_t, *down8_t, bias, *watched, *kept)
        ctx.set_materialize_grads(False)
        ctx.call = call
        ctx.up_layer = up_layer
        ctx.down_layer = down_layer
        ctx.shape = source.shape
        ctx.receiver = sums.receiver_of(source)
        down_scales = activate(unit, call.squared).expand(tokens) * down8.scale
        total, squares = steps.add_to_stream(h, down8.data, down_scales, b_down, x)
        ctx.mark_non_differentiable(squares)
        return shaped(total, source), squares

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        x, scales, up_scales, unit, up8, up8_t, up_scale, down8_t, down_scale, bias, _, _, *kept = ctx.saved_tensors
        kernels = kernels_for(x)
        steps = kernels.fp8
        call: Call = ctx.call
        dy = rows_of(grad)
        with plain_context(x):
            x8, x8_t = steps.quantize(x, _input_scale(scales, x.size(1)), E4M3, ("plain", "shuffled"), scales)
            dy8, dy8_t = steps.quantize(dy, scale_for(steps.largest_norm(dy), E5M2), E5M2, ("plain", "shuffled"))
            activation = Activation(Up(x8.data, up8, bias), up_scales, call.squared)
            tiles = None
            if call.cache.kind == keeping.PACKED:
                tiles = keeping.reopen(kept, call.cache.sign_packing)
                h = steps.recompute_misses(activation, tiles)
            elif call.cache.kind == keeping.DENSE:
                (h,) = kept
            else:
                h = steps.activate(activation, None, None)
            # Unless autograd holds h, its gradient can take its room.
            dz = torch.empty_like(h, dtype=E5M2) if call.cache.kind == keeping.DENSE else h.view(E5M2)
            dz, dz_t, h_t, dz_sums, products = steps.differentiate(dy8.data, down8_t, activation, h, tiles, dz)
            dz_scale = dy8.scale * down_scale / gradient_unit(call.squared)
            if call.squared:
                dz_scale = dz_scale * unit

            d_w_down = _product(ctx.down_layer, dy8_t, Scaled(h_t, activate(unit, call.squared)))
            dy_sums = sums.receive(ctx, grad, ctx.down_layer)
            d_down = gradients.of_product(ctx.down_layer, d_w_down, dy_sums, call.add_to_grad)
            d_w_up = _product(ctx.up_layer, Scaled(dz_t, dz_scale), x8_t)
            d_b_up = dz_sums.sum(0, keepdim=True) * dz_scale
            d_up = gradients.of_product(ctx.up_layer, d_w_up, d_b_up, call.add_to_grad)
            del h_t, dz_t

            u_scales = scales * dz_scale
            along = kernels.along(products, u_scales * scales * (unit * span(call.squared)), x.size(1))
            dx, dx_sums = steps.through_norm(dz, up8_t, u_scales * up_scale, x, along, dy)
        return None, None, sums.send(ctx, ctx.receiver, dx.view(ctx.shape), dx_sums), *d_up, *d_down[1:]


def _product(layer: Layers, dz_t: Scaled, x_t: Scaled) -> Tensor | None:
    """The gradient of the layer's folded weight, unless the layer is frozen."""
    return matmul(dz_t, x_t.T, torch.float32) if gradients.needs_product(layer) else None
