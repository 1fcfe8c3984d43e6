"""RMS norms whose output is not kept, fused with the addition to the stream that comes before them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import backend
from .recompute import recomputed


class _AddAndNormalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, pending: Tensor | None, gains: Tensor) -> tuple[Tensor, Tensor]:
        stream, normed = backend(stream).add_and_normalize(stream, pending, gains)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(stream, gains)
        return stream, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_stream: Tensor | None, d_normed: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        stream, gains = ctx.saved_tensors
        d_stream, d_gains = backend(stream).normalize_backward(stream, gains, d_normed, d_stream)
        return d_stream, d_stream if ctx.needs_input_grad[1] else None, d_gains


def embed(tokens: Tensor, weight: Tensor, gains: Tensor) -> Tensor:
    """The normalized embedding. Only the tokens are kept."""
    embedded = F.embedding(tokens, weight)
    with recomputed(embedded, lambda: F.embedding(tokens, weight)):
        return _AddAndNormalize.apply(embedded, None, gains)[1]


def branch(
    stream: Tensor, pending: Tensor | None, gains: Tensor, f: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Adds `pending` to the stream, and returns that with f(rms_norm(stream) * gains). The input of f is not kept."""
    stream, normed = _AddAndNormalize.apply(stream, pending, gains)
    del pending
    with recomputed(normed, lambda: backend(stream).add_and_normalize(stream, None, gains)[1]):
        return stream, f(normed)
