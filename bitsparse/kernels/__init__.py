"""Triton kernels: `portable` for any GPU, and `hopper` for the H100 and its kin. `kernels_for` chooses."""

import functools

from torch import Tensor

from .. import reference
from . import choice
from .interface import Kernels


def kernels_for(tensor: Tensor) -> Kernels:
    """The steps of all blocks, for the tensor's device."""
    if not tensor.is_cuda:
        return reference
    return _gpu_kernels(choice.is_hopper(tensor.device))


@functools.cache
def _gpu_kernels(is_hopper: bool) -> Kernels:
    """Triton is imported only here, so that the CPU's path runs without it."""
    if is_hopper:
        from .hopper import backend

        return backend
    from . import portable

    return portable
