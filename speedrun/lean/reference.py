"""The lean operations in plain PyTorch: the CPU path, and the oracle for `kernels`, which has the same functions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = torch.finfo(torch.float32).eps

# What a branch adds to the stream: its last matmul's output, and that layer's fp32 bias.
Pending = tuple[Tensor, Tensor]


def add_and_normalize(stream: Tensor, pending: Pending | None, gains: Tensor) -> tuple[Tensor, Tensor]:
    if pending is not None:
        stream = (stream + (pending[0] + pending[1])).type_as(stream)
    return stream, _normalize(stream.float(), gains).type_as(stream)


def normalize_backward(
    stream: Tensor, gains: Tensor, d_normed: Tensor, d_stream: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The stream's gradient with `d_stream` added, that of the gains, and the first summed over tokens."""
    dx, d_gains = _pull_back(_normalize, (stream, gains), d_normed)
    if d_stream is not None:
        dx += d_stream
    return dx.type_as(stream), d_gains, dx.flatten(0, -2).sum(0)


def rotate(qkv: Tensor, angular_freq: Tensor) -> Tensor:
    """q and k after their norm and the rotary: [2, rows, positions, heads, head size]."""
    return _rotate(qkv.float(), angular_freq).type_as(qkv).contiguous()


def rotate_backward(qkv: Tensor, angular_freq: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of qkv, and that summed over tokens."""
    (d_qkv,) = _pull_back(lambda x: _rotate(x, angular_freq), (qkv,), torch.stack([dq, dk]))
    d_qkv[:, :, 2] = dv
    return d_qkv.type_as(qkv), d_qkv.sum((0, 1)).flatten()


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    """The logits before the cap, and the denominator of each token's softmax."""
    logits = F.linear(x, weight, bias)
    return logits, cap(logits.float(), softcap).exp().sum(1)


def differentiate_logits(logits: Tensor, targets: Tensor, totals: Tensor, softcap: float) -> Tensor:
    """Turns the logits into the summed loss's gradient, and returns its column sums."""
    d_capped = cap(logits.float(), softcap).exp() / totals[:, None]
    d_capped[torch.arange(len(targets)), targets] -= 1
    (grad,) = _pull_back(lambda z: cap(z, softcap), (logits,), d_capped)
    logits.copy_(grad)
    return grad.sum(0)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, in fp32."""
    total.addmm_(a.float(), b.float())


def _normalize(x: Tensor, gains: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], gains, EPSILON)


def _rotate(qkv: Tensor, angular_freq: Tensor) -> Tensor:
    a, b = _normalize(qkv[:, :, :2].movedim(2, 0)).chunk(2, dim=-1)
    angle = torch.arange(qkv.size(1), device=qkv.device)[:, None, None] * angular_freq
    return torch.cat([a * angle.cos() + b * angle.sin(), b * angle.cos() - a * angle.sin()], dim=-1)


def cap(z: Tensor, softcap: float) -> Tensor:
    return softcap * z * torch.rsqrt(z.square() + softcap**2)


def _pull_back(f: Callable[..., Tensor], inputs: tuple[Tensor, ...], grad: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().float().requires_grad_() for x in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(f(*leaves), leaves, grad.float())
