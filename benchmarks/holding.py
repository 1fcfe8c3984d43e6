"""A kernel that keeps some of a GPU's SMs from a matmul, as NCCL's all-reduce does under DDP."""

import functools

import torch
import triton
import triton.language as tl

_NANOSECONDS = 30_000_000  # longer than a head start and a matmul together


@triton.jit
def spin_kernel(nanoseconds: tl.int64) -> None:
    began = tl.extra.cuda.globaltimer()
    waited = began - began
    while waited < nanoseconds:
        waited = tl.extra.cuda.globaltimer() - began


def hold(processors: int) -> None:
    if processors:
        with torch.cuda.stream(_side_stream()):
            spin_kernel[(processors,)](_NANOSECONDS, num_warps=16)


_side_stream = functools.cache(torch.cuda.Stream)
