"""`ops.block` for a remembered block that is too small to fuse, where the host sets the pace.

Such a call takes the same kernels and arena, without the layers that let a compiler or a hook see into it. A backward
pass that is in any way unusual goes to the op.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compat
from ..arena import new_tag
from ..dispatch import refuse_batched_gradients, saved_tensors
from ..format import Tiles, aligned, new_index, tile_count, tile_grid
from ..hidden import Hidden, Up
from .arena import BlockArena


class Form(NamedTuple):
    squared: bool
    kernels: ModuleType  # with the functions of `reference`


class BitSparseSmallBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Any, b_down: Any, arena: BlockArena, form: Form
    ) -> Tensor:
        h = F.linear(x, w_up, b_up)
        shape = h.shape
        mask, prefix = new_index(tile_count(*shape), x)
        store = arena.reserve(serial := next(arena.arenas.serials), mask, x)
        form.kernels.activate_and_pack(h, Tiles(mask, prefix, store, False), form.squared)
        ctx.call = arena, serial, form, shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, w_up, w_down, b_up, mask, prefix)
        return F.linear(h, w_down, b_down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 7
        if compat.is_batched(dy):
            refuse_batched_gradients()
        x, w_up, w_down, b_up, mask, prefix = saved_tensors(ctx)
        (arena, serial, (squared, kernels), shape), needs = ctx.call, ctx.needs_input_grad
        usual = type(dy) is Tensor and needs[2] and compat.is_plain_backward() and compat.on_current_device(dy)
        dz = dy.mm(w_down) if usual else None  # first, so that the device has work while the host keeps its books
        if dz is not None and (found := arena.look_up(serial)):
            tiles = Tiles(mask, prefix, found[0], False, complete=found[1])
            h = x.new_empty(shape)
            sums = x.new_empty(tile_grid(*shape)[0], shape[1], dtype=torch.float32) if needs[3] else None
            kernels.unpack_and_differentiate(Hidden(h, dz, sums, squared), tiles)
            if not tiles.complete:
                up = Up(aligned(x), aligned(w_up), None if b_up is None else aligned(b_up))
                kernels.recompute_and_differentiate(Hidden(h, dz, sums, squared), tiles, up)
            db_up, dw_down = None if sums is None else sums.sum(0).to(x.dtype), dy.t().mm(h)
            del h, sums  # the peak of a whole backward pass is here
            grads = [dz.mm(w_up) if needs[0] else None, dz.t().mm(x), dw_down, db_up]
        else:
            kept = [mask, prefix, mask.new_empty(0, dtype=torch.uint8), new_tag(arena._id, serial)]
            results = iter(torch.ops.bitsparse.ffn_backward(dy, x, w_up, w_down, b_up, kept, needs[:4], squared, False))
            grads = [next(results) if need else None for need in needs[:4]]
        return *grads, dy.sum(0) if needs[4] else None, None, None


small_block = compat.bare_apply(BitSparseSmallBlock)
