"""What the two FP8 stand-ins share: the choice of their steps, and their bounds."""

from types import ModuleType

import torch
from torch import Tensor

from ...kernels.choice import kernel_path
from ...reference import fp8 as reference
from ...storage.format import TILE


def suits(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and not any(size % TILE for size in weight.shape)


def has_kernels(device: torch.device) -> bool:
    return kernel_path(TILE, TILE, TILE, torch.bfloat16, device).startswith("hopper")


def steps_for(x: Tensor) -> ModuleType:
    if not has_kernels(x.device):
        return reference
    from ...kernels.hopper import fp8 as kernels

    return kernels


def largest_norm(matrix: Tensor, dim: int = 1) -> Tensor:
    """Of the rows, or the columns. It bounds every entry, and every inner product with a unit vector."""
    return torch.linalg.vector_norm(matrix, dim=dim, dtype=torch.float32).amax()
