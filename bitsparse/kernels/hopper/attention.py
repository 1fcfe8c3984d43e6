"""Causal attention's backward, with the backward of the rotary and of the heads' norms as its epilogue.

It has the two passes of `portable.attention`, so every sum has a fixed order. A job is 128 positions of one head: of
queries in the first pass, and of keys in the second. Two warp groups own 64 of them each. One warp loads the other
positions into a ring, 64 at a step, from the diagonal outwards.

The groups share that ring and nothing else. So one has the tensor cores while the other takes its exponentials, or
turns its gradient back into the layer's.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...reference.attention import Attended, Parts
from ...reference.rotary import Part
from ..common import processors
from ..matmul import pipeline
from ..matmul.pipeline import Queue, advance, announced, barrier, new_barriers, start_load
from ..portable import rotary
from ..portable.attention import describable
from ..portable.head import LOG2_E

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))


class _Result(NamedTuple):
    """A gradient is stored in `grad`, or else goes on along `way`."""

    grad: Tensor | None
    strides: tuple[int, ...]
    way: rotary.Way | None


class _Pass(NamedTuple):
    own: tuple[TensorDescriptor, ...]  # q, the gradient of the output and the output, or else k and v
    others: tuple[TensorDescriptor, ...]  # k and v, or else q and the gradient of the output
    results: tuple[_Result, ...]  # for the gradient of q, or else for those of k and v
    log_totals: Tensor
    # [rows, heads of q, 2, padded positions]: each total's logarithm to base 2, and ⟨grad, out⟩. The first pass writes
    # this tensor, and the second reads it through a descriptor.
    notes: Tensor | TensorDescriptor
    scale: float


class _Sizes(NamedTuple):
    rows: gl.tensor
    positions: gl.tensor
    blocks: gl.tensor  # of 128 positions
    HEADS: gl.constexpr  # that have jobs
    GROUP: gl.constexpr  # heads of q for each of k
    WIDTH: gl.constexpr
    OF_KEYS: gl.constexpr


class _Place(NamedTuple):
    row: gl.tensor
    head: gl.tensor
    first: gl.tensor  # position


class _Tokens(NamedTuple):
    """A group's own, as the functions of `rotary` take them."""

    position: gl.tensor
    token: gl.tensor
    tokens: gl.tensor  # in all
    channel: gl.tensor  # of half a head
    inside: gl.tensor


class _Ring(NamedTuple):
    others: gl.shared_memory_descriptor  # two for each slot
    notes: gl.shared_memory_descriptor  # the same
    loaded: gl.shared_memory_descriptor
    consumed: gl.shared_memory_descriptor


class _Own(NamedTuple):
    blocks: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor


@gluon.jit
def _place_of(job: gl.tensor, sizes: _Sizes, HALF: gl.constexpr = 0) -> _Place:
    """A head's jobs follow each other, so that they share its tensors in L2. The longest comes first."""
    sequence = job // sizes.blocks
    block = job % sizes.blocks if sizes.OF_KEYS else sizes.blocks - 1 - job % sizes.blocks
    return _Place(sequence // sizes.HEADS, sequence % sizes.HEADS, block * 128 + HALF * 64)


@gluon.jit
def _steps_after(place: _Place, sizes: _Sizes) -> gl.tensor:
    """How many steps follow the one on the diagonal."""
    return 2 * sizes.blocks - 1 - place.first // 64 if sizes.OF_KEYS else place.first // 64


@gluon.jit
def _matrix(blocks: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return blocks.index(index).reshape([64, blocks.shape[4]])


@gluon.jit
def _load(work: _Pass, sizes: _Sizes, queue: Queue, ring: _Ring, counter: gl.tensor) -> None:
    jobs = sizes.rows * sizes.HEADS * sizes.blocks
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)  # phase 1 of a new barrier passes at once
    job = pipeline.claim(counter)
    while job < jobs:
        pipeline.announce(queue, turn, job)
        place = _place_of(job, sizes, 0 if sizes.OF_KEYS else 1)  # of the group with more steps
        for member in range(sizes.GROUP if sizes.OF_KEYS else 1):
            head = place.head * sizes.GROUP + member if sizes.OF_KEYS else place.head // sizes.GROUP
            for step in range(_steps_after(place, sizes) + 1):
                start = place.first + step * (64 if sizes.OF_KEYS else -64)
                arrival = ring.loaded.index(slot)
                mbarrier.wait(ring.consumed.index(slot), phase)
                mbarrier.expect(arrival, 2 * work.others[0].block_type.nbytes + (2 * 64 * 4 if sizes.OF_KEYS else 0))
                for i in gl.static_range(2):
                    start_load(work.others[i], [place.row, head, start, 0], arrival, ring.others.index(2 * slot + i))
                    if sizes.OF_KEYS:
                        line = (place.row * sizes.HEADS * sizes.GROUP + head) * 2 + i
                        start_load(
                            work.notes, [line * sizes.blocks * 128 + start], arrival, ring.notes.index(2 * slot + i)
                        )
                slot, phase = advance(slot, phase, ring.loaded.shape[0])
        turn += 1
        job = pipeline.claim(counter)
    pipeline.close(queue, turn, counter, job, jobs)


@gluon.jit
def _fetch_own(work: _Pass, sizes: _Sizes, own: _Own, job: gl.tensor, HALF: gl.constexpr) -> None:
    hopper.fence_async_shared()
    barrier()  # All four warps are done with the blocks of the last job.
    if job >= 0:
        place = _place_of(job, sizes, HALF)
        mbarrier.expect(own.loaded, len(work.own) * work.own[0].block_type.nbytes)
        for i in gl.static_range(len(work.own)):
            start_load(work.own[i], [place.row, place.head, place.first, 0], own.loaded, own.blocks.index(i))


@gluon.jit
def _release(ring: _Ring, slot: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.consumed.index(slot))
    return advance(slot, phase, ring.loaded.shape[0])


@gluon.jit
def _skip(ring: _Ring, slot: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The other group's diagonal lies wholly on the wrong side of this one's."""
    mbarrier.wait(ring.loaded.index(slot), phase)
    return _release(ring, slot, phase)


@gluon.jit
def _widen(block: gl.tensor) -> gl.tensor:
    """From bf16, in two instructions for a pair where the compiler's cast takes three."""
    CODE: gl.constexpr = "{.reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000;}"
    return gl.inline_asm_elementwise(CODE, "=r,=r,r", [block], gl.float32, is_pure=True, pack=2)


@gluon.jit
def _as_operand(scores: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(scores.to(gl.bfloat16), gl.DotOperandLayout(0, like.type.layout, 2), assert_trivial=True)


@gluon.jit
def _step(
    work: _Pass,
    sizes: _Sizes,
    ring: _Ring,
    slot: gl.tensor,
    phase: gl.tensor,
    own: gl.tuple,  # two operands, and in the first pass their notes
    sums: gl.tuple,
    ON_DIAGONAL: gl.constexpr,
) -> gl.tuple:
    """Rows of the scores are the group's own positions, and columns are the slot's."""
    mbarrier.wait(ring.loaded.index(slot), phase)
    first = _matrix(ring.others, 2 * slot)
    second = _matrix(ring.others, 2 * slot + 1)
    unset = gl.zeros((64, 64), gl.float32, _SCORES)
    scores = hopper.warpgroup_mma(own[0], first.permute((1, 0)), unset, use_acc=False, is_async=True)
    d_shares = hopper.warpgroup_mma(own[1], second.permute((1, 0)), unset, use_acc=False, is_async=True)
    log_total = ring.notes.index(2 * slot).load(gl.SliceLayout(0, _SCORES))[None, :] if sizes.OF_KEYS else own[2]
    shares = gl.exp2(hopper.warpgroup_mma_wait(1, (scores,)) * (work.scale * LOG2_E) - log_total)
    if ON_DIAGONAL:
        row = gl.arange(0, 64, layout=gl.SliceLayout(1, _SCORES))[:, None]
        column = gl.arange(0, 64, layout=gl.SliceLayout(0, _SCORES))[None, :]
        shares = gl.where(row <= column if sizes.OF_KEYS else row >= column, shares, 0.0)
    delta = ring.notes.index(2 * slot + 1).load(gl.SliceLayout(0, _SCORES))[None, :] if sizes.OF_KEYS else own[3]
    d_scores = _as_operand(shares * (hopper.warpgroup_mma_wait(0, (d_shares,)) - delta), sums[0])
    if sizes.OF_KEYS:
        shares = _as_operand(shares, sums[1])
        dk = hopper.warpgroup_mma(d_scores, first, sums[0], is_async=True)
        dv = hopper.warpgroup_mma(shares, second, sums[1], is_async=True)
        sums = hopper.warpgroup_mma_wait(0, (dk, dv, d_scores, shares))[:2]
    else:
        dq = hopper.warpgroup_mma(d_scores, first, sums[0], is_async=True)
        sums = hopper.warpgroup_mma_wait(0, (dq, d_scores))[:1]
    return sums


@gluon.jit
def _start_queries(work: _Pass, sizes: _Sizes, own: _Own, place: _Place) -> gl.tuple:
    """Takes q and the output's gradient into registers, and writes the notes."""
    ROWS: gl.constexpr = gl.SliceLayout(1, _SCORES)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _SCORES, 2)
    sequence = (place.row * sizes.HEADS + place.head).to(gl.int64)
    position = place.first + gl.arange(0, 64, layout=ROWS)
    at = work.log_totals + sequence * sizes.positions + position
    log_total = gl.load(at, mask=position < sizes.positions, other=0.0) * LOG2_E
    q = _matrix(own.blocks, 0).load(OPERAND)
    grad = _matrix(own.blocks, 1).load(OPERAND)
    out = _matrix(own.blocks, 2).load(OPERAND)
    delta = gl.convert_layout(gl.sum(_widen(grad) * _widen(out), 1), ROWS)
    padded = sizes.blocks * 128
    gl.store(work.notes + 2 * sequence * padded + position, log_total)
    gl.store(work.notes + (2 * sequence + 1) * padded + position, delta)
    return q, grad, log_total[:, None], delta[:, None]


@gluon.jit
def _exchange(block: gl.shared_memory_descriptor, grad: gl.tensor, PAIRS: gl.constexpr) -> gl.tuple:
    """The block and its gradient, which changes its layout by passing through the block's memory."""
    y = block.load(PAIRS)
    barrier()
    block.store(grad.to(block.dtype))
    barrier()
    return y, block.load(PAIRS)


@gluon.jit
def _halves(block: gl.tensor) -> gl.tuple:
    LAYOUT: gl.constexpr = block.type.layout
    low, high = gl.split(gl.permute(gl.reshape(_widen(block), (64, 2, block.shape[1] // 2)), (0, 2, 1)))
    return gl.convert_layout(low, LAYOUT, assert_trivial=True), gl.convert_layout(high, LAYOUT, assert_trivial=True)


@gluon.jit
def _tokens_of(place: _Place, sizes: _Sizes, PAIRS: gl.constexpr) -> _Tokens:
    position = place.first + gl.arange(0, 64, layout=gl.SliceLayout(1, PAIRS))
    token = place.row.to(gl.int64) * sizes.positions + position
    channel = gl.arange(0, sizes.WIDTH // 2, layout=gl.SliceLayout(0, PAIRS))[None, :]
    return _Tokens(position, token, sizes.rows.to(gl.int64) * sizes.positions, channel, position < sizes.positions)


@gluon.jit
def _load_operands(result: _Result, place: _Place, at: _Tokens) -> gl.tuple:
    """What `_finish` needs from global memory. It arrives while the group does other work."""
    operands = (0, 0)
    if result.grad is None:
        operands = rotary.load_turns_and_bias(result.way, place.head, at.position, at.channel, at.inside)
        operands += rotary.load_scales(result.way, place.head, at.token, at.tokens, at.inside)
    return operands


@gluon.jit
def _store_column_sums(way: rotary.Way, low: gl.tensor, high: gl.tensor, place: _Place, sizes: _Sizes) -> None:
    """A thread adds up its own rows, and then one column of what all threads have. That takes no shuffle."""
    SUMS: gl.constexpr = 4 * low.type.layout.threads_per_warp[0]
    COLUMNS: gl.constexpr = gl.BlockedLayout([SUMS, 1], [1, 32], [1, 4], [1, 0])
    both = gl.reshape(gl.permute(gl.join(low, high), (0, 2, 1)), (64 // SUMS, SUMS, sizes.WIDTH))
    sums = gl.sum(gl.convert_layout(gl.sum(both, 0), COLUMNS), 0)
    part = place.row.to(gl.int64) * ((sizes.positions + 63) // 64) + place.first // 64
    column = place.head * sizes.WIDTH + gl.arange(0, sizes.WIDTH, layout=gl.SliceLayout(0, COLUMNS))
    gl.store(way.d_bias + part * way.OUTPUTS + column, sums, mask=place.first < sizes.positions)


@gluon.jit
def _finish(
    result: _Result, exchanged: gl.tuple, operands: gl.tuple, place: _Place, at: _Tokens, sizes: _Sizes
) -> None:
    """Stores the gradient of y, or takes it on along its way."""
    y, grad = exchanged
    if result.grad is not None:
        start = place.row.to(gl.int64) * result.strides[0] + place.head.to(gl.int64) * result.strides[1]
        out = result.grad + start + at.position.to(gl.int64)[:, None] * result.strides[2] + at.channel
        low, high = _halves(grad)
        gl.store(out, low, mask=at.inside[:, None])
        gl.store(out + sizes.WIDTH // 2, high, mask=at.inside[:, None])
    else:
        turns, bias, row_scale, head_scale = operands
        found = rotary.turn_back(result.way, _halves(grad), _halves(y), turns, bias, head_scale)
        scale = head_scale * result.way.FACTOR
        rotary.store_gradient(
            result.way, found, scale * row_scale, place.head, at.token, at.tokens, at.channel, at.inside
        )
        if result.way.bias is not None:
            _store_column_sums(result.way, found[0] * scale[:, None], found[1] * scale[:, None], place, sizes)


@gluon.jit
def _differentiate(work: _Pass, sizes: _Sizes, queue: Queue, ring: _Ring, own: _Own, HALF: gl.constexpr) -> None:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, sizes.WIDTH, 16])
    # A thread has eight channels in each half of a head, and so both partners of their pairs.
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 8], [512 // sizes.WIDTH, sizes.WIDTH // 16], [4, 1], [1, 0])
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    job = announced(queue, turn)
    _fetch_own(work, sizes, own, job, HALF)
    while job >= 0:
        place = _place_of(job, sizes, HALF)
        sums = (gl.zeros((64, sizes.WIDTH), gl.float32, SUMS),) * (2 if sizes.OF_KEYS else 1)
        mbarrier.wait(own.loaded, turn & 1)
        if sizes.OF_KEYS:
            operands = _matrix(own.blocks, 0), _matrix(own.blocks, 1)
        else:
            operands = _start_queries(work, sizes, own, place)
        for _member in range(sizes.GROUP if sizes.OF_KEYS else 1):
            if HALF == (1 if sizes.OF_KEYS else 0):
                slot, phase = _skip(ring, slot, phase)
            sums = _step(work, sizes, ring, slot, phase, operands, sums, True)
            slot, phase = _release(ring, slot, phase)
            for _ in range(_steps_after(place, sizes)):
                sums = _step(work, sizes, ring, slot, phase, operands, sums, False)
                slot, phase = _release(ring, slot, phase)

        at = _tokens_of(place, sizes, PAIRS)
        of_y = _load_operands(work.results[0], place, at)
        y = _exchange(_matrix(own.blocks, 0), sums[0] * work.scale, PAIRS)
        if sizes.OF_KEYS:
            v = _exchange(_matrix(own.blocks, 1), sums[1], PAIRS)
            of_v = _load_operands(work.results[1], place, at)
        turn += 1
        job = announced(queue, turn)
        _fetch_own(work, sizes, own, job, HALF)
        _finish(work.results[0], y, of_y, place, at, sizes)
        if sizes.OF_KEYS:
            _finish(work.results[1], v, of_v, place, at, sizes)


@gluon.jit
def _new_own(work: _Pass) -> _Own:
    like = work.own[0]
    blocks = gl.allocate_shared_memory(like.dtype, [len(work.own)] + like.block_type.shape, like.layout)
    return _Own(blocks, new_barriers(1, 1).index(0))


@gluon.jit
def _run(work: _Pass, sizes: _Sizes, counter: gl.tensor) -> None:
    SLOTS: gl.constexpr = 4 if sizes.OF_KEYS else 3  # what the groups' own blocks leave of shared memory
    like = work.others[0]
    others = gl.allocate_shared_memory(like.dtype, [2 * SLOTS] + like.block_type.shape, like.layout)
    notes = gl.allocate_shared_memory(gl.float32, [2 * SLOTS, 64], gl.NVMMASharedLayout(0, 32, rank=1))
    ring = _Ring(others, notes, new_barriers(SLOTS, 1), new_barriers(SLOTS, 2))
    owns = _new_own(work), _new_own(work)
    queue = pipeline.new_queue()
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (work, sizes, queue, ring, owns[0], gl.constexpr(0))),
            (_differentiate, (work, sizes, queue, ring, owns[1], gl.constexpr(1))),
            (_load, (work, sizes, queue, ring, counter)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit(do_not_specialize=["rows", "positions"])
def attention_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    grad: tma.tensor_descriptor,
    log_totals: gl.tensor,
    notes: gl.tensor,
    results: gl.tuple,
    counter: gl.tensor,
    scale: gl.float32,
    rows: gl.int32,
    positions: gl.int32,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    OF_KEYS: gl.constexpr,
) -> None:
    own = (k, v) if OF_KEYS else (q, grad, out)
    others = (q, grad) if OF_KEYS else (k, v)
    _run(
        _Pass(own, others, results, log_totals, notes, scale),
        _Sizes(rows, positions, (positions + 127) // 128, HEADS, GROUP, q.block_type.shape[3], OF_KEYS),
        counter,
    )


def attend_backward(attended: Attended, scale: float, grad: Tensor, parts: Parts) -> tuple[Tensor | None, ...]:
    described = [_describe(heads) for heads in (*attended[:4], describable(grad))]
    rows, heads, positions, _ = grad.shape
    keys = attended.k.size(1)
    blocks = triton.cdiv(positions, 128)
    log_totals = attended.log_totals.contiguous()
    notes = log_totals.new_empty(rows * heads * 2 * blocks * 128)
    described_notes = TensorDescriptor.from_tensor(notes, [64], gl.NVMMASharedLayout(0, 32, rank=1))
    results = tuple(map(_result_for, attended[:3], parts))
    for of_keys in False, True:
        count = keys if of_keys else heads
        grid = (min(rows * count * blocks, processors(grad.device)),)
        attention_kernel[grid](
            *described,
            log_totals,
            described_notes if of_keys else notes,
            results[1:] if of_keys else results[:1],
            pipeline.counter_for(grad.device),
            scale,
            rows,
            positions,
            HEADS=count,
            GROUP=heads // keys,
            OF_KEYS=of_keys,
            maxnreg=168,
        )
    return tuple(result.grad for result in results)


def _result_for(y: Tensor, part: Part | None) -> _Result:
    if part is not None:
        return _Result(None, (0, 0, 0), rotary.way_of(part))
    grad = torch.empty_like(y)
    return _Result(grad, grad.stride()[:3], None)


def _describe(heads: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(heads, [1, 1, 64, heads.size(3)], gl.NVMMASharedLayout(128, 16, rank=4))
