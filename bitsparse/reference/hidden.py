"""What a back end is handed in backward: the hidden tensors to complete, and the means to recompute them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Up(NamedTuple):
    """The up projection: z = x @ weight.T + bias."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


class RowScaled(NamedTuple):
    """For z = scale * (x @ weight.T) + bias with a scale for each row, as when a norm is folded into the matmul.

    The gradient of z then comes multiplied by the scale. Only the fused Hopper kernels take this, in bf16. Unlike
    the plain form, it lets an infinite gradient past a zero of the squared ReLU, as a NaN.
    """

    scales: Tensor  # fp32
    inverses: Tensor  # 1 / scales, then zeros up to a multiple of four
    bias: Tensor
    products: Tensor  # becomes each row's inner product of that gradient and z - bias, one row for each column of tiles


class Hidden(NamedTuple):
    """The results of the activation's backward step, given r = relu(z). Those that nobody needs are None."""

    activation: Tensor | None  # becomes r, or its square
    grad: Tensor | None  # holds the activation's gradient and becomes that of z
    grad_sums: Tensor | None  # becomes the fp32 column sums of `grad`, one row for each row of tiles
    squared: bool
    scaled: RowScaled | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.activation, self.grad, self.grad_sums

    @property
    def row_scales(self) -> Tensor | None:
        return None if self.scaled is None else self.scaled.scales

    @property
    def like(self) -> Tensor:
        """A tensor with the hidden shape and type."""
        like = self.grad if self.activation is None else self.activation
        assert like is not None
        return like


def activate(r: Tensor, squared: bool) -> Tensor:
    return r * r if squared else r


def unsigned_relu(z: Tensor) -> Tensor:
    """relu(z) with no sign bit left, not even on a zero or a NaN."""
    return torch.where(z <= 0, 0, z.abs())
