"""A user's Triton kernel, which changes a tensor without raising its version."""

import triton
import triton.language as tl


@triton.jit
def double_rows(x, WIDTH: tl.constexpr):
    row = x + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(row, 2 * tl.load(row))
