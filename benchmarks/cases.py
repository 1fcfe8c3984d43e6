"""The default against the original away from the recipe's own size and code. The step experiment records these.

Each case has a process of its own. All of them compile at once, and then they are measured one at a time.
"""

import gc
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor

import train_gpt
from benchmarks import compiling, edits, gpt, plot, timer
from benchmarks.record import own_device
from bitsparse.compiler import verifying
from bitsparse.compiler.models import runner_of
from speedrun import ranks
from speedrun.config import setting
from speedrun.logs.metrics import read_metrics
from speedrun.state import checkpoints
from train_gpt import GPT

Name = Literal[
    "quarter_of_the_rows",
    "eighth_of_the_rows",
    "attention_gate",
    "value_embeddings",
    "residual_scalars",
    "tanh_cap",
    "sigmoid_cap",
    "z_loss",
    "label_smoothing",
    "rotary_tables",
    "rotary_before_norm",
    "narrow_k_and_v",
    "large_model",
    "long_row",
    "memory_cap",
]
ARMS: tuple[gpt.Arm, ...] = "original", "lean_bitsparse"
_EXACT_ROWS = 4


@dataclass(frozen=True)
class Settings(gpt.Settings):
    rows: int = setting(64, "rows of the pass that is timed", least=2)
    arena_density: float = setting(0.25, "arena size, as in the trainer", least=0, most=1)
    repeats: int = setting(12, "timed rounds", least=1)
    cases: tuple[Name, ...] = setting((), "other sizes and edits at which the default is set against the original")
    memory_cap_gb: float = setting(5.0, "the cap of the case memory_cap", least=0)


def sized(settings: Settings, name: Name) -> Settings:
    """A large model has twice the depth and width, and a short run of its own. A long row has half of all tokens."""
    if name == "large_model":
        sizes: dict[str, Any] = {"num_layers": 2 * settings.num_layers, "model_dim": 2 * settings.model_dim}
        sizes |= {"train_steps": -(-settings.train_steps // 3), "train_rows": -(-settings.train_rows // 8)}
        return replace(settings, init_from="", **sizes)
    return replace(settings, seq_len=settings.seq_len * settings.rows // 2) if name == "long_row" else settings


class _Passes:
    """Forward and backward, added up over as many passes as make `rows` of the recipe."""

    def __init__(self, settings: Settings, name: Name) -> None:
        own, device = sized(settings, name), own_device()
        share = {"quarter_of_the_rows": 4, "eighth_of_the_rows": 8, "large_model": 4, "long_row": own.rows}.get(name, 1)
        self.name, self.settings, self.rows = name, own, max(1, own.rows // share)
        self.count = share if name.endswith("of_the_rows") else 1
        self.batch = gpt.as_rows(gpt.text(own, self.rows * own.seq_len, device), self.rows, own.seq_len)
        self.recipe: Any = edits.edited(edits.EDITS[name]) if name in edits.EDITS else train_gpt
        replays = {"original": self.count > 1, "lean_bitsparse": True}  # the original gains only in small passes
        with device:
            trainers = {arm: replace(own.trainer(arm), replay=replays[arm]) for arm in ARMS}
            self.models = {arm: self.recipe.build_model(trainer, device) for arm, trainer in trainers.items()}
        self.models["lean_bitsparse"].load_state_dict(self.models["original"].state_dict(), assign=True)
        jobs: list[Callable[[], None]] = [
            self.warm_up,
            partial(compiling.without_running, partial(gpt.one_pass, self.models["original"], self.batch)),
        ]
        for job in jobs[::-1] if name == "large_model" else jobs:  # its short run has the GPU's memory at first
            job()

    def warm_up(self) -> None:
        model = self.models["lean_bitsparse"]
        with _room(), mock.patch.object(runner_of(model).options, "recompute_attention", True):  # which takes less room
            for _ in range(2):  # the second adds to gradients, which takes other kernels
                train_gpt.forward_backward(model, *self.batch)
            model.zero_grad()

    def run(self, model: GPT) -> None:
        for _ in range(self.count):
            train_gpt.forward_backward(model, *self.batch)
        model.zero_grad()

    def measure(self, source: str) -> list[plot.Row]:
        settings, device, rows = self.settings, self.batch.device, {}
        own = self.models["original"].state_dict()
        trained = checkpoints.read_weights(source)[0]
        fitting = {name: trained[name][: len(own[name])] for name in own.keys() & trained}  # an edit may narrow a layer
        self.models["original"].load_state_dict(fitting, strict=False)
        compiling.make_room_to_tune(device)
        for arm, model in self.models.items():
            gpt.set_arena(model, settings.arena_density * settings.hidden_bytes(model, self.batch[0].numel()))
            gpt.settle(model, self.batch)
            sizes = {name: getattr(settings, name) for name in ("num_layers", "model_dim", "seq_len")}
            rows[arm] = {"arm": arm, "rows": self.rows, **sizes, **gpt.memory_of_pass(model, self.batch)}
            rows[arm] |= {"replayed": runner_of(model).replay.nbytes > 0, **gpt.pieces_of(model)}
        runs = {arm: partial(self.run, model) for arm, model in self.models.items()}
        times = timer.in_turns(runs, device, settings.repeats)
        for arm, time in times.items():
            rows[arm] |= {key: ms / self.count for key, ms in time.items()}
            rows[arm]["ratio"] = time["ms"] / times["original"]["ms"]
        if self.name == "eighth_of_the_rows" or self.name in edits.EDITS:
            rows["lean_bitsparse"] |= self.gradient_errors()
        return list(rows.values())

    def exact_gradients(self) -> dict[str, Tensor]:
        """In fp32, a few rows at a time. The loss is a sum, so their gradients add up to the batch's."""
        with self.batch.device:
            exact = self.recipe.GPT(self.settings.trainer("dense"), None).float()
        exact.load_state_dict(self.models["original"].state_dict())
        for part in self.batch.split(_EXACT_ROWS, dim=1):
            exact(*part).backward()
        return verifying.take_gradients(exact)

    def gradient_errors(self) -> dict[str, Any]:
        """Each parameter's error against fp32 in the pass that is timed, as a multiple of the original's."""
        truth = self.exact_gradients()

        def errors(model: GPT) -> dict[str, Tensor]:
            train_gpt.forward_backward(model, *self.batch)
            return {name: (grad - truth[name]).norm() for name, grad in verifying.take_gradients(model).items()}

        theirs, ours = map(errors, self.models.values())
        ratios = {name: (ours[name] / theirs[name]).item() for name in truth}
        worst = max(ratios, key=ratios.__getitem__)
        found = {"worst_gradient": worst, "worst_gradient_error_ratio": ratios[worst]}
        return found | {"gradient_error_ratios": [[name, ratio] for name, ratio in ratios.items()]}


class _Steps:
    """The trainer itself from step 0, with the optimizers, with and without a cap and nothing else changed."""

    def __init__(self, settings: Settings) -> None:
        batch = settings.trainer("lean_bitsparse", 8 * settings.rows)
        defaults = {name: getattr(train_gpt.Settings, name) for name in ("microbatch_seqs", "arena_density", "replay")}
        free = replace(batch, **defaults, val_tokens=settings.rows * settings.seq_len, val_every=0, save_every=0)
        self.runs = {
            "lean_bitsparse": free,
            "lean_bitsparse_capped": replace(free, memory_cap_gb=settings.memory_cap_gb),
        }
        with _room():
            for run in self.runs.values():
                self.train(replace(run, steps=1))

    def train(self, settings: train_gpt.Settings) -> plot.Row:
        device = own_device()
        with tempfile.TemporaryDirectory() as folder, ranks.joined(device):
            if code := train_gpt.train(replace(settings, out_dir=folder), device):
                raise SystemExit(code)
            steps = [row for row in read_metrics(Path(folder) / "metrics.jsonl") if "train_loss" in row]
            log = (Path(folder) / "log.txt").read_text(encoding="utf-8").splitlines()
        free_memory()
        medians = {key: statistics.median(row[key] for row in steps[-3:]) for key in ("step_ms", "tokens_per_s")}
        choice = [line for line in log if line.startswith("microbatch: ")][-1]
        return medians | {"peak_mib": max(row["peak_mib"] for row in steps), "choice": choice}

    def measure(self, source: str) -> list[plot.Row]:
        rows = [{"arm": arm, **self.train(replace(run, steps=5))} for arm, run in self.runs.items()]
        return [row | {"share_of_uncapped": row["tokens_per_s"] / rows[0]["tokens_per_s"]} for row in rows]


_prepared: dict[Name, _Passes | _Steps] = {}
_turns: AbstractContextManager[Any] = nullcontext()


def _take_turns(turns: AbstractContextManager[Any]) -> None:
    global _turns
    _turns = turns


@contextmanager
def _room() -> Iterator[None]:
    """The GPU has room for only some cases' passes at once."""
    with _turns:
        yield
        free_memory()


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


def _prepare(settings: Settings, name: Name) -> None:
    _prepared[name] = _Steps(settings) if name == "memory_cap" else _Passes(settings, name)


def _measure(name: Name, source: str) -> list[plot.Row]:
    return _prepared.pop(name).measure(source)


def _measure_here(settings: Settings, name: Name, source: str) -> list[plot.Row]:
    _prepare(settings, name)
    return _measure(name, source)


@contextmanager
def started(settings: Settings) -> Iterator[tuple[Sequence[Future], Callable[[Name, str], list[plot.Row]]]]:
    """The cases' preparations, and a function that measures one on some weights once they are all done."""
    if not settings.workers:
        yield [], partial(_measure_here, settings)
        return
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        turns = spawn.Semaphore(3)
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, _take_turns, (turns,))) for name in settings.cases
        }
        futures = {name: pools[name].submit(compiling.work, partial(_prepare, settings, name), 2) for name in pools}

        def measure(name: Name, source: str) -> list[plot.Row]:
            job = partial(_measure, name, source)
            if futures[name].exception():  # It may have found the card full of the others, so it starts again.
                job = partial(_measure_here, settings, name, source)
            try:
                return pools[name].submit(compiling.work, job, 1).result()
            finally:
                pools[name].shutdown(wait=False)  # An idle process keeps GPU memory that later cases need.

        yield list(futures.values()), measure
