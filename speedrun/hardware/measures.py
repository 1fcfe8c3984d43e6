"""A run's time, and each step's loss and memory over all ranks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bitsparse import Arena
from speedrun import ranks, replay
from speedrun.hardware import cards
from speedrun.hardware.memory import MIB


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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each module's own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def seconds_at_peak(model: nn.Module, settings: Any, device: torch.device) -> float | None:
    """How long a step's matmuls and causal attention would take at the cards' peak FLOP/s, where that is known."""
    peak = cards.peak_flops(device)
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    weights = sum(each.numel() for layer in layers for each in layer.parameters(recurse=False) if each.ndim > 1)
    per_token = 6 * (weights + settings.num_layers * settings.model_dim * settings.seq_len)
    return peak and per_token * settings.batch_tokens / (ranks.count() * peak)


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


def of_fp8(model: Any) -> dict[str, float]:
    """Since the last call. This waits for the device."""
    fp8 = model.runner.options.fp8
    return {} if fp8 is None else {"fp8_saturated": fp8.take_saturated()}


def of_step(loss: Tensor, model: Any, kept_bytes: int, stop: Callable[[], int]) -> tuple[float, int, dict[str, float]]:
    """The loss summed over ranks, any rank's request to stop, and each other figure of the rank where it is worst.

    A CPU has no peak to ask for, so there it is kept_bytes and the arena. The arena's use is the last microbatch's.
    """
    if loss.is_cuda:
        peak = torch.cuda.max_memory_allocated(loss.device) + replay.idle_bytes()
        torch.cuda.reset_peak_memory_stats(loss.device)
    else:
        peak = kept_bytes + (0 if model.arena is None else model.arena.nbytes)
    mine = {"peak_mib": peak / MIB, **of_arena(model.arena), **of_fp8(model)}
    everyone = ranks.gather([loss.item(), stop(), *mine.values()], loss.device)
    stopped, *worst = everyone[:, 1:].amax(0).tolist()
    return everyone[:, 0].sum().item(), int(stopped), dict(zip(mine, worst, strict=True))
