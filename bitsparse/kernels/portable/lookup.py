"""Rows of an embedding table, and their gradient with no atomic addition.

The tokens are sorted, so equal ones form runs, and a program sums the runs in its chunk with one small matmul. A run
that crosses chunks leaves a partial sum in each, and a second kernel adds those up.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.lookup import Gated, Order
from .norm import load_wide

_CHUNK = tl.constexpr(64)
_CHUNKS_IN_A_STEP = tl.constexpr(32)
_COLUMNS = 128
_TOKENS = tl.constexpr(16)


@triton.jit(do_not_specialize=["count"], debug=True)  # which keeps the assertion
def gated_rows_kernel(
    x: tl.tensor,
    tokens: tl.tensor,
    gated: Gated,
    total: tl.tensor,
    count: tl.int64,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    place = program // (WIDTH // COLUMNS) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    first = program % (WIDTH // COLUMNS) * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    inside = place < count
    token = tl.load(tokens + place, mask=inside, other=0).to(tl.int64)
    tl.device_assert((token >= 0) & (token < VOCABULARY), "a token lies outside the embedding's table")
    gate = load_wide(gated.gates + place * GATES + first // (WIDTH // GATES), inside)
    row = load_wide(gated.table + token * WIDTH + column, inside)
    at = place * WIDTH + column
    tl.store(total + at, load_wide(x + at, inside) + gate * row, mask=inside)


@triton.jit
def _token_at(order: Order, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(order.tokens + at, mask=(at >= 0) & (at < count), other=-1).to(tl.int64)


@triton.jit
def _add(at: tl.tensor, sums: tl.tensor, inside: tl.tensor) -> None:
    """The sums are rounded first, so the bits are the same as when autograd adds a gradient to another."""
    tl.store(at, load_wide(at, inside) + sums.to(at.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["count"])
def runs_kernel(
    grad: tl.tensor,
    order: Order,
    gated: Gated,
    d_gates: tl.tensor,
    d_table: tl.tensor,
    crossing: tl.tensor,  # [chunks, 2, width]: the sums of the run that enters, and of one that starts and leaves
    count: tl.int64,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    at = chunk * _CHUNK + tl.arange(0, _CHUNK)
    inside = (at < count)[:, None] & (column < WIDTH)
    token = _token_at(order, at, count)
    place = tl.load(order.places + at, mask=at < count, other=0)
    values = tl.load(grad + place[:, None] * WIDTH + column, mask=inside, other=0.0)
    in_table = token[:, None] * WIDTH + column
    shares = (token[:, None] == token[None, :]).to(tl.float32)
    if gated is not None:
        shares *= load_wide(gated.gates + place * GATES + first // (WIDTH // GATES), at < count)[None, :]
        d_gate = tl.sum(values.to(tl.float32) * load_wide(gated.table + in_table, inside), 1)
        tl.store(d_gates + place * (WIDTH // COLUMNS) + tl.program_id(1), d_gate, mask=at < count)
    if d_table is not None:
        sums = tl.dot(shares.to(values.dtype), values, input_precision="ieee")
        starts = (token != _token_at(order, at - 1, count))[:, None]
        ends = (token != _token_at(order, (chunk + 1) * _CHUNK, count))[:, None]
        is_whole = inside & starts & ends
        _add(d_table + in_table, sums, is_whole)
        crosses = inside & tl.where(starts, ~ends, (at == chunk * _CHUNK)[:, None])
        tl.store(crossing + (2 * chunk + starts.to(tl.int64)) * WIDTH + column, sums, mask=crosses)


@triton.jit(do_not_specialize=["count"])
def crossing_runs_kernel(
    order: Order, crossing: tl.tensor, d_table: tl.tensor, count: tl.int64, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A run is finished by the program of the chunk in which it starts."""
    chunk = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token = _token_at(order, (chunk + 1) * _CHUNK, count)
    leaves = (token >= 0) & (token == _token_at(order, (chunk + 1) * _CHUNK - 1, count))
    if leaves & (token != _token_at(order, chunk * _CHUNK - 1, count)):
        total = load_wide(crossing + (2 * chunk + 1) * WIDTH + column, column < WIDTH)
        following = chunk + 1
        while _token_at(order, following * _CHUNK, count) == token:
            entered = following + tl.arange(0, _CHUNKS_IN_A_STEP)[:, None]
            inside = (_token_at(order, entered * _CHUNK, count) == token) & (column < WIDTH)
            total += tl.sum(load_wide(crossing + 2 * entered * WIDTH + column, inside), 0, keep_dims=True)
            following += _CHUNKS_IN_A_STEP
        _add(d_table + token * WIDTH + column, total, column < WIDTH)


def add_gated_rows(x: Tensor, tokens: Tensor, gated: Gated) -> Tensor:
    total = torch.empty_like(x)
    columns = _columns(gated)
    grid = (triton.cdiv(len(x), _TOKENS.value) * (x.size(1) // columns),)
    gated_rows_kernel[grid](x, tokens, gated, total, len(x), *gated.table.shape, gated.gates.size(1), columns)
    return total


def add_to_rows(d_table: Tensor | None, order: Order, grad: Tensor, gated: Gated | None = None) -> Tensor | None:
    count, width = grad.shape
    gates = 0 if gated is None else gated.gates.size(1)
    columns = _COLUMNS if gated is None else _columns(gated)
    grid = triton.cdiv(count, _CHUNK.value), triton.cdiv(width, columns)
    d_gates = None if gated is None else grad.new_empty(count, grid[1], dtype=torch.float32)
    crossing = grad.new_empty(grid[0], 2, width, dtype=torch.float32)
    runs_kernel[grid](grad, order, gated, d_gates, d_table, crossing, count, width, gates, columns, num_warps=8)
    if d_table is not None:
        crossing_runs_kernel[grid](order, crossing, d_table, count, width, columns)
    if d_gates is None or gates == grid[1]:
        return d_gates
    return d_gates.view(count, gates, -1).sum(2)


def _columns(gated: Gated) -> int:
    """A program's columns have one gate."""
    return math.gcd(gated.table.size(1) // gated.gates.size(1), _COLUMNS)
