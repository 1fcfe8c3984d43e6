"""FP8 tensors with one scale each, and their matmul."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import compat

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2


class Scaled(NamedTuple):
    """Stands for data * scale."""

    data: Tensor
    scale: Tensor

    @property
    def T(self) -> "Scaled":
        return Scaled(self.data.T, self.scale)


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    return largest.float().clamp(min=1e-12) / torch.finfo(dtype).max


def round_to(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-limit, limit).to(dtype)


def matmul(a: Scaled, b: Scaled, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    if not a.data.is_cuda:
        product = a.data.float() @ b.data.float() * (a.scale * b.scale)
        return (product if bias is None else product + bias).to(dtype)
    # cuBLAS wants both operands contiguous along the sum.
    return compat.scaled_mm(a.data.contiguous(), b.data.T.contiguous().T, a.scale, b.scale, bias, out_dtype=dtype)
