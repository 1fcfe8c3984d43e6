"""Limit and measure a run's memory."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from speedrun.errors import NCCL_OUT_OF_MEMORY, Refusal, is_from_nccl

MIB, GIB = 2**20, 2**30
RESERVE = 256 * MIB  # for what NCCL and the driver allocate later, outside PyTorch
MEMINFO = Path("/proc/meminfo")


def configure_allocator() -> str:
    """Chooses expandable segments unless the user has settings of their own, and returns the settings.

    Fixed segments leave gaps between a pass's large tensors, which can waste a quarter of the card. PyTorch reads the
    variable once, so call this before anything touches a GPU.
    """
    own = os.getenv("PYTORCH_CUDA_ALLOC_CONF")  # the older name, which wins
    return os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True") if own is None else own


def cap(gib: float, device: torch.device) -> None:
    """Make PyTorch's allocator fail beyond this size, as it would on a smaller card. 0 means no cap."""
    if gib and device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / total), device)


def capacity(gib: float, device: torch.device) -> int:
    """The bytes that PyTorch can have on this GPU, under a cap of this size or of 0 for none.

    NCCL has taken its buffers by now, in `ranks.joined`.
    """
    available = max(0, _free_bytes(device) - RESERVE) + torch.cuda.memory_reserved(device)
    return min(available, int(gib * GIB) or available)


def _free_bytes(device: torch.device) -> int:
    """An integrated GPU shares main memory, where CUDA counts the page cache as used although it gives way."""
    free = torch.cuda.mem_get_info(device)[0]
    if not torch.cuda.get_device_properties(device).is_integrated:
        return free
    available = re.search(r"MemAvailable:\s*(\d+) kB", MEMINFO.read_text())
    return max(free, 1024 * int(available[1])) if available else free


def is_out_of_memory(error: RuntimeError) -> bool:
    # The compiler wraps what it meets while tuning, and cuBLAS, cuDNN and NCCL allocate outside PyTorch.
    signs = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", *NCCL_OUT_OF_MEMORY)
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def refusing_out_of_memory(settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error) or is_from_nccl(error):  # a smaller pass is no cure for NCCL
            raise
        named = settings["microbatch_seqs"]
        cures = [f"lower microbatch_seqs from {named}" if named else "lower model_dim, num_layers or seq_len"]
        if settings["ffn_cache"] == "dense":
            cures.append("set ffn_cache to bitsparse")
        if settings["ffn_cache"] == "bitsparse" and settings["arena_density"]:
            cures.append(f"lower arena_density from {settings['arena_density']}")
        if not settings["lean"]:
            cures.append("set lean to true")
        elif named and settings["attention_cache"] == "keep":
            cures.append("set attention_cache to recompute")
        cap = f" under memory_cap_gb {settings['memory_cap_gb']:g}" if settings["memory_cap_gb"] else ""
        raise Refusal(f"out of GPU memory{cap}; {', or '.join(cures)}") from None


def cpu_allocations(run: Callable[[], object]) -> list[int]:
    """The bytes of each allocation, and negated of each release, that `run` makes on the CPU, in order."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports that it found no GPU
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = run()
    del result
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def kept_for_backward(forward: Callable[[], torch.Tensor]) -> int:
    """The CPU bytes that a forward pass allocates and its result keeps alive.

    It counts allocations, since a saved-tensor hook would not see past the hooks of checkpointing or of lean.
    """
    return sum(cpu_allocations(forward))
