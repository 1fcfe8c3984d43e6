"""What `routed_ffn` does between its grouped matmuls, in plain Triton. They have the signatures of `reference`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.routing import Routing
from ...storage.format import Tiles
from ..common import processors
from .recompute import block_count, block_relu, find_block, missed_values

_COLUMNS = 1024  # at a time


@triton.jit
def combine_kernel(
    out: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    last_end: tl.tensor,
    weights: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    end, total = tl.load(last_end), tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(rows + token * CHOICES + choice).to(tl.int64)
        values = tl.load(matrix + row * WIDTH + column, mask=(column < WIDTH) & (row < end), other=0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * CHOICES + choice, mask=row < end, other=0.0).to(tl.float32)
        total += values
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), mask=column < WIDTH)


@triton.jit
def differentiate_kernel(
    hidden: tl.tensor,
    grad: tl.tensor,
    choices: tl.tensor,
    last_end: tl.tensor,
    weights: tl.tensor,
    d_weights: tl.tensor,
    HIDDEN: tl.constexpr,
    SQUARED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    choice, has_expert = tl.load(choices + row), row < tl.load(last_end)
    weight, products = tl.load(weights + choice).to(tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, HIDDEN, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        at, inside = row * HIDDEN + column, (column < HIDDEN) & has_expert
        r = tl.load(hidden + at, mask=inside, other=0.0).to(tl.float32)
        g = tl.load(grad + at, mask=inside, other=0.0).to(tl.float32)
        activation = r * r if SQUARED else r
        products += g * activation
        # A selection, since an infinite gradient must not get past a zero.
        dz = tl.where(r != 0, g * weight * (r + r) if SQUARED else g * weight, 0.0)
        tl.store(hidden + at, (activation * weight).to(hidden.dtype.element_ty), mask=inside)
        tl.store(grad + at, dz.to(grad.dtype.element_ty), mask=inside)
    tl.store(d_weights + choice, tl.sum(products).to(d_weights.dtype.element_ty))


@triton.jit(do_not_specialize=["rows"])
def recompute_kernel(
    hidden: tl.tensor,
    prefix: tl.tensor,
    counters: tl.tensor,
    up: tl.tuple,
    ends: tl.tensor,
    rows: tl.int64,
    EXPERTS: tl.constexpr,
    ROUNDED_EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A block with a missed tile is multiplied once for each expert that has rows in it."""
    for block in range(tl.program_id(0).to(tl.int64), block_count(counters, rows, COLUMNS), tl.num_programs(0)):
        top, left, missed = find_block(block, prefix, rows, COLUMNS)
        if missed[0] | missed[1] | missed[2] | missed[3]:
            every = tl.arange(0, ROUNDED_EXPERTS)
            all_ends = tl.load(ends + every, mask=every < EXPERTS, other=2**31 - 1)
            first, last = tl.sum((all_ends <= top).to(tl.int32)), tl.sum((all_ends < top + 128).to(tl.int32))
            for expert in range(first, tl.minimum(last + 1, EXPERTS)):
                start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
                if start < end:
                    own = up[0], up[1] + tl.cast(expert, tl.int64) * (COLUMNS * WIDTH), up[2]
                    r = block_relu(own, 1.0, top, left, rows, COLUMNS, WIDTH, PRECISION)
                    at, chosen = missed_values(top, left, missed, rows, COLUMNS)
                    row = top + tl.arange(0, 128)[:, None]
                    tl.store(hidden + at, r.to(hidden.dtype.element_ty), mask=chosen & (row >= start) & (row < end))


def combine(matrix: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
    (tokens, choices), width = routing.rows.shape, matrix.size(1)
    out = matrix.new_empty(tokens, width)
    grid = tokens, -(-width // _COLUMNS)
    combine_kernel[grid](out, matrix, routing.rows, routing.ends[-1:], weights, choices, width, _COLUMNS)
    return out


def differentiate_routed(hidden: Tensor, grad: Tensor, routing: Routing, weights: Tensor, squared: bool) -> Tensor:
    d_weights, (rows, columns) = torch.empty_like(weights), hidden.shape
    operands = routing.choices, routing.ends[-1:], weights, d_weights
    differentiate_kernel[(rows,)](hidden, grad, *operands, columns, squared, _COLUMNS)
    return d_weights


def recompute_routed(hidden: Tensor, tiles: Tiles, x: Tensor, w_up: Tensor, ends: Tensor) -> None:
    recompute_kernel[(2 * processors(x.device),)](
        hidden,
        tiles.prefix,
        tiles.store.counters,
        (x, w_up, None),
        ends,
        len(x),
        EXPERTS=len(ends),
        ROUNDED_EXPERTS=triton.next_power_of_2(len(ends)),
        COLUMNS=hidden.size(1),
        WIDTH=x.size(1),
        PRECISION="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        num_warps=8,
        num_stages=3,
    )
