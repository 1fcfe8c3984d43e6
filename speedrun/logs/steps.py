"""Logs each step one step late, so that the GPU always has the next one in its queue.

A step's figures are copied to the host behind its last kernel, and its time is taken on the device. The host reads
them after it has queued the following step, or when the run pauses to validate, to save or to stop.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from bitsparse import ArenaStats
from bitsparse.compiler.runner import Runner
from bitsparse.storage.arena import request_stats
from speedrun import ranks
from speedrun.errors import require_finite
from speedrun.hardware import measures
from speedrun.hardware.measures import Moment, sent_to_host
from speedrun.hardware.memory import MIB
from speedrun.logs.metrics import own_figures
from speedrun.logs.runlog import RunLog
from speedrun.state.progress import Progress

Figure = float | Tensor


@dataclass
class StepFigures:
    """What the loop has said of one step. Tensors are on their way to the host."""

    loss: Tensor | None = None  # summed over this rank's tokens
    of_update: dict[str, Figure] = field(default_factory=dict)
    own: dict[str, Figure] = field(default_factory=dict)  # the user's


def on_their_way(figures: Mapping[str, Figure]) -> dict[str, Figure]:
    return {name: sent_to_host(value) if isinstance(value, Tensor) else value for name, value in figures.items()}


def is_read_late(device: torch.device) -> bool:
    """A CPU has finished a step when its calls return, so there is no reason to hold the line back."""
    return device.type == "cuda"


class StepLog:
    """It also keeps `progress.train_time_s`, from a clock that runs between `start_clock` and `pause`."""

    def __init__(
        self,
        log: RunLog,
        progress: Progress,
        runner: Runner,
        batch_tokens: int,
        seconds_at_peak: float | None,
        kept_bytes: int,
    ) -> None:
        self._log = log
        self._progress = progress
        self._runner = runner
        self._device = runner.device
        self._batch_tokens = batch_tokens
        self._seconds_at_peak = seconds_at_peak
        self._kept_bytes = kept_bytes  # for backward. With the arena, it stands for the peak on a CPU
        self._last_moment: Moment | None = None
        self._unwritten: list[Callable[[], None]] = []

    @property
    def is_paused(self) -> bool:
        return self._last_moment is None

    def start_clock(self) -> None:
        """What ran off the clock is left out of the peak memory and of FP8's count too."""
        if self.is_paused:
            ranks.gather([0])  # all ranks start together
            self._take_usage()
            self._last_moment = Moment(self._device)

    def pause(self) -> None:
        """Waits for the device, and writes all that is left."""
        self._write_all()
        self._last_moment = None

    def add_step(self, step: int, figures: StepFigures) -> None:
        """Call it when the step's last kernel is queued."""
        usage = self._take_usage()
        arena = self._runner.options.arena
        stats = None if arena is None else request_stats(arena)  # of the last microbatch
        end = Moment(self._device)
        start = self._last_moment or end
        self._last_moment = end
        self._write_all()
        self._add(partial(self._write_step, step, figures, usage, stats, start, end))

    def add_figures(self, step: int, figures: dict[str, Figure]) -> None:
        """The user's own, between two steps."""
        arrival = Moment(self._device)

        def write() -> None:
            arrival.wait()
            self._log.figures(step, own_figures(figures))

        self._add(write)

    def _add(self, write: Callable[[], None]) -> None:
        self._unwritten.append(write)
        if not is_read_late(self._device):
            self._write_all()

    def _write_all(self) -> None:
        while self._unwritten:
            self._unwritten.pop(0)()

    def _take_usage(self) -> dict[str, Figure]:
        options = self._runner.options
        if self._device.type == "cuda":
            peak = measures.take_peak_bytes(self._device)
        else:
            peak = self._kept_bytes + (0 if options.arena is None else options.arena.nbytes)
        usage: dict[str, Figure] = {"peak_mib": peak / MIB}
        if options.fp8 is not None:
            usage["fp8_saturated"] = sent_to_host(options.fp8.take_saturated(self._device))
        return usage

    def _write_step(
        self,
        step: int,
        figures: StepFigures,
        usage: dict[str, Figure],
        stats: Callable[[], ArenaStats] | None,
        start: Moment,
        end: Moment,
    ) -> None:
        """The loss is summed over the ranks, and each figure of usage is that of the rank where it is worst."""
        assert figures.loss is not None
        self._progress.train_time_s += end.seconds_since(start)
        mine = dict(usage)
        if self._runner.choices.ffn_cache == "bitsparse":  # also with no arena, since all ranks must send as many
            mine |= measures.of_arena(stats() if stats else ArenaStats(0, 0, 0, 0, 0))
        everyone = ranks.gather([float(figures.loss), *map(float, mine.values())])  # [ranks, 1 + figures]
        loss = everyone[:, 0].sum().item() / self._batch_tokens
        require_finite(loss, "the training loss", step)
        row = dict(zip(mine, everyone[:, 1:].amax(0).tolist(), strict=True))
        row |= {name: float(value) for name, value in figures.of_update.items()}
        row |= own_figures(figures.own)
        self._log.training(step, loss, self._progress.train_time_s, row, self._seconds_at_peak)
