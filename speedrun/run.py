"""`Run`: all that the training loop needs besides the recipe. docs/editing.md describes its interface.

It resumes, fits the microbatch, loads batches, logs, saves, and stops on a signal. Every rank makes the same calls.
"""

import math
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bitsparse.compiler import models
from speedrun import optimizing, ranks, snapshot, validation, warmup
from speedrun.data import batches
from speedrun.distributed import gradients, signals
from speedrun.errors import Refusal, require_finite
from speedrun.hardware import measures, memory
from speedrun.logs.runlog import RunLog
from speedrun.logs.steps import Figure, StepFigures, StepLog, on_their_way
from speedrun.settings import RunSettings
from speedrun.state import progress

Settings = TypeVar("Settings", bound=RunSettings)

_QUEUED_PASSES = 2  # that a step may be ahead of the device. All of them stand between a signal and its save


class _Stopped(BaseException):
    """Leaves the loop when all ranks have agreed to stop."""


class Run(Generic[Settings]):
    def __init__(self, settings: Settings, device: torch.device, script: str | Path) -> None:
        """Checks the data and finds the checkpoint. `script` is the recipe's file, whose text goes to the log."""
        settings.microbatch_rows(ranks.count())  # refuses a batch that does not divide
        self._settings = settings
        self._device = device
        self._parent = os.getppid()
        self._source = snapshot.read(script)
        self._progress, self._checkpoint, self._notes = progress.starting_point(settings, self._source)
        self._plan = batches.plan_batches(
            settings.train_files,
            settings.batch_tokens,
            settings.steps,
            settings.repeat_data,
            self._progress.step,
            self._progress.data,
        )
        self._val = batches.validation_rows(
            settings.val_files, settings.val_tokens, settings.seq_len, settings.vocab_size
        )
        batches.check_ids(self._plan, settings.vocab_size)
        memory.cap(settings.memory_cap_gb, device)

        # For building the model: a resumed run has its own weights, and the microbatch is not fitted yet.
        self.initial_settings = replace(
            settings, microbatch_seqs=1, init_from="" if self._checkpoint else settings.init_from
        )
        self.state: dict[Any, Any] = {}  # the user's own, which is saved and resumed
        self.exit_code = 0
        self._saved_step = self._progress.step if self._checkpoint else None
        self._signal = 0  # on which the ranks have agreed to stop
        self._figures: StepFigures | None = None  # from a step's first microbatch until the loop comes round
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is not None and not isinstance(error, _Stopped):
            self._exits.__exit__(kind, error, traceback)
            return False
        with self._exits:
            self._finish()
        return True

    def start(
        self, model: nn.Module, optimizers: Sequence[Optimizer], forward_backward: warmup.ForwardBackward
    ) -> None:
        """Loads the checkpoint, opens the log, and finds a microbatch that fits. Fill `state` after this call."""
        settings = self._settings
        runner = models.find_runner(model)
        if runner is None:
            raise Refusal("the trainer needs a model from bitsparse.compile; for plain PyTorch, see docs/settings.md")
        self._model = model
        self._optimizers = optimizers
        self._state = progress.State(self._progress, settings, model, optimizers, self._checkpoint, self.state)
        self._log = self._exits.enter_context(RunLog(asdict(settings), self._progress, self._source, self._device))
        for note in [*self._notes, *self._state.notes]:
            self._log.say(note)
        runner.announce = self._log.say
        with self._state.leaving_no_trace():
            warm = warmup.warm_up(model, optimizers, settings, forward_backward, self._val, self._log)
        self._microbatch_rows = warm.microbatch_rows
        at_peak = measures.seconds_at_peak(model, settings, self._device)
        self._steps = StepLog(self._log, self._progress, runner, settings.batch_tokens, at_peak, warm.kept_bytes)
        self._signal_here = self._exits.enter_context(signals.stop_requests(self._parent))

    def steps(self) -> Iterator[int]:
        """The number of steps done, from the checkpoint's up to and including `settings.steps`.

        A checkpoint holds the run as it stands between two turns of this loop.
        """
        settings = self._settings
        loaded = batches.load_batches(self._plan, settings.batch_tokens, settings.seq_len, self._device)
        for batch, rows in zip(self._plan, loaded, strict=True):
            self._batch = batch
            self._rows = rows  # [inputs and targets, this rank's rows, seq_len]
            step = self._progress.step
            yield step
            if self._progress.step != step + 1:
                raise Refusal("each turn of the loop must call run.end_step(loss) once")
            self._close_step()
            if settings.saves_at(self._progress.step):
                self._save()
            if self._agree_to_stop():
                raise _Stopped
        yield self._progress.step

    def microbatches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's inputs and targets in this step. A signal may end the run between two, and void the step."""
        may_stop = self._figures is None
        if may_stop and self._steps.is_paused and self._agree_to_cut_short():  # on a signal late in a validation
            raise _Stopped
        self._figures = self._figures or StepFigures()
        self._steps.start_clock()
        queued: deque[measures.Moment] = deque()
        with self._state.seeded():  # by step and rank, for dropout and the like
            for inputs, targets in self._rows.split(self._microbatch_rows, dim=1):
                if len(queued) == _QUEUED_PASSES:
                    queued.popleft().wait()
                if queued and may_stop and self._agree_to_cut_short():
                    raise _Stopped
                yield inputs, targets
                queued.append(measures.Moment(self._device))

    def sum_gradients(self) -> None:
        """Leaves every rank with the sum of all ranks' `.grad`, whose norm goes to the log."""
        gradients.sum_over_ranks(self._model)
        norm = optimizing.gradient_norm(self._model).float() / self._settings.batch_tokens
        self._open_step().of_update |= on_their_way({"grad_norm": norm})

    def end_step(self, loss: Tensor) -> None:
        """Call it after the update, with this rank's loss summed over its tokens."""
        figures = self._open_step()
        figures.loss = measures.sent_to_host(loss)
        first_group = self._optimizers[0].param_groups[0]
        if "lr" in first_group:
            figures.of_update = on_their_way({"lr": first_group["lr"]}) | figures.of_update
        self._progress.step += 1
        self._progress.data = self._batch.position_after(self._settings.batch_tokens)

    def log(self, **figures: Figure) -> None:
        """Sends rank 0's numbers to the console, metrics.jsonl and wandb. A tensor on the GPU costs no wait."""
        if self._figures is not None:
            self._figures.own |= on_their_way(figures)
        elif not self._signal:  # or a validation was cut short
            self._steps.add_figures(self._progress.step, on_their_way(figures))

    def validate(self) -> float:
        """Logs `val_loss` and the nonzero shares, and returns the loss."""
        loss = self.validation_loss()
        if not self._signal:
            require_finite(loss, "the validation loss", self._progress.step)
            with self._state.leaving_no_trace():
                shares = validation.nonzero_shares(self._model, self._val)
            self._log.validation(self._progress.step, loss, self._progress.train_time_s, shares)
        return loss

    def validation_loss(self, weights: Mapping[str, Tensor] | None = None) -> float:
        """The mean cross-entropy of the model's logits, with these weights in place of its own. It is off the clock.

        A signal may cut it short. It is then NaN, and nothing more is logged.
        """
        self._close_step()
        self._steps.pause()
        may_stop = bool(ranks.gather([self._may_cut_short()]).all())

        def must_stop() -> bool:
            return may_stop and bool(self._signal or self._signal_here())

        with self._state.leaving_no_trace(), validation.using_weights(self._model, weights or {}):
            loss = validation.mean_loss(self._model, self._val, self._microbatch_rows, must_stop)
        if loss is None:
            self._agree_to_stop()
            return math.nan
        return loss

    def _open_step(self) -> StepFigures:
        if self._figures is None:
            raise Refusal("a step starts with run.microbatches(); call run.sum_gradients() and run.end_step() after it")
        return self._figures

    def _close_step(self) -> None:
        if self._figures is not None and self._figures.loss is not None:
            self._steps.add_step(self._progress.step, self._figures)
            self._figures = None

    def _may_cut_short(self) -> bool:
        """Whether the middle of a turn is as good for a checkpoint as its start. It is not if state changes there."""
        return self._state.may_drop_a_step and not self.state

    def _agree_to_cut_short(self) -> bool:
        """Every rank is asked, since one alone may keep state."""
        received, consents = ranks.gather([self._signal or self._signal_here(), self._may_cut_short()]).unbind(1)
        if not consents.all():
            return False
        self._signal = int(received.max())
        return bool(self._signal)

    def _agree_to_stop(self) -> bool:
        self._signal = int(ranks.gather([self._signal or self._signal_here()]).max())
        return bool(self._signal)

    def _save(self) -> None:
        self._steps.pause()  # which refuses a loss that is not finite
        if self._saved_step != self._progress.step:
            self._log.sync()
            self._log.say(f"saved {self._state.save()}")
            self._log.note(saved_step=self._progress.step)
            self._saved_step = self._progress.step

    def _finish(self) -> None:
        self._close_step()
        self._model.zero_grad()
        self._save()
        if self._agree_to_stop():
            self._log.stopped()
            self._log.say(f"stopped after step {self._progress.step}; add --resume true to continue")
            self.exit_code = 128 + self._signal
