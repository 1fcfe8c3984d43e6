"""The strongest dense rival: a block that keeps one hidden tensor where autograd keeps two.

It keeps only the activation, and for squared ReLU takes its square root in backward. On Hopper it runs on BitSparse's
own matmul, with the activation, its derivative and the bias gradient in the epilogues, so that the two differ in the
packing alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bitsparse.kernels import kernels_for
from bitsparse.reference.hidden import Hidden, Up, activate
from bitsparse.storage.format import aligned, tile_grid


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None, squared: bool
    ) -> Tensor:
        kernels = kernels_for(x)
        if kernels.fused(x, w_up):
            h = kernels.activate(Up(aligned(x), aligned(w_up), b_up), squared, None)
        else:
            h = activate(F.linear(x, w_up, b_up).relu_(), squared)
        ctx.squared = squared
        ctx.save_for_backward(x, w_up, w_down, h)
        return F.linear(h, w_down, b_down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w_up, w_down, h = ctx.saved_tensors
        need_b_up, need_b_down = ctx.needs_input_grad[3:5]
        dy = aligned(dy)
        kernels = kernels_for(dy)
        if kernels.fused(dy, w_down):
            dz = torch.empty_like(h)
            sums = h.new_empty(tile_grid(*h.shape)[0], h.shape[1], dtype=torch.float32) if need_b_up else None
            kernels.differentiate(h, Hidden(None, dz, sums, ctx.squared), dy, aligned(w_down))
        else:
            dz = dy @ w_down
            sums = dz = dz.mul_(h.sqrt().mul_(2)) if ctx.squared else dz.masked_fill_(h == 0, 0)
        db_up = sums.sum(0).type_as(x) if need_b_up and sums is not None else None
        return dz @ w_up, dz.T @ x, dy.T @ h, db_up, dy.sum(0) if need_b_down else None, None


def one_tensor_ffn(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    activation: str = "relu2",
) -> Tensor:
    y = _Block.apply(x.flatten(0, -2), w_up, w_down, b_up, b_down, activation == "relu2")
    return y.unflatten(0, x.shape[:-1])
