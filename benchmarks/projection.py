"""A lossy baseline: keep a random projection of the ReLU's output, and its exact mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.blocks import normal
from bitsparse.reference.hidden import activate


def random_projection(hidden: int, share: float, device: torch.device) -> Tensor:
    """P, of about share * hidden columns, for which r P Pᵀ is r on average."""
    columns = 16 * max(1, round(share * hidden / 16))
    return normal(hidden, columns, device=device, scale=columns**-0.5)


def _places(like: Tensor) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.int32, device=like.device)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor, p: Tensor, squared: bool) -> Tensor:
        r = F.linear(x, w_up, b_up).relu()
        mask = ((r > 0).unflatten(1, (-1, 8)) * _places(r)).sum(2).to(torch.uint8)
        ctx.squared = squared
        ctx.save_for_backward(x, w_up, w_down, p, r @ p, mask)
        return F.linear(activate(r, squared), w_down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w_up, w_down, p, projected, mask = ctx.saved_tensors
        kept = (mask[:, :, None] & _places(mask)).flatten(1) != 0
        r = (projected @ p.T) * kept
        dz = (dy @ w_down) * (2 * r if ctx.squared else kept)
        return dz @ w_up, dz.T @ x, dy.T @ activate(r, ctx.squared), None, None, None


def projected_ffn(
    x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor, b_down: None, activation: str, p: Tensor
) -> Tensor:
    """Forward is exact. The up bias gets no gradient."""
    return _Block.apply(x, w_up, w_down, b_up, p, activation == "relu2")
