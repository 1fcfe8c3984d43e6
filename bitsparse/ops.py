"""The feed-forward block as two custom ops, one for each direction.

The compiler sees neither the arena nor the hidden tensors, so it cannot keep the one or copy the other. An arena comes
in as a CPU handle, and goes on to backward as a CPU tag that says which pass the values belong to.

Dispatching an op that is written in Python costs host time, so eager calls that nothing traces go around it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import compat
from .backends import down_and_unpack, kernel_path, up_and_pack
from .format import aligned, tile_count, tile_grid
from .hidden import Hidden, Up
from .keeping import Kept, claim, empty_kept, release, reopen

__all__ = ["ffn_backward", "ffn_forward", "kernel_path"]


def _forward(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    handle: Tensor | None,
    squared: bool,
    sign_packing: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The block's output, then the fields of `Kept`."""
    with plain_context(x):
        up = Up(aligned(x), aligned(w_up), None if b_up is None else aligned(b_up))
        tiles, tag = claim(handle, tile_count(x.size(0), w_up.size(0)), x, sign_packing)
        return F.linear(up_and_pack(up, tiles, squared), w_down, b_down), *release(tiles, tag, exact=handle is None)


ffn_forward = torch.library.custom_op("bitsparse::ffn_forward", _forward, mutates_args=())


@ffn_forward.register_fake
def _(x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Any, b_down: Any, handle: Any, *_: bool) -> tuple[Tensor, ...]:
    kept = empty_kept(tile_count(x.shape[0], w_up.shape[0]), x, exact=handle is None)
    return x.new_empty(x.shape[0], w_down.shape[0]), *kept


def _gradients(
    dy: Tensor,
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    kept: list[Tensor],
    needs: list[bool],
    squared: bool,
    sign_packing: bool,
) -> list[Tensor]:
    """The gradients of x, w_up, w_down and b_up, leaving out those that `needs` does not ask for."""
    need_x, need_w_up, need_w_down, need_b_up = needs
    with plain_context(x):
        dy, w_down = aligned(dy), aligned(w_down)
        up = Up(aligned(x), aligned(w_up), None if b_up is None else aligned(b_up))
        tiles = reopen(Kept(*kept), sign_packing)
        shape = x.size(0), w_up.size(0)
        h = x.new_empty(shape) if need_w_down else None
        dz = x.new_empty(shape) if need_x or need_w_up or need_b_up else None
        sums = x.new_empty(tile_grid(*shape)[0], shape[1], dtype=torch.float32) if need_b_up else None
        down_and_unpack(Hidden(h, dz, sums, squared), tiles, up, dy, w_down)

        db_up = None if sums is None else sums.sum(0).to(x.dtype)
        dw_down = None if h is None else dy.T @ h
        del h, sums  # the peak of a whole backward pass is here
        dx = dz @ up.weight if need_x and dz is not None else None
        dw_up = dz.T @ up.x if need_w_up and dz is not None else None
        return [grad for grad in (dx, dw_up, dw_down, db_up) if grad is not None]


ffn_backward = torch.library.custom_op("bitsparse::ffn_backward", _gradients, mutates_args=())


@ffn_backward.register_fake
def _(dy: Tensor, x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Any, kept: Any, needs: Any, *_: bool) -> list[Tensor]:
    shapes = x.shape, w_up.shape, w_down.shape, w_up.shape[:1]
    return [x.new_empty(shape) for shape, need in zip(shapes, needs, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w_up, w_down, b_up, _, _, ctx.squared, ctx.sign_packing = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, w_up, w_down, b_up, *output[1:])


def _backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 8
    x, w_up, w_down, b_up, *kept = ctx.saved_tensors
    *needs, need_b_down = ctx.needs_input_grad[:5]
    # With gradients on, the op is there to refuse a second backward pass.
    run = ffn_backward if torch.is_grad_enabled() or _needs_dispatch(dy, x, w_up, w_down) else _gradients
    grads = iter(run(dy, x, w_up, w_down, b_up, kept, needs, ctx.squared, ctx.sign_packing))
    return *[next(grads) if need else None for need in needs], dy.sum(0) if need_b_down else None, None, None, None


def refuse_double_backward(*_: Any) -> NoReturn:
    raise RuntimeError("bitsparse.ffn does not support double backward")


ffn_forward.register_autograd(_backward, setup_context=_save)
ffn_backward.register_autograd(refuse_double_backward)


class _Undispatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_backward)


def _needs_dispatch(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a mode, a transform or a kind of tensor has to see the block as one op."""
    return (
        torch.compiler.is_compiling()
        or compat.dispatch_modes() > 0
        or compat.in_func_transform()
        or any(t is not None and (type(t) not in (Tensor, nn.Parameter) or t.is_meta) for t in tensors)
    )


def block(x: Tensor, parameters: tuple[Tensor | None, ...], *options: Tensor | bool | None) -> Tensor:
    """The output of `ffn_forward` for these arguments."""
    if _needs_dispatch(x, *parameters):
        return ffn_forward(x, *parameters, *options)[0]
    return _Undispatched.apply(x, *parameters, *options)


@contextlib.contextmanager
def plain_context(x: Tensor) -> Iterator[None]:
    """No autocast, and the tensor's own GPU as the one that Triton launches on."""
    kind = x.device.type
    no_autocast = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()
    with no_autocast, torch.cuda.device_of(x):
        yield
