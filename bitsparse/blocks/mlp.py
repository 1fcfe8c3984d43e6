"""The MLP, with the norm before it and the addition to the stream after it where the model has them.

All three caches run the same matmuls with the same folding. They differ in what they keep of the hidden tensor: its
nonzero values, all of it, or nothing.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import ops
from ..kernels.choice import down_and_unpack, fused_backend, up_and_pack
from ..reference.hidden import Hidden, RowScaled, Up
from ..reference.lean import Layers
from ..storage import keeping
from ..storage.format import tile_count, tile_grid
from . import gradients
from .backend import backend
from .fp8 import mlp as fp8_mlp
from .fp8.steps import suits
from .gradients import rows_of, shaped
from .options import Options


class _Form(NamedTuple):
    cache: str | None  # None when there will be no backward pass
    sign_packing: bool
    squared: bool
    eps: float | None  # None without a norm
    adds_input: bool  # the stream is the input itself


def _normed(x: Tensor, scales: Tensor | None, eps: float | None) -> Tensor:
    """The up projection's input. The gains are in its weight, and with `scales` so is the rest of the norm."""
    return x if eps is None or scales is not None else backend(x).normalize(x, None, eps)


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: _Form, handle: Any, squares: Any, source: Tensor, stream: Tensor | None, *parameters: Any
    ) -> tuple[Tensor, Tensor | None]:
        run, x = backend(source), rows_of(source)
        first, second = Layers.of(*parameters[:3]), Layers.of(None, *parameters[3:])
        (w_up, b_up), (w_down, b_down) = run.fold(first, x.dtype), run.fold(second, x.dtype)
        scales = inverses = None
        if form.eps is not None and len(w_down) % 8 == 0 and fused_backend(x, w_up):
            scales, inverses = run.row_scales(run.sum_squares(x) if squares is None else squares, x.size(1), form.eps)
        up = Up(_normed(x, scales, form.eps), w_up, b_up)
        kept: tuple[Tensor, ...]
        if form.cache == "bitsparse":
            tiles, tag = keeping.claim(handle, tile_count(len(x), len(w_up)), x, form.sign_packing)
            activation = up_and_pack(up, tiles, form.squared, scales)
            kept = keeping.release(tiles, tag, exact=handle is None)
        else:
            activation = run.activate(up, form.squared, scales)
            kept = (activation,) if form.cache == "dense" else ()

        ctx.save_for_backward(x, w_up, b_up, w_down, scales, inverses, first.gains, first.weights[0], *kept)
        ctx.form, ctx.layers, ctx.shape, ctx.adds = form, (first, second), source.shape, stream is not None
        ctx.set_materialize_grads(False)
        if stream is None and not form.adds_input:
            return shaped(F.linear(activation, w_down, b_down), source), None
        total, squares = run.add_to_stream(activation, w_down, b_down, x if stream is None else rows_of(stream))
        ctx.mark_non_differentiable(squares)
        return shaped(total, source), squares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 10
        x, w_up, b_up, w_down, scales, inverses, _, _, *kept = ctx.saved_tensors
        run, form, (first, second), dy = backend(x), ctx.form, ctx.layers, rows_of(grad)
        with ops.plain_context(x):
            up, shape = Up(_normed(x, scales, form.eps), w_up, b_up), (len(x), len(w_up))
            down, across = tile_grid(*shape)
            dz, sums = x.new_empty(shape), x.new_empty(down, shape[1], dtype=torch.float32)
            scaled = None if scales is None else RowScaled(scales, inverses, b_up, scales.new_empty(across, len(x)))
            if form.cache == "bitsparse":
                activation, tiles = x.new_empty(shape), keeping.reopen(keeping.Kept(*kept), form.sign_packing)
                down_and_unpack(Hidden(activation, dz, sums, form.squared, scaled), tiles, up, dy, w_down)
            else:
                activation = kept[0] if kept else run.activate(up, form.squared, scales)
                run.differentiate(activation, Hidden(None, dz, sums, form.squared, scaled), dy, w_down)
            d_second = gradients.of_layers(second, dy, activation, gradients.column_sums(grad))[1:]
            del activation
            d_first = gradients.of_layers(first, dz, up.x, sums)

            d_stream = dy if form.adds_input else None
            if scaled is not None:
                dx, sums = run.through_norm(dz, w_up, x, scales, form.eps, scaled.products, d_stream)
            elif form.eps is not None:
                dx, sums, _ = run.normalize_backward(x, None, form.eps, dz @ w_up, d_stream)
            else:
                dx, sums = dz @ w_up if d_stream is None else torch.addmm(d_stream, dz, w_up), None
            dx = gradients.with_sums(dx.view(ctx.shape), sums)
            return None, None, None, dx, grad if ctx.adds else None, *d_first, *d_second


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
    cache = options.ffn_cache if torch.is_grad_enabled() else None
    with ops.plain_context(x):
        if options.fp8 is not None and cache is not None:
            if eps is not None and stream is x and suits(x, parameters["w_up"]):
                fp8_form = fp8_mlp.Form(cache, options.sign_packing, squared, eps, options.fp8.counter(x.device))
                return fp8_mlp.MLP.apply(fp8_form, handle_of(options), squares, x, *flat)
            options.fp8.left_out.add("an MLP that lacks its norm, its addition, bf16, or widths that 64 divides")
        form = _Form(cache, options.sign_packing, squared, eps, stream is x)
        return _MLP.apply(form, handle_of(options), squares, x, None if stream is x else stream, *flat)


def handle_of(options: Options) -> Tensor | None:
    return None if options.arena is None else options.arena.handle


def packed(handle: Tensor | None, sign_packing: bool, x: Tensor, squared: bool, **parameters: Tensor) -> tuple[Tensor]:
    """The MLP alone, as `bitsparse.ffn` runs it. Unlike `mlp`, this can be compiled with the code around it."""
    named = [parameters.get(name) for name in ("w_up", "w_down", "b_up", "b_down")]
    cast = tuple(None if parameter is None else parameter.type_as(x) for parameter in named)
    return (ops.block_of_rows(x, *cast, handle, squared, sign_packing),)
