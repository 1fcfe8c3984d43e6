"""Recomputes the tiles of an FP8 block that missed, rounding at the same points as its forward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.scaled import Scaled
from ...storage.format import Tiles
from ..common import TRITON_DTYPE, processors
from .recompute import block_count, block_relu, find_block, missed_values


@triton.jit(do_not_specialize=["rows"])
def recompute_kernel(
    r: tl.tensor,
    prefix: tl.tensor,
    counters: tl.tensor,
    up: tl.tuple,
    scales: tl.tuple,
    rows: tl.int64,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    for block in range(tl.program_id(0).to(tl.int64), block_count(counters, rows, COLUMNS), tl.num_programs(0)):
        top, left, missed = find_block(block, prefix, rows, COLUMNS)
        if missed[0] | missed[1] | missed[2] | missed[3]:
            relu = block_relu(up, tl.load(scales[0]), top, left, rows, COLUMNS, WIDTH, "ieee").to(DTYPE)
            at, chosen = missed_values(top, left, missed, rows, COLUMNS)
            tl.store(r + at, tl.div_rn(relu.to(tl.float32), tl.load(scales[1])), mask=chosen)  # the cast saturates


def recompute_e4m3(r: Scaled, tiles: Tiles, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> None:
    recompute_kernel[(2 * processors(r.data.device),)](
        r.data,
        tiles.prefix,
        tiles.store.counters,
        (x.data, weight.data, None if bias is None else bias.contiguous()),
        (x.scale * weight.scale, r.scale),
        *r.data.shape,
        WIDTH=x.data.size(1),
        DTYPE=TRITON_DTYPE[dtype],
        num_warps=8,
        num_stages=3,
    )
