"""A run's time, and each step's loss and memory over all ranks."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from bitsparse import Arena
from speedrun import ranks
from speedrun.memory import MIB


class Clock:
    """Training time in seconds. It waits for the device when it starts and stops, and never between."""

    def __init__(self, device: torch.device, seconds: float) -> None:
        self._device, self._before = device, seconds
        self._since: float | None = None

    def read(self) -> float:
        return self._before + (0 if self._since is None else time.perf_counter() - self._since)

    def start(self) -> None:
        """What ran off the clock is left out of the peak memory too."""
        if self._since is None:
            ranks.gather([0], self._device)  # all ranks start together
            if self._device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self._device)
            self._since = time.perf_counter()

    def stop(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._before, self._since = self.read(), None
        return self._before


def of_arena(arena: Arena | None) -> dict[str, float]:
    """The last pass. This waits for the device."""
    if arena is None:
        return {}
    stats = arena.stats()
    return {
        "arena_mib": stats.capacity_bytes / MIB,
        "arena_used_mib": stats.used_bytes / MIB,
        "arena_demand_mib": stats.demand_bytes / MIB,
        "arena_miss_share": stats.missed_tiles / max(1, stats.tiles),
    }


def of_step(
    loss: Tensor, arena: Arena | None, kept_bytes: int, stop: Callable[[], int]
) -> tuple[float, int, dict[str, float]]:
    """The loss summed over ranks, any rank's request to stop, and each memory figure of the rank where it is worst.

    A CPU has no peak to ask for, so there it is kept_bytes and the arena. The arena's use is the last microbatch's.
    """
    if loss.is_cuda:
        peak = torch.cuda.max_memory_allocated(loss.device)
        torch.cuda.reset_peak_memory_stats(loss.device)
    else:
        peak = kept_bytes + (0 if arena is None else arena.nbytes)
    mine = {"peak_mib": peak / MIB, **of_arena(arena)}
    everyone = ranks.gather([loss.item(), stop(), *mine.values()], loss.device)
    stopped, *worst = everyone[:, 1:].amax(0).tolist()
    return everyone[:, 0].sum().item(), int(stopped), dict(zip(mine, worst, strict=True))
