"""`ops.block` for a remembered block that is too small to fuse, where the host sets the pace.

Such a call takes the same kernels and arena, without the layers that let a compiler or a hook see into it. A backward
pass that is in any way unusual goes to the op. Amid a model's other work none of this code is in the processor's
caches, so every call of a function costs microseconds, and `Form` looks up beforehand all that it can.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import compat
from ..blocks.dispatch import refuse_batched_gradients, saved_tensors
from ..kernels.choice import tile_backend
from ..reference.hidden import Hidden, Up
from ..storage.arena import new_tag
from ..storage.format import MASK_WORDS, TILE, Store, Tiles, aligned, tile_grid
from .arena import BlockArena
from .ledger import Call


class Form:
    """What stays the same from one call of a block to the next."""

    def __init__(self, block: BlockArena, w_up: Tensor, squared: bool) -> None:
        like = w_up.detach().t()  # has the hidden tensors' width, type and device
        self.block, self.arena, self.squared = block, block.arenas.on(like.device), squared
        self.kernels, (self.width, self.hidden) = tile_backend(like), like.shape
        self.across = tile_grid(*like.shape)[1]
        self.pack: Callable[..., None] = self._pack
        self.unpack: list[Callable[..., None]] = [self._unpack] * 2  # without the bias's gradient, and with it
        if hasattr(self.kernels, "packer"):
            kind = self.hidden, like.dtype, like.device
            self.pack = self.kernels.packer(*kind, True, squared, False)
            self.unpack = [self.kernels.unpacker(*kind, (True, True, sums), squared, False) for sums in (False, True)]

    def _pack(self, z: Tensor, rows: int, mask: Tensor, prefix: Tensor, store: Store) -> None:
        self.kernels.activate_and_pack(z, Tiles(mask, prefix, store, False), self.squared)

    def _unpack(self, h: Tensor, dz: Tensor, sums: Any, rows: int, mask: Tensor, prefix: Tensor, store: Store) -> None:
        self.kernels.unpack_and_differentiate(Hidden(h, dz, sums, self.squared), Tiles(mask, prefix, store, False))


class BitSparseSmallBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Any, b_down: Any, form: Form, rows: int
    ) -> Tensor:
        h, block, tiles = linear(x, w_up, b_up), form.block, (rows + TILE - 1) // TILE * form.across
        mask, prefix = x.new_empty((tiles, MASK_WORDS), dtype=torch.int32), x.new_empty((tiles,), dtype=torch.int32)
        call = Call(next(block.arenas.serials), rows, form.width, tiles)
        entry = form.arena.reserve(block._id, call, mask, None)  # the mask stands for a tag
        block.record.add(call)
        form.pack(h, rows, mask, prefix, entry.store)
        ctx.call = form, entry, rows
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, w_up, w_down, b_up, mask, prefix)
        return linear(h, w_down, b_down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 7
        if compat.is_batched(dy):
            refuse_batched_gradients()
        x, w_up, w_down, b_up, mask, prefix = saved_tensors(ctx)
        (form, entry, rows), needs = ctx.call, ctx.needs_input_grad
        usual = type(dy) is Tensor and needs[2] and compat.is_plain_backward()
        dz = dy.mm(w_down) if usual else None  # first, so that the device has work while the host keeps its books
        if dz is not None and (found := form.arena.reopen(entry)):
            form.block.arenas.ledger.note_backward()
            (store, complete), h = found, torch.empty_like(dz)
            sums = x.new_empty(tile_grid(rows, 0)[0], form.hidden, dtype=torch.float32) if needs[3] else None
            form.unpack[needs[3]](h, dz, sums, rows, mask, prefix, store)
            if not complete:
                up = Up(aligned(x), aligned(w_up), None if b_up is None else aligned(b_up))
                tiles = Tiles(mask, prefix, store, False)
                form.kernels.recompute_and_differentiate(Hidden(h, dz, sums, form.squared), tiles, up)
            db_up, dw_down = None if sums is None else sums.sum(0).to(x.dtype), dy.t().mm(h)
            del h, sums  # the peak of a whole backward pass is here
            grads = [dz.mm(w_up) if needs[0] else None, dz.t().mm(x), dw_down, db_up]
        else:
            kept = [mask, prefix, mask.new_empty(0, dtype=torch.uint8), new_tag(form.block._id, entry.call.serial)]
            options = needs[:4], form.squared, False
            results = iter(torch.ops.bitsparse.ffn_backward(dy, x, w_up, w_down, b_up, kept, *options))
            grads = [next(results) if need else None for need in needs[:4]]
        return *grads, dy.sum(0) if needs[4] else None, None, None


small_block = compat.bare_apply(BitSparseSmallBlock)
