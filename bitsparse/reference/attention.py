"""Causal attention and its backward, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from .rotary import Part

Parts = tuple[Part | None, ...]  # for each of q, k and v that comes straight from `rotated_qkv`


class Attended(NamedTuple):
    """What forward leaves for backward. The first four are [rows, heads, positions, channels]."""

    q: Tensor
    k: Tensor  # k and v may have fewer heads, each shared by neighbouring heads of q
    v: Tensor
    out: Tensor
    log_totals: Tensor  # [rows, heads, positions]: the logarithm of each softmax's total


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attended:
    """The result has the strides of q, as that of PyTorch's kernels has."""
    scores = _scores(q, k, scale)
    out = scores.softmax(-1) @ _spread(v, q)
    return Attended(q, k, v, torch.empty_like(q).copy_(out), scores.logsumexp(-1))


def attend_backward(attended: Attended, scale: float, grad: Tensor, parts: Parts) -> tuple[Tensor | None, ...]:
    """The gradients of q, k and v. A back end may take one on through `rotate_backward`, and return None for it."""
    q, k, v, out, log_totals = attended
    grad = grad.float()
    shares = (_scores(q, k, scale) - log_totals[..., None]).exp()
    delta = (grad * out).sum(-1, keepdim=True)
    d_scores = shares * (grad @ _spread(v, q).mT - delta) * scale
    dq = d_scores @ _spread(k, q)
    dk = (d_scores.mT @ q.float()).unflatten(1, (k.size(1), -1)).sum(2)
    dv = (shares.mT @ grad).unflatten(1, (k.size(1), -1)).sum(2)
    return dq.type_as(q), dk.type_as(k), dv.type_as(v)


def _spread(heads: Tensor, q: Tensor) -> Tensor:
    return heads.float().repeat_interleave(q.size(1) // heads.size(1), 1)


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    scores = q.float() @ _spread(k, q).mT * scale
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
