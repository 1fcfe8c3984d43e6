"""The normed embedding, which keeps only the tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import plain_context
from .backend import backend
from .gradients import rows_of
from .options import Options


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor, gains: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(tokens, table, gains)
        ctx.eps = eps
        return (
            backend(table).normalize(F.embedding(tokens.flatten(), table), gains, eps).view(*tokens.shape, -1).detach()
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, table, gains = ctx.saved_tensors
        tokens = tokens.flatten()
        with plain_context(table):
            dx, _, d_gains = backend(table).normalize_backward(
                F.embedding(tokens, table), gains, ctx.eps, rows_of(grad)
            )
            d_table = torch.ops.aten.embedding_dense_backward(dx, tokens, len(table), -1, False)
            return None, d_table, None if gains is None else d_gains.sum(0), None


def embed(options: Options, tokens: Tensor, table: Tensor, eps: float, gains: Tensor | None = None) -> tuple[Tensor]:
    with plain_context(table):
        return (_Embed.apply(tokens, table, gains, eps),)
