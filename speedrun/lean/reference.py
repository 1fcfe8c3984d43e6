"""The lean operations in plain PyTorch: the CPU path, and the oracle for `kernels`, which has the same functions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = torch.finfo(torch.float32).eps


def add_and_normalize(stream: Tensor, pending: Tensor | None, gains: Tensor) -> tuple[Tensor, Tensor]:
    if pending is not None:
        stream = stream + pending
    return stream, _normalize(stream.float(), gains).type_as(stream)


def normalize_backward(
    stream: Tensor, gains: Tensor, d_normed: Tensor, d_stream: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The stream's gradient, with `d_stream` added, and that of the gains."""
    dx, d_gains = _pull_back(_normalize, (stream, gains), d_normed)
    return (dx if d_stream is None else dx + d_stream).type_as(stream), d_gains


def rotate(qkv: Tensor, angular_freq: Tensor) -> Tensor:
    """q and k after their norm and the rotary: [2, rows, positions, heads, head size]."""
    return _rotate(qkv.float(), angular_freq).type_as(qkv).contiguous()


def rotate_backward(qkv: Tensor, angular_freq: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor:
    (d_qkv,) = _pull_back(lambda x: _rotate(x, angular_freq), (qkv,), torch.stack([dq, dk]))
    d_qkv[:, :, 2] = dv
    return d_qkv.type_as(qkv)


def capped_losses(logits: Tensor, targets: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the logarithm of its softmax's denominator."""
    capped = _cap(logits.float(), softcap)
    log_totals = capped.logsumexp(1)
    return log_totals - capped.gather(1, targets[:, None])[:, 0], log_totals


def differentiate_logits(logits: Tensor, targets: Tensor, log_totals: Tensor, softcap: float) -> Tensor:
    """Turns the logits into the summed loss's gradient, and returns its column sums."""
    d_capped = (_cap(logits.float(), softcap) - log_totals[:, None]).exp()
    d_capped[torch.arange(len(targets)), targets] -= 1
    (grad,) = _pull_back(lambda z: _cap(z, softcap), (logits,), d_capped)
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


def _cap(z: Tensor, softcap: float) -> Tensor:
    return softcap * z * torch.rsqrt(z.square() + softcap**2)


def _pull_back(f: Callable[..., Tensor], inputs: tuple[Tensor, ...], grad: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().float().requires_grad_() for x in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(f(*leaves), leaves, grad.float())
