"""What a bare ./run.sh does: train dense, BitSparse and the default on the bytes of Python's standard library.

Flags go to every run. The runs share this process, so that nothing is imported or traced twice.
"""

import io
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

import train_gpt
from speedrun import compare, ranks, verdict
from speedrun.analysis.compare_figure import draw
from speedrun.analysis.runs import Group, Run
from speedrun.compiling import WITHOUT_LEAN
from speedrun.config import as_flags, read_settings
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import machine, memory
from speedrun.logs.logfile import read_starts, step_line
from speedrun.shards import write_shard

ROOT = Path(__file__).resolve().parents[1]
VAL_BYTES = 1 << 19
LARGE_GPU_BYTES = 30 << 30


def write_standard_library(folder: Path) -> None:
    """A byte is a token, and a zero precedes each file. Shuffled, so that validation is like training."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
    files = sorted(
        path for path in library.rglob("*.py") if path.is_file() and not left_out & set(path.relative_to(library).parts)
    )
    random.Random(0).shuffle(files)
    tokens = np.frombuffer(b"".join(b"\0" + path.read_bytes() for path in files), np.uint8)
    write_shard(folder / "val.bin", tokens[:VAL_BYTES])
    write_shard(folder / "train.bin", tokens[VAL_BYTES:])


def config_name() -> str:
    if not torch.cuda.is_available():
        return "demo_cpu.toml"
    large = torch.cuda.get_device_properties(0).total_memory >= LARGE_GPU_BYTES
    return "demo_large_gpu.toml" if large else "demo_gpu.toml"


def arms(base: train_gpt.Settings) -> dict[str, train_gpt.Settings]:
    return {
        "dense": replace(base, ffn_cache="dense", **WITHOUT_LEAN),
        "bitsparse": replace(base, ffn_cache="bitsparse", **WITHOUT_LEAN),
        "default": replace(base, ffn_cache="bitsparse", lean=True),
        "dense_other_seed": replace(base, ffn_cache="dense", seed=base.seed ^ 1, **WITHOUT_LEAN),
    }


class _Steps(io.StringIO):
    """Takes the trainer's output, which is in its log too, and moves a bar at each step."""

    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self._bar = bar

    def write(self, text: str) -> int:
        line = step_line(text)
        if line and line.train_loss is not None:
            self._bar.set_postfix_str(f"loss {line.train_loss:.3f}", refresh=False)
            self._bar.update()
        return len(text)


def compile_at_once(planned: list[train_gpt.Settings], folder: str) -> None:
    """One step of each run, side by side, which fills the compilers' caches. A run that fails says why in its turn."""
    first, *others = (replace(each, steps=1, wandb=False, out_dir=f"{folder}/{at}") for at, each in enumerate(planned))
    with ExitStack() as stack, redirect_stdout(io.StringIO()):
        for settings in others:
            command = [sys.executable, str(ROOT / "train_gpt.py"), *as_flags(vars(settings))]
            stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        if code := train_one(first):
            sys.exit(code)


def train_one(settings: train_gpt.Settings) -> int:
    device = ranks.own_device()
    with memory.refusing_out_of_memory(vars(settings)), ranks.joined(device):
        return train_gpt.train(settings, device)


def train(planned: dict[str, train_gpt.Settings], folder: Path) -> int:
    steps = sum(settings.steps for settings in planned.values())
    with tqdm(total=steps, unit="step", leave=False, disable=None) as bar, redirect_stdout(_Steps(bar)):
        for name, settings in planned.items():
            bar.set_description(name)
            bar.set_postfix_str("starting")
            if code := train_one(replace(settings, out_dir=str(folder / name))):
                start = read_starts(folder / name / "log.txt")[-1]
                bar.write(f"stopped after step {start.trained_to or 0} of {folder / name}", file=sys.stderr)
                return code
    return 0


def conclusion(dense: Run, sparse: Run, default: Run, other: Run) -> list[str]:
    def gain(run: Run, over: Run) -> str:
        times = f" and {run.step_ms / over.step_ms:.2f}x the time" if run.step_ms and over.step_ms else ""
        return f"{(run.peak_mib or 0) / (over.peak_mib or 1):.2f}x the memory{times}"

    def gap(run: Run) -> float:
        return run.val_loss[max(run.val_loss)] - dense.val_loss[max(dense.val_loss)]

    return [
        f"BitSparse alone takes {gain(sparse, dense)} of dense.",
        f"The default adds lean, and takes {gain(default, sparse)} of BitSparse alone.",
        f"Their losses differ from dense's by {gap(sparse):+.4f} and {gap(default):+.4f}.",
        f"Another seed alone moves it by {gap(other):+.4f}, so a gap of about that size is run-to-run noise.",
        "docs/sweeps.md shows how to put an interval on a gap.",
    ]


def main() -> None:
    memory.configure_allocator()
    folder = Path("runs", time.strftime("demo_%Y%m%d_%H%M%S"))
    with exit_on_refusal(), tempfile.TemporaryDirectory() as data:
        if any(flag.partition("=")[0] in ("--out_dir", "--ffn_cache") for flag in sys.argv[1:]):
            raise Refusal("the demo sets out_dir and ffn_cache itself; for one run, use ./run.sh configs/NAME.toml")
        flags = ["--train_files", f"{data}/train.bin", "--val_files", f"{data}/val.bin"]
        base = read_settings(
            train_gpt.Settings, [*flags, "--config", str(ROOT / "configs" / config_name()), *sys.argv[1:]]
        )
        machine.check(base)
        write_standard_library(Path(data))
        where = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
        print(f"Training {base.num_layers} layers for {base.steps} steps, four times, on {where}.", flush=True)
        planned = arms(base)
        if base.compile:
            print("Compiling first.", flush=True)
            compile_at_once([planned[name] for name in ("dense", "bitsparse", "default")], data)
        if code := train(planned, folder):
            sys.exit(code)
        runs = compare.read_runs([folder / name for name in planned])
        print("", compare.run_table(runs), "", *conclusion(*runs), sep="\n")
        if not torch.cuda.is_available():
            print("On a CPU, memory is the bytes kept for backward, and times say nothing about a GPU.")
        draw([Group(run.name, [run]) for run in runs], verdict.TARGET, folder / "comparison.png")
        print(f"plot: {folder / 'comparison.png'}")


if __name__ == "__main__":
    main()
