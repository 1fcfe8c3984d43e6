"""Measure the memory of one arm, and carry on when an arm has too little."""

import gc
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from bitsparse import Arena
from speedrun.hardware import measures
from speedrun.hardware.memory import MIB, cpu_allocations, is_out_of_memory

T = TypeVar("T")


def peak_mib(run: Callable[[], object], device: torch.device, held: Iterable[torch.Tensor | Arena | None]) -> float:
    """The most that `run` has allocated at once, plus what the arm holds throughout: its weights, inputs and arena.

    Nothing else in the process is counted, so other arms may be alive. Drop gradients first, and have run it once.
    """
    held_bytes = sum(item.nbytes for item in held if item is not None)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return (held_bytes + torch.cuda.max_memory_allocated(device) - before) / MIB
    return (held_bytes + max(itertools.accumulate(cpu_allocations(run), initial=0))) / MIB


def reserved_mib(device: torch.device) -> float | None:
    """The most that the allocator took from the GPU during the last `peak_mib`, for everything in the process."""
    return torch.cuda.max_memory_reserved(device) / MIB if device.type == "cuda" else None


def arena_use(arena: Arena | None) -> dict[str, float]:
    """Of the last pass."""
    figures = {} if arena is None else measures.of_arena(arena.stats())
    return {name: value for name, value in figures.items() if name != "arena_used_mib"}


def unless_out_of_memory(measure: Callable[[], T]) -> T | None:
    """The result, or None once all that the attempt allocated has been given back."""
    try:
        return measure()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # not in the handler, where the traceback still holds the tensors
    torch.cuda.empty_cache()
    return None


def fit(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """The least-squares line of `peak_mib` against `tokens`, if at least two sizes were measured."""
    peaks = {row["tokens"]: row["peak_mib"] for row in rows if "peak_mib" in row}
    if len(peaks) < 2:
        return {}
    slope, intercept = statistics.linear_regression(list(peaks), list(peaks.values()))
    return {"mib_per_token": slope, "fixed_mib": intercept}
