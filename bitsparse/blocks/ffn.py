"""`ffn`: a ReLU or squared-ReLU feed-forward block that keeps its hidden activations packed."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fp8 import Options, fp8_block
from ..ops import define_block, plain_context, under_autocast
from ..reference.hidden import activate
from ..storage import keeping
from ..storage.arena import BaseArena
from ..storage.format import aligned, tile_count
from . import core

DTYPES = torch.bfloat16, torch.float16, torch.float32


def ffn(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    activation: Literal["relu", "relu2"] = "relu2",
    arena: BaseArena | None = None,
    sign_packing: bool = False,
    fp8: bool = False,
) -> Tensor:
    """linear(activation(linear(x, w_up, b_up)), w_down, b_down), with weights as `nn.Linear` holds them.

    For backward it keeps x, a mask, and the nonzero values of the ReLU. With an `arena` the values go there and the
    host never waits. With none they get a tensor of their exact size, for one wait. `sign_packing` drops their sign
    bits.

    `fp8` runs the matmuls in FP8 and keeps FP8 values. Unlike the rest, that changes the results.
    """
    squared = is_squared(activation)
    x, w_up, w_down, b_up, b_down = autocast(x, w_up, w_down, b_up, b_down)
    check_block(x, w_up, w_down, b_up, b_down)

    needs_hidden = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, w_up, w_down, b_up))
    handle = None if arena is None else arena.handle
    if fp8:
        return fp8_block(x, (w_up, w_down, b_up, b_down), handle, Options(squared, needs_hidden, sign_packing))
    if not needs_hidden or x.numel() == 0 or w_down.numel() == 0:
        return F.linear(activate(F.linear(x, w_up, b_up).relu_(), squared), w_down, b_down)
    return block_of_rows(x, w_up, w_down, b_up, b_down, handle, squared, sign_packing)


def is_squared(activation: str) -> bool:
    if activation not in ("relu", "relu2"):
        raise ValueError(f"activation must be 'relu' or 'relu2', not {activation!r}")
    return activation == "relu2"


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a linear layer would multiply `x`."""
    return torch.get_autocast_dtype(x.device.type) if under_autocast(x) else x.dtype


def autocast(x: Tensor, *parameters: Tensor | None) -> tuple[Any, ...]:
    """The tensors as a linear layer would take them."""
    if not under_autocast(x):
        return x, *parameters
    dtype = compute_dtype(x)
    return x.to(dtype), *[None if parameter is None else parameter.to(dtype) for parameter in parameters]


def check_block(x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None) -> None:
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be bfloat16, float16 or float32, not {x.dtype}")
    if x.ndim == 0 or w_up.ndim != 2 or w_down.ndim != 2:
        raise ValueError(f"x needs a dimension and each weight two, but they have {x.ndim}, {w_up.ndim}, {w_down.ndim}")
    hidden, out = w_up.shape[0], w_down.shape[0]
    for name, tensor, shape in (
        ("w_up", w_up, (hidden, x.shape[-1])),
        ("w_down", w_down, (out, hidden)),
        ("b_up", b_up, (hidden,)),
        ("b_down", b_down, (out,)),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, as nn.Linear holds it, not {tuple(tensor.shape)}")
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but x is {x.dtype}: cast one of them, or use torch.autocast")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device} but x is on {x.device}")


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
    cache = keeping.Cache(keeping.PACKED, sign_packing, handle)
    with plain_context(x):
        activation, (mask, prefix, values, tag) = core.activate(core.aligned_up(x, w_up, b_up), squared, cache)
        return F.linear(activation, w_down, b_down), mask, prefix, values, tag


def _fake_forward(
    x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None, handle: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    kept = keeping.fake_kept(handle, tile_count(x.shape[0], w_up.shape[0]), x)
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
        dy = aligned(dy)
        up = core.aligned_up(x, w_up, b_up)
        need_dz = need_x or need_w_up or need_b_up
        hidden = core.new_hidden(up, squared, activation=need_w_down, grad=need_dz, sums=need_b_up)
        core.down_and_unpack(hidden, keeping.reopen(kept, sign_packing), up, dy, aligned(w_down))

        dz = hidden.grad
        db_up = None if hidden.grad_sums is None else hidden.grad_sums.sum(0).to(x.dtype)
        dw_down = None if hidden.activation is None else dy.t().mm(hidden.activation)
        del hidden  # the peak of a whole backward pass is here
        dx = dz.mm(up.weight) if need_x and dz is not None else None
        dw_up = dz.t().mm(up.x) if need_w_up and dz is not None else None
        return [grad for grad in (dx, dw_up, dw_down, db_up) if grad is not None]


_block = define_block("ffn", _forward, _fake_forward, _gradients, inputs=4)


def block_of_rows(x: Tensor, *others: Tensor | bool | None) -> Tensor:
    """The op, for an x of any dimensions that is not empty. It takes the arguments of `_forward`, unchecked."""
    *leading, width = x.shape
    return _block(x.reshape(-1, width), *others).view(*leading, -1)
