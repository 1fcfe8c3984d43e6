"""Causal attention that keeps q and k as their projection made them, before the norm and the rotary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import backend
from .recompute import recomputed


class _Rotate(torch.autograd.Function):
    """v passes through, so that backward writes the projection's whole gradient in one go, and that of its bias."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor, angular_freq: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(qkv, angular_freq)
        q, k = backend(qkv).rotate(qkv, angular_freq)
        return q, k, qkv[:, :, 2]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, angular_freq = ctx.saved_tensors
        return *backend(qkv).rotate_backward(qkv, angular_freq, *grads), None


def attention(x: Tensor, weight: Tensor, bias: Tensor, angular_freq: Tensor, scale: float) -> Tensor:
    """Attention up to its output projection. `weight` and `bias` are the fp32 parameters of q, k and v, in a row."""
    qkv = F.linear(x, weight.type_as(x), bias.detach().type_as(x)).unflatten(-1, (3, -1, 2 * len(angular_freq)))
    q, k, v = (part.transpose(1, 2) for part in _Rotate.apply(qkv, bias, angular_freq))
    with recomputed(q, lambda: backend(qkv).rotate(qkv, angular_freq)):  # k lies in the same buffer
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    # The output has the layout of q, so this is a view and the output projection keeps no copy.
    return y.transpose(1, 2).flatten(2)
