"""The format's constants and arithmetic, as kernels see them, and what their launches share."""

import functools

import torch
import triton
import triton.language as tl

from ..storage import format

MISS = tl.constexpr(format.MISS)
CURSOR = tl.constexpr(format.CURSOR)
MISSED = tl.constexpr(format.MISSED)
SIGNED = tl.constexpr(format.SIGNED)

TRITON_DTYPE = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit
def units_for(count: tl.tensor, BITS_EACH: tl.constexpr) -> tl.tensor:
    return (count * BITS_EACH + 127) >> 7


@triton.jit
def as_unsigned(prefix: tl.tensor) -> tl.tensor:
    return prefix.to(tl.uint32, bitcast=True).to(tl.int64)


@functools.cache
def processors(device: torch.device) -> int:
    """The grid of a persistent kernel. A CPU, under Triton's interpreter, counts as one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
