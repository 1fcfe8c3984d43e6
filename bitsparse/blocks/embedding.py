"""The normed embedding, which keeps only the tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from .gradients import Gradients, first_derivative_only, rows_of
from .options import Options


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor, gains: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(tokens, table, gains)
        ctx.eps = eps
        normed = kernels_for(table).normalize(F.embedding(tokens.flatten(), table), gains, eps)
        return normed.view(*tokens.shape, -1).detach()

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        tokens, table, gains = ctx.saved_tensors
        _, need_table, need_gains, _ = ctx.needs_input_grad
        tokens = tokens.flatten()
        with plain_context(table):
            x = F.embedding(tokens, table)
            dx, _, d_gains = kernels_for(table).normalize_backward(x, gains, ctx.eps, rows_of(grad))
            del x
            d_table = torch.ops.aten.embedding_dense_backward(dx, tokens, len(table), -1, False) if need_table else None
            return None, d_table, d_gains.sum(0) if need_gains else None, None


def embed(options: Options, tokens: Tensor, table: Tensor, eps: float, gains: Tensor | None = None) -> tuple[Tensor]:
    """`tokens` are int32 or int64."""
    with plain_context(table):
        return (_Embed.apply(tokens, table, gains, eps),)
