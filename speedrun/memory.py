"""Limit and measure a run's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from speedrun.errors import Refusal

MIB, GIB = 2**20, 2**30


def cap(gib: float, device: torch.device) -> None:
    """Make PyTorch's allocator fail beyond this size, as it would on a smaller card."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / total), device)


@contextmanager
def refusing_out_of_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise Refusal(f"out of GPU memory; {cure}") from None
    except RuntimeError as error:
        # The compiler wraps what it meets while tuning, and cuBLAS, cuDNN and NCCL allocate outside PyTorch.
        if not any(text in str(error) for text in ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")):
            raise
        raise Refusal(f"out of GPU memory; {cure}") from None


def take_peak(device: torch.device) -> int:
    """The most bytes allocated on a GPU since the last call. It does not wait for the device."""
    if device.type != "cuda":
        return 0
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def kept_for_backward(forward: Callable[[], torch.Tensor]) -> int:
    """The CPU bytes that a forward pass allocates and its result keeps alive.

    It counts allocations, since a saved-tensor hook would not see past the hooks of checkpointing or of lean.
    """
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = forward()
    del result
    assert profile.kineto_results is not None
    return sum(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")
