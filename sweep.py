"""Train several seeds, or a grid of settings times seeds, in one process. Started again, it skips what is finished.

    python sweep.py --config configs/short.toml --grid muon_lr 0.035 0.02 --seeds 0 1 2 3 --out_dir runs/muon_lr
    torchrun --nproc_per_node=8 sweep.py --seeds 0 1 2 3

Any other flag is the trainer's, and goes to every trial: see python train_gpt.py --help.
"""

if __name__ == "__main__":  # before the slow imports, so that every trial runs the code that was there at the start
    from pathlib import Path

    from speedrun import snapshot

    snapshot.freeze(Path(__file__).with_name("train_gpt.py"))

import argparse
import itertools
import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist

import train_gpt
from speedrun import ranks, snapshot
from speedrun.analysis import trials
from speedrun.config import as_flags, read_settings
from speedrun.data import batches
from speedrun.errors import Refusal
from speedrun.hardware import machine, memory
from speedrun.paths import user_path
from speedrun.state import checkpoints
from train_gpt import Settings

__all__ = ["sweep"]


def sweep(base: Settings, arms: Mapping[str, Mapping[str, Any]], seeds: Sequence[int]) -> int:
    """Train each arm, a name and the settings that it changes, with each seed, into base.out_dir/ARM/seedN.

    Under torchrun every rank calls it. Returns the exit code, which is not 0 if a signal stopped it.
    """
    memory.configure_allocator()
    return run(trials.plan(base, arms, seeds), ranks.meet())


def check(planned: Sequence[trials.Trial], rank_count: int) -> None:
    """Refuse now what the last arm would refuse hours from now."""
    for settings in {trial.arm: trial.settings for trial in planned}.values():
        machine.check(settings)
        settings.microbatch_rows(rank_count)
        batches.plan_batches(settings.train_files, settings.batch_tokens, settings.steps, settings.repeat_data)
        batches.validation_rows(settings.val_files, settings.val_tokens, settings.seq_len, settings.vocab_size)
    check_initial_weights(planned)


def check_initial_weights(planned: Sequence[trials.Trial]) -> None:
    """Load each arm's init_from into its model, unless no trial will read it or an earlier trial writes it."""
    checked: set[str] = set()
    for number, trial in enumerate(planned):
        if not trial.settings.init_from or trial.arm in checked or checkpoints.listed(trial.folder):
            continue
        checked.add(trial.arm)
        weights = user_path(trial.settings.init_from).resolve()
        if not any(weights.is_relative_to(earlier.folder.resolve()) for earlier in planned[:number]):
            train_gpt.build_model(replace(trial.settings, microbatch_seqs=1), torch.device("cpu"))


def run(planned: Sequence[trials.Trial], store: dist.Store) -> int:
    if "WANDB_SWEEP_ID" in os.environ:
        raise Refusal("a wandb agent takes one run from each command; make train_gpt.py the sweep's program")
    check(planned, ranks.count())
    device = ranks.own_device()
    with ranks.joined(device, store, planned[0].settings.rank_timeout):
        return trials.run(planned, train_gpt.train, device, snapshot.read(train_gpt.__file__))


def grid_arms(grid: list[list[str]], flags: list[str]) -> dict[str, dict[str, Any]]:
    """An arm for each combination of values. With no grid, that is one arm without a name."""
    axes: dict[str, list[str]] = {}
    for name, *values in grid:
        if name in ("seed", "out_dir", "resume"):
            raise Refusal(f"{name} is the sweep's to set, so it cannot be in --grid; give seeds as in --seeds 0 1 2")
        if not values:
            raise Refusal(f"--grid {name} has no values; write them with spaces, as in --grid muon_lr 0.035 0.02")
        axes.setdefault(name, []).extend(values)
    trials.require_few(math.prod(map(len, axes.values())))
    arms = {}
    for chosen in itertools.product(*axes.values()):
        point = dict(zip(axes, chosen, strict=True))
        settings = asdict(read_settings(Settings, [*flags, *as_flags(point)]))
        # Named by the value as read, so that 0.020 finds the trials of 0.02.
        name = ",".join(f"{key}={settings.get(key, text)}" for key, text in point.items())
        arms[name] = {key: value for key, value in settings.items() if key not in ("seed", "out_dir", "resume")}
    return arms


def plan(argv: Sequence[str] | None) -> list[trials.Trial]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--seeds", nargs="+", type=int, metavar="SEED", help="seeds for each arm (default: the setting seed)")
    add("--grid", nargs="+", action="append", default=[], metavar=("SETTING", "VALUE"), help="may be repeated")
    own, flags = parser.parse_known_args(argv)
    base = read_settings(Settings, flags)
    return trials.plan(base, grid_arms(own.grid, flags), own.seeds or [base.seed])


def folders_to_compare(planned: Sequence[trials.Trial]) -> list[str]:
    """The first arm, which is then the baseline, and the folder of all arms. Without such folders, every trial."""
    arms = list(dict.fromkeys(str(trial.folder.parent) for trial in planned))
    if not all(trial.folder.name == f"seed{trial.settings.seed}" for trial in planned):
        return [str(trial.folder) for trial in planned]
    return list(dict.fromkeys([arms[0], os.path.commonpath(arms) or "."]))


def main(argv: Sequence[str] | None = None) -> None:
    memory.configure_allocator()
    store = ranks.meet()
    with ranks.exit_on_refusal(store):
        planned = plan(argv)
        code = run(planned, store)
    if ranks.rank() == 0 and code:
        print("the sweep has stopped; the same command goes on from here")
    elif ranks.rank() == 0:
        print(f"compare with: python -m speedrun.compare {shlex.join(folders_to_compare(planned))}")
    sys.exit(code)


if __name__ == "__main__":
    main()
