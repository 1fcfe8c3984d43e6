"""The head's steps in plain PyTorch. Its cap bounds the logits, so the softmax takes no maximum out."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # a target that F.cross_entropy leaves out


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
