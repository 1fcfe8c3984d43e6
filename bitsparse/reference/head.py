"""The head's steps in plain PyTorch. Its cap bounds the logits, so the softmax takes no maximum out.

With e = exp(cap(z)), the gradient of a token's logit z is

    (e - total, at the target) · slope(z)  ×  1 / total
    (e, elsewhere)

The left factor needs the total at one place in a row. So it can take the logits' place in the pass that sums them, and
that place is put right afterwards. The right factor is one number per token. It is folded into x for the weight's
gradient, and scales the gradient of x. The bias is the weight of one more input that is always 1.

A logit in bf16 takes few values, and each would round the left factor the same way in every token. Those errors would
add up over the batch. So each token moves a number of its own, its lift, from the right factor to the left.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .hidden import Up

IGNORED = -100  # a target that F.cross_entropy leaves out
_EXTRA_INPUTS = 8  # the bias's, what rounding takes from that, and zeros that keep rows a multiple of 16 bytes


class Cap(NamedTuple):
    """limit · curve((z + shift) / width), where the curve of t is tanh(t), or else t / sqrt(1 + t²).

    A sigmoid is such a tanh plus a constant, which changes no softmax.
    """

    limit: float
    width: float
    shift: float = 0.0
    is_tanh: bool = False

    def of(self, z: Tensor) -> Tensor:
        t = (z + self.shift) / self.width
        return self.limit * (t.tanh() if self.is_tanh else t * torch.rsqrt(1 + t.square()))

    def slope(self, z: Tensor) -> Tensor:
        t = (z + self.shift) / self.width
        return self.limit / self.width * (t.cosh() ** -2 if self.is_tanh else (1 + t.square()) ** -1.5)


class Walk(NamedTuple):
    """What to find on a walk through the logits."""

    cap: Cap
    chunks: list[slice]  # of tokens
    trains_weight: bool
    trains_bias: bool
    padding: int = 0  # last columns that are no classes. Their logits are so low that the cap is flat there

    @property
    def trains_only_bias(self) -> bool:
        """The faster forms get the bias's gradient from the weight's matmul, which a frozen weight is spared."""
        return self.trains_bias and not self.trains_weight

    def inputs(self, x: Tensor) -> int:
        """The columns of `Factors.folded`."""
        return x.size(1) + (_EXTRA_INPUTS if self.trains_bias else 0)

    @property
    def excess(self) -> float:
        """What the padding adds to each softmax's total."""
        return self.padding * math.exp(-self.cap.limit)


class HeadResults(NamedTuple):
    """What one walk through the logits finds. A frozen parameter may have no gradient."""

    target_logits: Tensor  # [tokens], before the cap
    totals: Tensor  # [tokens]; the denominator of each softmax
    factors: Tensor  # [tokens]; what each row of the input's gradient has yet to be multiplied by
    d_weight: Tensor | None
    d_bias: Tensor | None


class Factors(NamedTuple):
    """Of the gradient of one chunk's logits. A back end may move any positive number from one factor to the other."""

    target_logits: Tensor
    totals: Tensor
    left: Tensor  # [tokens, vocabulary]
    right: Tensor  # [tokens]
    folded: Tensor  # x with its extra inputs, times the right factor


def factorize(up: Up, targets: Tensor, walk: Walk) -> Factors:
    x = up.x
    z = F.linear(*up).float()
    columns = columns_of(targets)
    e = walk.cap.of(z).exp()
    totals = e.sum(1) - walk.excess
    lifts, exponents = torch.frexp(1 / totals)  # so that the right factor is a power of 2, which no type rounds
    left = e.scatter_add_(1, columns, -totals[:, None]) * walk.cap.slope(z) * lifts[:, None]
    right = torch.ldexp((targets != IGNORED).float(), exponents)
    folded = x.new_zeros(len(x), walk.inputs(x))
    folded[:, : x.size(1)] = x * right[:, None]
    if walk.trains_bias:
        folded[:, x.size(1)] = right
    return Factors(z.gather(1, columns)[:, 0], totals, left.type_as(x), right, folded)


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, cap: Cap) -> tuple[Tensor, Tensor]:
    """The logits before the cap, and the denominator of each token's softmax."""
    logits = F.linear(x, weight, bias)
    return logits, cap.of(logits.float()).exp().sum(1)


def differentiate_logits(logits: Tensor, targets: Tensor, totals: Tensor, cap: Cap) -> Tensor:
    """Turns the logits into the summed loss's gradient, and returns its column sums."""
    z = logits.float()
    d_capped = cap.of(z).exp() / totals[:, None]
    d_capped[torch.arange(len(targets)), columns_of(targets)[:, 0]] -= 1
    d_capped[targets == IGNORED] = 0
    grad = d_capped * cap.slope(z)
    logits.copy_(grad)
    return grad.sum(0)


def columns_of(targets: Tensor) -> Tensor:
    """An index into each token's logits. An ignored target gets the first."""
    return targets.masked_fill(targets == IGNORED, 0)[:, None]
