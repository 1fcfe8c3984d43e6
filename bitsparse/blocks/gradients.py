"""How the stand-ins hand on gradients without a pass of their own through memory."""

from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat import version
from ..reference.lean import Layers
from ..storage.format import aligned
from .backend import backend


def rows_of(x: Tensor) -> Tensor:
    """As a matrix that a kernel can take."""
    return aligned(x.flatten(0, -2))


def shaped(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of `rows_of`. Autograd does not count the result as a view, so it may be changed in place."""
    return rows.view(*like.shape[:-1], -1).detach()


def with_sums(grad: Tensor, sums: Tensor | None) -> Tensor:
    """Notes a gradient's column sums on it, for the bias of the layer that receives it."""
    note: Any = grad
    note.column_sums = version(grad), sums
    return grad


def column_sums(grad: Tensor) -> Tensor:
    """In parts."""
    noted_at, sums = getattr(grad, "column_sums", (None, None))
    return sums if sums is not None and noted_at == version(grad) else rows_of(grad).sum(0, True, dtype=torch.float32)


def addable(parameter: Tensor) -> Tensor | None:
    """The parameter's `.grad`, if adding to it now is the same as returning a gradient to autograd."""
    grad = parameter.grad if parameter.is_leaf else None
    fits = grad is not None and grad.dtype == torch.float32 and not grad.requires_grad and grad.is_contiguous()
    return grad if fits and compat.will_accumulate(parameter) else None


def of_layers(layers: Layers, dz: Tensor, x: Tensor, d_bias: Tensor) -> tuple[Tensor | None, ...]:
    """What to return to autograd for `layers.flat`, given the matmul's input and the gradient of its output."""
    d_folded = x.new_empty(dz.size(1), x.size(1), dtype=torch.float32)
    backend(x).add_product(d_folded, dz.T, x, fresh=True)
    return of_product(layers, d_folded, d_bias)


def of_product(layers: Layers, d_folded: Tensor, d_bias: Tensor) -> tuple[Tensor | None, ...]:
    """The same, given the gradient of the folded weight."""
    run, present = backend(d_folded), [parameter for parameter in layers.flat if parameter is not None]
    totals = [addable(parameter) for parameter in present]
    if fresh := any(total is None for total in totals):
        makers = [d_folded.new_empty if parameter.ndim == 2 else d_folded.new_zeros for parameter in present]
        totals = [make(parameter.shape) for make, parameter in zip(makers, present, strict=True)]
    each = iter(totals)
    grads = Layers.of(*[None if parameter is None else next(each) for parameter in layers.flat])
    run.unfold(d_folded, d_bias, layers, grads, fresh)
    torch.autograd.graph.increment_version([total for total in totals if total is not None])
    return grads.flat if fresh else (None,) * len(grads.flat)
