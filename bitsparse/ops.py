"""The two directions of the plain feed-forward block, which `dispatch` makes into custom ops."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import compat
from .blocks.dispatch import define_block
from .kernels.choice import down_and_unpack, kernel_path, up_and_pack
from .reference.hidden import Hidden, Up
from .storage.format import aligned, tile_count, tile_grid
from .storage.keeping import Kept, claim, empty_kept, release, reopen

__all__ = ["block", "block_of_rows", "kernel_path", "plain_context", "under_autocast"]

_AS_IT_IS = contextlib.nullcontext()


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


def _fake_forward(
    x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Any, b_down: Any, handle: Any, *_: bool
) -> tuple[Tensor, ...]:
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
        dw_down = None if h is None else dy.t().mm(h)
        del h, sums  # the peak of a whole backward pass is here
        dx = dz.mm(up.weight) if need_x and dz is not None else None
        dw_up = dz.t().mm(up.x) if need_w_up and dz is not None else None
        return [grad for grad in (dx, dw_up, dw_down, db_up) if grad is not None]


block = define_block("ffn", _forward, _fake_forward, _gradients, inputs=4)


def block_of_rows(x: Tensor, *others: Any) -> Tensor:
    """`block`, for an x of any dimensions that is not empty."""
    *leading, width = x.shape
    return block(x.reshape(-1, width), *others).view(*leading, -1)


def under_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cuda" if x.is_cuda else x.device.type)


def plain_context(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """No autocast, and the tensor's own GPU as the one that Triton launches on."""
    return _AS_IT_IS if compat.on_current_device(x) and not under_autocast(x) else _without_autocast(x)


@contextlib.contextmanager
def _without_autocast(x: Tensor) -> Iterator[None]:
    with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
        yield
