"""What the two FP8 stand-ins share: what they ask of a model and of a device."""

import torch
from torch import Tensor

from ...kernels import choice
from ...storage.format import TILE


def suits(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and not any(size % TILE for size in weight.shape)


def has_kernels(device: torch.device) -> bool:
    """Elsewhere the same arithmetic runs in plain PyTorch."""
    return choice.is_hopper(device)
