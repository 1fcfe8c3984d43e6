"""What a run reports, and where."""

import json
import math
import os
import re
import time
import types

import pytest
import torch

import train_gpt

import toy


def test_the_log_and_the_metrics(tmp_path, capsys):
    settings = toy.tiny_run(tmp_path, steps=4)
    toy.train_here(settings)
    console, log = capsys.readouterr().out, (tmp_path / "run" / "log.txt").read_text()
    assert re.sub("^facts: .*\n", "", log, flags=re.M).endswith(console)
    for name in ("train_gpt.py", "speedrun/shards.py", "speedrun/logs/runlog.py", "bitsparse/storage/arena.py"):
        assert (toy.ROOT / name).read_text() in log
    assert json.loads(re.search("^settings: (.*)", console, re.M)[1]).items() >= settings.items()
    assert f"torch {torch.__version__}" in console and "hardware: 1 x CPU" in console
    assert "microbatch: 8 rows of 8 tokens" in console

    line = r"^step:(\d)/4 val_loss:(\d\.\d{5}) train_time:(\d+\.\d{3})s step_avg:(\d+\.\d\d)ms$"
    first, middle, last = ([float(number) for number in found] for found in re.findall(line, console, re.M))
    assert first == pytest.approx([0, math.log(64), 0, 0], abs=1e-5)
    assert last[3] == pytest.approx(1000 * (last[2] - middle[2]) / 2, abs=1)

    *_, training, validation = toy.rows(settings)
    assert validation["val_loss"] == pytest.approx(last[1], abs=1e-5) and len(validation["nonzero_by_layer"]) == 1
    assert training["tokens_per_s"] == pytest.approx(64_000 / training["step_ms"])
    assert training["peak_mib"] > training["arena_demand_mib"] > training["arena_mib"] >= training["arena_used_mib"] > 0
    assert 0.4 < training["arena_miss_share"] < 0.8  # half of the values are nonzero, and there is room for a quarter


def test_compiling_validating_and_saving_are_off_the_clock(tmp_path, monkeypatch):
    skipped = [0]
    monkeypatch.setattr(
        "speedrun.hardware.measures.time", types.SimpleNamespace(perf_counter=lambda: time.time() + skipped[0])
    )

    def slow(real):
        def call(*arguments):
            skipped[0] += 1e6
            return real(*arguments)

        return call

    for owner, name in [(train_gpt, "warm_up"), (train_gpt, "validation_loss"), (train_gpt.progress.State, "save")]:
        monkeypatch.setattr(owner, name, slow(getattr(owner, name)))
    settings = toy.tiny_run(tmp_path, steps=3, save_every=1)
    toy.train_here(settings)
    assert skipped[0] == 7e6 and 0 < toy.rows(settings)[-1]["train_time_s"] < 1e5


def test_running_out_of_memory_names_the_settings_and_keeps_out_dir_free(tmp_path, refusal, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n1 GiB")

    settings = toy.tiny_run(tmp_path, steps=1, ffn_cache="dense")
    with monkeypatch.context() as patch:
        patch.setattr(train_gpt, "forward", exhausted)
        line = refusal(*toy.flags(settings))
    assert line.endswith("lower model_dim, num_layers or seq_len, or set ffn_cache to bitsparse, or set lean to true")
    toy.train_here(settings)


@pytest.mark.gpu
def test_the_memory_cap_holds_on_a_gpu(tmp_path):
    settings = toy.tiny_run(tmp_path, vocab_size=50304, memory_cap_gb=0.01)
    result = toy.finish(toy.start_training(settings, env=os.environ.copy()))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "error: out of GPU memory under memory_cap_gb 0.01; lower model_dim" in result.stderr
