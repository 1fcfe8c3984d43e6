"""The functions of `reference.fp8` on Hopper. Most are epilogues of the library's matmul."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...reference.fp8 import Activation, HiddenGradient, Layout, Targets, gradient_unit, span
from ...reference.head import Cap
from ...reference.hidden import Up
from ...reference.lookup import Order
from ...reference.scaled import E4M3, E5M2, Scaled
from ...storage.format import MISSED, Tiles, tile_grid
from ..common import MISS
from ..matmul import Epilogue, Marked, matmul, ptx, tiles
from ..matmul.tiles import Tile
from ..portable.lookup import add_to_rows
from ..portable.norm import load_wide
from . import head, lean, warp

_HALF = gl.constexpr(gl.float16)
_COLUMNS = tl.constexpr(64)
_NORMED_ROWS = tl.constexpr(16)

# --------------------------------------------------------------------------------------------------- rounding to FP8


@triton.jit(do_not_specialize=["rows"])
def largest_norm_kernel(
    matrix: tl.tensor, strides: tl.tuple, largest: tl.tensor, rows: tl.int64, WIDTH: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * _NORMED_ROWS + tl.arange(0, _NORMED_ROWS)[:, None]
    squares = tl.zeros((_NORMED_ROWS, 256), tl.float32)
    for first in tl.range(0, WIDTH, 256, loop_unroll_factor=3):
        column = first + tl.arange(0, 256)[None, :]
        values = load_wide(matrix + row * strides[0] + column * strides[1], (row < rows) & (column < WIDTH))
        squares += values * values
    # As integers, lengths keep their order and a NaN is the largest. A maximum is the same in any order.
    lengths = tl.sqrt(tl.sum(squares, 1)).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    tl.atomic_max(largest, tl.max(lengths), sem="relaxed")


def largest_norm(matrix: Tensor) -> Tensor:
    largest = matrix.new_zeros((), dtype=torch.int32)
    grid = (triton.cdiv(len(matrix), _NORMED_ROWS.value),)
    largest_norm_kernel[grid](matrix, tuple(map(tl.constexpr, matrix.stride())), largest, *matrix.shape)
    return largest.view(torch.float32)


@triton.jit
def _quantize_block(
    x: tl.tensor,
    scale: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    top, left = block // (WIDTH // _COLUMNS) * 128, block % (WIDTH // _COLUMNS) * _COLUMNS
    place, column = tl.arange(0, 128)[:, None], left + tl.arange(0, _COLUMNS)[None, :]
    row = (top + (place & ~60 | (place & 12) << 2 | (place & 48) >> 2 if LAYOUT == "shuffled" else place)).to(tl.int64)
    factor = (1.0 if factors is None else load_wide(factors + row, row < rows)) / tl.load(scale)
    values = (load_wide(x + row * WIDTH + column, row < rows) * factor).to(out.dtype.element_ty)  # the cast saturates
    if LAYOUT == "plain":
        tl.store(out + row * WIDTH + column, values, mask=row < rows)
    else:
        padded = (rows + 63) // 64 * 64
        tl.store(out + column * padded + (top + place), values, mask=top + place < padded)


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    factors: tl.tensor,
    outputs: tl.tuple,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Each layout has programs of its own. With both in one, Triton 3.8's code gets a byte in four wrong."""
    block = tl.program_id(0) // len(outputs)
    if tl.program_id(0) % len(outputs) == 0:
        _quantize_block(x, scale, factors, outputs[0], block, rows, WIDTH, FIRST)
    else:
        _quantize_block(x, scale, factors, outputs[len(outputs) - 1], block, rows, WIDTH, LAST)


def quantize(
    x: Tensor, scale: Tensor, dtype: torch.dtype, layouts: tuple[Layout, ...], factors: Tensor | None = None
) -> list[Scaled]:
    outputs = tuple(x.new_empty(x.shape, dtype=dtype) if name == "plain" else _transposed(x, dtype) for name in layouts)
    grid = (-(-len(x) // 128) * (x.size(1) // _COLUMNS.value) * len(outputs),)
    quantize_kernel[grid](x, scale, factors, outputs, *x.shape, layouts[0], layouts[-1])
    return [Scaled(data, scale) for data in outputs]


def _transposed(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(like.size(1), (len(like) + 63) & -64, dtype=dtype)


# ---------------------------------------------------------------------------------------------------- the activation


class _Forward(NamedTuple):
    activation: Tensor
    cache: warp.Cache | None
    saturated: Tensor | None
    SQUARED: gl.constexpr


@gluon.jit
def _activate(tile: Tile, operands: _Forward) -> None:
    h: gl.tuple = ()
    for q in gl.static_range(16):
        r = warp.relu(tiles.staged_quad(tile, q), _HALF)
        h += (ptx.to_fp8(warp.activate(r, operands.SQUARED, _HALF), "e4m3"),)
        tiles.store_quad(operands.activation, tile, h[q], q)
    if operands.saturated is not None:
        _count_largest(h, operands.saturated)
    if operands.cache is not None:
        ptx.sync_warp()
        warp.pack(h, tile, operands.cache)


@gluon.jit
def _count_largest(h: gl.tuple, counter: gl.tensor) -> None:
    """Those bytes are 0x7E, so adding two sets their top bit."""
    seen = gl.to_tensor(0)
    for i in gl.static_range(32):
        seen |= h[i // 2][i % 2] + 0x02020202
    if seen & ~0x7F7F7F7F != 0:
        count = gl.to_tensor(0)
        for i in gl.static_range(32):
            count += ptx.popcount(h[i // 2][i % 2] + 0x02020202 & ~0x7F7F7F7F)
        ptx.fetch_and_add(counter, count, gl.to_tensor(True))


def _launch_forward(activation: Activation, cache: warp.Cache | None, saturated: Tensor | None, only: Marked) -> Tensor:
    (x, weight, bias), scales, squared = activation
    h = x.new_empty(len(x), len(weight))
    epilogue = Epilogue(_activate, _Forward(h, cache, saturated, gl.constexpr(squared)))
    matmul(x, weight, epilogue, b_by_rows=True, row_scales=scales, bias=bias, dtype=torch.float16, only=only)
    return h


def activate(activation: Activation, packed: Tiles | None, saturated: Tensor | None) -> Tensor:
    return _launch_forward(activation, None if packed is None else warp.cache_of(packed), saturated, Marked(None, None))


def recompute_misses(activation: Activation, packed: Tiles) -> Tensor:
    return _launch_forward(activation, None, None, Marked(packed.prefix, packed.store.counters[MISSED:]))


def add_to_stream(h: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    return lean.add_to_stream(h, weight, bias, stream, scales)


# ------------------------------------------------------------------------------------------------------ its gradient


class _Backward(NamedTuple):
    activation: Tensor
    cache: warp.Cache | None
    bias: Tensor
    results: HiddenGradient
    SQUARED: gl.constexpr
    SPAN: gl.constexpr


@gluon.jit
def _prefetch(upper: Tile, lower: Tile, operands: _Backward) -> None:
    if operands.cache is not None:
        warp.prefetch_values(upper, lower, operands.cache, 8)


@gluon.jit
def _twice(VALUE: gl.constexpr) -> gl.tensor:
    return ptx.narrow(gl.to_tensor(VALUE), gl.to_tensor(VALUE), _HALF)


@gluon.jit
def _twice_the_root(h: gl.tensor) -> gl.tensor:
    """Of a pair that came from e4m3, within 0.3%: a guess at the inverse root from the bits, and a Newton step."""
    negated_guess = ~0x26442644 - (h >> 1)  # each half is 0x59BB, with the sign bit
    root = ptx.pairwise("mul", h, negated_guess & 0x7FFF7FFF, _HALF)
    return ptx.pairwise("mul", root, ptx.multiply_add(root, negated_guess, _twice(3.0), _HALF), _HALF)


@gluon.jit
def _differentiate(tile: Tile, operands: _Backward) -> None:
    results, bias = operands.results, ptx.load_quad(operands.bias + tile.column, gl.to_tensor(True))
    if operands.cache is None:
        h, grads = tiles.load(operands.activation, tile), tiles.staged(tile)
    else:
        start, words = warp.load_index(tile, operands.cache)
        grads = tiles.staged(tile)
        if start == MISS:
            h = tiles.load(operands.activation, tile)
        else:
            firsts, h = warp.stage_values(start, words, tile.stage, operands.cache, 8), ()
            for band in gl.static_range(4):
                h += warp.gather_band(words[band], firsts[band], operands.cache.SIGN_PACKING, 8)
    tiles.store_transposed(results.activation_shuffled, tile, h)

    offsets = [ptx.pairwise("mul", pair, _twice(-1 / operands.SPAN), _HALF) for pair in bias]
    share = _twice((0.5 if operands.SQUARED else 1.0) / operands.SPAN)
    sums = tiles.no_sums()
    dzs: gl.tuple = ()
    for band in gl.static_range(4):
        rows: gl.tuple = ()
        products: gl.tuple = ()
        for q in gl.static_range(4 * band, 4 * band + 4):
            values, product = ptx.from_e4m3(h[q]), gl.to_tensor(0)
            dz: gl.tuple = ()
            for i in gl.static_range(4):
                if operands.SQUARED:
                    r = _twice_the_root(values[i])
                    dz += (ptx.pairwise("mul", grads[q][i], r, _HALF),)
                else:
                    r = values[i]
                    dz += (grads[q][i] & ptx.pairwise("set.neu.u32", r, 0, _HALF),)
                product = ptx.multiply_add(dz[i], ptx.multiply_add(r, share, offsets[i], _HALF), product, _HALF)
            dzs += (ptx.to_fp8(dz, "e5m2"),)
            tiles.store_quad(results.dz, tile, dzs[q], q)
            low, high = ptx.widen(product, _HALF)
            rows, products = rows + (dz,), products + (low + high,)
        tiles.store_row_sums(results.products, products, tile, band)
        sums = tiles.add_to_sums(sums, ptx.widen_quad(_add(_add(rows[0], rows[1]), _add(rows[2], rows[3])), _HALF))
    tiles.store_transposed(results.dz_shuffled, tile, dzs)
    tiles.store_column_sums(results.sums, sums, tile)


@gluon.jit
def _add(a: ptx.Quad, b: ptx.Quad) -> ptx.Quad:
    total: gl.tuple = ()
    for i in gl.static_range(4):
        total += (ptx.pairwise("add", a[i], b[i], _HALF),)
    return total


def differentiate(
    dy: Tensor, w_down: Tensor, activation: Activation, h: Tensor, packed: Tiles | None, dz: Tensor
) -> HiddenGradient:
    (down, across), squared, scales = tile_grid(*h.shape), activation.squared, activation.scales
    parts = scales.new_empty(down, h.size(1)), scales.new_empty(across, len(h))
    results = HiddenGradient(dz, _transposed(h, E5M2), _transposed(h, E4M3), *parts)
    cache, constants = None if packed is None else warp.cache_of(packed), map(gl.constexpr, (squared, span(squared)))
    epilogue = Epilogue(_differentiate, _Backward(h, cache, activation.up.bias, results, *constants), _prefetch)  # type: ignore[arg-type]
    units = torch.full_like(scales, gradient_unit(squared))
    matmul(dy, w_down, epilogue, b_by_rows=True, row_scales=units, dtype=torch.float16)
    return results


def through_norm(
    dz: Tensor, weight: Tensor, scales: Tensor, x: Tensor, along: Tensor, d_stream: Tensor
) -> tuple[Tensor, Tensor]:
    return lean.through_norm(dz, weight, x, along, d_stream, scales)


# ---------------------------------------------------------------------------------------------------------- the head


class _Sum(NamedTuple):
    total: Tensor


@gluon.jit
def _accumulate(tile: Tile, operands: _Sum) -> None:
    for q in gl.static_range(16):
        tiles.add_quad(operands.total, tile, ptx.widen_quad(tiles.staged_quad(tile, q), gl.bfloat16), q)


def left_factor(up: Up, scales: Tensor, targets: Tensor, cap: Cap) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    left, hits = up.x.new_empty(len(up.x), len(up.weight), dtype=E5M2), torch.empty_like(scales)
    outputs = head.Outputs(left, _transposed(left, E5M2), hits)
    return hits, head.multiply(up, cap, outputs, targets, scales), left, outputs.transposed  # type: ignore[return-value]


def add_product(total: Tensor, a: Tensor, b: Scaled) -> None:
    scales, epilogue = b.scale.expand(len(a)).contiguous(), Epilogue(_accumulate, _Sum(total))
    matmul(a, b.data, epilogue, b_by_rows=True, row_scales=scales, dtype=torch.bfloat16, in_parts=True)


@triton.jit
def targets_kernel(
    x: tl.tensor,
    dx: tl.tensor,
    weight: Scaled,
    terms: tl.tensor,
    targets: Targets,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    target, left = tl.load(targets.columns + token), tl.load(targets.left + token)
    at, inside, factor = token * WIDTH + column, column < WIDTH, left * tl.load(targets.right + token)
    inputs = tl.where(column == WIDTH, 1.0, load_wide(x + at, inside))
    tl.store(terms + token * INPUTS + column, inputs * factor, mask=column < INPUTS)
    tl.debug_barrier()  # another thread may store what this one loaded
    row = load_wide(weight.data + target * WIDTH + column, inside) * tl.load(weight.scale)
    tl.store(x + at, load_wide(dx + at, inside) + row * left, mask=inside)


def add_targets(x: Tensor, dx: Tensor, weight: Scaled, total: Tensor, targets: Targets) -> None:
    inputs = total.size(1)
    terms = x.new_empty(len(x), inputs)
    targets_kernel[(len(x),)](x, dx, weight, terms, targets, x.size(1), inputs, triton.next_power_of_2(inputs))
    add_to_rows(total, Order.of(targets.columns), terms)
