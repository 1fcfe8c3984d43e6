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

IGNORED = -100  # a target that F.cross_entropy leaves out


class Layers(NamedTuple):
    """The parameters of linear layers of one shape on one input, and the gains of the norm before them."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    gains: Tensor | None = None

    @property
    def flat(self) -> tuple[Tensor | None, ...]:
        return self.gains, *self.weights, *self.biases

    @staticmethod
    def of(gains: Any, *others: Any) -> "Layers":
        """The inverse of `flat`."""
        return Layers(others[: len(others) // 2], others[len(others) // 2 :], gains)


class Scales(NamedTuple):
    """Each row's r and 1 / r. The inverses are padded with zeros to a multiple of four."""

    scales: Tensor
    inverses: Tensor


class Heads(NamedTuple):
    """How q and k are normed and rotated."""

    angular_freq: Tensor  # one for each pair of channels
    positions: int  # tokens in a row
    eps: float

    @property
    def width(self) -> int:
        return 2 * len(self.angular_freq)


class HeadResults(NamedTuple):
    """What one walk through the logits finds. A frozen parameter may have no gradient."""

    target_logits: Tensor  # [tokens], before the cap
    totals: Tensor  # [tokens]; the denominator of each softmax
    factors: Tensor  # [tokens]; what each row of the input's gradient has yet to be multiplied by
    d_weight: Tensor | None
    d_bias: Tensor | None


def fold(layers: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """W' and b of all the layers, one below the other."""
    weight = torch.cat(layers.weights).float()
    biases = [weight.new_zeros(len(layers.weights[0])) if bias is None else bias for bias in layers.biases]
    return (weight if layers.gains is None else weight * layers.gains.to(dtype)).to(dtype), torch.cat(biases).to(dtype)


def unfold(d_folded: Tensor, d_bias: Tensor, layers: Layers, grads: Layers, fresh: bool) -> None:
    """Adds the parameters' gradients to `grads`, given dW' and db in parts. `fresh` matrices are overwritten."""
    count = len(layers.weights)
    for at, (part, bias_part) in enumerate(zip(d_folded.chunk(count), d_bias.sum(0).chunk(count), strict=True)):
        part = part.float()
        if layers.gains is not None and grads.gains is not None:
            grads.gains.add_((part * layers.weights[at]).sum(0))
            part = part * layers.gains
        (Tensor.copy_ if fresh else Tensor.add_)(grads.weights[at], part)
        if (bias := grads.biases[at]) is not None:
            bias.add_(bias_part)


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
    """How much of x leaves each row's gradient. Like the inverse scales, it is padded to a multiple of four."""
    return F.pad(scales * products.sum(0) / width, (0, -len(scales) % 4))


def through_norm(
    u: Tensor, weight: Tensor, x: Tensor, scales: Tensor, eps: float, products: Tensor, d_stream: Tensor | None
) -> tuple[Tensor, Tensor]:
    """dx, and its column sums in parts. `products` is ⟨u, z − b⟩ in parts."""
    dx = (u @ weight).float() - x * along(products, scales, x.size(1))[: len(x), None]
    if d_stream is not None:
        dx += d_stream
    return dx.type_as(x), dx.sum(0, keepdim=True)


def rotated_qkv(up: Up, scales: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    """q and k, normed and rotated, and v: [3, tokens, width]. Also the norm's scale for each head of q and k."""
    z = (up.x @ up.weight.T) * scales[:, None] + (0 if up.bias is None else up.bias)
    z = z.unflatten(1, (3, -1, heads.width)).transpose(0, 1)
    head_scales = torch.rsqrt(z[:2].square().mean(3) + heads.eps)
    qkv = torch.cat([_turn(z[:2] * head_scales[..., None], heads, 1), z[2:]])
    return qkv.flatten(2).type_as(up.x).contiguous(), head_scales.mT.flatten(0, 1).contiguous()


def rotate_backward(
    qkv: Tensor, head_scales: Tensor, bias: Tensor, scales: Tensor, heads: Heads, grads: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """u, and in parts db and ⟨u, z − b⟩, from the gradients of q, k and v."""
    kept, d_kept = (t.float().unflatten(2, (-1, heads.width)) for t in (qkv, torch.stack(grads)))
    each = head_scales.unflatten(0, (2, -1)).mT[..., None]
    along = (d_kept[:2] * kept[:2]).mean(3, keepdim=True)
    dz = torch.cat([_turn(d_kept[:2] - kept[:2] * along, heads, -1) * each, d_kept[2:]]).transpose(0, 1).flatten(1)
    z = torch.cat([_turn(kept[:2], heads, -1) / each, kept[2:]]).transpose(0, 1).flatten(1)
    u = dz * scales[:, None]
    return u.type_as(qkv), dz.sum(0, keepdim=True), (u * (z - bias)).sum(1)[None]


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


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    """The logits before the cap, and the denominator of each token's softmax."""
    logits = F.linear(x, weight, bias)
    return logits, cap(logits.float(), softcap).exp().sum(1)


def differentiate_logits(logits: Tensor, targets: Tensor, totals: Tensor, softcap: float) -> Tensor:
    """Turns the logits into the summed loss's gradient, and returns its column sums."""
    d_capped = cap(logits.float(), softcap).exp() / totals[:, None]
    d_capped[torch.arange(len(targets)), columns_of(targets)[:, 0]] -= 1
    d_capped[targets == IGNORED] = 0
    (grad,) = _pull_back(lambda z: cap(z, softcap), (logits,), d_capped)
    logits.copy_(grad)
    return grad.sum(0)


def add_product(total: Tensor, a: Tensor, b: Tensor, fresh: bool) -> None:
    """total += a @ b, in fp32. A `fresh` total is overwritten."""
    total.addmm_(a.float(), b.float(), beta=0 if fresh else 1)


def columns_of(targets: Tensor) -> Tensor:
    """An index into each token's logits. An ignored target gets the first."""
    return targets.masked_fill(targets == IGNORED, 0)[:, None]


def cap(z: Tensor, softcap: float) -> Tensor:
    return softcap * z * torch.rsqrt(z.square() + softcap**2)


def _normalize(x: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], None if gains is None else gains.float(), eps)


def _turn(x: Tensor, heads: Heads, direction: int) -> Tensor:
    """x is [any, tokens, heads, channels]."""
    angle = (torch.arange(x.size(1), device=x.device) % heads.positions)[:, None, None] * heads.angular_freq
    (a, b), cos, sin = x.chunk(2, dim=-1), angle.cos(), direction * angle.sin()
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1)


def _pull_back(f: Callable[..., Tensor], inputs: tuple[Tensor, ...], grad: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().float().requires_grad_() for x in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(f(*leaves), leaves, grad.float())
