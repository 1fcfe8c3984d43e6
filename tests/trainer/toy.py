"""Toy data and command lines for the trainer's tests."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import train_gpt
from speedrun import ranks
from speedrun.logs.metrics import read_metrics
from speedrun.shards import write_shard
from speedrun.state import checkpoints

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
TORCHRUN = ("-m", "torch.distributed.run")
PRELOADING_TORCHRUN = """
import multiprocessing, torch.distributed.run
multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.run", "train_gpt"])
torch.distributed.run.main()
"""
# What the original recipe's code gives in ten steps on a CPU.
GOLDEN = json.loads((Path(__file__).parent / "golden.json").read_text())
TINY = {"vocab_size": 64, "num_layers": 1, "model_dim": 128, "seq_len": 8, "batch_tokens": 64, "val_tokens": 88}
# For a test of what surrounds the model. Without a cache nothing is traced, which spares each process two seconds.
UNTRACED = {"ffn_cache": "dense"}


def write_tokens(path, count, seed, vocab_size):
    write_shard(path, np.random.RandomState(seed).zipf(1.3, count) % vocab_size)


def files(folder):
    return {"train_files": f"{folder}/train_*.bin", "val_files": f"{folder}/val_*.bin", "out_dir": f"{folder}/run"}


def tiny_run(folder, **changes):
    """Settings for the smallest model, on three shards of four steps each."""
    for index in range(3):
        write_tokens(folder / f"train_{index}.bin", 300, index, 64)
    write_tokens(folder / "val_0.bin", 200, 9, 64)
    return TINY | files(folder) | {"steps": 6, "val_every": 2, "lean": False, "compile": False} | changes


def golden_weights():
    case = GOLDEN["case"]
    model = train_gpt.GPT(train_gpt.Settings(**case, compile=False), None)
    generator, weights = np.random.RandomState(case["seed"]), {}
    for name, parameter in sorted(model.named_parameters()):
        n = generator.standard_normal(parameter.shape)
        by_kind = {"gains": 1 + 0.1 * n, "bias": 0.1 * n, "weight": 2 * n / np.sqrt(n.shape[-1])}
        weights[name] = torch.tensor(n if name == "embed.weight" else by_kind[name.split(".")[-1]]).to(parameter.dtype)
    return weights


def golden_run(folder, **changes):
    case = GOLDEN["case"]
    write_tokens(folder / "train_0.bin", 65536, case["seed"] + 1, case["vocab_size"])
    write_tokens(folder / "val_0.bin", 65536, case["seed"] + 2, case["vocab_size"])
    torch.save(golden_weights(), folder / "initial.pt")
    return case | files(folder) | {"init_from": f"{folder}/initial.pt", "val_every": 1, "compile": False} | changes


def repeating_run(folder, device):
    """On a GPU it is just large enough for the fused kernels, and for several blocks of attention in a row."""
    settings = tiny_run(folder, lean=True, deterministic=True, val_every=0)
    if device == CPU:
        return settings | {"steps": 4}
    write_tokens(folder / "train_0.bin", 65536, 0, 2048)
    write_tokens(folder / "val_0.bin", 8192, 1, 2048)
    sizes = {"vocab_size": 2048, "num_layers": 2, "model_dim": 384, "seq_len": 1024}
    return settings | sizes | {"batch_tokens": 8192, "val_tokens": 4096, "microbatch_seqs": 4}


def imported(path, name="edited"):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def train_here(settings, device=CPU):
    """Train in this process, which spares the seconds that importing torch takes."""
    with ranks.joined(device):
        assert train_gpt.train(train_gpt.Settings(**settings), device) == 0


def signalling(function, at_call=1):
    """Sends SIGTERM before one call of the function. Those that warm up do not count."""

    def call(*arguments):
        if callable(signal.getsignal(signal.SIGTERM)):
            call.count += 1
            if call.count == at_call:
                signal.raise_signal(signal.SIGTERM)
        return function(*arguments)

    call.count = 0
    return call


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def environment(**changes):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "HF_"))}
    inherited.pop("PYTHON", None)  # run.sh makes .venv from it, and a rebuilt command.sh would train with it
    return inherited | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"} | changes


def environment_with_root():
    """For a program that imports the trainer from outside the clone's root."""
    return environment(PYTHONPATH=os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]))


def torchrun(*options, program=TORCHRUN):
    return [sys.executable, *program, *options]


def on_ranks(count, program=TORCHRUN):
    meeting = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    return torchrun(f"--nproc_per_node={count}", *meeting, program=program)


def on_forked_ranks(count):
    """Like `on_ranks`, but a fork server imports the trainer once, which spares each rank those seconds.

    torchrun must not fork by itself. Its store has a thread that looks up each rank that connects, and a rank that is
    forked at that moment waits for ever for the resolver's lock.
    """
    return [*on_ranks(count, ("-c", PRELOADING_TORCHRUN)), "--run-path", "--start-method=forkserver"]


def start(*words, env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, words)), env=env or environment(), **pipes | options)


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def start_training(settings, launcher=(sys.executable,), **options):
    return start(*launcher, ROOT / "train_gpt.py", *flags(settings), **options)


def train(settings, launcher=(sys.executable,), **options):
    result = finish(start_training(settings, launcher, **options))
    assert result.returncode == 0, result.stderr
    return result


def wait_for(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def rows(settings):
    return read_metrics(Path(settings["out_dir"]) / "metrics.jsonl")


def losses(settings, kind=None):
    """Every loss of a run in order, or those of one kind."""
    kinds = [kind] if kind else ["train_loss", "val_loss"]
    return [
        row[name] if kind else (row["step"], name, row[name]) for row in rows(settings) for name in kinds if name in row
    ]


def final_weights(settings):
    return checkpoints.read_weights(settings["out_dir"])[0]


def assert_identical(settings, other):
    assert losses(settings) == losses(other), settings["out_dir"]
    torch.testing.assert_close(final_weights(settings), final_weights(other), rtol=0, atol=0)
