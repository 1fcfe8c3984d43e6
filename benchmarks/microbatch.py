"""The largest microbatch that trains in each arm under a memory cap, and its tokens a second."""

import gc
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, get_args

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.optim import Optimizer

import train_gpt
from benchmarks import compiling, footprint, gpt, plot, timer
from benchmarks.record import Record, own_device
from speedrun import ranks
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import memory
from speedrun.hardware.memory import GIB, MIB
from train_gpt import GPT

Trial = Callable[[int], dict[str, Any] | None]  # from rows to what was measured, or None if they ran out of memory
_TEXT_ROWS = 64  # a larger microbatch repeats them
_LIBRARY_BYTES = GIB // 2  # of a whole card, left for the kernels and plans that CUDA's libraries load later


@dataclass(frozen=True)
class Settings(gpt.Settings):
    arms: tuple[gpt.Arm, ...] = setting(("dense", "bitsparse", "checkpoint"), "arms to measure")
    only: tuple[gpt.Arm, ...] = setting((), "measure just these arms, and keep the record's rows of the others")
    caps_gib: tuple[float, ...] = setting((24,), "memory caps; one above the card's size means the whole card")
    probe_rows: tuple[int, int] = setting((16, 32), "two microbatches that fit, whose peaks predict the largest")
    sizes_per_doubling: int = setting(16, "microbatches that count from one power of two up to the next", least=1)
    batch_rows: int = setting(512, "rows of the whole batch, tried as one microbatch under the last cap", least=2)
    arena_density: float = setting(0.25, "arena size, as in the trainer", least=0, most=1)
    check_config: str = setting("", "a trainer config to try from step 0, dense and with BitSparse, under its own cap")
    out_dir: str = setting("records/microbatch", "folder of the record")

    def __post_init__(self) -> None:
        gpt.require_numbers("caps_gib", self.caps_gib, least=0.001)
        if not 2 <= self.probe_rows[0] < self.probe_rows[1]:
            raise Refusal(f"probe_rows is {list(self.probe_rows)}; give two rising numbers from 2 up")
        if unknown := set(self.only) - set(self.arms):
            raise Refusal(f"only names {min(unknown)}, which is not among the arms; add it to --arms")

    @property
    def measured_arms(self) -> tuple[gpt.Arm, ...]:
        return self.only or self.arms

    def leaves_out(self, arm: gpt.Arm) -> bool:
        return bool(self.only) and arm not in self.only

    def size_up_to(self, rows: int) -> int:
        stride = max(1, 2 ** max(0, rows.bit_length() - 1) // self.sizes_per_doubling)
        return max(0, rows) // stride * stride


@contextmanager
def capped(gib: float, device: torch.device) -> Iterator[float]:
    """Gives the cap in MiB, which is less than was asked if the card has less."""
    if device.type != "cuda":
        yield gib * GIB / MIB
        return
    torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - _LIBRARY_BYTES
    gib = min(gib, room / GIB)
    memory.cap(gib, device)
    try:
        yield gib * GIB / MIB
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def compile_and_tune(model: GPT, batch: Tensor) -> None:
    """The first pass of a size does both. Its gradients are wrong, and are dropped."""
    with compiling.tuning_in_place():
        gpt.one_pass(model, batch)


def train_steps(model: GPT, optimizers: list[Optimizer], batch: Tensor, first_step: int, steps: int) -> dict[str, Any]:
    """Two steps of the trainer: one that accumulates two microbatches, and one of a single microbatch."""
    device, times = batch.device, []

    def run() -> None:
        for step, microbatches in enumerate((2, 1), first_step):
            for _ in range(microbatches):
                times.append(timer.time_ms(partial(train_gpt.forward_backward, model, *batch), device))
            train_gpt.update(optimizers, step, steps)

    state = [value for optimizer in optimizers for own in optimizer.state.values() for value in own.values()]
    peak = footprint.peak_mib(run, device, [*model.parameters(), *state, batch, model.arena])
    ms, tokens = statistics.fmean(times[1:]), batch[0].numel()  # the first pass makes plans and allocates
    found = {"tokens": tokens, "ms": ms, "tokens_per_s": 1000 * tokens / ms, "peak_mib": peak}
    return found | {"reserved_mib": footprint.reserved_mib(device), **footprint.arena_use(model.arena)}


def trial(
    settings: Settings, model: GPT, stream: Tensor, cap_mib: float, rows: int, fresh: bool = False
) -> dict[str, Any] | None:
    """Train with microbatches of `rows`. Unless `fresh`, as a run's last steps, which barely move the weights."""

    def measure() -> dict[str, Any]:
        gc.collect()
        torch.cuda.empty_cache()
        gpt.set_arena(model, settings.arena_density * settings.hidden_bytes(model, rows * settings.seq_len))
        optimizers, steps = train_gpt.build_optimizers(model), train_gpt.Settings.steps
        if not fresh:  # AdamW makes its state in its first step
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            optimizers[-1].step()
            model.zero_grad()
        batch = gpt.as_rows(stream, rows, settings.seq_len)
        if settings.compile:
            compile_and_tune(model, batch)
        return train_steps(model, optimizers, batch, 0 if fresh else steps - 2, steps)

    found = footprint.unless_out_of_memory(measure)
    model.zero_grad()
    gpt.set_arena(model, 0)
    return found if found and found["peak_mib"] <= cap_mib else None  # a CPU has no cap to run into


def warm_up(settings: Settings, model: GPT, stream: Tensor) -> None:
    """Compiles the probes' sizes with no cap, so that an arm that cannot run fails before any trial."""
    for rows in settings.probe_rows:
        footprint.unless_out_of_memory(partial(compile_and_tune, model, gpt.as_rows(stream, rows, settings.seq_len)))


def predict(settings: Settings, measured: list[dict[str, Any]], cap_mib: float) -> int:
    """The most rows whose tensors fit, along the line through the two largest microbatches so far."""
    by_size = {row["tokens"]: row for row in measured}
    line = footprint.fit(by_size[tokens] for tokens in sorted(by_size)[-2:])
    if line.get("mib_per_token", 0) <= 0:
        raise Refusal("the peak memory did not rise from one probe to the other; choose probe_rows further apart")
    return int((cap_mib - line["fixed_mib"]) / line["mib_per_token"] / settings.seq_len)


def largest(settings: Settings, attempt: Trial, predicted: int) -> dict[str, Any]:
    """Go down from the prediction until the allocator's gaps fit too."""
    rows = settings.size_up_to(predicted)
    failed: list[int] = []
    while rows >= 2:
        if found := attempt(rows):
            return {"rows": rows, "predicted_rows": predicted, "failed_rows": failed, **found}
        failed.append(rows)
        rows = settings.size_up_to(rows - 1)
    return {"predicted_rows": predicted, "failed_rows": failed, "out_of_memory": True}


def probe(settings: Settings, model: GPT, stream: Tensor) -> list[dict[str, Any]]:
    """Both probes, and a third near the first cap: the peak moves to another part of the pass as rows are added."""
    attempt = partial(trial, settings, model, stream, float("inf"))
    measured = list(filter(None, map(attempt, settings.probe_rows)))
    if len(measured) == 2:
        near = settings.size_up_to(predict(settings, measured, 0.8 * min(settings.caps_gib) * GIB / MIB))
        if near > 1.5 * settings.probe_rows[1] and (found := attempt(near)):
            measured.append(found)
    return measured


def measure_cap(
    settings: Settings, model: GPT, stream: Tensor, gib: float, measured: list[dict[str, Any]]
) -> list[plot.Row]:
    """Adds what trained to `measured`."""
    with capped(gib, stream.device) as cap_mib:
        attempt = cache(partial(trial, settings, model, stream, cap_mib))
        predicted = predict(settings, measured, cap_mib)
        rows = [{"kind": "largest", **largest(settings, attempt, predicted)}]
        if "peak_mib" in rows[0]:
            measured.append(rows[0])
        if gib == max(settings.caps_gib) and predicted >= 0.9 * settings.batch_rows:
            found = attempt(settings.batch_rows) or {"out_of_memory": True}
            rows.append({"kind": "whole_batch", "rows": settings.batch_rows, **found})
    return [{"cap_mib": cap_mib, **row} for row in rows]


def measure_caps(settings: Settings, models: dict[gpt.Arm, GPT], stream: Tensor, record: Record) -> None:
    for arm, model in list(models.items()):
        record.say(f"warming up {arm}")
        outcome = record.attempt(partial(warm_up, settings, model, stream)) or {}
        if "error" in outcome:
            record.add({"arm": arm, "kind": "warm_up", **outcome})
            del models[arm]
    gc.freeze()  # every trial collects garbage, and need not walk the compiler's objects
    try:
        measured = {arm: probe(settings, model, stream) for arm, model in models.items()}
        for gib in sorted(settings.caps_gib):
            for arm, model in models.items():
                what = {"arm": arm, "kind": "largest", "cap_gib": gib}
                if len(measured[arm]) < 2:
                    record.add(what | {"out_of_memory": True, "failed_rows": [settings.probe_rows[1]]})
                    continue
                found = record.attempt(partial(measure_cap, settings, model, stream, gib, measured[arm]))
                for row in found if isinstance(found, list) else [found]:
                    record.add(what | row)
    finally:
        gc.unfreeze()


def measure_config(
    settings: Settings, run: train_gpt.Settings, weights: gpt.Weights, stream: Tensor, record: Record
) -> None:
    """From the initial weights, when half of the activations are nonzero. They overwrite `weights`."""
    device, rows = stream.device, run.microbatch_rows(1)
    settings = replace(settings, arena_density=run.arena_density)
    arms: tuple[gpt.Arm, ...] = ("lean_dense", "lean_bitsparse") if run.lean else ("dense", "bitsparse")
    initial = gpt.load_weights(settings, "", torch.device("cpu"))
    for arm in arms:
        if settings.leaves_out(arm):
            continue
        model = gpt.build(settings, arm, weights, device)
        warm_up(settings, model, stream)
        model.load_state_dict(initial)
        with capped(run.memory_cap_gb or max(settings.caps_gib), device) as cap_mib:
            found = trial(settings, model, stream, cap_mib, rows, fresh=True) or {"out_of_memory": True}
        row = {"arm": arm, "kind": "config", "config": settings.check_config, "cap_mib": cap_mib, "rows": rows}
        record.add(row | found)


def draw(results: plot.Results) -> Figure:
    caps = plot.grouped(plot.select(results["rows"], kind="largest"), "cap_gib")
    title = f"The largest microbatch that trains, in rows of {results['settings']['seq_len']:,} tokens"
    figure, panels = plot.panels(results, title, max(1, len(caps)), 2)
    for column, (gib, rows) in enumerate(caps.items()):
        rows = sorted(rows, key=lambda row: get_args(gpt.Arm).index(row["arm"]))
        cap = f"under {min(row.get('cap_mib', gib * 1024) for row in rows) / 1024:.3g} GiB"
        speeds = [row | {"speed": row["tokens_per_s"] / 1000} if "tokens_per_s" in row else row for row in rows]
        plot.bars(panels[column], rows, "rows", f"Rows {cap}", 0, "dense")
        plot.bars(panels[len(caps) + column], speeds, "speed", "Thousand tokens a second", 0, "dense")
    if whole := plot.select(results["rows"], kind="whole_batch"):
        fits = ", ".join(row["arm"] for row in whole if "peak_mib" in row) or "no arm"
        figure.supxlabel(f"The whole batch of {whole[0]['rows']} rows trains as one microbatch in: {fits}", fontsize=10)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    allocator = memory.configure_allocator()
    with exit_on_refusal(), compiling.configured():
        settings, device = read_settings(Settings, argv), own_device()
        shapes = [(rows, settings.seq_len) for rows in settings.probe_rows]
        jobs = gpt.compile_jobs(settings, settings.measured_arms, shapes)
        if settings.compile_only:
            compiling.ahead(jobs, settings)
            return
        run = read_settings(train_gpt.Settings, ["--config", settings.check_config]) if settings.check_config else None
        with Record("microbatch", settings, draw, argv) as record:
            record.keep(lambda row: settings.leaves_out(row["arm"]))
            stream = gpt.text(settings, min(settings.batch_rows, _TEXT_ROWS) * settings.seq_len, device)
            weights, models = gpt.build_trained(settings, settings.measured_arms, jobs, device)
            record.results |= gpt.nonzero(settings, weights, stream)
            record.results["allocator"] = allocator
            record.note("tokens_per_s covers forward and backward. The arms cannot share a cap, so take no turns.")
            with ranks.joined(device):
                measure_caps(settings, models, stream, record)
                if run:
                    measure_config(settings, run, weights, stream, record)


if __name__ == "__main__":
    main()
