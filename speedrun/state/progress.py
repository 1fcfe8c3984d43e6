"""How far a run has come, and how that goes into a checkpoint and comes out again."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from speedrun import optimizing, ranks, snapshot
from speedrun.errors import Refusal, require_finite
from speedrun.logs import wandb_run
from speedrun.logs.logfile import Start, read_starts
from speedrun.paths import user_path
from speedrun.settings import RunSettings
from speedrun.state import checkpoints
from speedrun.state.optimizer_state import OptimizerState

FIXED_ON_RESUME = ("vocab_size", "num_layers", "model_dim", "seq_len", "batch_tokens")


@dataclass
class Progress:
    step: int = 0
    data: dict[str, Any] | None = None  # see Batch.position_after
    train_time_s: float = 0.0
    wandb_id: str = field(default_factory=wandb_run.new_id)
    arm: str = ""  # see wandb_run.arm_of
    seed: int = 0  # that of the run's first start. With the step and the rank, it is the whole random state
    source: dict[str, str] = field(default_factory=dict)  # see snapshot.digests


def has_rows(out_dir: Path) -> bool:
    metrics = out_dir / "metrics.jsonl"
    return metrics.exists() and metrics.stat().st_size > 0


def claim(out_dir: Path, resume: bool, step: int) -> None:
    """For whoever has just locked out_dir. Another run may have written to it since `starting_point` looked."""
    if not _resumes(out_dir, resume):
        _require_unused(out_dir)
    for at, path in checkpoints.listed(out_dir).items():
        if at > step:
            with suppress(checkpoints.Damaged):
                checkpoints.load(path)
                raise Refusal(f"another run saved {path} while this one was starting; start again to go on from there")
    ranks.remember(f"writing to {out_dir}")


def _resumes(out_dir: Path, resume: bool) -> bool:
    """Ranks that torchrun has restarted go on with the run of their own job, and with no other."""
    return resume or ranks.remembered(f"writing to {out_dir}")


def _require_unused(out_dir: Path) -> None:
    # A run that failed before its first row left only a log, which the next one appends to.
    if checkpoints.listed(out_dir) or has_rows(out_dir):
        raise Refusal(f"out_dir {out_dir} holds a run; pass --resume true to continue it, or another --out_dir")


def _starts_that_saved(out_dir: Path) -> list[Start]:
    """Rank 0 may be adding this start to the log, which has saved nothing yet."""
    log = out_dir / "log.txt"
    starts = read_starts(log) if log.is_file() else []
    return [start for start in starts if start.saved_step is not None]


def _require_never_saved(out_dir: Path, as_written: str) -> None:
    """Starting again is for a job killed before its first save, not for one whose checkpoints are elsewhere."""
    if has_rows(out_dir) and _starts_that_saved(out_dir):
        raise Refusal(
            f"out_dir {out_dir} holds a run whose checkpoints are gone; put one back, or pass another --out_dir"
        )
    if checkpoints.listed(Path(as_written)):  # the first release took ~ for a folder's name
        raise Refusal(f"the run is in a folder named ~; pass --out_dir ./{as_written}, or move it to {out_dir}")


def _logged_source(out_dir: Path) -> dict[str, str]:
    """For the first release's checkpoints, which hold no digests."""
    starts = _starts_that_saved(out_dir)
    return snapshot.digests(starts[-1].source) if starts else {}


def starting_point(
    settings: RunSettings, source: snapshot.Source | None = None
) -> tuple[Progress, checkpoints.Checkpoint | None, list[str]]:
    """Where a run with train_gpt's settings starts, the checkpoint if it resumes, and what the log should say."""
    out_dir = user_path(settings.out_dir)
    source = source or {}
    fresh = Progress(arm=wandb_run.arm_of(settings, source), seed=settings.seed, source=snapshot.digests(source))
    if not _resumes(out_dir, settings.resume):
        _require_unused(out_dir)
        return fresh, None, []

    saved, damaged = checkpoints.newest(out_dir)
    if saved is None:
        _require_never_saved(out_dir, settings.out_dir)
        return fresh, None, [f"no checkpoint in {out_dir}: starting from step 0"]
    checkpoints.require_same({name: saved["settings"][name] for name in FIXED_ON_RESUME}, settings, out_dir)
    if saved["step"] > settings.steps:
        raise Refusal(f"steps is {settings.steps}, but {out_dir} has reached step {saved['step']}; raise steps")
    notes = [f"warning: {path} is damaged" for path in damaged] + [f"resuming after step {saved['step']}"]
    for name, now in asdict(settings).items():
        if name != "resume" and (before := saved["settings"].get(name, getattr(type(settings), name, now))) != now:
            notes.append(f"changed: {name} from {before!r} to {now!r}")
    before = saved.get("source") or _logged_source(out_dir)
    if before and (files := snapshot.differences(before, fresh.source)):
        notes.append(f"changed: the source of {files}")
    kept = {name: saved[name] for name in ("step", "data", "train_time_s", "wandb_id")}
    return replace(fresh, **kept, seed=saved.get("seed", saved["settings"]["seed"])), saved, notes


class State:
    """All that the next step depends on: progress, weights, buffers, the optimizers and the random generators."""

    def __init__(
        self,
        at: Progress,
        settings: RunSettings,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        saved: checkpoints.Checkpoint | None,
        own: dict[Any, Any] | None = None,
    ) -> None:
        """Loads the checkpoint, if there is one, and makes sure that all ranks start alike.

        `own` is the user's dict. It is filled from the checkpoint, and all that is in it later is saved.
        """
        optimizing.require_one_optimizer_each(model, optimizers)
        self._at, self._settings, self._model = at, settings, model
        self._device = next(model.parameters()).device
        self._optimizers = OptimizerState(model, optimizers, own)
        self._optimizers.check()
        self.notes: list[str] = []
        self.may_drop_a_step = not self._optimizers.is_fed_by_passes()
        stored = model.state_dict().keys()
        self._buffer_names = [name for name, _ in model.named_buffers() if name in stored]
        self._before_passes: tuple[int, dict[str, Tensor]] = (at.step, {})

        step = saved["step"] if saved else -1
        if (ranks.gather([step]) != step).any():
            raise Refusal(
                f"the ranks found different checkpoints in {settings.out_dir}; put out_dir where every node sees it"
            )
        if saved:
            checkpoints.load_weights(model, saved["model"], settings.out_dir)
            self.notes = self._optimizers.load(saved)
            saved.clear()  # a mapped file keeps its disk space even after it is pruned
        for parameter in model.parameters():
            weights = parameter.detach().contiguous()
            dist.broadcast(weights, 0)
            parameter.detach().copy_(weights)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Passes in this block draw numbers of their step's and rank's own. The update after it draws alike on all.

        Nothing that was drawn before matters, so neither does a validation, a dropped step or a restart.
        """
        buffers = {name: self._model.get_buffer(name).clone() for name in self._buffer_names}
        self._before_passes = (self._at.step, buffers)
        self._seed(f"rank {ranks.rank()}")
        yield
        self._seed("all ranks")

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For passes that are not training: whatever they do to the model's buffers is undone."""
        with self._optimizers.preserved(), self.seeded():
            yield
        self._undo_passes()

    def save(self) -> Path | None:
        """Every rank calls it, and rank 0 writes the file and gets its path."""
        self._undo_passes()
        # A weight's abs() would be a copy on the GPU, which fitting has not counted.
        extremes = [extreme.float() for weights in self._model.parameters() for extreme in weights.detach().aminmax()]
        require_finite(torch.stack(extremes).abs().max().item(), "a weight", self._at.step)
        state = asdict(self._at) | {"settings": asdict(self._settings)} | self._optimizers.collect()
        path = None
        if ranks.rank() == 0:
            state["model"] = {name: value.cpu() for name, value in self._model.state_dict().items()}
            path = checkpoints.save(user_path(self._settings.out_dir), state, self._settings.keep_checkpoints)
        ranks.gather([0])  # torchrun would end rank 0 if another rank left while it writes
        return path

    @torch.no_grad()
    def _undo_passes(self) -> None:
        """Put back the buffers, unless the passes that changed them have led to an update."""
        step, buffers = self._before_passes
        if step == self._at.step:
            for name, value in buffers.items():
                self._model.get_buffer(name).copy_(value)

    def _seed(self, whose: str) -> None:
        seed = int.from_bytes(hashlib.sha256(f"{self._at.seed} {self._at.step} {whose}".encode()).digest()[:7])
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every kind of device, which is slow
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
