"""A persistent matmul whose epilogue has warps of its own, and so runs during the next block's multiplication.

Each processor works on blocks of 128 x 256. One warp loads operands into a ring. Two warp groups multiply, 64 rows
each, and leave their halves in shared memory as four dense tiles. Four epilogue warps then take a tile each, using the
8 KiB that it lies in as their stage. The epilogue is the caller's:

    EPILOGUE(stage, place, operands, COLUMNS, OPTIONS)    handles one tile
    PREPARE(upper_place, lower_place, operands)           runs while the block is still being multiplied

Both are per-thread code, as in `warp`, and must hold no operation of Triton's that synchronises warps.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...format import Tiles
from ..common import MISS, MISSED, processors
from . import ptx, warp

# A slot of the ring is 64 deep and takes 48 KiB. Three of them and the two halves fill shared memory.
_DEPTH = gl.constexpr(64)
_SLOTS = gl.constexpr(3)


class Epilogue(NamedTuple):
    function: Any
    operands: tuple[Any, ...]
    options: tuple[float, ...] = ()
    prepare: Any = None


@gluon.jit
def _block_count(work: gl.tuple, COLUMNS: gl.constexpr) -> gl.tensor:
    rows, only_missed = work
    blocks = (rows + 127) // 128 * ((COLUMNS + 255) // 256)
    if len(only_missed) != 0:
        blocks = gl.where(gl.load(only_missed[1] + MISSED) == 0, 0, blocks)
    return blocks


@gluon.jit
def _find(block: gl.tensor, work: gl.tuple, COLUMNS: gl.constexpr, BAND: gl.constexpr) -> gl.tuple:
    """A block's first row and column, and whether it is to be computed.

    Blocks run down bands of rows, so that those in flight share their operands in L2.
    """
    rows, only_missed = work
    ACROSS: gl.constexpr = (COLUMNS + 255) // 256
    first, within = block // (BAND * ACROSS) * BAND, block % (BAND * ACROSS)
    height = gl.minimum((rows + 127) // 128 - first, BAND)
    top, left = (first + within % height) * 128, within // height * 256
    wanted = gl.to_tensor(len(only_missed) == 0)
    if len(only_missed) != 0:
        for i in gl.static_range(8):
            tile_row, tile_column = _clamp_tile(top // 64 + i // 4, left // 64 + i % 4, rows, COLUMNS)
            wanted |= gl.load(only_missed[0] + tile_row.to(gl.int64) * (COLUMNS // 64) + tile_column) == MISS
    return top, left, wanted


@gluon.jit
def _clamp_tile(tile_row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    return gl.minimum(tile_row, (rows - 1) // 64), gl.minimum(tile_column, COLUMNS // 64 - 1)


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    wraps = slot == _SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _load(
    work: gl.tuple,
    ring: gl.tuple,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    COLUMNS: gl.constexpr,
    BAND: gl.constexpr,
    WIDTH: gl.constexpr,
    B_BY_ROWS: gl.constexpr,
) -> None:
    a_slots, b_slots, loaded, consumed = ring
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)  # waiting for phase 1 of a new barrier passes at once
    for block in range(gl.program_id(0), _block_count(work, COLUMNS), gl.num_programs(0)):
        top, left, wanted = _find(block, work, COLUMNS, BAND)
        if wanted:
            for k in range(0, WIDTH, _DEPTH):
                mbarrier.wait(consumed.index(slot), phase)
                arrival = loaded.index(slot)
                mbarrier.expect(arrival, 2 * a.block_type.nbytes + b.block_type.nbytes)
                tma.async_copy_global_to_shared(b, [left, k] if B_BY_ROWS else [k, left], arrival, b_slots.index(slot))
                tma.async_copy_global_to_shared(a, [top, k], arrival, a_slots.index(2 * slot))
                tma.async_copy_global_to_shared(a, [top + 64, k], arrival, a_slots.index(2 * slot + 1))
                slot, phase = _advance(slot, phase)


@gluon.jit
def _multiply(
    work: gl.tuple,
    ring: gl.tuple,
    handoff: gl.tuple,
    bias: gl.tuple,
    HALF: gl.constexpr,
    COLUMNS: gl.constexpr,
    BAND: gl.constexpr,
    WIDTH: gl.constexpr,
    B_BY_ROWS: gl.constexpr,
) -> None:
    a_slots, b_slots, loaded, consumed = ring
    halves, filled, emptied = handoff
    # Instructions of 256 columns need more registers than a kernel of 16 warps may declare.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16])
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(1)
    product = gl.zeros((64, 256), gl.float32, LAYOUT)
    for block in range(gl.program_id(0), _block_count(work, COLUMNS), gl.num_programs(0)):
        _, left, wanted = _find(block, work, COLUMNS, BAND)
        if wanted:
            if len(bias) != 0:
                column = left + gl.arange(0, 256, layout=gl.SliceLayout(0, LAYOUT))
                offsets = gl.load(bias[0] + column, mask=None if COLUMNS % 256 == 0 else column < COLUMNS)
            for k in range(0, WIDTH, _DEPTH):
                mbarrier.wait(loaded.index(slot), phase)
                b = b_slots.index(slot).permute((1, 0)) if B_BY_ROWS else b_slots.index(slot)
                pending = hopper.warpgroup_mma(a_slots.index(2 * slot + HALF), b, product, use_acc=k > 0, is_async=True)
                # Waiting at once frees the slot a step sooner, and the other group keeps the tensor cores busy.
                product = hopper.warpgroup_mma_wait(0, (pending,))
                gl.thread_barrier()  # one thread arrives for all four warps
                mbarrier.arrive(consumed.index(slot))
                slot, phase = _advance(slot, phase)

            if len(bias) != 0:
                product += offsets.to(gl.float32)[None, :]
            mbarrier.wait(emptied.index(HALF), turn)
            halves.index(HALF).store(product.to(halves.dtype))
            gl.thread_barrier()
            mbarrier.arrive(filled.index(HALF))
            turn ^= 1


@gluon.jit
def _finish(
    work: gl.tuple,
    handoff: gl.tuple,
    operands: gl.tuple,
    HALVES_AT: gl.constexpr,
    COLUMNS: gl.constexpr,
    BAND: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREPARE: gl.constexpr,
    OPTIONS: gl.constexpr,
) -> None:
    rows, filled, emptied = work[0], handoff[1], handoff[2]
    stages = ptx.compiler_shared_memory() + HALVES_AT + ptx.warp() * warp.STAGE_BYTES
    turn = gl.to_tensor(0)
    for block in range(gl.program_id(0), _block_count(work, COLUMNS), gl.num_programs(0)):
        top, left, wanted = _find(block, work, COLUMNS, BAND)
        if wanted:
            tile_column = left // 64 + ptx.warp()
            if PREPARE is not None:
                upper_row, some_column = _clamp_tile(top // 64, tile_column, rows, COLUMNS)
                lower_row = _clamp_tile(top // 64 + 1, tile_column, rows, COLUMNS)[0]
                upper = warp.locate(upper_row, some_column, rows, COLUMNS)
                PREPARE(upper, warp.locate(lower_row, some_column, rows, COLUMNS), operands)
            for half in range(2):
                mbarrier.wait(filled.index(half), turn)
                if (top + 64 * half < rows) & (tile_column < COLUMNS // 64):
                    place = warp.locate(top // 64 + half, tile_column, rows, COLUMNS)
                    EPILOGUE(stages + half * 4 * warp.STAGE_BYTES, place, operands, COLUMNS, OPTIONS)
                ptx.sync_warp()
                gl.thread_barrier()
                mbarrier.arrive(emptied.index(half))
            turn ^= 1


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["rows", "capacity"])
def matmul_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    bias: gl.tuple,
    operands: gl.tuple,
    only_missed: gl.tuple,
    capacity: gl.int64,
    rows: gl.int32,
    COLUMNS: gl.constexpr,
    WIDTH: gl.constexpr,
    B_BY_ROWS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREPARE: gl.constexpr,
    OPTIONS: gl.constexpr,
    BAND: gl.constexpr,
) -> None:
    # The compiler places buffers from the largest down, so the halves follow the slots of b.
    b_slots = gl.allocate_shared_memory(b.dtype, [_SLOTS] + b.block_type.shape, b.layout)
    halves = gl.allocate_shared_memory(a.dtype, [2, 64, 256], gl.NVMMASharedLayout(128, 16))
    a_slots = gl.allocate_shared_memory(a.dtype, [2 * _SLOTS] + a.block_type.shape, a.layout)
    HALVES_AT: gl.constexpr = _SLOTS * b.block_type.nbytes
    ring = a_slots, b_slots, _barriers(_SLOTS, 1), _barriers(_SLOTS, 2)
    handoff = halves, _barriers(2, 1), _barriers(2, 1)
    hopper.fence_async_shared()
    work = rows, only_missed
    # The epilogue gets the registers that are left. A bias takes 32, since it is loaded before the multiplication.
    REGISTERS: gl.constexpr = 184 if len(bias) != 0 else 160
    gl.warp_specialize(
        [
            (_finish, (work, handoff, operands + (capacity,), HALVES_AT, COLUMNS, BAND, EPILOGUE, PREPARE, OPTIONS)),
            (_multiply, (work, ring, handoff, bias, gl.constexpr(0), COLUMNS, BAND, WIDTH, B_BY_ROWS)),
            (_multiply, (work, ring, handoff, bias, gl.constexpr(1), COLUMNS, BAND, WIDTH, B_BY_ROWS)),
            (_load, (work, ring, a, b, COLUMNS, BAND, WIDTH, B_BY_ROWS)),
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
    bias: Tensor | None = None,
    capacity: int = 0,
    only_missed: Tiles | None = None,
) -> None:
    """Hands the tiles of a @ b + bias to the epilogue, or with `b_by_rows` those of a @ b.T + bias.

    `capacity` is appended to the epilogue's operands. `only_missed` skips the blocks in which no tile missed.
    """
    (rows, width), columns = a.shape, b.shape[0 if b_by_rows else 1]
    blocks = -(-rows // 128) * -(-columns // 256)
    depth = _DEPTH.value
    # A small b stays in L2 by itself. A large one is read once for each band, whose 8 MiB of a stay there instead.
    band = 2 if b.nbytes <= 16 << 20 else max(8, (8 << 20) // (128 * width * a.itemsize))
    matmul_kernel[(min(blocks, processors(a.device)),)](
        _describe(a, (64, depth)),
        _describe(b, (256, depth) if b_by_rows else (depth, 256)),
        () if bias is None else (bias,),
        epilogue.operands,
        () if only_missed is None else (only_missed.prefix, only_missed.store.counters),
        capacity,
        rows,
        COLUMNS=columns,
        WIDTH=width,
        B_BY_ROWS=b_by_rows,
        EPILOGUE=epilogue.function,
        PREPARE=epilogue.prepare,
        OPTIONS=epilogue.options,
        BAND=band,
        num_warps=4,
        maxnreg=128,
    )


def _describe(matrix: Tensor, block: tuple[int, int]) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], list(block), _layout(block))


@functools.cache
def _layout(block: tuple[int, int]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), gl.bfloat16)
