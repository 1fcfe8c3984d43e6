"""run.sh, the demo, the launcher and the comparison."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import train_gpt
from speedrun import compare, demo
from speedrun.config import read_settings
from speedrun.errors import Refusal

import toy

SPEEDRUN_LOG = """print0(f"step:{step}/{train_steps} val_loss:{val_loss:.5f} train_time:{training_time:.3f}s")
step:0/250 val_loss:10.82584 train_time:0.000s step_avg:0.01ms
step:125/250 val_loss:4.67375 train_time:18.352s step_avg:146.82ms
step:250/250 val_loss:4.10000 train_time:36.704s step_avg:146.82ms
"""
RECORD_LOG = """step:0/2 val_loss:10.8258 train_time:0ms step_avg:nanms
step:1/2 train_time:100ms step_avg:100.00ms
step:2/2 val_loss:9.0000 train_time:200ms step_avg:100.00ms
peak memory allocated: 30000 MiB reserved: 40000 MiB
"""


def test_comparing_folders_and_the_speedruns_logs(tmp_path, capsys):
    (tmp_path / "$ours^$").mkdir()
    rows = [{"step": 0, "val_loss": 10.8, "train_time_s": 0}, {"step": 1, "peak_mib": 10000, "train_time_s": 0.05}]
    rows += [{"step": 2, "peak_mib": 9000, "train_time_s": 0.1}, {"step": 2, "val_loss": 8.5, "train_time_s": 0.1}]
    (tmp_path / "$ours^$" / "metrics.jsonl").write_text(
        "".join(f"{json.dumps(row)}\n" for row in rows) + '{"step": 3, "tr'
    )
    (tmp_path / "record.txt").write_text(RECORD_LOG)
    (tmp_path / "simple.txt").write_text(SPEEDRUN_LOG, newline="\r\n")
    compare.compare([tmp_path / name for name in ("record.txt", "$ours^$", "simple.txt")], tmp_path / "a" / "b.png")
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:4]] == [
        "record.txt 2 9.00000 0.2 100.0 (1.00x) 30,000.0 (1.00x)",
        "$ours^$ 2 8.50000 0.1 50.0 (0.50x) 10,000.0 (0.33x)",
        "simple.txt 250 4.10000 36.7 146.8 (1.47x) -",
    ]
    assert (tmp_path / "a" / "b.png").read_bytes().startswith(b"\x89PNG")


def test_what_is_not_a_run_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    for name, words in {
        "notes.txt": "holds no validation loss",
        "absent": "does not exist",
        ".": "metrics.jsonl",
    }.items():
        with pytest.raises(Refusal, match=words):
            compare.read_runs([tmp_path / name])


def test_the_demo(tmp_path):
    flags = toy.flags({"steps": 2, "num_layers": 1, "val_tokens": 64, "batch_tokens": 128})
    env = toy.environment(PYTHONPATH=str(toy.ROOT))
    result = toy.finish(toy.start(sys.executable, "-m", "speedrun.demo", *flags, env=env, cwd=tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    (plot,) = tmp_path.glob("runs/*/comparison.png")
    assert f"plot: {plot.relative_to(tmp_path)}" in result.stdout
    dense, sparse, from_log = compare.read_runs(
        [plot.parent / name for name in ("dense", "bitsparse", "dense/log.txt")]
    )
    assert sparse.val_loss == pytest.approx(dense.val_loss, abs=1e-3) and dense.val_loss[2] < dense.val_loss[0]
    assert sparse.peak_mib < dense.peak_mib
    assert from_log.val_loss == pytest.approx(dense.val_loss, abs=1e-5)
    assert from_log.peak_mib == pytest.approx(dense.peak_mib, abs=0.1)


@pytest.mark.parametrize(("gib", "rows"), [(11.6, 16), (23.5, 16), (31.4, 64), (79.2, 64)])
def test_the_demo_sizes_its_microbatch_to_the_card(gib, rows, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=gib * 2**30))
    settings = read_settings(train_gpt.Settings, ["--config", str(toy.ROOT / "configs" / demo.config_name())])
    assert settings.microbatch_rows(1) == rows


def test_the_launcher_fetches_then_trains_and_adds_no_traceback(hub, tmp_path):
    settings = toy.tiny_run(tmp_path, steps=2)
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
