"""What each stand-in computes. These functions never run: they are traced, and looked for in the model's own trace.

An argument matches any tensor or number, so widths, epsilons and the soft cap are free. `either` lists the forms that a
stand-in takes, and an argument that the form found does not use is left out of the call.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from speedrun.lean.matching import either


def _norm(x: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    unit = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
    return (unit if gains is None else either(unit * gains.type_as(x), unit)).type_as(x)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, either(weight.type_as(x), weight), either(bias.type_as(x), None, bias))


def _rotary(x: Tensor, angular_freq: Tensor) -> Tensor:
    positions = torch.arange(x.size(1), dtype=torch.float32, device=x.device)
    angle = positions[:, None, None] * angular_freq
    cos, sin, halves = angle.cos(), angle.sin(), x.float().chunk(2, dim=-1)
    a, b = halves[0], halves[1]
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1).type_as(x)


def embed(tokens: Tensor, table: Tensor, gains: Tensor, eps: float) -> tuple[Tensor, ...]:
    return (_norm(F.embedding(tokens, table), gains, eps),)


def qkv(
    x: Tensor,
    gains: Tensor,
    eps: float,
    head_eps: float,
    angular_freq: Tensor,
    w_q: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    b_q: Tensor,
    b_k: Tensor,
    b_v: Tensor,
) -> tuple[Tensor, ...]:
    normed, heads = _norm(x, gains, eps), (-1, 2 * angular_freq.size(0))
    q, k, v = (_linear(normed, *layer).unflatten(-1, heads) for layer in ((w_q, b_q), (w_k, b_k), (w_v, b_v)))
    return _rotary(_norm(q, None, head_eps), angular_freq), _rotary(_norm(k, None, head_eps), angular_freq), v


def project(y: Tensor, stream: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (stream + _linear(y, weight, bias),)


def mlp(
    x: Tensor,
    stream: Tensor,
    gains: Tensor,
    eps: float,
    w_up: Tensor,
    b_up: Tensor,
    w_down: Tensor,
    b_down: Tensor,
    *,
    squared: bool,
    normed: bool,
    added: bool,
) -> tuple[Tensor, ...]:
    hidden = _linear(_norm(x, gains, eps) if normed else x, w_up, b_up).relu()
    output = _linear(hidden.square() if squared else hidden, w_down, b_down)
    return (stream + output if added else output,)


def loss(
    x: Tensor, targets: Tensor, gains: Tensor, eps: float, softcap: float, weight: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    z = _linear(_norm(x, gains, eps), weight, bias).float()
    logits = softcap * z * torch.rsqrt(z.square() + softcap**2)
    return (F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum"),)
