"""The process group, and the collectives that are not the optimizer's.

There is always a group, even for one process, so a single GPU runs most of the NCCL calls that many do, and a CPU
runs them on gloo. Several ranks also have a side group on gloo, for small numbers and for anything pickled. What
travels there takes no GPU memory and does not wait for the GPU.

NCCL wants every rank to make the same calls in the same order, on contiguous tensors of the same size on its own
device. Nothing here depends on a rank's data, speed or arena misses.
"""

import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

# Its default arguments hold the group of the moment, and the optimizers import it. Imported later, it would keep
# gloo's threads alive after destroy_process_group, and one that is still busy aborts the process as Python exits.
import torch.distributed.nn
from torch import Tensor

from speedrun import errors
from speedrun.distributed import rendezvous, watchdog
from speedrun.errors import Refusal, one_line
from speedrun.state.tensors import on_cpu

BACKSTOP_SECONDS = 30  # the process group's own timeout names nobody, so it comes this long after the watchdog's
FIRST_MESSAGE_BYTES = 2**10, 2**20, 2**26  # NCCL chooses among its algorithms by a message's size

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # newer torch warns of this name
_job: tuple[dist.Store, int] | None = None  # while joined: the job's store, and the number of this start
_side_group: dist.ProcessGroup | None = None  # while joined with other ranks


def rank() -> int:
    return int(os.environ.get("RANK") or 0)


def count() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or 0)


def local_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def meet() -> dist.Store:
    """The job's store. Without one the ranks cannot agree on who reports a failure, so here each exits by itself."""
    with errors.exit_on_refusal():
        return rendezvous.connect()


def own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (started := max(local_count(), local_rank() + 1)) > (gpus := torch.cuda.device_count()):
        raise Refusal(f"{started} ranks were started on a node with {gpus} GPU(s); pass --nproc_per_node={gpus}")
    return torch.device("cuda", local_rank())


@contextmanager
def joined(device: torch.device, store: dist.Store | None = None, timeout: int = 600) -> Iterator[None]:
    """Be in the process group. If a rank keeps the others waiting for `timeout` seconds, they name it and exit."""
    global _job, _side_group
    job = meet() if store is None else store
    start = rendezvous.next_start(job, rank(), count(), timeout)
    fresh = dist.PrefixStore(f"start {start}", job)
    group: dict[str, Any] = {"store": fresh, "rank": rank(), "world_size": count()}
    group["timeout"] = timedelta(seconds=timeout + BACKSTOP_SECONDS)

    def give_up(line: str) -> None:
        _exit(job.clone(), f"error: {line}", 1)  # type: ignore[attr-defined]

    try:
        _job = job, start
        with watchdog.watching(fresh, rank(), count(), timeout, collectives_started, give_up):
            if device.type == "cuda":
                device = torch.device("cuda", local_rank() if device.index is None else device.index)
                torch.cuda.set_device(device)
                dist.init_process_group("nccl", device_id=device, **group)
            else:
                with _connecting_gloo():
                    dist.init_process_group("gloo", **group)
            if count() > 1:
                with _connecting_gloo():
                    _side_group = dist.new_group(backend="gloo", timeout=group["timeout"])
                if device.type == "cuda":
                    _allocate_nccl_buffers(device)
            yield
    except BaseException:
        if count() == 1 and dist.is_initialized():  # with more, it may wait for collectives that will never finish
            dist.destroy_process_group()
        raise
    finally:
        _job = None
    _side_group = None  # not after a failure, since freeing a group waits for its collectives
    dist.destroy_process_group()


@contextmanager
def _connecting_gloo() -> Iterator[None]:
    """By default gloo listens at the address of the host's name, which other nodes often cannot reach."""
    try:
        yield
    except dist.DistError:  # from the store, so another rank is missing
        raise
    except RuntimeError as error:
        raise Refusal(
            f"gloo cannot connect the ranks ({one_line(error)}); "
            "set GLOO_SOCKET_IFNAME to a network interface that all nodes share, or to lo on one node"
        ) from None


def _allocate_nccl_buffers(device: torch.device) -> None:
    """NCCL allocates an algorithm's buffers at its first use, outside PyTorch. By then a run may fill the card."""
    for size in FIRST_MESSAGE_BYTES:
        everyone = torch.zeros(count(), size // 4 // count(), dtype=torch.float32, device=device)
        dist.all_reduce(everyone)
        _all_gather(everyone.view(-1), everyone[rank()].clone())
    del everyone
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()


def collectives_started() -> int:
    """By this rank in both groups, with those of an edited optimizer."""
    groups = [group for group in (dist.group.WORLD, _side_group) if group is not None]
    return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]


def remember(fact: str) -> None:
    """Leave word for the ranks that torchrun starts in place of these."""
    if _job:
        _job[0].compare_set(f"fact/{fact}", "", str(_job[1]))


def remembered(fact: str) -> bool:
    """Whether the ranks of an earlier start of this job left that word."""
    if not _job:
        return False
    store, start = _job
    return store.check([f"fact/{fact}"]) and int(store.get(f"fact/{fact}")) < start


@contextmanager
def exit_on_refusal(store: dist.Store) -> Iterator[None]:
    """End with one line from a node's first rank to fail, whether the others fail too, carry on or wait for it."""
    try:
        yield
        return
    except KeyboardInterrupt:
        message, code = "interrupted before the first step", 128 + signal.SIGINT
    except Exception as error:
        if not (problem := errors.explain(error) or _explain_lost_rank(error)):
            raise
        message, code = f"error: {problem}", 1
    _exit(store, message, code)


def _explain_lost_rank(error: Exception) -> str | None:
    from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)  # its errors have no class of their own
    if from_gloo or isinstance(error, dist.DistError):
        return f"lost another rank ({one_line(error)}); start again with --resume true"
    return None


def _exit(store: dist.Store, message: str, code: int) -> NoReturn:
    failure = f"failure/node of rank {rank() - local_rank()}/restart {os.getenv('TORCHELASTIC_RESTART_COUNT')}"
    try:
        first = store.add(failure, 1) == 1
    except dist.DistError:  # the store went with its node
        first = local_rank() == 0
    if first:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)
    with suppress(dist.DistError):  # torchrun ends every rank once one has left, so none leaves before the line is out
        if first:
            store.set(f"{failure}/reported", "")
        store.wait([f"{failure}/reported"], timedelta(seconds=10))
    if count() > 1:
        os._exit(code)  # a normal exit may wait for collectives in flight
    sys.exit(code)


def gather(values: Iterable[float], device: torch.device | None = None) -> Tensor:
    """A few numbers from every rank, as [ranks, values] float64 on the CPU. It waits for hosts, not for GPUs."""
    mine = torch.tensor(list(values), dtype=torch.float64, device="cpu")
    if count() == 1:
        return mine[None]
    everyone = mine.new_empty(count() * len(mine))
    _all_gather(everyone, mine, group=_side_group)
    return everyone.view(count(), -1)


def gather_stack(mine: Tensor, total: int) -> Tensor:
    """Join the parts of a stack that was split by `share`, in order."""
    padded = mine.new_empty(-(-total // count()), *mine.shape[1:])
    padded[: len(mine)] = mine
    everyone = padded.new_empty(count() * len(padded), *padded.shape[1:])
    _all_gather(everyone, padded)
    return everyone[:total]


def gather_objects(mine: Any) -> list[Any]:
    """Something that pickles from every rank, with its tensors on the CPU. It is slow, so not for a step."""
    everyone = [on_cpu(mine)] * count()
    if count() > 1:
        dist.all_gather_object(everyone, everyone[0], group=_side_group)
    return everyone


def share(total: int) -> slice:
    """This rank's part of `total` items. The last ranks may get fewer, or none."""
    each = -(-total // count())
    return slice(min(rank() * each, total), min((rank() + 1) * each, total))
