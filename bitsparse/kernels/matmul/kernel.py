"""The persistent matmul. Its epilogue has warps of its own, and so runs during the next block's multiplication.

Each processor works on blocks of 128 x 256. One warp claims a block, announces it to the others and loads its operands
into a ring. Two warp groups multiply, 64 rows each, and leave their halves in shared memory as four dense tiles. Four
epilogue warps then take a tile each.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..common import TRITON_DTYPE, processors
from . import pipeline, ptx, tiles
from .pipeline import Queue, advance, announced, barrier, new_barriers, start_load

# A slot of the ring is 128 bytes deep and takes 48 KiB. Three of them and the two halves fill shared memory.
_DEPTH_BYTES = 128
_SLOTS = gl.constexpr(3)
_PART_STEPS = gl.constexpr(4)  # of a sum that is made in parts


class Epilogue(NamedTuple):
    function: Any  # (tile, operands)
    operands: tuple[Any, ...]
    prepare: Any = None  # (upper tile, lower tile, operands), run while their block is still being multiplied


class Marked(NamedTuple):
    """Limits a matmul to the blocks that hold a marked tile."""

    marks: Tensor | None  # int32, one for each tile, and -1 where it is marked
    total: Tensor | None  # its first entry is zero if no tile is


_EVERY_BLOCK = Marked(None, None)


class _Shape(NamedTuple):
    COLUMNS: gl.constexpr
    WIDTH: gl.constexpr
    ACROSS: gl.constexpr  # blocks
    BAND: gl.constexpr  # rows of blocks
    B_BY_ROWS: gl.constexpr
    IN_PARTS: gl.constexpr


class _Affine(NamedTuple):
    row_scales: Tensor | None
    bias: Tensor | None


class _Ring(NamedTuple):
    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    consumed: gl.shared_memory_descriptor


class _Halves(NamedTuple):
    products: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def _block_of(claim: gl.tensor, rows: gl.tensor, shape: _Shape) -> gl.tensor:
    """Claims run down bands of rows, so that the blocks in flight share their operands in L2."""
    first, within = claim // (shape.BAND * shape.ACROSS) * shape.BAND, claim % (shape.BAND * shape.ACROSS)
    height = gl.minimum((rows + 127) // 128 - first, shape.BAND)
    return (first + within % height) * shape.ACROSS + within // height


@gluon.jit
def _corner(block: gl.tensor, shape: _Shape) -> tuple[gl.tensor, gl.tensor]:
    return block // shape.ACROSS * 128, block % shape.ACROSS * 256


@gluon.jit
def _clamp(down: gl.tensor, across: gl.tensor, rows: gl.tensor, shape: _Shape) -> tuple[gl.tensor, gl.tensor]:
    return gl.minimum(down, (rows - 1) // 64), gl.minimum(across, shape.COLUMNS // 64 - 1)


@gluon.jit
def _load(
    rows: gl.tensor,
    shape: _Shape,
    queue: Queue,
    ring: _Ring,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    claimed: gl.tensor,
    only: Marked,
) -> None:
    blocks = (rows + 127) // 128 * shape.ACROSS
    if only.marks is not None:
        blocks = gl.where(gl.load(only.total) == 0, 0, blocks)
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)  # phase 1 of a new barrier passes at once
    claim = pipeline.claim(claimed)
    while claim < blocks:
        block = _block_of(claim, rows, shape)
        top, left = _corner(block, shape)
        wanted = gl.to_tensor(only.marks is None)
        if only.marks is not None:
            for i in gl.static_range(8):
                down, across = _clamp(top // 64 + i // 4, left // 64 + i % 4, rows, shape)
                wanted |= gl.load(only.marks + down.to(gl.int64) * (shape.COLUMNS // 64) + across) == -1
        if wanted:
            pipeline.announce(queue, turn, block)
            turn += 1
            for k in range(0, shape.WIDTH, a.block_type.shape[1]):
                mbarrier.wait(ring.consumed.index(slot), phase)
                arrival = ring.loaded.index(slot)
                mbarrier.expect(arrival, 2 * a.block_type.nbytes + b.block_type.nbytes)
                at = (left, k) if shape.B_BY_ROWS else (k, left)
                start_load(b, at, arrival, ring.b.index(slot))
                start_load(a, [top, k], arrival, ring.a.index(2 * slot))
                start_load(a, [top + 64, k], arrival, ring.a.index(2 * slot + 1))
                slot, phase = advance(slot, phase, _SLOTS)
        claim = pipeline.claim(claimed)  # the answer comes while the ring is full
    pipeline.close(queue, turn, claimed, claim, blocks)


@gluon.jit
def _start_step(
    ring: _Ring,
    slot: gl.tensor,
    phase: gl.tensor,
    product: gl.tensor,
    adds: gl.tensor,
    shape: _Shape,
    HALF: gl.constexpr,
) -> gl.tensor:
    mbarrier.wait(ring.loaded.index(slot), phase)
    b = ring.b.index(slot).permute((1, 0)) if shape.B_BY_ROWS else ring.b.index(slot)
    return hopper.warpgroup_mma(ring.a.index(2 * slot + HALF), b, product, use_acc=adds, is_async=True)


@gluon.jit
def _finish_step(ring: _Ring, slot: gl.tensor, pending: gl.tensor) -> gl.tensor:
    # Waiting at once frees the slot a step sooner, and the other group keeps the tensor cores busy.
    product = hopper.warpgroup_mma_wait(0, (pending,))
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.consumed.index(slot))
    return product


@gluon.jit
def _add_part(pairs: gl.tensor, product: gl.tensor) -> gl.tensor:
    """The sums are pairs of bf16 values, since there are no registers for a second fp32 product."""
    low, high = gl.split(gl.reshape(product, (64, 128, 2)))
    return ptx.pairwise("add", pairs, ptx.narrow(low, high, gl.bfloat16), gl.bfloat16)


@gluon.jit
def _multiply(
    rows: gl.tensor, shape: _Shape, queue: Queue, ring: _Ring, halves: _Halves, affine: gl.tuple, HALF: gl.constexpr
) -> None:
    # Instructions of 256 columns need more registers than a kernel of 16 warps may declare.
    DEPTH: gl.constexpr = ring.a.shape[2]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, DEPTH // 4])
    STEPS: gl.constexpr = (shape.WIDTH + DEPTH - 1) // DEPTH
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    product = gl.zeros((64, 256), gl.float32, LAYOUT)
    block = announced(queue, turn)
    while block >= 0:
        top, left = _corner(block, shape)
        if affine.row_scales is not None:
            row = top + 64 * HALF + gl.arange(0, 64, layout=gl.SliceLayout(1, LAYOUT))
            scales = gl.load(affine.row_scales + gl.minimum(row, rows - 1))
        if affine.bias is not None:
            column = left + gl.arange(0, 256, layout=gl.SliceLayout(0, LAYOUT))
            bias = gl.load(affine.bias + column, mask=None if shape.COLUMNS % 256 == 0 else column < shape.COLUMNS)
        if shape.IN_PARTS:
            pairs = gl.zeros_like(gl.split(gl.reshape(product, (64, 128, 2)))[0], dtype=gl.int32)
        for k in range(STEPS - 1):
            adds = k % _PART_STEPS > 0 if shape.IN_PARTS else k > 0
            product = _finish_step(ring, slot, _start_step(ring, slot, phase, product, adds, shape, HALF))
            slot, phase = advance(slot, phase, _SLOTS)
            if shape.IN_PARTS and k % _PART_STEPS == _PART_STEPS - 1:
                pairs = _add_part(pairs, product)
        ADDS: gl.constexpr = (STEPS - 1) % _PART_STEPS > 0 if shape.IN_PARTS else STEPS > 1
        pending = _start_step(ring, slot, phase, product, ADDS, shape, HALF)
        block = announced(queue, turn + 1)  # while the tensor cores work
        product = _finish_step(ring, slot, pending)
        slot, phase = advance(slot, phase, _SLOTS)

        if shape.IN_PARTS:
            product += gl.convert_layout(gl.reshape(gl.join(*ptx.widen(pairs, gl.bfloat16)), (64, 256)), LAYOUT, True)
        if affine.row_scales is not None:
            product *= scales[:, None]
        if affine.bias is not None:
            product += bias.to(gl.float32)[None, :]
        mbarrier.wait(halves.emptied.index(HALF), ~turn & 1)
        halves.products.index(HALF).store(product.to(halves.products.dtype))
        barrier()
        mbarrier.arrive(halves.filled.index(HALF))
        turn += 1


@gluon.jit
def _run_epilogue(
    rows: gl.tensor,
    shape: _Shape,
    queue: Queue,
    halves: _Halves,
    operands: gl.tuple,
    HALVES_AT: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREPARE: gl.constexpr,
) -> None:
    stages = ptx.shared_address(halves.products, HALVES_AT) + ptx.warp() * tiles.STAGE_BYTES
    columns, turn = shape.COLUMNS, gl.to_tensor(0)
    block = announced(queue, turn)
    while block >= 0:
        top, left = _corner(block, shape)
        across = left // 64 + ptx.warp()
        if PREPARE is not None:
            lower, within = _clamp(top // 64 + 1, across, rows, shape)
            upper = tiles.locate(top // 64, within, rows, columns, stages)
            PREPARE(upper, tiles.locate(lower, within, rows, columns, stages), operands)
        for half in range(2):
            mbarrier.wait(halves.filled.index(half), turn & 1)
            if (top + 64 * half < rows) & (across < columns // 64):
                stage = stages + half * 4 * tiles.STAGE_BYTES
                EPILOGUE(tiles.locate(top // 64 + half, across, rows, columns, stage), operands)
            ptx.sync_warp()
            barrier()
            mbarrier.arrive(halves.emptied.index(half))
        turn += 1
        block = announced(queue, turn)


@gluon.jit(do_not_specialize=["rows"])
def matmul_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    affine: gl.tuple,
    operands: gl.tuple,
    only: Marked,
    claimed: gl.tensor,
    rows: gl.int32,
    shape: _Shape,
    DTYPE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREPARE: gl.constexpr,
) -> None:
    # The compiler places buffers from the largest down, so the halves follow the slots of b.
    b_slots = gl.allocate_shared_memory(b.dtype, [_SLOTS] + b.block_type.shape, b.layout)
    products = gl.allocate_shared_memory(DTYPE, [2, 64, 256], gl.NVMMASharedLayout(128, 16))
    a_slots = gl.allocate_shared_memory(a.dtype, [2 * _SLOTS] + a.block_type.shape, a.layout)
    HALVES_AT: gl.constexpr = _SLOTS * b.block_type.nbytes
    ring = _Ring(a_slots, b_slots, new_barriers(_SLOTS, 1), new_barriers(_SLOTS, 2))
    halves = _Halves(products, new_barriers(2, 1), new_barriers(2, 1))
    queue = pipeline.new_queue()
    hopper.fence_async_shared()
    # The epilogue gets the registers that are left. A bias takes 32, since it is loaded before the multiplication.
    REGISTERS: gl.constexpr = 216 if shape.IN_PARTS else 160 if affine.bias is None else 184
    gl.warp_specialize(
        [
            (_run_epilogue, (rows, shape, queue, halves, operands, HALVES_AT, EPILOGUE, PREPARE)),
            (_multiply, (rows, shape, queue, ring, halves, affine, gl.constexpr(0))),
            (_multiply, (rows, shape, queue, ring, halves, affine, gl.constexpr(1))),
            (_load, (rows, shape, queue, ring, a, b, claimed, only)),
        ],
        worker_num_warps=[4, 4, 1],
        worker_num_regs=[REGISTERS, REGISTERS, 24],
    )


def matmul(
    a: Tensor,
    b: Tensor,
    epilogue: Epilogue,
    *,
    b_by_rows: bool,
    row_scales: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    only: Marked = _EVERY_BLOCK,
    in_parts: bool = False,
) -> None:
    """Hands the epilogue the tiles of row_scales * (a @ b) + bias, with b.T for b if `b_by_rows`.

    Their type is `dtype`, or that of a, and has 16 bits. FP8 matrices so need a `dtype`, and also `b_by_rows`.
    Both matrices are contiguous, and their rows start on 16 bytes. The product's columns are a multiple of 64.

    Tensor cores drop whatever part of an FP8 term lies 14 bits below its sum, so 8,192 terms of one sign come out a
    tenth too small. `in_parts` adds up short sums in bf16 instead. That leaves few registers for anything else.
    """
    (rows, width), columns = a.shape, b.shape[0 if b_by_rows else 1]
    across, depth = -(-columns // 256), _DEPTH_BYTES // a.itemsize
    # A small b stays in L2 by itself. A large one is read once for each band, whose 8 MiB of a stay there instead.
    band = 2 if b.nbytes <= 16 << 20 else max(8, (8 << 20) // (128 * width * a.itemsize))
    matmul_kernel[(min(-(-rows // 128) * across, processors(a.device)),)](
        _describe(a, (64, depth)),
        _describe(b, (256, depth) if b_by_rows else (depth, 256)),
        _Affine(row_scales, bias),
        epilogue.operands,
        only,
        pipeline.counter_for(a.device),
        rows,
        _shape(columns, width, across, band, b_by_rows, in_parts),
        DTYPE=TRITON_DTYPE[dtype or a.dtype],
        EPILOGUE=epilogue.function,
        PREPARE=epilogue.prepare,
        num_warps=4,
        maxnreg=128,
    )


@functools.cache
def _shape(*constants: int) -> _Shape:
    return _Shape._make(map(gl.constexpr, constants))


def _describe(matrix: Tensor, block: tuple[int, int]) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], list(block), _layout(matrix.itemsize))


@functools.cache
def _layout(itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(_DEPTH_BYTES, 8 * itemsize)
