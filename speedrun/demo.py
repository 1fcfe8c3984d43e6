"""What a bare ./run.sh does: train dense, then BitSparse, on the bytes of Python's standard library, and compare.

Flags go to both runs.
"""

import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from speedrun.compare import compare
from speedrun.errors import Refusal, exit_on_refusal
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


def main() -> None:
    config = ROOT / "configs" / config_name()
    folder = Path("runs", time.strftime("demo_%Y%m%d_%H%M%S"))
    runs = [folder / "dense", folder / "bitsparse"]
    with exit_on_refusal(), tempfile.TemporaryDirectory() as data:
        if any(flag.partition("=")[0] in ("--out_dir", "--ffn_cache") for flag in sys.argv[1:]):
            raise Refusal("the demo sets out_dir and ffn_cache itself; for one run, use ./run.sh configs/NAME.toml")
        write_standard_library(Path(data))
        for run in runs:
            print(f"\n== {run.name} ==", flush=True)
            flags = ["--train_files", f"{data}/train.bin", "--val_files", f"{data}/val.bin"]
            flags += ["--config", str(config), "--ffn_cache", run.name, "--out_dir", str(run), *sys.argv[1:]]
            with subprocess.Popen([sys.executable, ROOT / "train_gpt.py", *flags]) as training:
                try:
                    code = training.wait()
                except KeyboardInterrupt:
                    code = training.wait()  # it got the same Ctrl-C, and is saving
            if code or not run.exists():  # --help makes no run
                sys.exit(code)
        print()
        compare(runs, folder / "comparison.png")
        if not torch.cuda.is_available():
            print("On a CPU, memory is the bytes kept for backward, and times say nothing about a GPU.")


if __name__ == "__main__":
    main()
