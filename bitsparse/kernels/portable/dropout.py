"""Dropout with a mask of one bit a value, in plain Triton. It has the signature of `reference.drop`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...storage.format import BITS_DTYPE

_BYTES = 512  # of the mask, for each program


@triton.jit
def drop_kernel(values: tl.tensor, bits: tl.tensor, keep: tl.tensor, count: tl.tensor, BYTES: tl.constexpr) -> None:
    byte, bit = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES), tl.arange(0, 8)[None, :]
    at = byte[:, None] * 8 + bit
    if keep is None:
        kept = tl.load(bits + byte, mask=byte * 8 < count, other=0).to(tl.int32)[:, None] >> bit & 1
    else:
        kept = tl.load(keep + at, mask=at < count, other=0).to(tl.int32)
        tl.store(bits + byte, tl.sum(kept << bit, 1).to(tl.uint8), mask=byte * 8 < count)
    tl.store(values + at, tl.where(kept != 0, tl.load(values + at, mask=at < count), 0), mask=at < count)


def drop(matrix: Tensor, bits: Tensor, keep: Tensor | None = None) -> None:
    flags = None if keep is None else keep.view(torch.uint8)
    drop_kernel[(-(-len(bits) // _BYTES),)](matrix.view(BITS_DTYPE[matrix.dtype]), bits, flags, matrix.numel(), _BYTES)
