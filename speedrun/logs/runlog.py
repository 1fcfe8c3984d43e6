"""What a run reports: the console, log.txt, metrics.jsonl and wandb. Only rank 0 writes."""

import fcntl
import itertools
import json
import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TextIO

import torch

from speedrun import ranks
from speedrun.console import show
from speedrun.errors import Diverged, Refusal, writing
from speedrun.logs import provenance
from speedrun.logs.logfile import DIVERGED, FACTS
from speedrun.logs.metrics import Row, as_line, own_figures, read_metrics
from speedrun.logs.wandb_run import WandbRun
from speedrun.paths import user_path
from speedrun.snapshot import Source
from speedrun.state import checkpoints, progress
from speedrun.state.progress import Progress


def _format_of(name: str) -> str:
    return ".3f" if "share" in name else ".1f" if name.endswith(("_ms", "_mib", "_per_s")) else ".4g"


@contextmanager
def _appending(path: Path) -> Iterator[TextIO]:
    with writing(path):
        file = path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
    try:
        yield file
    finally:
        with suppress(OSError):  # it could only repeat the failure of the last line
            file.close()


def _write(file: TextIO, line: str) -> None:
    with writing(file.name):
        file.write(f"{line}\n")


class RunLog:
    """Locks and opens out_dir for a run from `start` on, and logs its source, settings, versions and hardware."""

    def __init__(self, settings: dict[str, Any], start: Progress, source: Source, device: torch.device) -> None:
        self._settings, self._writes = settings, ranks.rank() == 0
        self._last_step_seconds = start.train_time_s
        self._last_validation = (0, 0.0)
        self._last_step = start.step
        self._stopped = False
        self._files = ExitStack()
        if not self._writes:
            return
        out_dir = user_path(settings["out_dir"])
        with ExitStack() as files:
            with writing(out_dir):
                out_dir.mkdir(parents=True, exist_ok=True)
            self._log = files.enter_context(_appending(out_dir / "log.txt"))
            try:
                fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"another run is writing to {out_dir}; stop it, or pass another --out_dir") from None
            except OSError:
                pass  # some cluster file systems have no locks
            progress.claim(out_dir, settings["resume"], start.step)
            self._introduce(source, device)
            self._rewind(out_dir / "metrics.jsonl", start.step)
            self._metrics = files.enter_context(_appending(out_dir / "metrics.jsonl"))
            expanded = settings | {"out_dir": os.path.expanduser(settings["out_dir"])}
            self._wandb = WandbRun(expanded, start.wandb_id, out_dir.resolve().name, self.say, start.arm, source)
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._files:
            if not self._writes:
                return
            try:
                if isinstance(error, Diverged):
                    self.note(diverged_after_step=self._last_step)
                    self.say(DIVERGED + re.split(", so |; ", str(error))[0])  # without the advice
            finally:
                self._wandb.finish(failed=error is not None, stopped=self._stopped)

    def note(self, **facts: object) -> None:
        """Add to this start's record, which logfile.read_starts gives back. A later value replaces an earlier one."""
        self.say(FACTS + json.dumps(facts, default=str), console=False)

    def stopped(self) -> None:
        """A signal has ended the run early, so wandb must not take it for finished."""
        self._stopped = True
        self.note(stopped=True)

    def say(self, text: str, console: bool = True) -> None:
        if self._writes:
            _write(self._log, text)
            if console:
                # Ctrl-C also ends a `tee` that we write to, and there is still the saving to do.
                with suppress(OSError):
                    show(text)

    def training(
        self,
        step: int,
        loss: float,
        seconds: float,
        usage: dict[str, float],
        seconds_at_peak: float | None = None,
    ) -> None:
        """Every figure in `usage` goes under its name to the line, the row and wandb."""
        took, self._last_step_seconds = seconds - self._last_step_seconds, seconds
        self._last_step = step
        row = {"step_ms": 1000 * took, "tokens_per_s": self._settings["batch_tokens"] / took, **usage}
        if seconds_at_peak:
            row["peak_flops_share"] = seconds_at_peak / took
        details = " ".join(f"{name}:{value:{_format_of(name)}}" for name, value in row.items())
        self.say(f"step:{step}/{self._settings['steps']} {self._times(step, seconds)} train_loss:{loss:.5f} {details}")
        self._record({"step": step, "train_loss": loss, "train_time_s": seconds, **row})

    def validation(
        self,
        step: int,
        loss: float,
        seconds: float,
        nonzero_by_layer: Sequence[float],
        figures: Mapping[str, float] | None = None,
    ) -> None:
        """A model without ReLU has no nonzero shares. The user's own figures join the row."""
        own = own_figures(figures or {})
        row: Row = {"step": step, "val_loss": loss, "train_time_s": seconds}
        self.say(f"step:{step}/{self._settings['steps']} val_loss:{loss:.5f} {self._times(step, seconds)}")
        self._last_validation = (step, seconds)
        if nonzero_by_layer:
            nonzero = statistics.fmean(nonzero_by_layer)
            self.say(f"nonzero:{nonzero:.3f} by layer: {' '.join(f'{share:.2f}' for share in nonzero_by_layer)}")
            row |= {"nonzero": nonzero, "nonzero_by_layer": list(nonzero_by_layer)}
        if own:
            self._say_figures(step, own)
        self._record(row | own)

    def figures(self, step: int, figures: Mapping[str, float]) -> None:
        """The user's own figures, in a row of their own. Like a validation, it follows the step's checkpoint."""
        if own := own_figures(figures):
            self._say_figures(step, own)
            self._record({"step": step, **own})

    def sync(self) -> None:
        """Make the rows so far as durable as the checkpoint that follows them."""
        if self._writes:
            with writing(self._metrics.name):
                os.fsync(self._metrics.fileno())

    def _introduce(self, source: Source, device: torch.device) -> None:
        facts = provenance.facts(source, device)
        self.say(provenance.listing(source), console=False)
        self.say(f"settings: {json.dumps(self._settings)}")
        self.note(settings=self._settings, after_step=self._last_step, **facts)
        self.say(f"versions: {facts['versions']}")
        self.say(f"hardware: {facts['hardware']}")

    def _say_figures(self, step: int, figures: Mapping[str, float]) -> None:
        details = " ".join(f"{name}:{value:.6g}" for name, value in figures.items())
        self.say(f"step:{step}/{self._settings['steps']} {details}")

    def _rewind(self, path: Path, step: int) -> None:
        """Drop the rows that the run will compute again. With no checkpoint that is all, so they are set aside."""
        if progress.has_rows(path.parent) and not checkpoints.listed(path.parent):
            names = (path.with_name(f"metrics_before_restart_{number}.jsonl") for number in itertools.count(1))
            self.say(f"the earlier rows are now in {path.rename(next(name for name in names if not name.exists()))}")
        rows = read_metrics(path) if path.exists() else []
        # A step's checkpoint comes after its training row and before its other rows.
        rows = [row for row in rows if row["step"] < step or (row["step"] == step and "train_loss" in row)]
        for row in rows:
            if "val_loss" in row:
                self._last_validation = (row["step"], row["train_time_s"])
        with writing(path), checkpoints.replacing(path) as file:
            file.writelines(f"{as_line(row)}\n".encode() for row in rows)

    def _times(self, step: int, seconds: float) -> str:
        """As in the speedrun's logs, step_avg covers the steps since the previous validation."""
        since_step, since_seconds = self._last_validation
        return (
            f"train_time:{seconds:.3f}s step_avg:{1000 * (seconds - since_seconds) / max(1, step - since_step):.2f}ms"
        )

    def _record(self, row: Row) -> None:
        if self._writes:
            _write(self._metrics, as_line(row))
            self._wandb.log(row)
