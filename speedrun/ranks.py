"""The process group, and the collectives that are not the optimizer's.

There is always a group, even for one process, so a single GPU runs the same NCCL calls as many, and a CPU runs them
on gloo. NCCL wants every rank to make the same calls in the same order, on contiguous tensors of the same size on its
own device. Nothing here depends on a rank's data, speed or arena misses.
"""

import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

# Its default arguments hold the group of the moment, and the optimizers import it. Imported later, it would keep
# gloo's threads alive after destroy_process_group, and one that is still busy aborts the process as Python exits.
import torch.distributed.nn
from torch import Tensor

from speedrun.errors import Refusal, one_line


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def meet() -> dist.Store:
    """The store that torchrun's ranks share, or a private one for a plain process."""
    return next(dist.rendezvous("env://"))[0] if "RANK" in os.environ else dist.HashStore()


def own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_count() > (gpus := torch.cuda.device_count()):
        raise Refusal(f"{local_count()} ranks were started on a node with {gpus} GPU(s); pass --nproc_per_node={gpus}")
    return torch.device("cuda", local_rank())


@contextmanager
def joined(device: torch.device, store: dist.Store | None = None) -> Iterator[None]:
    """Be in the process group."""
    store = meet() if store is None else store
    if device.type == "cuda":
        device = torch.device("cuda", local_rank() if device.index is None else device.index)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", store=store, rank=rank(), world_size=count(), device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank(), world_size=count())
    try:
        yield
    except BaseException:
        if count() == 1:  # with more, shutting down may wait for collectives that will never finish
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


@contextmanager
def exit_on_refusal(store: dist.Store) -> Iterator[None]:
    """End with one line from the first rank to fail, whether the others fail too, carry on or wait for it."""
    try:
        yield
        return
    except (Refusal, OSError) as error:
        message, code = f"error: {one_line(error)}", 1
    except KeyboardInterrupt:
        message, code = "interrupted before the first step", 128 + signal.SIGINT
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):  # gloo's errors have no class of their own
            raise
        message, code = f"error: lost another rank ({one_line(error)}); start again with --resume true", 1
    try:
        first = store.add("failures", 1) == 1
    except dist.DistError:  # the store went with its node
        first = local_rank() == 0
    if first:
        print(message, file=sys.stderr, flush=True)
    with suppress(dist.DistError):  # torchrun ends every rank once one has left, so none leaves before the line is out
        if first:
            store.set("reported", "")
        store.wait(["reported"], timedelta(seconds=10))
    if count() > 1:
        os._exit(code)  # a normal exit may wait for collectives in flight
    sys.exit(code)


def gather(values: Iterable[float], device: torch.device) -> Tensor:
    """A few numbers from every rank, as [ranks, values] float64 on the CPU. Waits for the device."""
    mine = torch.tensor(list(values), dtype=torch.float64, device=device)
    everyone = mine.new_empty(count() * len(mine))
    dist.all_gather_into_tensor(everyone, mine)
    return everyone.view(count(), -1).cpu()


def gather_stack(mine: Tensor, total: int) -> Tensor:
    """Join the parts of a stack that was split by `share`, in order."""
    padded = mine.new_empty(-(-total // count()), *mine.shape[1:])
    padded[: len(mine)] = mine
    everyone = padded.new_empty(count() * len(padded), *padded.shape[1:])
    dist.all_gather_into_tensor(everyone, padded)
    return everyone[:total]


def share(total: int) -> slice:
    """This rank's part of `total` items. The last ranks may get fewer, or none."""
    each = -(-total // count())
    return slice(min(rank() * each, total), min((rank() + 1) * each, total))


@contextmanager
def summing_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Sum gradients over the ranks while the backward pass inside this block is still producing them.

    Matrices go in place, one by one, in a fixed order that is about the order in which backward finishes them.
    The vectors are small, and go together at the end.
    """
    parameters = list(parameters)
    waiting = [parameter for parameter in parameters if parameter.ndim > 1]
    ready: set[Tensor] = set()
    transfers = []

    def send_ready(parameter: Tensor) -> None:
        ready.add(parameter)
        while waiting and waiting[-1] in ready:
            transfers.append(dist.all_reduce(waiting.pop().grad, async_op=True))

    hooks = [parameter.register_post_accumulate_grad_hook(send_ready) for parameter in waiting]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
    assert not waiting, "every matrix must get a gradient"
    vectors = [parameter.grad for parameter in parameters if parameter.ndim == 1 and parameter.grad is not None]
    flat = torch.cat(vectors)
    transfers.append(dist.all_reduce(flat, async_op=True))
    for transfer in transfers:
        transfer.wait()  # on a GPU this orders the streams, and the host goes on
    torch._foreach_copy_(vectors, flat.split([len(vector) for vector in vectors]))
