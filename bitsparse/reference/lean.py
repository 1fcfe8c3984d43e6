"""The steps of the stand-ins in plain PyTorch: the CPU path, and the oracle for the same functions in `kernels`.

Matrices have a row for each token. A sum that kernels write in parts is a matrix whose rows add up to that sum.

A norm is folded into the matmul after it. With r = rsqrt(mean(x²) + ε) for each row, gains g and W' = W ∘ g:

    forward     z = r · (x W'ᵀ) + b
    backward    u = r · dz,   dW' = uᵀ x,   dW = dW' ∘ g,   dg = column sums of dW' ∘ W
                dx = d_stream + u W' − x · r ⟨u, z − b⟩ / width
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .hidden import Hidden, Up


class Layers(NamedTuple):
    """The parameters of linear layers on one input, and the gains of the norm before them."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    gains: Tensor | None = None

    @property
    def flat(self) -> tuple[Tensor | None, ...]:
        return self.gains, *self.weights, *self.biases

    @property
    def heights(self) -> list[int]:
        """Each layer's number of outputs."""
        return [len(weight) for weight in self.weights]

    @staticmethod
    def of(gains: Any, *others: Any) -> "Layers":
        """The inverse of `flat`."""
        return Layers(others[: len(others) // 2], others[len(others) // 2 :], gains)


class Scales(NamedTuple):
    """Each row's r and 1 / r. The inverses are padded with zeros to a multiple of four."""

    scales: Tensor
    inverses: Tensor


class Mix(NamedTuple):
    """a·x + b·y, with scalars a and b."""

    x: Tensor
    y: Tensor
    a: Tensor
    b: Tensor


class MixGradient(NamedTuple):
    dx: Tensor
    dy: Tensor
    dx_sums: Tensor  # of its columns, in parts
    d_scalars: Tensor  # [parts, 2]


def fold(layers: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """W' and b of all the layers, one below the other."""
    weight = torch.cat(layers.weights).float()
    pairs = zip(layers.biases, layers.heights, strict=True)
    biases = [weight.new_zeros(height) if bias is None else bias for bias, height in pairs]
    return (weight if layers.gains is None else weight * layers.gains.to(dtype)).to(dtype), torch.cat(biases).to(dtype)


def unfold(d_folded: Tensor, d_bias: Tensor, layers: Layers, grads: Layers, fresh: bool) -> None:
    """Adds the parameters' gradients to `grads`, given dW' and db in parts. `fresh` ones are overwritten."""
    put = Tensor.copy_ if fresh else Tensor.add_
    d_weight = d_folded.float()
    if layers.gains is not None and grads.gains is not None:
        put(grads.gains, (d_weight * torch.cat(layers.weights)).sum(0))
        d_weight = d_weight * layers.gains
    parts = *d_weight.split(layers.heights), *d_bias.sum(0).split(layers.heights)
    for grad, part in zip((*grads.weights, *grads.biases), parts, strict=True):
        if grad is not None:
            put(grad, part)


def normalize(x: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    return _normalize(x.float(), None if gains is None else gains.type_as(x), eps).type_as(x)


def normalize_backward(
    x: Tensor,
    gains: Tensor | None,
    eps: float,
    d_normed: Tensor,
    d_stream: Tensor | None = None,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """dx with `d_stream` added, and in parts its column sums and the gradient of the gains.

    Each row of `d_normed` is first multiplied by its entry of `factors`.
    """
    d_normed = d_normed if factors is None else d_normed * factors[:, None]
    gains = x.new_ones(x.size(1)) if gains is None else gains.type_as(x)
    dx, d_gains = _pull_back(lambda x, gains: _normalize(x, gains, eps), (x, gains), d_normed)
    if d_stream is not None:
        dx += d_stream
    return dx.type_as(x), dx.sum(0, keepdim=True), d_gains[None]


def sum_squares(x: Tensor) -> Tensor:
    """Of each row, in parts."""
    return x.float().square().sum(1)[None]


def row_scales(squares: Tensor, width: int, eps: float) -> Scales:
    scales = torch.rsqrt(squares.sum(0) / width + eps)
    return Scales(scales, F.pad(1 / scales, (0, -len(scales) % 4)))


def add_to_stream(x: Tensor, weight: Tensor, bias: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    """stream + x Wᵀ + b, and its `sum_squares`."""
    total = stream + F.linear(x, weight, bias)
    return total, sum_squares(total)


def along(products: Tensor, scales: Tensor, width: int) -> Tensor:
    """How much of x leaves each row's gradient, from ⟨u, z − b⟩ in parts. It is padded to a multiple of four."""
    return F.pad(scales * products.sum(0) / width, (0, -len(scales) % 4))


def through_norm(u: Tensor, weight: Tensor, x: Tensor, along: Tensor, d_stream: Tensor | None) -> tuple[Tensor, Tensor]:
    """dx, and its column sums in parts."""
    dx = (u @ weight).float() - x * along[: len(x), None]
    if d_stream is not None:
        dx += d_stream
    return dx.type_as(x), dx.sum(0, keepdim=True)


def mix(operands: Mix) -> tuple[Tensor, Tensor]:
    """The sum, and its `sum_squares`."""
    x, y, a, b = operands
    total = (a * x.float() + b * y.float()).type_as(x)
    return total, sum_squares(total)


def mix_backward(operands: Mix, grad: Tensor, later_dy: Tensor | None) -> MixGradient:
    """`later_dy` is added to the gradient of y."""
    x, y, a, b = operands
    g = grad.float()
    dy = b * g if later_dy is None else b * g + later_dy
    d_scalars = torch.stack([(g * x).sum(), (g * y).sum()])
    return MixGradient((a * g).type_as(x), dy.type_as(x), a * g.sum(0, keepdim=True), d_scalars[None])


def activate(up: Up, squared: bool, scales: Tensor | None) -> Tensor:
    """The MLP's activation, dense. Only Hopper's fused kernels take `scales`."""
    assert scales is None
    r = F.linear(*up).relu_()
    return r * r if squared else r


def differentiate(activation: Tensor, hidden: Hidden, dy: Tensor, w_down: Tensor) -> None:
    """Completes `hidden` from a dense activation."""
    assert hidden.grad is not None and hidden.grad_sums is not None and hidden.scaled is None
    dz = dy @ w_down * (2 * activation.sqrt() if hidden.squared else 1)  # the root rounds to relu(z) itself
    hidden.grad.copy_(dz.masked_fill_(activation == 0, 0))
    hidden.grad_sums.zero_()[0] = dz.float().sum(0)


def add_product(total: Tensor, a: Tensor, b: Tensor, fresh: bool) -> None:
    """total += a @ b, in fp32. A `fresh` total is overwritten."""
    total.addmm_(a.float(), b.float(), beta=0 if fresh else 1)


def _normalize(x: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], None if gains is None else gains.float(), eps)


def _pull_back(f: Callable[..., Tensor], inputs: tuple[Tensor, ...], grad: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().float().requires_grad_() for x in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(f(*leaves), leaves, grad.float())
