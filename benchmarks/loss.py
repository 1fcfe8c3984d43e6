"""Train each arm with several seeds through torchrun, so that the gap between arms stands beside the seed noise."""

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

import train_gpt
from benchmarks import compiling, gpt, plot
from benchmarks.record import Record
from speedrun import batches, fineweb
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.metrics import read_metrics

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Settings:
    run_config: str = setting("configs/short.toml", "the trainer's config, of which each arm changes only its switches")
    train_files: str = setting("", "glob of training shards; by default run_config's")
    val_files: str = setting("", "glob of validation shards; by default run_config's")
    arms: tuple[gpt.TrainerArm, ...] = setting(
        ("dense", "bitsparse", "bitsparse_signpacked"), "arms to run with every seed"
    )
    first_seed_arms: tuple[gpt.TrainerArm, ...] = setting((), "further arms to run with the first seed only")
    seeds: tuple[int, ...] = setting((0, 1), "seeds of the initial weights")
    at_once: int = setting(1, "runs that share the GPUs; with more than 1, no times are reported", least=1)
    compile_only: bool = setting(False, "fill the compiler's cache, with little GPU memory, and train nothing")
    runs_dir: str = setting("runs/loss", "folder for the runs, checkpoints included")
    resume: bool = setting(False, "continue the runs in runs_dir; no times are reported")
    out_dir: str = setting("records/loss", "folder of the record")

    def __post_init__(self) -> None:
        if not self.arms or not self.seeds:
            raise Refusal("arms and seeds must each list something")


@dataclass
class Run:
    arm: str
    seed: int
    flags: list[str]
    settings: train_gpt.Settings
    shown_steps: set[int] = field(default_factory=set)

    @property
    def folder(self) -> Path:
        return Path(self.settings.out_dir)

    @property
    def name(self) -> str:
        return self.folder.name

    def metrics(self) -> list[plot.Row]:
        path = self.folder / "metrics.jsonl"
        return read_metrics(path) if path.exists() else []


def plan(settings: Settings) -> list[Run]:
    """Seed by seed. A further arm comes second, where it can train while the first run compiles."""
    pairs = [(arm, seed) for seed in settings.seeds for arm in settings.arms]
    pairs[1:1] = [(arm, settings.seeds[0]) for arm in settings.first_seed_arms]
    runs = []
    for arm, seed in dict.fromkeys(pairs):
        values = gpt.switches(arm) | {"seed": seed, "resume": settings.resume}
        values |= {"config": settings.run_config, "train_files": settings.train_files, "val_files": settings.val_files}
        values["out_dir"] = str(Path(settings.runs_dir) / f"{arm}_seed{seed}")
        flags = [f"--{name}={value}" for name, value in values.items() if value != ""]
        runs.append(Run(arm, seed, flags, read_settings(train_gpt.Settings, flags)))
    return runs


def check(runs: list[Run]) -> None:
    """Refuse once, here, what every run would."""
    for run in runs:
        if run.metrics() and not run.settings.resume:
            raise Refusal(f"{run.folder} holds a run; pass --resume true to continue it, or another --runs_dir")
    first = runs[0].settings
    fineweb.fetch_needed(first.train_files, first.val_files, first.steps, first.batch_tokens)
    batches.plan_batches(first.train_files, first.batch_tokens, first.steps, first.repeat_data)
    batches.validation_rows(first.val_files, first.val_tokens, first.seq_len, first.vocab_size)


def compile_jobs(runs: list[Run]) -> dict[str, partial[None]]:
    gpus = max(1, torch.cuda.device_count())
    compiled = [run for run in runs if run.settings.compile and not run.settings.lean]
    return {run.arm: partial(gpt.compile_trainer, run.settings, run.settings.microbatch_rows(gpus)) for run in compiled}


def start(run: Run) -> subprocess.Popen:
    run.folder.mkdir(parents=True, exist_ok=True)
    with (run.folder / "console.txt").open("wb") as console:
        return subprocess.Popen([sys.executable, ROOT / "launch.py", *run.flags], stdout=console, stderr=console)


def summary(run: Run, timed: bool) -> plot.Row:
    metrics = run.metrics()
    steps = [row for row in metrics if "train_loss" in row]
    curve = [row for row in metrics if "val_loss" in row]
    row = {"arm": run.arm, "seed": run.seed, "steps": curve[-1]["step"], "val_loss": curve[-1]["val_loss"]}
    row |= {"nonzero": curve[-1]["nonzero"], "peak_mib": max(step["peak_mib"] for step in steps)}
    if timed:
        row["ms"] = statistics.median(step["step_ms"] for step in steps)
    if "arena_miss_share" in steps[0]:
        misses = [step["arena_miss_share"] for step in steps]
        row |= {"steps_with_misses": sum(map(bool, misses)), "arena_miss_share_by_step": [round(m, 4) for m in misses]}
    return row | {"curve": [{key: point[key] for key in ("step", "val_loss", "nonzero_by_layer")} for point in curve]}


def finish(run: Run, code: int, settings: Settings, record: Record) -> bool:
    """Record a run that has ended. Returns whether it gave a result, as running out of memory does."""
    console = (run.folder / "console.txt").read_text(encoding="utf-8", errors="replace")
    if code == 0:
        record.add(summary(run, timed=settings.at_once == 1 and not settings.resume))
    elif "error: out of GPU memory" in console:
        record.add({"arm": run.arm, "seed": run.seed, "out_of_memory": True})
    else:
        record.say(f"{run.name} failed with exit code {code}")
        print(*console.splitlines()[-20:], sep="\n", file=sys.stderr, flush=True)
        return False
    for source, suffix in (("log.txt", "log"), ("metrics.jsonl", "jsonl")):
        if (run.folder / source).exists():
            record.write(f"{run.name}.{suffix}", (run.folder / source).read_bytes())
    return True


def train_all(runs: list[Run], settings: Settings, record: Record) -> None:
    waiting, failed = list(runs), []
    running: list[tuple[Run, subprocess.Popen]] = []
    first = {run.arm for run in runs[: settings.at_once]}
    jobs = compile_jobs([run for run in runs if run.arm not in first]) if settings.at_once > 1 else {}
    with compiling.started(jobs, len(jobs)) as compilers:
        try:
            while waiting or running:
                compiler = compilers.get(waiting[0].arm) if waiting else None
                if waiting and len(running) < settings.at_once and (compiler is None or compiler.done()):
                    record.say(f"starting {waiting[0].name}")
                    running.append((waiting[0], start(waiting.pop(0))))
                time.sleep(0.25)
                for run, process in list(running):
                    for row in run.metrics():
                        if "val_loss" in row and row["step"] not in run.shown_steps:
                            run.shown_steps.add(row["step"])
                            record.say(f"{run.name} step:{row['step']} val_loss:{row['val_loss']:.5f}")
                    if process.poll() is not None:
                        running.remove((run, process))
                        if not finish(run, process.returncode, settings, record):
                            failed.append(run)
        finally:
            for _, process in running:
                process.terminate()
            for _, process in running:
                process.wait()
    if failed:
        raise Refusal(f"{len(failed)} run(s) failed; see {failed[0].folder / 'console.txt'}, then pass --resume true")


def draw(results: plot.Results) -> Figure:
    figure, (curves, gaps, layers, misses) = plot.panels(results, "Validation loss by arm and seed", 2, 2)
    runs = [row for row in results["rows"] if "curve" in row]
    order = [*results["settings"]["arms"], *results["settings"]["first_seed_arms"]]
    runs.sort(key=lambda run: (order.index(run["arm"]), run["seed"]))
    if not runs:
        return figure
    base = {point["step"]: point["val_loss"] for point in runs[0]["curve"]}
    for run in runs:
        looks = plot.style(run["arm"])
        if run["arm"].startswith("lean_"):
            looks["color"] = "#333333"
        looks |= {"linestyle": "-" if run["seed"] == runs[0]["seed"] else "--", "linewidth": 1}
        steps, losses = zip(*((point["step"], point["val_loss"]) for point in run["curve"][1:]), strict=True)
        curves.plot(steps, losses, label=f"{run['arm']}, seed {run['seed']}: {run['val_loss']:.4f}", **looks)
        gaps.plot(steps, [loss - base[step] for step, loss in zip(steps, losses, strict=True)], **looks)
        if shares := run.get("arena_miss_share_by_step"):
            misses.plot(range(1, len(shares) + 1), shares, markevery=[], **looks)
    by_layer = list(zip(*(point["nonzero_by_layer"] for point in runs[0]["curve"]), strict=True))
    for layer, shares in enumerate(by_layer):
        layers.plot(list(base), shares, color=colormaps["viridis"](layer / len(by_layer)), label=str(layer))
    first = f"{runs[0]['arm']}, seed {runs[0]['seed']}"
    curves.set(title="Validation loss")
    gaps.set(title=f"Difference from {first}")
    layers.set(title=f"Nonzero share by layer: {first}", ylim=(0, 0.7))
    misses.set(title="Share of tiles that missed the arena")
    curves.legend(fontsize=8)
    layers.legend(fontsize=7, ncols=6, loc="upper right")
    for axes in (curves, gaps, layers, misses):
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        runs = plan(settings)
        if settings.compile_only:
            compiling.ahead(compile_jobs(runs), compiling.Settings(compile_only=True))
            return
        with Record("loss", settings, draw, argv) as record:
            record.claim(*(f"{run.name}.{suffix}" for run in runs for suffix in ("log", "jsonl")))
            check(runs)
            if settings.at_once > 1:
                record.note("The runs shared the GPU, so the times in their logs and metrics mean nothing.")
            train_all(runs, settings, record)


if __name__ == "__main__":
    main()
