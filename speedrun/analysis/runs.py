"""Read runs from folders and logs, and group those that differ only in seed. It needs no torch."""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from speedrun.errors import Refusal
from speedrun.logs.logfile import Start, StepLine, digest, has_diverged, read_starts, step_line
from speedrun.logs.metrics import read_metrics
from speedrun.paths import user_path

PEAK = re.compile(r"^peak memory (?:allocated|consumption): (\d+) MiB|^step:\d.* peak_mib:(\d+\.?\d*)")
END_OF_CODE = re.compile(r"^={100}$", re.MULTILINE)  # in the speedrun's logs
SEED_IN_NAME = re.compile(r"[/_-]?seed[_=-]?\d+| #\d+$")
# Settings that change neither the weights nor what a step costs.
BOOKKEEPING = re.compile(r"out_dir|resume|save_every|keep_checkpoints|val_every.*|wandb.*|.*timeout.*")
SOURCE = "source of "


@dataclass
class Run:
    name: str
    seed: int | None = None
    recipe: dict[str, Any] = field(default_factory=dict)  # see recipe_of
    steps: int = 0  # as planned, if known
    val_loss: dict[int, float] = field(default_factory=dict)  # by step
    seconds: dict[int, float] = field(default_factory=dict)
    peak_mib: float | None = None
    diverged: bool = False  # as marked in its log

    def add(self, row: dict[str, Any]) -> None:
        if "val_loss" in row:
            self.val_loss[row["step"]] = math.nan if row["val_loss"] is None else float(row["val_loss"])
        if "train_time_s" in row:
            self.seconds[row["step"]] = float(row["train_time_s"])
        if row.get("peak_mib") is not None:
            self.peak_mib = max(self.peak_mib or 0, float(row["peak_mib"]))

    def resume(self, step: int, recipe: dict[str, Any]) -> None:
        """Forget what is about to be done again, and keep track of what changed on the way."""
        self.val_loss = {at: loss for at, loss in self.val_loss.items() if at < step}
        self.seconds = {at: seconds for at, seconds in self.seconds.items() if at < step}
        for name, now in recipe.items():
            before = self.recipe.get(name, now) if step else now
            self.recipe[name] = before if str(before).split(" then ")[-1] == str(now) else f"{before} then {now}"

    @property
    def sample(self) -> int | str:
        """What it shares only with repeats of itself."""
        return self.name if self.seed is None else self.seed

    @property
    def last_step(self) -> int:
        """That of its last validation."""
        return max(self.val_loss)

    @property
    def step_ms(self) -> float | None:
        """The median, which a few slow steps do not move."""
        each = [1000 * (t - t0) / (step - step0) for (step0, t0), (step, t) in pairwise(sorted(self.seconds.items()))]
        return statistics.median(each) if each else None


@dataclass
class Group:
    """Runs that differ only in seed. Its figures are of those that have come furthest."""

    name: str
    runs: list[Run]
    by_last_loss: bool = False  # for runs that end on the clock: all count, each at the step where it ended

    @property
    def step(self) -> int:
        return max(run.last_step for run in self.runs)

    @property
    def counted(self) -> list[Run]:
        step = self.step
        return [run for run in self.runs if self.by_last_loss or step in run.val_loss]

    @property
    def left_out(self) -> list[Run]:
        return [] if self.by_last_loss else [run for run in self.runs if self.step not in run.val_loss]

    @property
    def diverged(self) -> bool:
        """Then the runs that are left would flatter the group, so no claim is made from them."""
        return any(run.diverged or not all(map(math.isfinite, run.val_loss.values())) for run in self.runs)

    @property
    def seeds(self) -> int:
        """How many stand behind its figures."""
        return len({run.sample for run in (self.runs if self.diverged else self.counted)})

    @property
    def finished(self) -> bool:
        return self.by_last_loss or all(self.step >= run.steps for run in self.counted)

    @property
    def val_steps(self) -> list[int]:
        return sorted(set.intersection(*(set(run.val_loss) for run in self.counted)))

    def losses(self, step: int | None = None) -> dict[int | str, float]:
        """By seed, at the last step unless told. Repeats of a seed are not independent, so they count as one."""
        repeats: dict[int | str, list[float]] = {}
        for run in self.counted:
            repeats.setdefault(run.sample, []).append(run.val_loss[run.last_step if step is None else step])
        return {seed: statistics.mean(losses) for seed, losses in repeats.items()}

    @property
    def curves(self) -> set[tuple[tuple[int, float], ...]]:
        """The steps and validation losses of each run."""
        return {tuple(sorted(run.val_loss.items())) for run in self.runs}

    def seconds(self, step: int) -> float | None:
        return _mean([run.seconds.get(step) for run in self.counted])

    @property
    def step_ms(self) -> float | None:
        return _mean([run.step_ms for run in self.counted])

    @property
    def peak_mib(self) -> float | None:
        return max((run.peak_mib for run in self.counted if run.peak_mib is not None), default=None)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.mean(known) if known else None


def recipe_of(settings: dict[str, Any], source_digests: dict[str, str]) -> dict[str, Any]:
    """All but the seed that makes a run what it is: its settings, and a digest of each source file."""
    recipe = {name: value for name, value in settings.items() if name != "seed" and not BOOKKEEPING.fullmatch(name)}
    return recipe | {SOURCE + name: short for name, short in source_digests.items()}


def changes(base: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """How one recipe differs from another, in what both record."""
    names = [name for name in other if name in base and str(base[name]) != str(other[name])]
    files = [name.removeprefix(SOURCE) for name in names if name.startswith(SOURCE)]
    found = [f"{name} {other[name]} (not {base[name]})" for name in names if not name.startswith(SOURCE)]
    more = f" and {len(files) - 3} more files" if len(files) > 3 else ""
    return found + [f"the {SOURCE}{', '.join(files[:3])}{more}"] * bool(files)


def _speedrun_recipe(lines: list[str]) -> dict[str, Any]:
    """The speedrun's logs open with their code, which holds the settings."""
    parts = [part.strip() for part in END_OF_CODE.split("\n".join(lines))[:-1] if part.strip()]
    return {SOURCE + "the trainer": digest(parts[0])} if parts else {}


def _resumes(start: Start, step: int, before: Start) -> bool:
    """Whether a start whose first step is this one goes on with the run of the start before it."""
    same_folder = start.settings.get("out_dir") == before.settings.get("out_dir")
    return bool(start.settings.get("resume")) and (step > 0 or same_folder)


def _falls_back(run: Run, line: StepLine) -> bool:
    validates_again_at_0 = line.step == 0 and line.val_loss is not None and 0 in run.val_loss
    return line.step < next(reversed(run.seconds)) or validates_again_at_0


def _trials(starts: list[Start]) -> list[Run]:
    """A log's runs. One goes on across the starts that resume it, and another begins where the step falls back."""
    runs: list[Run] = []
    own_starts: list[Start] = []  # those of the last run
    for start in starts:
        recipe = recipe_of(start.settings, start.source_digests)
        seed = start.settings.get("seed")
        first = True
        preamble: list[str] = []
        for text in map(str.strip, start.lines):
            if line := step_line(text):
                if first and runs and _resumes(start, line.step, own_starts[-1]):
                    runs[-1].resume(line.step, recipe if start.trained_to is not None else {})
                    runs[-1].seed = runs[-1].seed if line.step else seed
                    own_starts.append(start)
                elif first or _falls_back(runs[-1], line):
                    recipe = recipe if start.settings else _speedrun_recipe(preamble) or recipe
                    runs.append(Run("", seed if first else None, dict(recipe)))
                    own_starts = [start]
                runs[-1].steps = line.steps
                runs[-1].seconds[line.step] = line.seconds
                if line.val_loss is not None:
                    runs[-1].val_loss[line.step] = line.val_loss
                first = False
                preamble = []
            if (peak := PEAK.match(text)) and runs:
                runs[-1].add({"peak_mib": peak[1] or peak[2]})
            elif not line:
                preamble.append(text)
        if first and start.diverged_after_step is not None:  # before it logged a step
            if not (runs and _resumes(start, start.after_step, own_starts[-1])):
                runs.append(Run("", seed, recipe, start.settings.get("steps", 0)))
                own_starts = []
            own_starts.append(start)
        if runs:
            runs[-1].diverged = has_diverged(own_starts)
    return runs


def _from_metrics(file: Path) -> Run:
    """The numbers are exact here, and the log beside the file has the settings."""
    log = file.with_name("log.txt") if file.name == "metrics.jsonl" else file.with_suffix(".log")
    logged = (_trials(read_starts(log)) if log.is_file() else []) or [Run("")]
    run = Run("", logged[-1].seed, logged[-1].recipe, logged[-1].steps, diverged=logged[-1].diverged)
    for row in read_metrics(file):
        try:
            run.add(row)
        except (TypeError, ValueError):
            raise Refusal(f"{file} has a value that is not a number at step {row['step']}; mend that row") from None
    return run


def _read(path: Path, name: str) -> list[Run]:
    file = path / "metrics.jsonl" if path.is_dir() else path
    if not file.is_file():
        raise Refusal(f"{file} does not exist; give a run's out_dir, a folder of runs or a text log")
    runs = [_from_metrics(file)] if file.suffix == ".jsonl" else _trials(read_starts(file))
    for run in runs:
        if run.diverged and not run.val_loss:  # at its first validation, and it still counts against its group
            run.val_loss[0] = math.nan
    runs = [run for run in runs if run.val_loss]
    for number, run in enumerate(runs, 1):
        run.name = name if len(runs) == 1 else f"{name} #{number}"
        run.recipe = run.recipe or {SOURCE + name: ""}  # unknown, so shared with the file's other trials alone
    return runs


def _below(path: Path) -> list[Path]:
    """The runs in a folder of runs, with numbers in their order, or else the path itself."""

    def order(folder: Path) -> list[Any]:
        return [float(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+\.?\d*)", str(folder)))]

    if (path / "metrics.jsonl").is_file():
        return [path]
    return sorted((file.parent for file in path.rglob("metrics.jsonl")), key=order) or [path]


def read_sets(sets: Sequence[Sequence[Path]]) -> list[list[Run]]:
    """The runs of each list of paths. Each is read once, and named by the part of its path that is its own."""
    found = [{path: _below(Path(os.path.abspath(user_path(path)))) for path in paths} for paths in sets]
    shared = os.path.commonpath([place.parent for paths in found for places in paths.values() for place in places])
    read: dict[Path, list[Run]] = {}
    result: list[list[Run]] = []
    for paths in found:
        result.append([])
        for path, places in paths.items():
            for place in places:
                if place.resolve() not in read:
                    read[place.resolve()] = _read(place, str(place.relative_to(shared)))
                    result[-1] += read[place.resolve()]
            if not any(read[place.resolve()] for place in places):
                raise Refusal(f"{path} holds no validation loss; give a run's out_dir or a UTF-8 log with step: lines")
    return result


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """From run folders, folders of them, metrics.jsonl files and text logs: ours or the speedrun's."""
    return read_sets([paths])[0]


def group_runs(runs: Sequence[Run], by_last_loss: bool = False) -> list[Group]:
    """In order of appearance, and named by what their runs' names have in common."""
    alike: dict[str, list[Run]] = {}
    for run in runs:
        alike.setdefault(repr(sorted(run.recipe.items())), []).append(run)
    groups = []
    for members in alike.values():
        stems = [SEED_IN_NAME.sub("", run.name).lstrip("/_-") for run in members]
        groups.append(Group(os.path.commonpath(stems) if len(members) > 1 else members[0].name, members, by_last_loss))
    uses = Counter(group.name for group in groups)
    for group in groups:
        if len(group.runs) > 1 and (not group.name or uses[group.name] > 1):
            group.name = f"{group.runs[0].name} and {len(group.runs) - 1} more"
    return groups
