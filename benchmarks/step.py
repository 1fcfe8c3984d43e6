"""Forward and backward of the whole model in every arm, as the trainer compiles it, and the optimizer step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import train_gpt
from benchmarks import compiling, footprint, gpt, plot, timer
from benchmarks.record import Record, own_device
from bitsparse.ops import kernel_path
from speedrun import ranks
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal
from train_gpt import GPT

OPTIMIZER_ARMS = "optimizer_one_at_a_time", "optimizer"


@dataclass(frozen=True)
class Settings(gpt.Settings):
    arms: tuple[gpt.Arm, ...] = setting(("original", "checkpoint", "bitsparse"), "arms to measure")
    rows: int = setting(64, "rows of the pass that is timed", least=2)
    few_rows: int = setting(8, "rows of the second pass, which gives the MiB a token", least=1)
    arena_density: float = setting(0.25, "arena size, as in the trainer", least=0, most=1)
    repeats: int = setting(12, "timed rounds", least=1)
    out_dir: str = setting("records/step", "folder of the record")

    def __post_init__(self) -> None:
        if self.few_rows >= self.rows:
            raise Refusal(f"few_rows {self.few_rows} is not below rows {self.rows}; lower it")

    def compiles_whole(self, arm: gpt.Arm) -> bool:
        return self.compile and not arm.startswith("lean_")


def memory_at(settings: Settings, model: GPT, stream: Tensor, rows: int) -> dict[str, Any]:
    batch = gpt.as_rows(stream, rows, settings.seq_len)
    gpt.set_arena(model, settings.arena_density * settings.hidden_bytes(rows * settings.seq_len))
    gpt.one_pass(model, batch)
    return gpt.memory_of_pass(model, batch)


def memory_at_few_rows(settings: Settings, arm: gpt.Arm, source: str) -> dict[str, Any]:
    """A job: this pass is never timed, so the worker that compiles it measures it too."""
    device = own_device()
    model = gpt.build(settings, arm, gpt.load_weights(settings, source, device), device)
    stream = gpt.text(settings, settings.few_rows * settings.seq_len, device)
    return memory_at(settings, model, stream, settings.few_rows)


def compile_job(settings: Settings, arm: gpt.Arm, rows: int) -> Callable[[], None]:
    return partial(gpt.compile_trainer, settings.trainer(arm), rows)


def compile_jobs(settings: Settings) -> dict[str, Callable[[], None]]:
    arms = [arm for arm in settings.arms if settings.compiles_whole(arm) or arm in gpt.LEAN_COMPILED]
    sizes = [(arm, rows) for arm in arms for rows in (settings.rows, settings.few_rows) if settings.compile]
    jobs = {f"{arm}, {rows} rows": compile_job(settings, arm, rows) for arm, rows in sizes}
    return jobs | gpt.kernel_jobs(settings, settings.arms)


def measure_passes(settings: Settings, source: str, weights: gpt.Weights, stream: Tensor, record: Record) -> None:
    device, batch = stream.device, gpt.as_rows(stream, settings.rows, settings.seq_len)
    jobs: dict[tuple[gpt.Arm, int], Callable[[], Any]] = {}
    for arm in filter(settings.compiles_whole, settings.arms):
        jobs[arm, settings.rows] = compile_job(settings, arm, settings.rows)
        jobs[arm, settings.few_rows] = partial(memory_at_few_rows, settings, arm, source)
    for arm in settings.arms:
        if settings.compile and arm in gpt.LEAN_COMPILED:
            jobs[arm, settings.rows] = compile_job(settings, arm, settings.rows)

    with compiling.started(jobs, settings.workers) as futures:
        models = {arm: gpt.build(settings, arm, weights, device) for arm in settings.arms}
        nonzero, few = gpt.nonzero(settings, weights, stream), {}
        for arm, model in models.items():
            if not settings.compiles_whole(arm):
                record.say(f"{arm}: {settings.few_rows} rows")
                few[arm] = record.attempt(partial(memory_at, settings, model, stream, settings.few_rows))
        record.say("waiting for the compilers")
        few |= {arm: found for (arm, _), found in compiling.results(futures).items() if found}

    rows = {}
    for arm, model in models.items():
        if arm not in few:
            few[arm] = record.attempt(partial(memory_at, settings, model, stream, settings.few_rows))
        compiling.make_room_to_tune(device)
        full = record.attempt(partial(memory_at, settings, model, stream, settings.rows))
        row = {"arm": arm, "kind": "pass", "rows": settings.rows, **full, **footprint.fit([few[arm], full]), **nonzero}
        row |= {f"few_rows_{key}": value for key, value in few[arm].items()}
        if model.arena is not None:
            sizes = batch[0].numel(), settings.model_dim, 4 * settings.model_dim
            row["kernel_path"] = kernel_path(*sizes, torch.bfloat16, device)
        rows[arm] = record.add(row)

    passes = {arm: partial(gpt.one_pass, models[arm], batch) for arm, row in rows.items() if "peak_mib" in row}
    times = footprint.unless_out_of_memory(lambda: timer.in_turns(passes, device, settings.repeats))
    if times is None:
        record.note("The arms did not fit side by side with all their arenas, so none was timed.")
    for arm, time in (times or {}).items():
        ratio = {"ratio": time["ms"] / times["original"]["ms"]} if times and "original" in times else {}
        record.amend(rows[arm], time | ratio)


def optimizer_times(settings: Settings, weights: gpt.Weights, stream: Tensor) -> dict[str, Any]:
    """This changes the weights."""
    model = gpt.build(replace(settings, compile=False), "lean_checkpoint", weights, stream.device)
    train_gpt.forward_backward(model, *gpt.as_rows(stream, settings.few_rows, settings.seq_len))
    muon, adamw = train_gpt.build_optimizers(model)
    matrices = [
        named for group in muon.param_groups for named in zip(group["param_names"], group["params"], strict=True)
    ]
    singly = [train_gpt.Muon([named], **muon.defaults) for named in matrices]

    def step(optimizers: Sequence[torch.optim.Optimizer]) -> None:
        for optimizer in optimizers:
            optimizer.step()

    steps = partial(step, [*singly, adamw]), partial(step, [muon, adamw])
    with ranks.joined(stream.device):
        return timer.in_turns(dict(zip(OPTIMIZER_ARMS, steps, strict=True)), stream.device, settings.repeats)


def draw(results: plot.Results) -> Figure:
    settings, passes = results["settings"], plot.select(results["rows"], kind="pass")
    title = f"Forward and backward of {settings['rows']} × {settings['seq_len']:,} tokens, arena counted"
    figure, (time, peak, slope, optimizer) = plot.panels(results, title, 2, 2)
    figure.set_figwidth(12)
    plot.bars(time, passes, "ms", "Time, ms", 1, "original")
    plot.bars(peak, passes, "peak_mib", "Peak allocated, MiB", 0, "original")
    plot.bars(slope, passes, "mib_per_token", "MiB a token", 3, "original")
    steps = plot.select(results["rows"], kind="optimizer")
    plot.bars(optimizer, steps, "ms", "Optimizer step, ms", 1, OPTIMIZER_ARMS[0])
    optimizer.set_ylim(3, -2)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal(), compiling.configured():
        settings, device = read_settings(Settings, argv), own_device()
        if settings.compile_only:
            compiling.ahead(compile_jobs(settings), settings)
            return
        with Record("step", settings, draw, argv) as record:
            stream = gpt.text(settings, settings.rows * settings.seq_len, device)
            with gpt.trained(settings, device) as source:
                weights = gpt.load_weights(settings, source, device)
                measure_passes(settings, source, weights, stream, record)
            times = record.attempt(partial(optimizer_times, settings, weights, stream))
            for arm in OPTIMIZER_ARMS:
                record.add({"arm": arm, "kind": "optimizer", **times.get(arm, times)})


if __name__ == "__main__":
    main()
