"""run.sh, the demo and the launcher."""

import shlex
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import train_gpt
from speedrun import compare, demo
from speedrun.config import read_settings
from speedrun.state import checkpoints

import toy


def test_the_demo(tmp_path):
    flags = toy.flags({"steps": 2, "num_layers": 1, "val_tokens": 64, "batch_tokens": 128})
    env = toy.environment_with_root()
    result = toy.finish(toy.start(sys.executable, "-m", "speedrun.demo", *flags, env=env, cwd=tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    (plot,) = tmp_path.glob("runs/*/comparison.png")
    assert f"plot: {plot.relative_to(tmp_path)}" in result.stdout
    names = "dense", "bitsparse", "default", "dense_other_seed", "dense/log.txt"
    dense, sparse, default, other, from_log = compare.read_runs([plot.parent / name for name in names])
    assert len(result.stdout.splitlines()) <= 24 and default.peak_mib < sparse.peak_mib
    assert f"Another seed alone moves it by {other.val_loss[2] - dense.val_loss[2]:+.4f}" in result.stdout
    assert sparse.val_loss == pytest.approx(dense.val_loss, abs=1e-3) and dense.val_loss[2] < dense.val_loss[0]
    assert sparse.peak_mib < dense.peak_mib
    assert from_log.val_loss == pytest.approx(dense.val_loss, abs=1e-5)
    assert from_log.peak_mib == pytest.approx(dense.peak_mib, abs=0.1)


def test_the_demo_compiles_its_runs_side_by_side(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("speedrun.ranks.own_device", lambda: toy.CPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    planned = demo.arms(train_gpt.Settings(**toy.tiny_run(tmp_path)))
    demo.compile_at_once([planned["dense"], planned["default"]], str(tmp_path))
    assert [list(checkpoints.listed(tmp_path / name)) for name in "01"] == [[1], [1]] and not capfd.readouterr().out


@pytest.mark.parametrize(("gib", "rows"), [(11.6, 16), (23.5, 16), (31.4, 64), (79.2, 64)])
def test_the_demo_sizes_its_microbatch_to_the_card(gib, rows, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=gib * 2**30))
    settings = read_settings(train_gpt.Settings, ["--config", str(toy.ROOT / "configs" / demo.config_name())])
    assert settings.microbatch_rows(1) == rows


def test_the_launcher_fetches_then_trains_and_adds_no_traceback(hub, tmp_path):
    settings = toy.tiny_run(tmp_path, steps=2, **toy.UNTRACED)
    for name, source in {"fineweb_val_000000.bin": "val_0.bin", "fineweb_train_000001.bin": "train_0.bin"}.items():
        hub.files[f"/datasets/kjj0/fineweb10B-gpt2/resolve/main/{name}"] = (tmp_path / source).read_bytes()
    del settings["train_files"], settings["val_files"]

    def launch(**changes):
        flags = ["--config", toy.ROOT / "configs" / "short.toml", *toy.flags(settings | changes)]
        return toy.finish(toy.start(sys.executable, toy.ROOT / "launch.py", *flags, env=hub.env, cwd=tmp_path))

    assert launch().returncode == 0
    assert len(hub.downloads) == 2 and len(toy.losses(settings, "train_loss")) == 2
    refused = launch(val_tokens=800, resume=True)
    (line,) = refused.stderr.splitlines()
    assert refused.returncode == 1 and "too few for val_tokens 800" in line


def test_an_endless_run_under_nohup_outlives_a_hang_up(tmp_path):
    """Its paths are as a shell leaves them in quotes."""
    clone, books = tmp_path / "clone", tmp_path / "home" / "books [2024]"
    for folder in (clone / ".venv" / "bin", books):
        folder.mkdir(parents=True)
    for name in ("run.sh", "launch.py", "train_gpt.py", "speedrun", "bitsparse"):
        (clone / name).symlink_to(toy.ROOT / name)
    for name in ("a.toml", "requirements.txt", ".venv/requirements.txt"):
        (clone / name).touch()
    (clone / ".venv/bin/python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (clone / ".venv/bin/python").chmod(0o755)
    settings = toy.tiny_run(books, steps=10**9, repeat_data=True) | toy.UNTRACED | toy.files("~/books [2024]")
    options = {"cwd": clone, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True}
    env = toy.environment(HOME=str(books.parent))
    process = toy.start("nohup", "./run.sh", "a.toml", *toy.flags(settings), env=env, **options)

    def rows():
        metrics = books / "run" / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    try:
        toy.wait_for(rows, process)
        for member in (launcher := psutil.Process(process.pid), *launcher.children()):
            member.send_signal(signal.SIGHUP)
        later = rows() + 20
        toy.wait_for(lambda: rows() > later, process)
    finally:
        process.terminate()
    assert toy.finish(process).returncode == 128 + signal.SIGTERM
    assert checkpoints.listed(books / "run") and not (clone / "~").exists()


def test_run_sh_installs_once_and_starts_the_right_program(tmp_path):
    """Its Python is a mock that prints its arguments."""
    clone = tmp_path / "a clone"
    for name in (
        ".venv/bin/python",
        "configs/a.toml",
        "configs/experiments/mlp.toml",
        "benchmarks/mlp.py",
        "requirements.txt",
    ):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text('#!/bin/sh\nprintf "%s|" "$@"\n')
        (clone / name).chmod(0o755)
    shutil.copy(toy.ROOT / "run.sh", clone)

    def run(*arguments):
        return toy.finish(toy.start("./run.sh", *arguments, cwd=clone))

    first, second = run(), run("--steps", "3")
    assert first.stdout == "-m|speedrun.demo|" and "pip|install" in first.stderr
    assert (second.stdout, second.stderr) == ("-m|speedrun.demo|--steps|3|", "")
    assert run("test", "-k", "a or b").stdout == "-m|pytest|-k|a or b|"
    assert (
        run("configs/a.toml", "--val_files", "*").stdout == f"{clone}/launch.py|--config|configs/a.toml|--val_files|*|"
    )
    assert (
        run("configs/experiments/mlp.toml", "--x").stdout
        == "-m|benchmarks.mlp|--config|configs/experiments/mlp.toml|--x|"
    )
    missing = run("configs/b.toml")
    assert missing.returncode == 1 and "configs/b.toml is not a config file" in missing.stderr
    (clone / "requirements.txt").write_text("changed")
    assert "pip|install" in run("setup").stderr
