"""RMS norms whose output is not kept, fused with the addition to the stream that comes before them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import backend
from .recompute import recomputed
from .reference import Pending

Result = TypeVar("Result")


class _AddAndNormalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, gains: Tensor, output: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.adds = output is not None
        stream, normed = backend(stream).add_and_normalize(stream, (output, bias) if ctx.adds else None, gains)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(stream, gains)
        return stream, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_stream: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        stream, gains = ctx.saved_tensors
        d_stream, d_gains, d_bias = backend(stream).normalize_backward(stream, gains, d_normed, d_stream)
        return d_stream, d_gains, *((d_stream, d_bias) if ctx.adds else (None, None))


def embed(tokens: Tensor, weight: Tensor, gains: Tensor) -> Tensor:
    """The normalized embedding. Only the tokens are kept."""
    embedded = F.embedding(tokens, weight)
    with recomputed(embedded, lambda: F.embedding(tokens, weight)):
        return _AddAndNormalize.apply(embedded, gains, None, None)[1]


def branch(
    stream: Tensor, pending: Pending | None, gains: Tensor, f: Callable[[Tensor], Result]
) -> tuple[Tensor, Result]:
    """Adds `pending` to the stream, and returns that with f(rms_norm(stream) * gains). The input of f is not kept.

    The pending bias is added here so that its gradient comes out of the norm's backward pass at no cost.
    """
    stream, normed = _AddAndNormalize.apply(stream, gains, *(pending or (None, None)))
    del pending
    with recomputed(normed, lambda: backend(stream).add_and_normalize(stream, None, gains)[1]):
        return stream, f(normed)
