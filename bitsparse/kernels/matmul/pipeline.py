"""How the warps of a persistent kernel hand each other work.

One warp claims jobs from a counter, so that a processor which another kernel holds, such as NCCL's, delays no job. It
announces each job to the other warps, and loads its operands into a ring of slots.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ... import compat

barrier = compat.gluon_barrier()
start_load = compat.gluon_start_load()

# A loader is at most six jobs ahead of the last warp, so it never overwrites an announcement that is still unread.
_ANNOUNCEMENTS = gl.constexpr(8)

_counters: dict[torch.cuda.Stream, Tensor] = {}


class Queue(NamedTuple):
    jobs: gl.shared_memory_descriptor  # their numbers, and -1 after the last
    announced: gl.shared_memory_descriptor


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_queue() -> Queue:
    jobs = gl.allocate_shared_memory(gl.int32, [_ANNOUNCEMENTS, 1], mbarrier.MBarrierLayout())
    return Queue(jobs, new_barriers(_ANNOUNCEMENTS, 1))


@gluon.jit
def claim(counter: gl.tensor) -> gl.tensor:
    return gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def announce(queue: Queue, turn: gl.tensor, job: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    queue.jobs.index(turn % _ANNOUNCEMENTS).store(gl.full([1], job, gl.int32, LAYOUT))
    mbarrier.arrive(queue.announced.index(turn % _ANNOUNCEMENTS))


@gluon.jit
def close(queue: Queue, turn: gl.tensor, counter: gl.tensor, last_claim: gl.tensor, jobs: gl.tensor) -> None:
    """Each processor ends with one claim too many. The one with the last of those leaves the counter at zero."""
    announce(queue, turn, -1)
    if last_claim == jobs + gl.num_programs(0) - 1:
        gl.store(counter, 0)


@gluon.jit
def announced(queue: Queue, turn: gl.tensor) -> gl.tensor:
    """For a group of four warps."""
    mbarrier.wait(queue.announced.index(turn % _ANNOUNCEMENTS), turn // _ANNOUNCEMENTS & 1)
    job = queue.jobs.index(turn % _ANNOUNCEMENTS).load(gl.BlockedLayout([1], [32], [4], [0]))
    return gl.max(job, 0)


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@contextmanager
def sharing_a_counter(counter: Tensor) -> Iterator[None]:
    """Kernels on the current stream claim their jobs from this int32 zero. That saves each of them a launch."""
    stream = torch.cuda.current_stream(counter.device)
    _counters[stream] = counter
    try:
        yield
    finally:
        del _counters[stream]


def counter_for(device: torch.device) -> Tensor:
    shared = _counters.get(torch.cuda.current_stream(device)) if _counters else None
    return torch.zeros(1, dtype=torch.int32, device=device) if shared is None else shared
