"""The trainer's model as experiments use it: its arms, trained weights that they share, and text to run them on."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal
from unittest import mock
from weakref import WeakSet

import torch
from torch import Tensor, nn

import bitsparse
import train_gpt
from benchmarks import compiling, footprint
from benchmarks.record import own_device
from bitsparse.compiler import reporting
from bitsparse.compiler.models import runner_of
from bitsparse.compiler.replay import EAGER_PASSES
from speedrun import ranks, validation
from speedrun.config import setting
from speedrun.data import batches, fineweb
from speedrun.errors import Refusal
from speedrun.hardware.memory import MIB
from train_gpt import GPT

TrainerArm = Literal[
    "dense",
    "checkpoint",
    "bitsparse",
    "bitsparse_signpacked",
    "lean_dense",
    "lean_checkpoint",
    "lean_bitsparse",
    "lean_bitsparse_signpacked",
    "lean_bitsparse_recompute",
    "lean_bitsparse_fp8",
    "lean_bitsparse_stock_attention",
]
# `original` is `dense` compiled whole, as the recipe has it. `lean_one_tensor` is another name for `lean_dense`.
# `lean_bitsparse_portable` does without the Hopper kernels, and `lean_bitsparse_eager` is never replayed.
Arm = Literal[TrainerArm, "original", "lean_one_tensor", "lean_bitsparse_portable", "lean_bitsparse_eager"]
Weights = dict[str, Tensor]

_portable: "WeakSet[GPT]" = WeakSet()


@dataclass(frozen=True)
class Settings(compiling.Settings):
    train_files: str = setting(fineweb.TRAIN_FILES, "glob of shards to train on when there is no init_from")
    val_files: str = setting(fineweb.VAL_FILES, "glob of shards whose text is measured on")
    init_from: str = setting("", "trained weights: a state dict, checkpoint or run folder; by default a short run")
    train_steps: int = setting(300, "steps of that short run", least=1)
    train_rows: int = setting(64, "rows in a step of that short run", least=1)
    vocab_size: int = setting(50304, "rows of the embedding and the head", least=1, most=65536)
    num_layers: int = setting(12, "blocks", least=1)
    model_dim: int = setting(768, "width, a multiple of 128", least=128)
    seq_len: int = setting(1024, "tokens in a row", least=2)

    def trainer(self, arm: Arm, rows: int = 1) -> train_gpt.Settings:
        """With an empty arena, for `set_arena` to replace, and no replay."""
        sizes = {name: getattr(self, name) for name in ("vocab_size", "num_layers", "model_dim", "seq_len")}
        return train_gpt.Settings(
            **sizes,
            **switches(arm),
            train_files=self.train_files,
            val_files=self.val_files,
            batch_tokens=rows * self.seq_len,
            val_tokens=rows * self.seq_len,
            microbatch_seqs=rows,
            arena_density=0,
            compile=self.compile,
            replay=False,
        )

    def hidden_bytes(self, model: GPT, tokens: int) -> int:
        """One dense hidden tensor for each layer, of which the trainer's arena_density is a share."""
        return self.num_layers * tokens * 4 * self.model_dim * (1 if runner_of(model).options.fp8 else 2)


def switches(arm: str) -> dict[str, Any]:
    """The trainer's settings that make an arm."""
    cache = next((cache for cache in ("bitsparse", "checkpoint") if cache in arm), "dense")
    kept = {
        "sign_packing": arm.endswith("signpacked"),
        "attention_cache": "recompute" if "recompute" in arm else "keep",
        "fp8": "fp8" in arm,
        # Off Hopper, "auto" leaves attention to PyTorch too.
        "deterministic": False if arm.endswith(("stock_attention", "portable")) else "auto",
    }
    return {"ffn_cache": cache, "lean": arm.startswith("lean_"), **kept}


def require_numbers(name: str, values: Sequence[float], least: float) -> None:
    if not values or min(values) < least:
        raise Refusal(f"{name} is {list(values)}; it must list numbers, each at least {least:g}")


def text(settings: Settings, tokens: int, device: torch.device) -> Tensor:
    """[2, tokens]: inputs and targets from the start of the validation shards."""
    if fineweb.is_fineweb(settings.val_files):
        fineweb.fetch_needed("", settings.val_files, 0, 1)
    return batches.validation_rows(settings.val_files, tokens, tokens, settings.vocab_size)[:, 0].to(device)


def as_rows(stream: Tensor, rows: int, length: int) -> Tensor:
    """[2, rows, length]. The text starts again if it is too short."""
    return stream[:, torch.arange(rows * length, device=stream.device) % stream.size(1)].reshape(2, rows, length)


def short_run(settings: Settings, folder: str) -> None:
    device = own_device()
    run = replace(
        settings.trainer("lean_bitsparse", settings.train_rows),
        steps=settings.train_steps,
        microbatch_seqs=16,
        arena_density=0.5,
        replay=True,
        val_every=0,
        save_every=0,
        out_dir=folder,
    )
    fineweb.fetch_needed(run.train_files, run.val_files, run.steps, run.batch_tokens)
    with ranks.joined(device):
        if code := train_gpt.train(run, device):
            raise SystemExit(code)


@contextmanager
def trained(settings: Settings) -> Iterator[str]:
    """Where trained weights are: at init_from, or else in a short run that lasts as long as this context."""
    if settings.init_from:
        yield settings.init_from
        return
    with tempfile.TemporaryDirectory() as folder:
        short_run(settings, folder)
        yield folder


def load_weights(settings: Settings, source: str, device: torch.device) -> Weights:
    """With no source, the initial weights."""
    return train_gpt.build_model(replace(settings.trainer("lean_bitsparse"), init_from=source), device).state_dict()


def digest(weights: Mapping[str, Tensor]) -> str:
    sha256 = hashlib.sha256()
    for _, tensor in sorted(weights.items()):
        sha256.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return sha256.hexdigest()


def build(settings: Settings, arm: Arm, weights: Weights, device: torch.device, replay: bool = False) -> GPT:
    """The trainer's model, on the very tensors of `weights`: an arm that is not running takes only its arena."""
    with device:
        model = train_gpt.build_model(replace(settings.trainer(arm), replay=replay), device)
    model.load_state_dict(weights, assign=True)
    if arm.endswith("portable"):
        _portable.add(model)
    return model


def build_trained(
    settings: Settings, arms: Sequence[Arm], jobs: Mapping[str, Callable[[], None]], device: torch.device
) -> tuple[Weights, dict[Arm, GPT]]:
    """Trained weights, and every arm on them. The compile jobs run meanwhile."""
    with compiling.started(jobs, settings.workers) as futures, trained(settings) as source:
        weights = load_weights(settings, source, device)
        models = {arm: build(settings, arm, weights, device) for arm in arms}
        compiling.results(futures)
    return weights, models


def set_arena(model: GPT, nbytes: float) -> None:
    """Replace the arena, if the model has one. The old one is freed first."""
    if model.arena is not None:
        for size in (0, int(nbytes)):
            if size:  # or it might be cut from a large cached block, and keep that reserved
                torch.cuda.empty_cache()
            model.arena = bitsparse.Arena(size, model.proj.weight.device)


def one_pass(model: GPT, batch: Tensor) -> None:
    """Forward and backward, leaving no gradients behind."""
    try:
        with mock.patch.dict(os.environ, BITSPARSE_KERNELS="portable") if model in _portable else nullcontext():
            train_gpt.forward_backward(model, *batch)
    finally:
        model.zero_grad()


def settle(model: GPT, batch: Tensor) -> None:
    """Runs passes until everything is compiled, and captured if it is going to be."""
    for _ in range(EAGER_PASSES + 2 if runner_of(model).replays else 1):
        one_pass(model, batch)


def memory_of_pass(model: GPT, batch: Tensor) -> dict[str, float]:
    """The peak with weights, gradients, batch, arena and CUDA graphs, and the arena's use."""
    peak = footprint.peak_mib(lambda: one_pass(model, batch), batch.device, [*model.parameters(), batch, model.arena])
    peak += runner_of(model).replay.nbytes / MIB
    return {"tokens": batch[0].numel(), "peak_mib": peak, **footprint.arena_use(model.arena)}


def pieces_of(model: nn.Module) -> dict[str, Any]:
    """How many kernels each piece got, and why the others got none."""
    report = reporting.by_piece(runner_of(model))
    return {
        "pieces": {name: piece.count for name, piece in report.items()},
        "missed": [f"{name}: {reason}" for name, piece in report.items() for reason in piece.missed],
    }


def nonzero(settings: Settings, weights: Weights, stream: Tensor) -> dict[str, Any]:
    model = build(replace(settings, compile=False), "dense", weights, stream.device)
    shares = validation.nonzero_shares(model, as_rows(stream, 4, settings.seq_len))
    return {"nonzero": sum(shares) / len(shares), "nonzero_by_layer": shares}


def compile_trainer(settings: train_gpt.Settings, rows: int) -> None:
    """A job that compiles what the trainer would for microbatches of `rows`."""
    device = own_device()
    with device:
        model = train_gpt.build_model(replace(settings, arena_density=0, init_from=""), device)
    batch = torch.zeros(2, rows, settings.seq_len, dtype=torch.int64, device=device)
    compiling.without_running(lambda: one_pass(model, batch))


def compile_jobs(
    settings: Settings, arms: Sequence[Arm], shapes: Sequence[tuple[int, int]]
) -> dict[str, Callable[[], None]]:
    """Jobs for the kernels, and for each arm that is compiled whole at each shape: rows, and tokens in a row."""
    whole = [arm for arm in arms if settings.compile and not arm.startswith("lean_")]
    jobs = kernel_jobs(settings, arms)
    for rows, length in shapes:
        sized = replace(settings, seq_len=length)
        jobs |= {f"{arm}, {rows} x {length}": partial(compile_trainer, sized.trainer(arm), rows) for arm in whole}
    return jobs


def kernel_jobs(settings: Settings, arms: Sequence[Arm]) -> dict[str, Callable[[], None]]:
    """Jobs that compile the hand-written kernels, which are the same for any number of layers."""
    eager = [arm for arm in arms if arm.startswith("lean_")]
    one_layer = replace(settings, num_layers=1)
    return {f"kernels, {arm}": partial(_run_untrained, one_layer, arm) for arm in eager if torch.cuda.is_available()}


def _run_untrained(settings: Settings, arm: Arm) -> None:
    device = own_device()
    model = build(settings, arm, load_weights(settings, "", device), device)
    for rows in (1, 8):  # few rows take other kernels than many
        one_pass(model, torch.zeros(2, rows, settings.seq_len, dtype=torch.int64, device=device))
