"""Which kernels run. The choice depends on device, type and shape alone: nothing is tuned or tried at run time.

The variable BITSPARSE_KERNELS overrides it: `portable` rules the Hopper kernels out, and `hopper` admits them on a
Triton that they were not tested with.
"""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import tiles as reference
from ..reference.hidden import Hidden, Up
from ..storage.format import TILE, Tiles

# The Hopper kernels lean on how this compiler lays out shared memory and lowers scalars.
_TESTED_TRITON = ("3.6", "3.7", "3.8", "3.9")
_FUSED_ROWS = 2048  # With fewer, fusing gains the device little, and takes the host longer.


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
    sizes = rows, width, weight.numel() // width
    # The first test only spares a small block the second.
    fuses = _fusing_pays(*sizes) and kernel_path(*sizes, x.dtype, x.device) == "hopper-fused"
    return _kernels("hopper.fused") if fuses else None


def tile_backend(matrix: Tensor) -> ModuleType:
    """The module that has the functions of `reference` for this matrix."""
    if not matrix.is_cuda:
        return reference
    return _kernels("hopper.tiles" if _suits_hopper(matrix.shape[1], matrix.dtype, matrix.device) else "portable.tiles")


@functools.cache
def _kernels(name: str) -> ModuleType:
    """Triton is imported only here, so that the CPU path runs without it."""
    return importlib.import_module(f".{name}", __package__)


def up_and_pack(up: Up, tiles: Tiles, squared: bool, row_scales: Tensor | None = None) -> Tensor:
    """Packs relu(z) and returns the activation. Only the fused kernels take `row_scales`: see `RowScaled`."""
    if fused := fused_backend(up.x, up.weight):
        return fused.up_and_pack(up, tiles, squared, row_scales)
    assert row_scales is None
    activation = F.linear(*up)
    tile_backend(activation).activate_and_pack(activation, tiles, squared)
    return activation


def down_and_unpack(hidden: Hidden, tiles: Tiles, up: Up, dy: Tensor, w_down: Tensor) -> None:
    """Completes `hidden`, from the store where it holds a tile and from `up` where it does not."""
    if hidden.grad is not None and (fused := fused_backend(dy, w_down)):
        fused.down_and_unpack(hidden, tiles, dy, w_down)
    else:
        if hidden.grad is not None:
            torch.mm(dy, w_down, out=hidden.grad)
        tile_backend(hidden.like).unpack_and_differentiate(hidden, tiles)
    recompute_misses(hidden, tiles, up)


def recompute_misses(hidden: Hidden, tiles: Tiles, up: Up) -> None:
    """Completes `hidden` for the tiles that the store lacks."""
    if not tiles.complete:
        (fused_backend(up.x, up.weight) or tile_backend(hidden.like)).recompute_and_differentiate(hidden, tiles, up)


def _suits_hopper(columns: int, dtype: torch.dtype, device: torch.device) -> bool:
    return dtype.itemsize <= 2 and columns % TILE == 0 and _is_tested_hopper(device)


def _is_tested_hopper(device: torch.device) -> bool:
    return _admits_hopper(device, os.getenv("BITSPARSE_KERNELS") or "auto")


@functools.cache
def _admits_hopper(device: torch.device, choice: str) -> bool:
    import triton

    if choice not in ("auto", "hopper", "portable"):
        raise ValueError(f"BITSPARSE_KERNELS must be auto, hopper or portable, not {choice!r}")
    is_hopper = torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)
    if choice == "hopper" and not is_hopper:
        raise ValueError(f"BITSPARSE_KERNELS is hopper, but {torch.cuda.get_device_name(device)} is no Hopper GPU")
    if choice != "auto" or not is_hopper:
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
