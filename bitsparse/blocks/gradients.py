"""How the stand-ins hand on gradients without a pass of their own through memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..kernels import kernels_for
from ..reference.lean import Layers
from ..storage.format import aligned

Gradients = tuple[Tensor | None, ...]

_CURE = 'run the model as plain PyTorch for that, or without lean and with the "dense" cache'


def first_derivative_only(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Refuses a backward pass that is to be differentiated again, or that takes a batch of gradients.

    `once_differentiable` refuses only when its own node runs, and `autograd.grad(inputs=...)` may go around that node.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Tensor | None) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(f"BitSparse's lean kernels have no second derivative (create_graph=True); {_CURE}")
        if compat.in_func_transform() or any(grad is not None and compat.is_batched(grad) for grad in grads):
            raise RuntimeError(f"BitSparse's lean kernels do not support batched gradients; {_CURE}")
        return backward(ctx, *grads)

    return checked


def rows_of(x: Tensor) -> Tensor:
    """As a matrix that a kernel can take."""
    return aligned(x.flatten(0, -2))


def shaped(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of `rows_of`. Autograd does not count the result as a view, so it may be changed in place."""
    return rows.view(*like.shape[:-1], -1).detach()


def addable(parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor | None:
    """The parameter's `.grad`, if adding to it now is the same as returning a gradient to autograd."""
    grad = parameter.grad if parameter.is_leaf else None
    fits = grad is not None and grad.dtype == dtype and not grad.requires_grad and grad.is_contiguous()
    return grad if fits and compat.will_accumulate(parameter) else None


def scaled(parameter: Tensor | None, grad: Tensor | None, d_loss: Tensor, add_to_grad: bool) -> Tensor | None:
    """What to return to autograd for a parameter whose gradient was taken in forward."""
    if parameter is None or grad is None or not parameter.requires_grad:
        return None
    if add_to_grad and (total := addable(parameter)) is not None:
        total.addcmul_(grad, d_loss)
        return None
    return grad * d_loss


def is_trained(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def needs_product(layers: Layers) -> bool:
    """Whether the gradient of the folded weight is needed. That of the gains comes from it too."""
    return is_trained(layers.gains) or any(map(is_trained, layers.weights))


def of_layers(layers: Layers, dz: Tensor, x: Tensor, d_bias: Tensor, add_to_grad: bool) -> Gradients:
    """What to return to autograd for `layers.flat`, given the matmul's input and the gradient of its output.

    `d_bias` is [parts, outputs], and its rows sum to the gradient of the biases.
    """
    if not needs_product(layers):
        return _of_biases(layers, d_bias)
    kernels = kernels_for(x)
    d_folded = x.new_empty(dz.size(1), x.size(1), dtype=torch.float32)
    if is_trained(layers.gains) or all(map(is_trained, layers.weights)):
        kernels.add_product(d_folded, dz.T, x, fresh=True)
    else:  # The frozen layers' rows stay unwritten, and autograd drops what becomes of them.
        parts = zip(layers.weights, d_folded.split(layers.heights), dz.split(layers.heights, 1), strict=True)
        for weight, own_rows, own_dz in parts:
            if is_trained(weight):
                kernels.add_product(own_rows, own_dz.T, x, fresh=True)
    return of_product(layers, d_folded, d_bias, add_to_grad)


def _of_biases(layers: Layers, d_bias: Tensor) -> Gradients:
    """The same, for layers whose weights and gains are frozen."""
    count = len(layers.weights)
    pairs = zip(layers.biases, d_bias.split(layers.heights, 1), strict=True)
    d_biases = [parts.sum(0) if is_trained(bias) else None for bias, parts in pairs]
    return None, *[None] * count, *d_biases


def of_product(layers: Layers, d_folded: Tensor | None, d_bias: Tensor, add_to_grad: bool) -> Gradients:
    """The same, given the gradient of the folded weight, if that is needed."""
    if d_folded is None:
        return _of_biases(layers, d_bias)
    parameters = [parameter for parameter in layers.flat if parameter is not None]
    totals = [addable(parameter) if add_to_grad else None for parameter in parameters]
    fresh = any(total is None for total in totals)
    if fresh:
        totals = [d_folded.new_empty(parameter.shape) for parameter in parameters]
    remaining = iter(totals)
    grads = Layers.of(*[None if parameter is None else next(remaining) for parameter in layers.flat])
    kernels_for(d_folded).unfold(d_folded, d_bias, layers, grads, fresh)
    if fresh:
        return grads.flat
    torch.autograd.graph.increment_version([total for total in totals if total is not None])
    return (None,) * len(grads.flat)
