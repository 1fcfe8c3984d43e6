"""Which kernels run. The choice depends on device, type and shape alone: nothing is tuned or tried at run time."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from . import reference
from .format import TILE

# The Hopper kernels lean on how this compiler lays out shared memory and lowers scalars.
_TESTED_TRITON = ("3.6.0",)


def kernel_path(rows: int, width: int, hidden: int, dtype: torch.dtype, device: torch.device | str) -> str:
    """Names the kernels that `ffn` takes for `rows` inputs of `width` values and `hidden` activations each."""
    device = torch.device(device)
    if device.type != "cuda":
        return "reference"
    if not _suits_hopper(hidden, dtype, device):
        return "portable-tiles"
    return "hopper-fused" if _fusing_pays(rows, width, hidden) else "hopper-tiles"


def fused_backend(x: Tensor, weight: Tensor) -> ModuleType | None:
    """The kernels that do the tile work inside a matmul of `x` and `weight`, where those are the faster choice."""
    rows, width = x.shape
    if kernel_path(rows, width, weight.numel() // width, x.dtype, x.device) != "hopper-fused":
        return None
    from .kernels.hopper import fused

    return fused


def tile_backend(matrix: Tensor) -> ModuleType:
    """The module that has the functions of `reference` for this matrix."""
    if not matrix.is_cuda:
        return reference
    # Triton is imported only here, so that the CPU path runs without it.
    if _suits_hopper(matrix.shape[1], matrix.dtype, matrix.device):
        from .kernels.hopper import tiles

        return tiles
    from .kernels import portable

    return portable


def _suits_hopper(columns: int, dtype: torch.dtype, device: torch.device) -> bool:
    return dtype.itemsize == 2 and columns % TILE == 0 and _is_tested_hopper(device)


@functools.cache
def _is_tested_hopper(device: torch.device) -> bool:
    import triton

    nvidia = torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) == (9, 0) and triton.__version__ in _TESTED_TRITON


def _fusing_pays(rows: int, width: int, hidden: int) -> bool:
    """From these sizes on, fusing wins: see the `path` rows of records/kernels/paths. TMA needs 16-byte rows."""
    return width % 8 == 0 and rows >= 512 and rows * hidden >= 3 << 20
