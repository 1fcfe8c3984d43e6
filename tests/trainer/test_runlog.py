"""What a run reports, and where."""

import json
import math
import os
import re
import struct
import sys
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
    assert log.endswith(console)
    for name in ("train_gpt.py", "speedrun/shards.py", "speedrun/lean/__init__.py", "bitsparse/arena.py"):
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
    monkeypatch.setattr("speedrun.measures.time", types.SimpleNamespace(perf_counter=lambda: time.time() + skipped[0]))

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


def wandb_records(path):
    """A .wandb file is a LevelDB log: after its own header, records in fragments within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = struct.unpack_from("<HB", data, at + 4)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(record)
            record = b""


def test_two_offline_wandb_runs_overlay(tmp_path):
    env = toy.environment(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(tmp_path))
    runs = []
    for cache, switch in (("dense", True), ("bitsparse", "offline")):
        settings = toy.tiny_run(tmp_path, steps=2, ffn_cache=cache, out_dir=tmp_path / cache, wandb=switch)
        toy.train(settings, env=env)
        (path,) = tmp_path.glob(f"{cache}/wandb/offline-run-*/*.wandb")
        records = list(wandb_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        assert (run.display_name, run.run_id) == (cache, train_gpt.checkpoints.newest(tmp_path / cache)[0]["wandb_id"])
        assert ("*", "step") in [(record.metric.glob_name, record.metric.step_metric) for record in records]
        history = [
            {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        logged = [
            (row["step"], name, row[name]) for row in history for name in ("train_loss", "val_loss") if name in row
        ]
        assert logged == toy.losses(settings) and "nonzero/layer_0" in history[0]
        runs.append(run)
    assert runs[0].run_group == runs[1].run_group == "1x128-64" and runs[0].run_id != runs[1].run_id


def mock_wandb(monkeypatch, failing=None):
    calls = []

    def method(name, result=None):
        def call(*arguments, **options):
            calls.append((name, options))
            if name == failing:
                raise RuntimeError("no\nservice")
            return result

        return call

    run = types.SimpleNamespace(**{name: method(name) for name in ("define_metric", "log", "finish")})
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=method("init", run), Settings=dict))
    return calls


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_failing_wandb_does_not_end_the_run(tmp_path, monkeypatch, capsys, failing):
    mock_wandb(monkeypatch, failing)
    settings = toy.tiny_run(tmp_path, steps=1, wandb="online")
    toy.train_here(settings)
    assert capsys.readouterr().out.count("wandb failed, and the run goes on without it: no service") == 1
    assert len(toy.losses(settings)) == 3


def test_a_resumed_run_is_the_same_wandb_run(tmp_path, monkeypatch):
    calls = mock_wandb(monkeypatch)
    for steps in (1, 2):
        toy.train_here(toy.tiny_run(tmp_path, steps=steps, wandb="online", resume=True))
    first, second = (options for name, options in calls if name == "init")
    assert first["id"] == second["id"] and second["resume"] == "allow" and first["group"] == second["group"]


def test_running_out_of_memory_names_the_settings_and_keeps_out_dir_free(tmp_path, refusal, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n1 GiB")

    settings = toy.tiny_run(tmp_path, steps=1, ffn_cache="dense")
    with monkeypatch.context() as patch:
        patch.setattr(train_gpt, "forward", exhausted)
        line = refusal(*toy.flags(settings))
    assert line.endswith("lower microbatch_seqs from 64, or set ffn_cache to bitsparse, or set lean to true")
    toy.train_here(settings)


@pytest.mark.gpu
def test_the_memory_cap_holds_on_a_gpu(tmp_path):
    settings = toy.tiny_run(tmp_path, vocab_size=50304, memory_cap_gb=0.01)
    result = toy.finish(toy.start_training(settings, env=os.environ.copy()))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "error: out of GPU memory under memory_cap_gb 0.01; lower microbatch_seqs" in result.stderr
