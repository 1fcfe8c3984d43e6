"""Embeddings that keep only their tokens: one with its norm, and one that is gated and added to another tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.lookup import Gated, Order
from ..storage.format import aligned
from .gradients import Gradients, addable, first_derivative_only, rows_of, shaped
from .options import Options


def _differentiate(ctx: Any, grad: Tensor, gated: Gated | None = None) -> Gradients:
    """What to return to autograd for the table, and for the gates."""
    table: Tensor = ctx.table
    existing = addable(table, table.dtype) if table.requires_grad and ctx.add_to_grad else None
    fresh = torch.zeros_like(table) if table.requires_grad and existing is None else None
    d_gates = kernels_for(table).add_to_rows(fresh if existing is None else existing, ctx.order, grad, gated)
    if existing is not None:
        torch.autograd.graph.increment_version(existing)
    return fresh, d_gates


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, order: Order | None, tokens: Tensor, table: Tensor, gains: Tensor | None, eps: float
    ) -> Tensor:
        ctx.save_for_backward(tokens, table, gains)
        ctx.eps = eps
        ctx.order = order
        ctx.table = table
        ctx.add_to_grad = options.add_to_grad
        normed = kernels_for(table).normalize(F.embedding(tokens.flatten(), table), gains, eps)
        return normed.view(*tokens.shape, -1).detach()

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        tokens, table, gains = ctx.saved_tensors
        *_, need_table, need_gains, _ = ctx.needs_input_grad
        with plain_context(table):
            x = F.embedding(tokens.flatten(), table)
            dx, _, d_gains = kernels_for(table).normalize_backward(x, gains, ctx.eps, rows_of(grad))
            del x
            d_table = _differentiate(ctx, dx)[0] if need_table else None
            return None, None, None, d_table, d_gains.sum(0) if need_gains else None, None


class _AddGated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, order: Order | None, tokens: Tensor, table: Tensor, gates: Tensor, x: Tensor
    ) -> Tensor:
        gated = Gated(table, aligned(gates))
        ctx.save_for_backward(*gated)
        ctx.order = order
        ctx.table = table
        ctx.add_to_grad = options.add_to_grad
        return shaped(kernels_for(x).add_gated_rows(rows_of(x), aligned(tokens.flatten()), gated), x)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        with plain_context(grad):
            return None, None, None, *_differentiate(ctx, rows_of(grad), Gated(*ctx.saved_tensors)), grad


def sort(options: Options, tokens: Tensor) -> Order | None:
    """What the stand-ins of these tokens need for backward."""
    return Order.of(tokens) if torch.is_grad_enabled() else None


def embed(
    options: Options, tokens: Tensor, table: Tensor, order: Order | None, eps: float, gains: Tensor | None = None
) -> tuple[Tensor]:
    """`tokens` are int32 or int64."""
    with plain_context(table):
        return (_Embed.apply(options, order, tokens, table, gains, eps),)


def add_gated(
    options: Options, x: Tensor, tokens: Tensor, table: Tensor, order: Order | None, gates: Tensor
) -> tuple[Tensor]:
    """x plus the tokens' rows, of which each equal part is multiplied by a gate. `gates` is [tokens, parts]."""
    with plain_context(table):
        return (_AddGated.apply(options, order, tokens, table, gates, x),)
