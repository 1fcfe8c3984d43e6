"""Peak memory and time against tokens, at the paper's sizes, without lean and with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from benchmarks import compiling, footprint, gpt, plot, timer
from benchmarks.record import Record, own_device
from speedrun.config import read_settings, setting
from speedrun.errors import exit_on_refusal
from speedrun.hardware.memory import MIB
from train_gpt import GPT

PAPER_MIB_PER_TOKEN = {"dense": 0.402, "bitsparse": 0.277, "bitsparse_signpacked": 0.276, "checkpoint": 0.260}


@dataclass(frozen=True)
class Settings(gpt.Settings):
    arms: tuple[gpt.Arm, ...] = setting(("dense", "bitsparse", "checkpoint"), "arms to measure")
    rows: int = setting(4, "sequences in a pass", least=1)
    lengths: tuple[int, ...] = setting((1024, 4096), "tokens in each sequence")
    repeats: int = setting(3, "timed rounds at each length", least=1)
    out_dir: str = setting("records/memory", "folder of the record")

    def __post_init__(self) -> None:
        gpt.require_numbers("lengths", self.lengths, least=2)


def memory_alone(model: GPT, batch: Tensor) -> dict[str, Any]:
    """No other arm has an arena meanwhile, so the memory reserved is this arm's. Its own arena is just large enough."""
    try:
        gpt.one_pass(model, batch)  # with an empty arena, which counts what was asked of it
        gpt.set_arena(model, 0 if model.arena is None else model.arena.stats().demand_bytes)
        return gpt.memory_of_pass(model, batch) | {"reserved_mib": footprint.reserved_mib(batch.device)}
    finally:
        gpt.set_arena(model, 0)


def measure_length(settings: Settings, models: dict[gpt.Arm, GPT], batch: Tensor, record: Record) -> None:
    rows = {}
    for arm, model in models.items():
        compiling.make_room_to_tune(batch.device)
        found = record.attempt(partial(memory_alone, model, batch))
        rows[arm] = record.add(
            {"arm": arm, "kind": "pass", "length": batch.size(2), "tokens": batch[0].numel()} | found
        )

    def time_all() -> dict[gpt.Arm, dict[str, float]]:
        passes = {arm: partial(gpt.one_pass, models[arm], batch) for arm, row in rows.items() if "peak_mib" in row}
        for arm in passes:
            gpt.set_arena(models[arm], rows[arm].get("arena_mib", 0) * MIB)
        return timer.in_turns(passes, batch.device, settings.repeats, warm_up=0)  # each has just run twice

    times = footprint.unless_out_of_memory(time_all)
    if times is None:
        record.note(f"At length {batch.size(2)} the arms did not fit beside all their arenas, so none was timed.")
    for arm, time in (times or {}).items():
        record.amend(rows[arm], time)
    for model in models.values():
        gpt.set_arena(model, 0)


def draw(results: plot.Results) -> Figure:
    title = f"Forward and backward of {results['settings']['rows']} sequences, arena counted"
    figure, panels = plot.panels(results, title, 3, 2)
    for (memory, time, slopes), lean in ((panels[:3], False), (panels[3:], True)):
        rows = [row for row in results["rows"] if row["arm"].startswith("lean_") == lean]
        passes, what = plot.select(rows, kind="pass"), "lean" if lean else "without lean"
        plot.lines(memory, passes, "tokens", "peak_mib", title=f"Peak MiB, {what}", xlabel="tokens")
        for arm, own in plot.grouped(row for row in passes if row.get("reserved_mib")).items():
            points = sorted((row["tokens"], row["reserved_mib"]) for row in own)
            memory.plot(*zip(*points, strict=True), ":", color=plot.style(arm)["color"], linewidth=1)
        memory.set_ylabel("allocated, and dotted: reserved")
        plot.lines(time, passes, "tokens", "ms", title=f"Time in ms, {what}", xlabel="tokens")
        fits = plot.select(rows, kind="fit")
        plot.bars(slopes, fits, "mib_per_token", f"Fitted MiB per token, {what}", 3, "lean_dense" if lean else "dense")
        for text, row in zip(slopes.texts, fits, strict=True):
            if "paper_mib_per_token" in row:
                text.set_text(f"{text.get_text()}\npaper: {row['paper_mib_per_token']:.3f}")
    for top, bottom in zip(panels[:3], panels[3:], strict=True):  # one scale for both rows
        axis = "x" if top is panels[2] else "y"
        limits = 0, max(getattr(axes, f"get_{axis}lim")()[1] for axes in (top, bottom))
        for axes in (top, bottom):
            axes.set(**{f"{axis}lim": limits})
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal(), compiling.configured():
        settings, device = read_settings(Settings, argv), own_device()
        lengths = sorted(set(settings.lengths), reverse=True)
        jobs = gpt.compile_jobs(settings, settings.arms, [(settings.rows, length) for length in lengths])
        if settings.compile_only:
            compiling.ahead(jobs, settings)
            return
        with Record("memory", settings, draw, argv) as record:
            stream = gpt.text(settings, settings.rows * lengths[0], device)
            weights, models = gpt.build_trained(settings, settings.arms, jobs, device)
            record.results |= gpt.nonzero(settings, weights, stream)
            if settings.compile:
                record.note("Without lean, the whole model is compiled. The paper leaves the MLP uncompiled.")
            record.note("Each arena has exactly the size that its pass needs.")
            for length in lengths:
                measure_length(settings, models, gpt.as_rows(stream, settings.rows, length), record)
                for arm in models:  # after every length, so that an unfinished record has its slopes
                    line = footprint.fit(plot.select(record.rows, arm=arm, kind="pass"))
                    if old := plot.select(record.rows, arm=arm, kind="fit"):
                        record.amend(old[0], line)
                    elif line:
                        paper = {"paper_mib_per_token": PAPER_MIB_PER_TOKEN[arm]} if arm in PAPER_MIB_PER_TOKEN else {}
                        record.add({"arm": arm, "kind": "fit", **line, **paper})


if __name__ == "__main__":
    main()
