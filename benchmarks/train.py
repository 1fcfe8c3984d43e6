"""Whole steps of the real loop as one rank of eight, beside Modded-NanoGPT's own script."""

import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import train_gpt
from benchmarks import compiling, pacing, plot, processes, upstream, weights
from benchmarks.lone_rank import Collectives
from benchmarks.processes import Link
from benchmarks.record import Record, own_device
from speedrun import ranks
from speedrun.config import read_settings, setting
from speedrun.data import fineweb
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import memory
from speedrun.hardware.measures import Moment
from speedrun.logs.metrics import read_metrics

Arm = Literal["original", "default", "fp8", "lean_dense"]
Steps = Generator[None, None, plot.Row]  # lets the loop take a step at each yield, and returns what it measured

SWITCHES: dict[str, dict[str, Any]] = {"default": {}, "fp8": {"fp8": True}, "lean_dense": {"ffn_cache": "dense"}}
SETTLING_STEPS = 4
LEAD_IN_STEPS = 2  # a turn starts on an empty queue, so its first steps are not like the others
HOST_STEPS = 3
PROFILED_STEPS = 4


@dataclass(frozen=True)
class Settings(weights.Settings):
    arms: tuple[Arm, ...] = setting(("original", "default"), "arms to measure")
    world_size: int = setting(8, "ranks of which this is the first", least=2)
    rows: int = setting(64, "rows of this rank in a step, which are one pass", least=1)
    turn_steps: int = setting(10, "timed steps in a turn", least=1)
    repeats: int = setting(5, "timed rounds", least=1)
    out_dir: str = setting("records/train", "folder of the record")

    def __post_init__(self) -> None:
        if not self.arms or len(set(self.arms)) < len(self.arms):
            raise Refusal(f"arms is {list(self.arms)}; it must list something, and nothing twice")

    @property
    def batch_tokens(self) -> int:
        return self.world_size * self.rows * self.seq_len

    @property
    def steps(self) -> int:
        """More than an arm takes, so that no loop comes to its last validation or its save."""
        turns = self.repeats * (LEAD_IN_STEPS + self.turn_steps + HOST_STEPS)
        return 2 + SETTLING_STEPS + turns + LEAD_IN_STEPS + PROFILED_STEPS


def steps(count: int) -> Iterator[None]:
    for _ in range(count):
        yield


def timed_turn(settings: Settings, collectives: Collectives) -> Steps:
    device = own_device()
    yield from steps(LEAD_IN_STEPS)
    collectives.clear()
    start = Moment(device)
    yield from steps(settings.turn_steps)
    ms = 1000 * Moment(device).seconds_since(start)
    counts = collectives.per_step(settings.turn_steps)
    host_ms = yield from host_time(device)
    return {"ms": ms / settings.turn_steps, "host_ms": host_ms} | counts


def host_time(device: torch.device) -> Generator[None, None, float]:
    """The host's work in a step, in ms. Each step starts on an empty queue, since a full one makes a launch wait."""
    clock = pacing.HostClock()
    with clock.watching_waits():
        start = clock.read_ms()
        for _ in range(HOST_STEPS):
            yield
            Moment(device).wait()
        return (clock.read_ms() - start) / HOST_STEPS


def profiled_turn() -> Steps:
    """The host's calls are not recorded, which would slow it."""
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
        yield from steps(LEAD_IN_STEPS)
        pacing.mark()
        yield from steps(PROFILED_STEPS)
        pacing.mark()
        torch.cuda.synchronize()
    busy, idle = pacing.busy_and_idle_ms(pacing.spans_of(profile))
    return {"gpu_busy_ms": busy / PROFILED_STEPS, "gpu_idle_share": idle / (busy + idle)}


def take_turns(
    settings: Settings, link: Link, collectives: Collectives, describe: Callable[[], plot.Row]
) -> Iterator[None]:
    """Advance this after every step of a loop. It holds the loop there whenever it is another arm's turn."""
    link.wait_for_quiet_card()
    yield from steps(SETTLING_STEPS)
    processes.free_cache()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    answer: plot.Row = {}
    while True:
        order = link.reply(answer)
        if order == "time":
            answer = yield from timed_turn(settings, collectives)
        elif order == "profile":
            answer = yield from profiled_turn()
        else:
            answer = describe()


def run_original(settings: Settings, script: Path, link: Link) -> None:
    """Its loop ends each step by clearing the model's gradients."""
    device = own_device()
    collectives = Collectives(settings.world_size, device)
    zero_grad = nn.Module.zero_grad
    weights_file = settings.weights  # before the script changes the working folder
    turns: Iterator[None] | None = None

    def describe() -> plot.Row:
        return {"peak_mib": torch.cuda.max_memory_allocated() / memory.MIB} if device.type == "cuda" else {}

    def hold_weights(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            group["lr"] = 0.0

    def end_step(model: nn.Module, set_to_none: bool = True) -> None:
        nonlocal turns
        zero_grad(model, set_to_none)
        if turns is None:
            link.wait_for_quiet_card()  # by then the weights have been trained
            weights.load(model, weights_file)
            turns = take_turns(settings, link, collectives, describe)
        next(turns)

    with (
        register_optimizer_step_pre_hook(hold_weights),
        mock.patch.object(nn.Module, "zero_grad", end_step),
        link.tuning_on_a_quiet_card(device),
        collectives.pretending(),
    ):
        upstream.run(script)


def trainer_settings(settings: Settings, arm: Arm, folder: Path) -> train_gpt.Settings:
    shared = "train_files", "val_files", "vocab_size", "num_layers", "model_dim", "seq_len", "compile"
    rates = "muon_lr", "embed_lr", "head_lr", "vector_lr"
    values: dict[str, Any] = {name: getattr(settings, name) for name in shared} | dict.fromkeys(rates, 0.0)
    return train_gpt.Settings(
        **values | SWITCHES[arm],
        init_from=str(settings.weights),
        batch_tokens=settings.batch_tokens,
        microbatch_seqs=settings.rows,  # or what the other arms hold might make it smaller
        steps=settings.steps,
        repeat_data=True,
        val_tokens=settings.batch_tokens,
        val_every=0,
        save_every=0,
        out_dir=str(folder),
    )


def run_trainer(settings: Settings, arm: Arm, folder: Path, link: Link) -> None:
    device = own_device()
    collectives = Collectives(settings.world_size, device)
    update = train_gpt.update

    def describe() -> plot.Row:
        logged = [row for row in read_metrics(folder / "metrics.jsonl") if "train_loss" in row]
        settled = logged[SETTLING_STEPS + 1 :]
        last = {key: value for key, value in settled[-1].items() if key == "train_loss" or key.startswith("arena_")}
        return last | {"peak_mib": max(row["peak_mib"] for row in settled)}

    def end_step(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        next(turns)

    turns = take_turns(settings, link, collectives, describe)
    with (
        compiling.forgetting_tuning(),
        mock.patch.object(train_gpt, "update", end_step),
        ranks.joined(device),
        collectives.pretending(),
    ):
        train_gpt.train(trainer_settings(settings, arm, folder), device)


def draw(results: plot.Results) -> Figure:
    settings = results["settings"]
    title = f"A whole step as one rank of {settings['world_size']}, with no bytes moved between ranks"
    figure, (step, peak, host, idle) = plot.panels(results, title, 2, 2)
    rows = sorted(results["rows"], key=lambda row: settings["arms"].index(row["arm"]))
    percents = [row | {"idle": 100 * row["gpu_idle_share"]} if "gpu_idle_share" in row else row for row in rows]
    plot.bars(step, rows, "ms", "Step, ms", 1, "original")
    plot.bars(peak, rows, "peak_mib", "Peak MiB, arena and graphs counted", 0, "original")
    plot.bars(host, rows, "host_ms", "The host's work in a step, ms", 1)
    plot.bars(idle, percents, "idle", "GPU idle, % of a step", 1)
    return figure


def measure(settings: Settings, record: Record) -> None:
    script = upstream.read(settings.clone) if "original" in settings.arms else None
    fineweb.fetch_needed(settings.train_files, settings.val_files, settings.steps, settings.batch_tokens)
    with tempfile.TemporaryDirectory() as temporary, processes.Arms(record, settings.arm_timeout) as arms:
        folder = Path(temporary)
        if script is not None:
            record.results["script_sha256"] = script.sha256
            sizes = {"batch_size": settings.batch_tokens, "mbs": settings.rows, "train_steps": settings.steps}
            script = script.assigning({**sizes, "val_inputs, val_targets": ((), ())})
            installed = script.install(folder / "original", settings.train_files, settings.val_files, settings.steps)
            arms.start("original", partial(run_original, settings, installed))
        weights.provide(settings)
        for arm in settings.arms:
            if arm != "original":
                arms.start(arm, partial(run_trainer, settings, arm, folder / arm))
        arms.ask_each()
        arms.ask_each("settle")
        arms.time_in_turns(settings.repeats, "original")
        arms.ask_each("describe")
        arms.compare("peak_mib", "original", "peak_ratio")
        if torch.cuda.is_available():
            arms.ask_each("profile")  # last, since the profiler slows a process even after it has stopped


def main(argv: Sequence[str] | None = None) -> None:
    memory.configure_allocator()
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        with Record("train", settings, draw, argv) as record:
            record.note("Collectives run on a group of one rank, so the time of moving their bytes is in no arm.")
            record.note("All learning rates are 0, so the weights stay as trained. No step validates or saves.")
            record.note("host_ms is taken in further steps, which each start on an empty launch queue.")
            measure(settings, record)


if __name__ == "__main__":
    main()
