"""Time and memory on a device, measured without waiting for it."""

import time

import torch
from torch import Tensor, nn

from bitsparse import ArenaStats
from bitsparse.compiler import graphs
from speedrun import ranks
from speedrun.hardware import cards
from speedrun.hardware.memory import MIB
from speedrun.settings import RunSettings


class Moment:
    """The time at which the device gets to this point of its queue."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """This waits until the moment has come."""
        self.wait()
        if self._event is None or earlier._event is None:
            return self._on_host - earlier._on_host
        return earlier._event.elapsed_time(self._event) / 1000


def sent_to_host(tensor: Tensor) -> Tensor:
    """A copy in pinned memory, which is complete by any later `Moment`."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


def take_peak_bytes(device: torch.device) -> int:
    """On a GPU since the last call, with all that CUDA graphs hold."""
    peak = torch.cuda.max_memory_allocated(device) + graphs.idle_bytes()
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def seconds_at_peak(model: nn.Module, settings: RunSettings, device: torch.device) -> float | None:
    """How long a step's matmuls and causal attention would take at the cards' peak FLOP/s, where that is known."""
    peak = cards.peak_flops(device)
    if peak is None:
        return None
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    weights = sum(each.numel() for layer in layers for each in layer.parameters(recurse=False) if each.ndim > 1)
    per_token = 6 * (weights + settings.num_layers * settings.model_dim * settings.seq_len)
    return per_token * settings.batch_tokens / (ranks.count() * peak)


def of_arena(stats: ArenaStats) -> dict[str, float]:
    return {
        "arena_mib": stats.capacity_bytes / MIB,
        "arena_used_mib": stats.used_bytes / MIB,
        "arena_demand_mib": stats.demand_bytes / MIB,
        "arena_miss_share": stats.missed_tiles / max(1, stats.tiles),
    }
