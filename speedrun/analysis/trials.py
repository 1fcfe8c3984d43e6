"""Arms times seeds: plan the runs, see which are over, and train the rest one after another in this process."""

import gc
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from speedrun import ranks, snapshot
from speedrun.analysis.runs import changes, recipe_of
from speedrun.config import as_flags, read_settings
from speedrun.errors import Diverged, Refusal
from speedrun.hardware import memory
from speedrun.logs.logfile import digest, digests, has_diverged, read_starts
from speedrun.logs.metrics import read_metrics
from speedrun.paths import user_path
from speedrun.state import checkpoints

MOST_TRIALS = 1_000
NAME_CHARS = 120


@dataclass(frozen=True)
class Trial:
    arm: str
    settings: Any  # train_gpt's

    @property
    def folder(self) -> Path:
        return Path(self.settings.out_dir)

    def rows(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        return read_metrics(path) if path.exists() else []

    def begun(self) -> bool:
        return bool(self.rows() or checkpoints.listed(self.folder))

    def outcome(self) -> str | None:
        """`finished`, `diverged`, or None if there is training left. Refuses a folder that holds some other run."""
        log = self.folder / "log.txt"
        starts = read_starts(log) if log.exists() else []
        if starts and not self.begun():
            starts = starts[-1:] if has_diverged(starts) else []  # at the very first validation
        if not starts:
            return None
        now = json.loads(json.dumps(asdict(self.settings)))
        before, wanted = (recipe_of(each, {}) | {"seed": each.get("seed")} for each in (starts[-1].settings, now))
        if found := changes(wanted, before):
            raise Refusal(f"{self.folder} holds a run with {', '.join(found)}; delete it, or use another out_dir")
        if any("val_loss" in row and row["step"] == self.settings.steps for row in self.rows()):
            return "finished"
        return "diverged" if has_diverged(starts) else None


def folder_name(arm: str) -> str:
    """The arm's name if that makes a plain folder name, or else one like it that no other arm has."""
    plain = re.sub(r"[^\w=,.+-]+|^[.-]", "_", arm, flags=re.ASCII)[:NAME_CHARS]
    return arm if plain == arm else f"{plain}_{digest(ascii(arm))[:6]}"


def require_few(count: int) -> None:
    if not 0 < count <= MOST_TRIALS:
        raise Refusal(f"the sweep has {count:,} trials; it must have from 1 to {MOST_TRIALS:,}")


def plan(base: Any, arms: Mapping[str, Mapping[str, Any]], seeds: Sequence[int]) -> list[Trial]:
    """Seed by seed, so that a sweep that is cut short has pairs to compare. An arm may be named ""."""
    require_few(len(arms) * len(seeds))
    if not all(isinstance(seed, int) and 0 <= seed < 2**63 for seed in seeds):
        raise Refusal(f"the seeds are {list(seeds)}; each must be a whole number from 0 to 2**63 - 1")
    checked = {}
    for arm, overrides in arms.items():
        if taken := sorted({"seed", "out_dir", "resume", "config"} & overrides.keys()):
            raise Refusal(f"the arm {arm} sets {taken[0]}, which is the sweep's to set; leave it out")
        checked[arm] = read_settings(type(base), as_flags(asdict(base) | dict(overrides)))
    trials = []
    for seed in dict.fromkeys(seeds):
        for arm, settings in checked.items():
            folder = _folder(base.out_dir, folder_name(arm), seed)
            trials.append(Trial(arm, replace(settings, seed=seed, out_dir=folder, resume=True)))
    if len({trial.folder for trial in trials}) < len(trials):
        raise Refusal(f"out_dir {base.out_dir} gives two trials one folder; put {{arm}} in it as well as {{seed}}")
    return trials


def _folder(out_dir: str, arm: str, seed: int) -> str:
    if "{seed}" not in out_dir:
        out_dir = os.path.join(out_dir, "" if "{arm}" in out_dir else "{arm}", "seed{seed}")
    return str(user_path(out_dir.replace("{seed}", str(seed)).replace("{arm}", arm or ".")))


def run(
    trials: Sequence[Trial], train: Callable[[Any, torch.device], int], device: torch.device, source: snapshot.Source
) -> int:
    """Every rank calls it, inside ranks.joined. Returns the exit code: that of a trial that was stopped, or 0."""
    # Rank 0 decides, as another node may see the folders late.
    outcomes = ranks.gather_objects([trial.outcome() for trial in trials] if ranks.rank() == 0 else None)[0]
    arms, compiler = len({trial.arm for trial in trials}), torch.compiler.config
    # Each arm may need compiled code of its own, and all of it is kept for the next seed.
    limits = {name: arms * getattr(compiler, name) for name in ("recompile_limit", "accumulated_recompile_limit")}
    with compiler.patch(limits):  # type: ignore[attr-defined]
        for number, (trial, outcome) in enumerate(zip(trials, outcomes, strict=True), 1):
            if ranks.rank() == 0:
                remark = f" has {outcome}{_other_code(trial, source)}" if outcome else ""
                print(f"== trial {number} of {len(trials)}: {trial.folder}{remark}", flush=True)
            if not outcome and (code := _attempt(trial, train, device)):
                return code
    return 0


def _other_code(trial: Trial, source: snapshot.Source) -> str:
    files = snapshot.differences(read_starts(trial.folder / "log.txt")[-1].source_digests, digests(source))
    return f"; warning: it ran other code in {files}" if files else ""


def _attempt(trial: Trial, train: Callable[[Any, torch.device], int], device: torch.device) -> int:
    gc.collect()  # the last trial's model would count in this one's memory
    torch.cuda.empty_cache()
    memory.cap(math.inf, device)
    try:
        with memory.refusing_out_of_memory(asdict(trial.settings)):
            return train(trial.settings, device)
    except Diverged:  # the trial's log has marked it
        return 0
