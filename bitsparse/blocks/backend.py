"""Triton on a GPU, plain PyTorch elsewhere."""

from types import ModuleType

from torch import Tensor

from ..reference import lean as reference


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return reference
    from ..kernels import portable as kernels

    return kernels
