"""Triton on a GPU, plain PyTorch elsewhere."""

from types import ModuleType

from torch import Tensor

from . import reference


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return reference
    from . import kernels

    return kernels
