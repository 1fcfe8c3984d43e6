"""Forward and backward of the whole model in every arm, as the trainer compiles it, and the optimizer step."""

import tempfile
from collections.abc import Callable, Sequence, Set
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import train_gpt
from benchmarks import cases, compiling, footprint, gpt, plot, timer
from benchmarks.record import Record, own_device
from bitsparse.compiler.models import runner_of
from bitsparse.ops import kernel_path
from speedrun import ranks
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import memory
from train_gpt import GPT


@dataclass(frozen=True)
class Settings(cases.Settings):
    arms: tuple[gpt.Arm, ...] = setting(("original", "checkpoint", "bitsparse"), "arms to measure")
    only: tuple[Literal[gpt.Arm, cases.Name], ...] = setting(
        (), "measure just these arms and cases beside the original, and keep the record's rows of the others"
    )
    few_rows: int = setting(8, "rows of the second pass, which gives the MiB per token", least=1)
    out_dir: str = setting("records/step", "folder of the record")

    def __post_init__(self) -> None:
        if self.few_rows >= self.rows:
            raise Refusal(f"few_rows {self.few_rows} is not below rows {self.rows}; lower it")
        if unknown := set(self.only) - {*self.arms, *self.cases}:
            raise Refusal(f"only names {min(unknown)}, which is in neither --arms nor --cases; add it there")

    def left_out(self) -> Set[str]:
        return {*self.arms, *self.cases} - {"original", *self.only} if self.only else set()

    def narrowed(self) -> "Settings":
        """With just the arms and cases that are to be measured."""
        arms = tuple(arm for arm in self.arms if arm not in self.left_out())
        return replace(self, arms=arms, cases=tuple(name for name in self.cases if name not in self.left_out()))

    def compiles_whole(self, arm: gpt.Arm) -> bool:
        return self.compile and not arm.startswith("lean_")


def memory_at(settings: Settings, model: GPT, stream: Tensor, rows: int) -> dict[str, Any]:
    batch = gpt.as_rows(stream, rows, settings.seq_len)
    gpt.set_arena(model, settings.arena_density * settings.hidden_bytes(model, rows * settings.seq_len))
    gpt.settle(model, batch)
    return gpt.memory_of_pass(model, batch)


def memory_at_few_rows(settings: Settings, arm: gpt.Arm) -> dict[str, Any]:
    """A job. This pass is never timed and its memory does not depend on the weights, so its worker measures it too."""
    device = own_device()
    model = gpt.build(settings, arm, gpt.load_weights(settings, "", device), device)
    stream = gpt.text(settings, settings.few_rows * settings.seq_len, device)
    with compiling.forgetting_tuning():
        return memory_at(settings, model, stream, settings.few_rows)


def compile_job(settings: Settings, arm: gpt.Arm, rows: int) -> Callable[[], None]:
    return partial(gpt.compile_trainer, settings.trainer(arm), rows)


def compile_jobs(settings: Settings) -> dict[str, Callable[[], None]]:
    arms = [arm for arm in settings.arms if settings.compiles_whole(arm)]
    sizes = [(arm, rows) for arm in arms for rows in (settings.rows, settings.few_rows)]
    jobs = {f"{arm}, {rows} rows": compile_job(settings, arm, rows) for arm, rows in sizes}
    return jobs | gpt.kernel_jobs(settings, settings.arms)


def floor_ms(model: GPT, batch: Tensor) -> float:
    """The time that the matmuls and attention of one pass take on the device, by the profiler."""
    with torch.profiler.profile(acc_events=True) as profile:
        gpt.one_pass(model, batch)
        timer.time_ms(int, batch.device)  # waits for the device
    heavy = [
        e for e in profile.key_averages() if e.key in ("aten::mm", "aten::addmm") or "::_scaled_dot_product" in e.key
    ]
    return sum(e.device_time_total if batch.is_cuda else e.cpu_time_total for e in heavy) / 1000


def measure_arm(settings: Settings, model: GPT, original: GPT | None, stream: Tensor, few: Any) -> plot.Row:
    """It takes turns with the original alone, since the CUDA graphs of all arms do not fit side by side."""
    device, batch = stream.device, gpt.as_rows(stream, settings.rows, settings.seq_len)
    compiling.make_room_to_tune(device)
    few = few or memory_at(settings, model, stream, settings.few_rows)
    full = memory_at(settings, model, stream, settings.rows)
    passes = {each: partial(gpt.one_pass, each, batch) for each in (model, original) if each is not None}
    times = timer.in_turns(passes, device, settings.repeats)
    row = full | footprint.fit([few, full]) | times[model] | {"replayed": runner_of(model).replay.nbytes > 0}
    if original is not None:
        row |= {"original_ms": times[original]["ms"], "ratio": times[model]["ms"] / times[original]["ms"]}
    return row | {f"few_rows_{key}": value for key, value in few.items()}


def measure_passes(
    settings: Settings, weights: gpt.Weights, stream: Tensor, record: Record, wait_for_others: Callable[[], dict]
) -> None:
    device, batch = stream.device, gpt.as_rows(stream, settings.rows, settings.seq_len)
    models = {
        arm: gpt.build(settings, arm, weights, device, replay=arm.startswith("lean_") and not arm.endswith("eager"))
        for arm in sorted(settings.arms, key=lambda arm: arm != "original")
    }
    nonzero = gpt.nonzero(settings, weights, stream)
    for arm in filter(settings.compiles_whole, models):  # what the compiler made is tuned later, on an idle GPU
        record.attempt(partial(compiling.without_running, partial(gpt.one_pass, models[arm], batch)))
    record.say("waiting for the other processes")
    few, original = wait_for_others(), models.get("original")

    for arm in list(models):
        found = record.attempt(partial(measure_arm, settings, models.pop(arm), original, stream, few.get(arm)))
        row = {"arm": arm, "kind": "pass", "rows": settings.rows, **found, **nonzero}
        if "bitsparse" in arm and not arm.endswith("portable"):
            sizes = batch[0].numel(), settings.model_dim, 4 * settings.model_dim
            row["kernel_path"] = kernel_path(*sizes, torch.bfloat16, device)
        record.add(row)
        original = None if arm == "original" and "ms" not in row else original
        cases.free_memory()
    if original is not None:
        record.add({"arm": "original", "kind": "floor", **record.attempt(lambda: {"ms": floor_ms(original, batch)})})


def optimizer_times(settings: Settings, weights: gpt.Weights, stream: Tensor) -> dict[str, Any]:
    """This changes the weights."""
    model = gpt.build(replace(settings, compile=False), "lean_checkpoint", weights, stream.device)
    train_gpt.forward_backward(model, *gpt.as_rows(stream, settings.few_rows, settings.seq_len))
    optimizers = train_gpt.build_optimizers(model)

    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()

    with ranks.joined(stream.device):
        return timer.in_turns({"optimizer": step}, stream.device, settings.repeats)["optimizer"]


# The arms that the figure shows. The others would lie on top of the default.
_IN_WORDS = {
    "original": "The original recipe",
    "checkpoint": "Checkpointing",
    "bitsparse": "BitSparse",
    "lean_dense": "lean",
    "lean_checkpoint": "lean, checkpointing",
    "lean_bitsparse": "lean, BitSparse\n(the default)",
    "lean_bitsparse_recompute": "The default,\nrecomputing attention",
    "lean_bitsparse_fp8": "The default in FP8",
    "lean_bitsparse_portable": "The default on the portable kernels",
}


def draw_trade(axes: Axes, passes: Sequence[plot.Row], floors: Sequence[plot.Row]) -> None:
    points = [row for row in passes if row["arm"] in _IN_WORDS and {"ms", "mib_per_token"} <= row.keys()]
    for row in points:
        place = row["mib_per_token"], row["ms"]
        axes.scatter(*place, 70, plot.style(row["arm"])["color"])
        is_below = row["arm"] == "lean_bitsparse"  # its neighbours are above it
        offset, side = ((0, -8), "top") if is_below else ((0, 7), "bottom")
        axes.annotate(_IN_WORDS[row["arm"]], place, offset, textcoords="offset points", ha="center", va=side, size=9)
    for row in plot.select(passes, out_of_memory=True):
        axes.plot([], [], " ", label=f"{row['arm']}: out of memory")
    for floor in (floor for floor in floors if "ms" in floor):
        axes.axhline(floor["ms"], color="#666666", linestyle=":", label="The original's matmuls and attention alone")
    widest = max((row["mib_per_token"] for row in points), default=1)
    axes.set(xlabel="MiB per token", ylabel="ms", xlim=(0, 1.2 * widest), ymargin=0.08)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.08), fontsize=9)


def draw(results: plot.Results) -> Figure:
    settings, rows = results["settings"], results["rows"]
    title = f"Forward and backward of {settings['rows']} × {settings['seq_len']:,} tokens, arena counted"
    figure, (trade, others) = plot.panels(results, title, 1, 2)
    figure.set_size_inches(9, 9)
    others.get_gridspec().set_height_ratios([2, 1])  # type: ignore[union-attr]
    passes = sorted(plot.select(rows, kind="pass"), key=lambda row: settings["arms"].index(row["arm"]))
    draw_trade(trade, passes, plot.select(rows, kind="floor"))
    ratios = [row for row in plot.select(rows, kind="case", arm="lean_bitsparse") if "ratio" in row]
    plot.bars(others, ratios, "ratio", "The default's time over the original's, at other sizes and with edits", 2)
    others.set_yticks(range(len(ratios)), [row["case"].replace("_", " ") for row in ratios])
    return figure


def measure_all(settings: Settings, record: Record) -> None:
    device = own_device()
    with ExitStack() as stack:
        preparing, measure_case = stack.enter_context(cases.started(settings))
        whole = list(filter(settings.compiles_whole, settings.arms))
        large = stack.enter_context(tempfile.TemporaryDirectory())
        jobs: dict[str, Callable[[], Any]] = {
            f"{arm}, timed": compile_job(settings, arm, settings.rows) for arm in whole
        }
        jobs |= {arm: partial(memory_at_few_rows, settings, arm) for arm in whole}
        if "large_model" in settings.cases:
            jobs["large_model"] = partial(gpt.short_run, cases.sized(settings, "large_model"), large)
        jobs |= gpt.kernel_jobs(settings, settings.arms)
        workers = stack.enter_context(ExitStack())
        futures = workers.enter_context(compiling.started(jobs, settings.workers))
        source = stack.enter_context(gpt.trained(settings))
        if "large_model" in jobs and not futures:
            jobs["large_model"]()
        record.say("waiting for the compilers")
        wait([future for name, future in futures.items() if name.endswith("timed")])
        stream = gpt.text(settings, settings.rows * settings.seq_len, device)
        weights = gpt.load_weights(settings, source, device)

        def wait_for_others() -> dict[str, Any]:
            with workers:  # They end here, which frees their share of the GPU's memory.
                done = compiling.results(futures)
            wait(preparing)
            return done

        measure_passes(settings, weights, stream, record, wait_for_others)
        times = record.attempt(partial(optimizer_times, settings, weights, stream))
        record.add({"arm": "optimizer", "kind": "optimizer", **times})
        del weights
        cases.free_memory()
        for name in settings.cases:
            found = record.attempt(partial(measure_case, name, large if name == "large_model" else source))
            for row in found if isinstance(found, list) else [{"arm": "all", **found}]:
                record.add({"arm": row["arm"], "kind": "case", "case": name, **row})


def main(argv: Sequence[str] | None = None) -> None:
    memory.configure_allocator()
    with exit_on_refusal(), compiling.configured():
        settings = read_settings(Settings, argv)
        if settings.compile_only:
            compiling.ahead(compile_jobs(settings.narrowed()), settings)
            return
        with Record("step", settings, draw, argv) as record:
            record.keep(lambda row: row.get("case", row["arm"]) in settings.left_out())
            measure_all(settings.narrowed(), record)


if __name__ == "__main__":
    main()
