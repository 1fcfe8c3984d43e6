"""The MLP with its norm and its addition to the stream. Its cache is the e4m3 activation, just as forward used it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ... import ops
from ...fp8 import E4M3, E5M2, Scaled, matmul, scale_for
from ...reference.fp8 import LARGEST, Activation, ceiling, gradient_unit, span
from ...reference.hidden import Up, activate
from ...reference.lean import Layers
from ...storage import keeping
from ...storage.format import tile_count
from .. import gradients
from ..backend import backend
from ..gradients import rows_of, shaped
from .steps import largest_norm, steps_for

# A normed row is sqrt(width) long, and in a wide model never near parallel to a row of weights. Allowing for that
# would push the other activations out of e4m3's range. So this much of it counts, and whatever is more saturates.
_LONGEST_REACH = 32


class Form(NamedTuple):
    cache: str
    sign_packing: bool
    squared: bool
    eps: float
    saturated: Tensor


def _input_scale(scales: Tensor, width: int) -> Tensor:
    return scales.new_full((), width**0.5 / LARGEST)


class MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: Form, handle: Any, squares: Any, source: Tensor, *parameters: Any
    ) -> tuple[Tensor, Tensor]:
        run, steps, x = backend(source), steps_for(source), rows_of(source)
        (tokens, width), first, second = x.shape, Layers.of(*parameters[:3]), Layers.of(None, *parameters[3:])
        (w_up, b_up), (w_down, b_down) = run.fold(first, x.dtype), run.fold(second, x.dtype)
        scales = run.row_scales(run.sum_squares(x) if squares is None else squares, width, form.eps).scales
        longest, b_up = largest_norm(w_up), b_up.float()
        (x8,) = steps.quantize(x, _input_scale(scales, width), E4M3, ("plain",), scales)
        up8, up8_t = steps.quantize(w_up, scale_for(longest, E4M3), E4M3, ("plain", "transposed"))
        down8, down8_t = steps.quantize(w_down, scale_for(largest_norm(w_down, 0), E4M3), E4M3, ("plain", "transposed"))

        bound = b_up.amax().relu_().add_(longest, alpha=min(width**0.5, _LONGEST_REACH))
        unit = bound.clamp_(min=1e-12) / ceiling(form.squared)  # of z
        bias = (b_up / unit).clamp_(min=-span(form.squared)).half()  # a lower one leaves the activation zero too
        up_scales = (x8.scale * up8.scale).expand(tokens) / unit
        activation = Activation(Up(x8.data, up8.data, bias), up_scales, form.squared)
        kept: tuple[Tensor, ...]
        if form.cache == "bitsparse":
            tiles, tag = keeping.claim(handle, tile_count(tokens, len(w_up)), x8.data, form.sign_packing)
            h = steps.activate(activation, tiles, form.saturated)
            kept = keeping.release(tiles, tag, exact=handle is None)
        else:
            h = steps.activate(activation, None, form.saturated)
            kept = (h,) if form.cache == "dense" else ()

        weights = up8.data, *up8_t, *down8_t, bias, first.gains, first.weights[0]
        ctx.save_for_backward(x, scales, up_scales, unit, *weights, *kept)
        ctx.form, ctx.layers, ctx.shape = form, (first, second), source.shape
        ctx.set_materialize_grads(False)
        down_scales = activate(unit, form.squared).expand(tokens) * down8.scale
        total, squares = steps.add_to_stream(h, down8.data, down_scales, b_down, x)
        ctx.mark_non_differentiable(squares)
        return shaped(total, source), squares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 9
        x, scales, up_scales, unit, up8, up8_t, up_scale, down8_t, down_scale, bias, _, _, *kept = ctx.saved_tensors
        steps, form, (first, second), dy = steps_for(x), ctx.form, ctx.layers, rows_of(grad)
        with ops.plain_context(x):
            x8, x8_t = steps.quantize(x, _input_scale(scales, x.size(1)), E4M3, ("plain", "shuffled"), scales)
            dy8, dy8_t = steps.quantize(dy, scale_for(largest_norm(dy), E5M2), E5M2, ("plain", "shuffled"))
            activation, tiles = Activation(Up(x8.data, up8, bias), up_scales, form.squared), None
            if form.cache == "bitsparse":
                tiles = keeping.reopen(keeping.Kept(*kept), form.sign_packing)
                h = steps.recompute_misses(activation, tiles)
            else:
                h = kept[0] if kept else steps.activate(activation, None, None)
            dz = torch.empty_like(h, dtype=E5M2) if form.cache == "dense" else h.view(E5M2)
            dz, dz_t, h_t, sums, products = steps.differentiate(dy8.data, down8_t, activation, h, tiles, dz)
            dz_scale = dy8.scale * down_scale / gradient_unit(form.squared)
            dz_scale = dz_scale * unit if form.squared else dz_scale

            d_down = matmul(dy8_t, Scaled(h_t, activate(unit, form.squared)).T, torch.float32)
            d_second = gradients.of_product(second, d_down, gradients.column_sums(grad))[1:]
            d_up = matmul(Scaled(dz_t, dz_scale), x8_t.T, torch.float32)
            d_first = gradients.of_product(first, d_up, sums.sum(0, keepdim=True) * dz_scale)
            del h_t, dz_t

            u_scales = scales * dz_scale
            along = backend(x).along(products, u_scales * scales * (unit * span(form.squared)), x.size(1))
            dx, sums = steps.through_norm(dz, up8_t, u_scales * up_scale, x, along, dy)
            return None, None, None, gradients.with_sums(dx.view(ctx.shape), sums), *d_first, *d_second
