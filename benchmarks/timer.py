"""Time arms in turns, so that a card that warms up or a machine that gets busy slows them all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Name = TypeVar("Name")

_HEAD_START_CYCLES = 32_000_000  # over 16 ms: a slow host takes 5 to queue one block


def time_ms(
    run: Callable[[], object], device: torch.device, head_start: bool = False, meanwhile: Callable[[], object] = int
) -> float:
    """One call. With `head_start` the GPU spins while the host queues the work, so launching it is not counted.

    `meanwhile` may start work on another stream first.
    """
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return 1000 * (time.perf_counter() - began)
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    meanwhile()
    if head_start:
        torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def in_turns(
    arms: Mapping[Name, Callable[[], object]],
    device: torch.device,
    repeats: int,
    *,
    warm_up: int = 1,
    before: Callable[[Name], object] = lambda name: None,
    head_start: bool = False,
) -> dict[Name, dict[str, float]]:
    """Each arm's median `ms`, with `ms_min` and `ms_max`, over rounds that call every arm once in a new order.

    The first `warm_up` rounds are dropped. `before` is called with an arm's name ahead of each call, off the clock.
    """
    times: dict[Name, list[float]] = {name: [] for name in arms}
    shuffler = random.Random(0)
    for _ in range(warm_up + repeats):
        for name in shuffler.sample(list(arms), len(arms)):
            before(name)
            times[name].append(time_ms(arms[name], device, head_start))
    return {name: summary(each[warm_up:]) for name, each in times.items()}


def summary(times: list[float]) -> dict[str, float]:
    return {"ms": statistics.median(times), "ms_min": min(times), "ms_max": max(times)}
