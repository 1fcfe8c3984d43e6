"""Train each arm with the same seeds, and give each difference in validation loss with its interval."""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

import sweep
import train_gpt
from benchmarks import compiling, gpt, plot
from benchmarks.record import Record
from speedrun import verdict
from speedrun.analysis import trials
from speedrun.analysis.trials import Trial
from speedrun.config import as_flags, read_settings, setting
from speedrun.data import fineweb
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.logs import logfile
from speedrun.state import checkpoints

# Two arms come a second time: FP8, for overrides to give it more steps, and the one that must repeat exactly.
Arm = Literal[gpt.TrainerArm, "lean_bitsparse_fp8_longer", "lean_bitsparse_again"]
Result = tuple[plot.Row, dict[str, bytes]]  # a run's row, and its files by name


@dataclass(frozen=True)
class Settings:
    run_config: str = setting("configs/short.toml", "the trainer's config, of which each arm changes only its switches")
    train_files: str = setting("", "glob of training shards; by default run_config's")
    val_files: str = setting("", "glob of validation shards; by default run_config's")
    overrides: tuple[str, ...] = setting((), "settings of the trainer, as in [steps=100, dense.microbatch_seqs=16]")
    arms: tuple[Arm, ...] = setting(("dense", "bitsparse", "lean_bitsparse"), "arms to run with every seed")
    first_seed_arms: tuple[Arm, ...] = setting((), "further arms to run with the first seed only")
    only: tuple[Arm, ...] = setting((), "train just these arms, and keep the record's runs of the others")
    seeds: tuple[int, ...] = setting((0, 1, 2, 3), "seeds of the initial weights")
    at_once: int = setting(1, "runs that share the GPUs; with more than 1, no times are reported", least=1)
    timed: bool = setting(True, "report times; pass false if something else uses the GPUs")
    compile_only: bool = setting(False, "fill the compiler's cache, with little GPU memory, and train nothing")
    runs_dir: str = setting("runs/loss", "folder for the runs, checkpoints included")
    resume: bool = setting(False, "continue the runs in runs_dir; no times are reported")
    out_dir: str = setting("records/loss", "folder of the record")

    def __post_init__(self) -> None:
        if not self.arms or not self.seeds:
            raise Refusal("arms and seeds must each list something")
        if unknown := set(self.only) - {*self.arms, *self.first_seed_arms}:
            raise Refusal(f"only names {min(unknown)}, which is not among the arms; add it to --arms")

    @property
    def reports_times(self) -> bool:
        return self.timed and self.at_once == 1 and not self.resume


def plan(settings: Settings) -> list[Trial]:
    given = {"config": settings.run_config, "train_files": settings.train_files, "val_files": settings.val_files}
    flags = as_flags({name: value for name, value in given.items() if value})
    arms: dict[str, dict[str, Any]] = {arm: gpt.switches(arm) for arm in (*settings.arms, *settings.first_seed_arms)}
    for override in settings.overrides:
        name, _, value = override.partition("=")
        arm, _, name = name.rpartition(".")
        if not arm:
            flags.append(f"--{override}")
        elif arm in get_args(Arm):
            arms.get(arm, {})[name] = value  # the config may name an arm that --arms has left out
        else:
            raise Refusal(f"overrides has {override}, but {arm} is no arm; write SETTING=VALUE or ARM.SETTING=VALUE")
    base = read_settings(train_gpt.Settings, [*flags, f"--out_dir={settings.runs_dir}/{{arm}}_seed{{seed}}"])
    planned = trials.plan(base, arms, settings.seeds)
    return [trial for trial in planned if trial.arm in settings.arms or trial.settings.seed == settings.seeds[0]]


def console_of(share: list[Trial]) -> Path:
    return share[0].folder / "console.txt"


def start(share: list[Trial], settings: Settings, gpus: int) -> subprocess.Popen:
    """One sweep over some seeds of one arm, which therefore compiles once."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={gpus}"]
    torchrun += ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    flags = as_flags(asdict(share[0].settings) | {"out_dir": f"{settings.runs_dir}/{share[0].arm}_seed{{seed}}"})
    flags += ["--seeds", *(str(trial.settings.seed) for trial in share)]
    share[0].folder.mkdir(parents=True, exist_ok=True)
    with console_of(share).open("wb") as console:
        return subprocess.Popen([*torchrun, sweep.__file__, *flags], stdout=console, stderr=console)


def row_of(trial: Trial) -> plot.Row:
    return {"kind": "run", "arm": trial.arm, "seed": trial.settings.seed}


def result_of(trial: Trial, timed: bool) -> Result:
    metrics = trial.rows()
    steps, curve = ([row for row in metrics if kind in row] for kind in ("train_loss", "val_loss"))
    log, sources = logfile.without_source(trial.folder / "log.txt")
    files = {name: text.encode() for name, text in {f"{trial.folder.name}.log": log, **sources}.items()}
    files[f"{trial.folder.name}.jsonl"] = (trial.folder / "metrics.jsonl").read_bytes()
    row = row_of(trial) | {"files": list(files)}
    if trial.outcome() == "diverged":
        return row | {"error": "Diverged"}, files
    row |= {"steps": curve[-1]["step"], "val_loss": curve[-1]["val_loss"], "nonzero": curve[-1]["nonzero"]}
    row["peak_mib"] = max(step["peak_mib"] for step in steps)
    row["weights_sha256"] = gpt.digest(checkpoints.read_weights(trial.folder)[0])
    if timed:
        row |= {"ms": statistics.median(step["step_ms"] for step in steps), "train_time_s": curve[-1]["train_time_s"]}
    if misses := [step["arena_miss_share"] for step in steps if "arena_miss_share" in step]:
        row |= {"steps_with_misses": sum(map(bool, misses)), "arena_miss_share_by_step": [round(m, 4) for m in misses]}
    row["curve"] = [{key: point[key] for key in ("step", "val_loss", "nonzero_by_layer")} for point in curve]
    return row, files


def train(planned: list[Trial], settings: Settings, gpus: int) -> Iterator[Result]:
    """Each result as its run ends. With fewer arms than at_once, an arm's seeds are shared out."""
    arms = list(dict.fromkeys(trial.arm for trial in planned))
    parts = max(1, settings.at_once // len(arms))
    shares = ([trial for trial in planned if trial.arm == arm][part::parts] for arm in arms for part in range(parts))
    waiting, unrecorded, failed = list(filter(None, shares)), list(planned), []
    running: dict[subprocess.Popen, list[Trial]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < settings.at_once:
                share = waiting.pop(0)
                running[start(share, settings, gpus)] = share
                print(f"training {share[0].arm}; its output goes to {console_of(share)}", flush=True)
            time.sleep(0.5)
            for process, share in list(running.items()):
                code = process.poll()
                while (left := [trial for trial in share if trial in unrecorded]) and left[0].outcome():
                    unrecorded.remove(left[0])
                    yield result_of(left[0], settings.reports_times)
                if code is not None:
                    del running[process]
                    console = console_of(share).read_text(encoding="utf-8", errors="replace")
                    if left and "error: out of GPU memory" in console:
                        yield row_of(left[0]) | {"out_of_memory": True}, {}
                    elif left:
                        print(*console.splitlines()[-60:], sep="\n", file=sys.stderr, flush=True)
                        failed.append(console_of(share))
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
    if failed:
        raise Refusal(f"{len(failed)} sweep(s) failed; see {failed[0]}, then pass --resume true")


def differences(runs: list[plot.Row], arms: Sequence[str]) -> Iterator[plot.Row]:
    """Each arm against each one before it."""
    losses: dict[str, dict[int, Any]] = {
        arm: {run["seed"]: run.get("val_loss") for run in plot.select(runs, arm=arm)} for arm in arms
    }
    whole = [arm for arm in losses if losses[arm] and None not in losses[arm].values()]
    for base, other in itertools.combinations(whole, 2):
        if seeds := sorted(losses[base].keys() & losses[other].keys()):
            gap = verdict.paired_difference(*([losses[arm][seed] for seed in seeds] for arm in (base, other)))
            row = {"kind": "difference", "arm": other, "against": base, "pairs": gap.pairs, "mean": gap.mean}
            paired = [run for run in runs if run["arm"] in (base, other) and run["seed"] in seeds]
            if all("train_time_s" in run for run in paired):
                times = {arm: sum(run["train_time_s"] for run in own) for arm, own in plot.grouped(paired).items()}
                row["time_ratio"] = times[other] / times[base]
            yield row | ({"low": gap.low, "high": gap.high} if gap.pairs > 1 else {})


def draw(results: plot.Results) -> Figure:
    figure, (curves, gaps, layers, misses) = plot.panels(results, "Validation loss by arm and seed", 2, 2)
    order = [*results["settings"]["arms"], *results["settings"]["first_seed_arms"]]
    runs = sorted((row for row in results["rows"] if "curve" in row), key=lambda r: (order.index(r["arm"]), r["seed"]))
    for number, (arm, own) in enumerate(plot.grouped(runs).items()):
        label = f"{arm}: {statistics.mean(run['val_loss'] for run in own):.4f} (n = {len(own)})"
        for run in own:
            looks: dict[str, Any] = {"color": f"C{number}", "linewidth": 1, "label": label if run is own[0] else None}
            curves.plot(*zip(*((at["step"], at["val_loss"]) for at in run["curve"][1:]), strict=True), **looks)
            if shares := run.get("arena_miss_share_by_step"):
                misses.plot(range(1, len(shares) + 1), shares, **looks)
    pairs = plot.select(results["rows"], kind="difference")
    for place, row in enumerate(pairs):
        gaps.errorbar(row["mean"], -place, xerr=row.get("high", row["mean"]) - row["mean"], fmt="ko", capsize=4)
    gaps.axvline(0, color="gray", linewidth=0.8)
    gaps.set_yticks(
        [-place for place in range(len(pairs))], [f"{row['arm']} − {row['against']}" for row in pairs], fontsize=6
    )
    gaps.set(title="Last loss, paired by seed, with 95% intervals", ymargin=0.3)
    gaps.locator_params("x", nbins=5)
    if runs:
        by_layer = list(zip(*(at["nonzero_by_layer"] for at in runs[0]["curve"]), strict=True))
        for layer, shares in enumerate(by_layer):
            color = colormaps["viridis"](layer / len(by_layer))
            layers.plot([at["step"] for at in runs[0]["curve"]], shares, color=color, label=str(layer))
        layers.set(title=f"Nonzero share by layer: {runs[0]['arm']}, seed {runs[0]['seed']}", ylim=(0, 0.7))
        curves.legend(fontsize=8)
        layers.legend(fontsize=7, ncols=6, loc="upper right")
    curves.set(title="Validation loss")
    misses.set(title="Share of tiles that missed the arena")
    for axes in (curves, layers, misses):
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    return figure


def measure(settings: Settings, argv: Sequence[str] | None) -> None:
    everything, gpus = plan(settings), max(1, torch.cuda.device_count())
    planned = [trial for trial in everything if trial.arm in (settings.only or [trial.arm])]
    if settings.compile_only:
        compiled = {
            trial.arm: trial.settings for trial in planned if trial.settings.compile and not trial.settings.lean
        }
        jobs = {arm: partial(gpt.compile_trainer, run, run.microbatch_rows(gpus)) for arm, run in compiled.items()}
        compiling.ahead(jobs, compiling.Settings(compile_only=True))
        return
    for trial in planned:
        if trial.begun() and not settings.resume:
            raise Refusal(f"{trial.folder} holds a run; pass --resume true to continue it, or another --runs_dir")
        trial.outcome()  # refuses a run with other settings
    most = max((trial.settings for trial in planned), key=lambda run: run.steps * run.batch_tokens)
    fineweb.fetch_needed(most.train_files, most.val_files, most.steps, most.batch_tokens)
    sweep.check(planned, gpus)
    others = {(trial.arm, trial.settings.seed) for trial in everything if trial not in planned}
    with Record("loss", settings, draw, argv) as record:
        if settings.at_once > 1 or not settings.timed:
            record.note("This command's runs shared the GPU, so the times in their logs and metrics mean nothing.")
        record.keep(lambda row: (row["arm"], row.get("seed")) in others)
        for row, files in train(planned, settings, gpus):
            record.claim(*(name for name in files if name not in record.results["files"]))
            record.add(row)
            for name, content in files.items():
                record.write(name, content)
        for row in list(differences(record.rows, [*settings.arms, *settings.first_seed_arms])):
            record.add(row)


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal():
        measure(read_settings(Settings, argv), argv)


if __name__ == "__main__":
    main()
