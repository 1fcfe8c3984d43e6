"""Run an experiment's committed config in this process and on the CPU, with flags that shrink it."""

import json
import os
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import plot
from speedrun.shards import write_shard

ROOT = Path(__file__).parents[2]
SIZES = {"vocab_size": 64, "num_layers": 1, "model_dim": 128, "seq_len": 16}


def shards(folder):
    for seed, name in enumerate(("train_0.bin", "val_0.bin")):
        write_shard(folder / name, np.random.RandomState(seed).zipf(1.3, 4096) % 64)
    return {"train_files": str(folder / "train_*.bin"), "val_files": str(folder / "val_*.bin")}


def measure(experiment, out_dir, **flags):
    """The results, after checking what every record must have."""
    name = experiment.__name__.removeprefix("benchmarks.")
    words = [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flags.items()]
    with (
        mock.patch("torch.cuda.is_available", return_value=False),
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
    ):
        experiment.main(["--config", str(ROOT / f"configs/experiments/{name}.toml"), f"--out_dir={out_dir}", *words])
    results = plot.read_results(out_dir)
    assert results["complete"] and all(results[key] for key in ("gpu", "torch", "triton", "commit", "command", "rows"))
    assert sorted(path.name for path in out_dir.iterdir()) == sorted(["results.json", *results["files"]])
    assert (out_dir / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return results


def by_arm(results, **wanted):
    return {row["arm"]: row for row in plot.select(results["rows"], **wanted)}
