"""How far a run has come, and how that goes into a checkpoint and comes out again."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from speedrun import checkpoints, ranks
from speedrun.errors import Refusal, require_finite

FIXED_ON_RESUME = ("vocab_size", "num_layers", "model_dim", "seq_len", "batch_tokens")


@dataclass
class Progress:
    step: int = 0
    data: dict[str, Any] | None = None  # see Batch.position_after
    train_time_s: float = 0.0
    wandb_id: str = field(default_factory=lambda: secrets.token_hex(8))


def starting_point(settings: Any) -> tuple[Progress, checkpoints.Checkpoint | None, list[str]]:
    """Where a run with train_gpt's settings starts, the checkpoint if it resumes, and what the log should say."""
    out_dir = Path(settings.out_dir)
    if not settings.resume:
        # A run that failed before its first row left only a log, which the next one appends to.
        metrics = out_dir / "metrics.jsonl"
        if checkpoints.listed(out_dir) or (metrics.exists() and metrics.stat().st_size):
            raise Refusal(f"out_dir {out_dir} holds a run; pass --resume true to continue it, or another --out_dir")
        return Progress(), None, []

    saved, damaged = checkpoints.newest(out_dir)
    if saved is None:
        return Progress(), None, [f"no checkpoint in {out_dir}: starting from step 0"]
    checkpoints.require_same({name: saved["settings"][name] for name in FIXED_ON_RESUME}, settings, out_dir)
    if saved["step"] > settings.steps:
        raise Refusal(f"steps is {settings.steps}, but {out_dir} has reached step {saved['step']}; raise steps")
    notes = [f"warning: {path} is damaged" for path in damaged] + [f"resuming after step {saved['step']}"]
    for name, now in asdict(settings).items():
        if name != "resume" and (before := saved["settings"].get(name, now)) != now:
            notes.append(f"changed: {name} from {before!r} to {now!r}")
    return Progress(saved["step"], saved["data"], saved["train_time_s"], saved["wandb_id"]), saved, notes


def restore(
    saved: checkpoints.Checkpoint | None, model: nn.Module, optimizers: Sequence[Optimizer], out_dir: str
) -> None:
    """Load the checkpoint, if there is one, and make sure that all ranks start alike."""
    step = saved["step"] if saved else -1
    if (ranks.gather([step], next(model.parameters()).device) != step).any():
        raise Refusal(f"the ranks found different checkpoints in {out_dir}; put out_dir where every node sees it")
    if saved:
        # Popped, since a mapped file keeps its disk space even after it is pruned.
        checkpoints.load_weights(model, saved.pop("model"), out_dir)
        checkpoints.load_optimizer_state(optimizers, saved.pop("optimizer"))
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), 0)


def save(progress: Progress, settings: Any, model: nn.Module, optimizers: Sequence[Optimizer]) -> Path | None:
    """Every rank calls it, and rank 0 writes the file and gets its path."""
    largest = torch.stack([parameter.detach().abs().max().float() for parameter in model.parameters()]).max()
    require_finite(largest.item(), "a weight", progress.step)
    state = asdict(progress) | {"settings": asdict(settings), "optimizer": checkpoints.optimizer_state(optimizers)}
    path = None
    if ranks.rank() == 0:
        state["model"] = {name: value.cpu() for name, value in model.state_dict().items()}
        path = checkpoints.save(Path(settings.out_dir), state, settings.keep_checkpoints)
    ranks.gather([0], largest.device)  # torchrun would end rank 0 if another rank left while it writes
    return path
