"""The two passes. Both are one kernel, in which rows of the scores are a group's own positions."""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ....reference.attention import Attended, Parts
from ...common import processors
from ...matmul import pipeline
from ...matmul.pipeline import Queue, advance, announced, barrier, new_barriers, start_load
from ...portable.attention import describable
from ...portable.head import LOG2_E
from .epilogue import Result, exchange, finish, load_operands, result_for, tokens_of, widen
from .jobs import Place, Sizes, place_of, steps_after

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))


class _Pass(NamedTuple):
    own: tuple[TensorDescriptor, ...]  # q, the gradient of the output and the output, or else k and v
    others: tuple[TensorDescriptor, ...]  # k and v, or else q and the gradient of the output
    results: tuple[Result, ...]  # for the gradient of q, or else for those of k and v
    log_totals: Tensor
    # [rows, heads of q, 2, padded positions]: each total's logarithm to base 2, and ⟨grad, out⟩. The first pass writes
    # this tensor, and the second reads it through a descriptor.
    notes: Tensor | TensorDescriptor
    scale: float


class _Ring(NamedTuple):
    others: gl.shared_memory_descriptor  # two for each slot
    notes: gl.shared_memory_descriptor  # the same
    loaded: gl.shared_memory_descriptor
    consumed: gl.shared_memory_descriptor


class _Own(NamedTuple):
    blocks: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor


@gluon.jit
def _matrix(blocks: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return blocks.index(index).reshape([64, blocks.shape[4]])


@gluon.jit
def _load(work: _Pass, sizes: Sizes, queue: Queue, ring: _Ring, counter: gl.tensor) -> None:
    jobs = sizes.rows * sizes.HEADS * sizes.blocks
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)  # phase 1 of a new barrier passes at once
    job = pipeline.claim(counter)
    while job < jobs:
        pipeline.announce(queue, turn, job)
        place = place_of(job, sizes, 0 if sizes.OF_KEYS else 1)  # of the group with more steps
        for member in range(sizes.GROUP if sizes.OF_KEYS else 1):
            head = place.head * sizes.GROUP + member if sizes.OF_KEYS else place.head // sizes.GROUP
            for step in range(steps_after(place, sizes) + 1):
                start = place.first + step * (64 if sizes.OF_KEYS else -64)
                arrival = ring.loaded.index(slot)
                mbarrier.wait(ring.consumed.index(slot), phase)
                mbarrier.expect(arrival, 2 * work.others[0].block_type.nbytes + (2 * 64 * 4 if sizes.OF_KEYS else 0))
                for i in gl.static_range(2):
                    start_load(work.others[i], [place.row, head, start, 0], arrival, ring.others.index(2 * slot + i))
                    if sizes.OF_KEYS:
                        line = (place.row * sizes.HEADS * sizes.GROUP + head) * 2 + i
                        note = line * sizes.blocks * 128 + start
                        start_load(work.notes, [note], arrival, ring.notes.index(2 * slot + i))
                slot, phase = advance(slot, phase, ring.loaded.shape[0])
        turn += 1
        job = pipeline.claim(counter)
    pipeline.close(queue, turn, counter, job, jobs)


@gluon.jit
def _fetch_own(work: _Pass, sizes: Sizes, own: _Own, job: gl.tensor, HALF: gl.constexpr) -> None:
    hopper.fence_async_shared()
    barrier()  # All four warps are done with the blocks of the last job.
    if job >= 0:
        place = place_of(job, sizes, HALF)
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
def _as_operand(scores: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(scores.to(gl.bfloat16), gl.DotOperandLayout(0, like.type.layout, 2), assert_trivial=True)


@gluon.jit
def _step(
    work: _Pass,
    sizes: Sizes,
    ring: _Ring,
    slot: gl.tensor,
    phase: gl.tensor,
    own: gl.tuple,  # two operands, and in the first pass their notes
    sums: gl.tuple,
    ON_DIAGONAL: gl.constexpr,
) -> gl.tuple:
    """Adds what the slot's positions give to the gradients in `sums`."""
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
def _start_queries(work: _Pass, sizes: Sizes, own: _Own, place: Place) -> gl.tuple:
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
    delta = gl.convert_layout(gl.sum(widen(grad) * widen(out), 1), ROWS)
    padded = sizes.blocks * 128
    gl.store(work.notes + 2 * sequence * padded + position, log_total)
    gl.store(work.notes + (2 * sequence + 1) * padded + position, delta)
    return q, grad, log_total[:, None], delta[:, None]


@gluon.jit
def _differentiate(work: _Pass, sizes: Sizes, queue: Queue, ring: _Ring, own: _Own, HALF: gl.constexpr) -> None:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, sizes.WIDTH, 16])
    # A thread has eight channels in each half of a head, and so both partners of their pairs.
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 8], [512 // sizes.WIDTH, sizes.WIDTH // 16], [4, 1], [1, 0])
    slot, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    job = announced(queue, turn)
    _fetch_own(work, sizes, own, job, HALF)
    while job >= 0:
        place = place_of(job, sizes, HALF)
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
            for _ in range(steps_after(place, sizes)):
                sums = _step(work, sizes, ring, slot, phase, operands, sums, False)
                slot, phase = _release(ring, slot, phase)

        at = tokens_of(place, sizes, PAIRS)
        of_y = load_operands(work.results[0], place, at)
        y = exchange(_matrix(own.blocks, 0), sums[0] * work.scale, PAIRS)
        if sizes.OF_KEYS:
            v = exchange(_matrix(own.blocks, 1), sums[1], PAIRS)
            of_v = load_operands(work.results[1], place, at)
        turn += 1
        job = announced(queue, turn)
        _fetch_own(work, sizes, own, job, HALF)
        finish(work.results[0], y, of_y, place, at, sizes)
        if sizes.OF_KEYS:
            finish(work.results[1], v, of_v, place, at, sizes)


@gluon.jit
def _new_own(work: _Pass) -> _Own:
    like = work.own[0]
    blocks = gl.allocate_shared_memory(like.dtype, [len(work.own)] + like.block_type.shape, like.layout)
    return _Own(blocks, new_barriers(1, 1).index(0))


@gluon.jit
def _run(work: _Pass, sizes: Sizes, counter: gl.tensor) -> None:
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
        Sizes(rows, positions, (positions + 127) // 128, HEADS, GROUP, q.block_type.shape[3], OF_KEYS),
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
    results = tuple(map(result_for, attended[:3], parts))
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


def _describe(heads: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(heads, [1, 1, 64, heads.size(3)], gl.NVMMASharedLayout(128, 16, rank=4))
