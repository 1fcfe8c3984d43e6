"""The rules by which kernels are chosen. They depend on device, type and shape alone: nothing is tuned at run time.

The variable BITSPARSE_KERNELS overrides them: `portable` rules the Hopper kernels out, and `hopper` admits them on a
Triton that they were not tested with.
"""

import functools
import os
import warnings

import torch
from torch import Tensor

from ..storage.format import TILE

# The Hopper kernels lean on how this compiler lays out shared memory and lowers scalars.
_TESTED_TRITON = ("3.6", "3.7", "3.8", "3.9")
_FUSED_ROWS = 2048  # With fewer, fusing gains the device little, and takes the host longer.
_ATTENTION_POSITIONS = 4096  # With more, its seven matmuls against PyTorch's five outweigh the passes that it saves.


def kernel_path(rows: int, width: int, hidden: int, dtype: torch.dtype, device: torch.device | str) -> str:
    """Names the kernels that `ffn` takes for `rows` inputs of `width` values and `hidden` activations each."""
    device = torch.device(device)
    if device.type != "cuda":
        return "reference"
    if not (_suits_warps(hidden, dtype) and is_hopper(device)):
        return "portable-tiles"
    return "hopper-fused" if _fusing_pays(rows, width, hidden) else "hopper-tiles"


def fuses(x: Tensor, weight: Tensor) -> bool:
    """Whether a matmul of x and this weight, transposed or not, takes its next step as an epilogue."""
    rows, width = x.shape
    return kernel_path(rows, width, weight.numel() // width, x.dtype, x.device) == "hopper-fused"


def suits_hopper_tiles(matrix: Tensor) -> bool:
    return _suits_warps(matrix.size(1), matrix.dtype)


def suits_hopper_attention(q: Tensor) -> bool:
    return q.size(3) in (64, 128)


def attention_keeps_pace(q: Tensor) -> bool:
    """Whether our backward of causal attention, which repeats exactly, is known to cost no more than PyTorch's."""
    return is_hopper(q.device) and suits_hopper_attention(q) and q.size(2) <= _ATTENTION_POSITIONS


def is_hopper(device: torch.device) -> bool:
    """Whether the device takes the Hopper kernels."""
    return device.type == "cuda" and _admits_hopper(device, os.getenv("BITSPARSE_KERNELS") or "auto")


def _suits_warps(columns: int, dtype: torch.dtype) -> bool:
    return dtype.itemsize <= 2 and columns % TILE == 0


@functools.cache
def _admits_hopper(device: torch.device, choice: str) -> bool:
    import triton

    if choice not in ("auto", "hopper", "portable"):
        raise ValueError(f"BITSPARSE_KERNELS must be auto, hopper or portable, not {choice!r}")
    is_sm90 = torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)
    if choice == "hopper" and not is_sm90:
        raise ValueError(f"BITSPARSE_KERNELS is hopper, but {torch.cuda.get_device_name(device)} is no Hopper GPU")
    if choice != "auto" or not is_sm90:
        return choice == "hopper"
    if not (tested := ".".join(triton.__version__.split(".")[:2]) in _TESTED_TRITON):
        message = (
            f"BitSparse takes its slower, portable kernels, since its Hopper kernels were not tested with Triton "
            f"{triton.__version__}. Install a torch that brings Triton {_TESTED_TRITON[0]} to {_TESTED_TRITON[-1]}, "
            "or set BITSPARSE_KERNELS=hopper if `python -m bitsparse` passes with that."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return tested


def _fusing_pays(rows: int, width: int, hidden: int) -> bool:
    """TMA needs 16-byte rows."""
    return width % 8 == 0 and rows >= _FUSED_ROWS and rows * hidden >= 3 << 20
