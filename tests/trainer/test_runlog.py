"""What a run reports, and where."""

import json
import lzma
import math
import os
import re
import sys
import time
import types
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import train_gpt
from speedrun import compare, ranks, validation, warmup
from speedrun.errors import Diverged, Refusal
from speedrun.logs import logfile, metrics
from speedrun.logs.runlog import RunLog
from speedrun.state import progress
from speedrun.state.progress import Progress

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


@contextmanager
def opened(folder, after=0):
    """The log of a start, without the training. A resumed one needs a checkpoint, of which it reads only the name."""
    settings = train_gpt.Settings(out_dir=str(folder), steps=9, resume=True)
    if after:
        (folder / f"checkpoint_{after:06d}.pt").touch()
    with ranks.joined(toy.CPU), RunLog(asdict(settings), Progress(step=after), {"a.py": "pass"}, toy.CPU) as log:
        yield log


def test_an_ascii_locale_trains_and_samples_and_names_a_path_that_it_cannot_spell(tmp_path):
    environment = toy.environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    settings = toy.tiny_run(tmp_path, steps=1, vocab_size=256)
    assert "1 \\xd7 BitSparse" in toy.train(settings, env=environment).stdout

    command = [sys.executable, toy.ROOT / "sample.py", settings["out_dir"], "--top_k", "0", "--tokens", "30"]
    sampled = toy.finish(toy.start(*command, env=environment))
    assert sampled.returncode == 0 and "\\ufffd" in sampled.stdout, sampled.stderr

    config = tmp_path / "a.toml"
    config.write_text(f'out_dir = "{tmp_path}/café"', encoding="utf-8")
    del settings["out_dir"]
    refused = toy.finish(toy.start_training(settings | {"config": config}, env=environment))
    assert re.fullmatch(r"error: .*ascii, cannot spell .*caf\\xe9.*; set PYTHONUTF8=1\n", refused.stderr)


def test_own_figures_are_logged_as_json_and_rewound_like_a_validation(tmp_path, capsys):
    with opened(tmp_path) as log:
        for step in (1, 2, 3):
            log.training(step, 4.0, step, {"grad_norm": math.inf})
            log.figures(step, {"ema/val_loss": torch.tensor(0.5), "idle": math.nan})
            log.validation(step, 3.0, step, [math.nan] * (step - 1), {"accuracy": 0.25})
    console, text = capsys.readouterr().out, (tmp_path / "metrics.jsonl").read_text()
    assert "step:1/9 ema/val_loss:0.5 idle:nan\n" in console and "step:1/9 accuracy:0.25\n" in console
    rows = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    assert rows[0]["grad_norm"] is None and rows[5]["nonzero_by_layer"] == [None]
    assert rows[1] == {"step": 1, "ema/val_loss": 0.5, "idle": None}
    assert rows[2] == {"step": 1, "val_loss": 3.0, "train_time_s": 1, "accuracy": 0.25}
    for path in (tmp_path, tmp_path / "log.txt"):
        (run,) = compare.read_runs([path])
        assert run.val_loss == {1: 3.0, 2: 3.0, 3: 3.0} and run.step_ms == 1000
    with opened(tmp_path, after=2):
        assert toy.rows({"out_dir": tmp_path}) == rows[:4]


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"val_loss": 1}, "the trainer logs val_loss itself"),
        ({"a val_loss": 1}, "cannot log a figure named 'a val_loss'"),
        ({"_step": 1}, "cannot log a figure named '_step'"),
        ({"mine": "1"}, "mine is of type str"),
        ({"mine": torch.ones(2)}, "mine is of type Tensor; it must be a single number"),
    ],
)
def test_a_bad_figure_is_refused(tmp_path, figures, cause):
    with opened(tmp_path) as log:
        with pytest.raises(Refusal, match=cause):
            log.figures(0, figures)
        with pytest.raises(Refusal, match=cause):
            log.validation(0, 3.0, 0.0, [], figures)
    assert toy.rows({"out_dir": tmp_path}) == []


def test_the_record_says_what_the_sentences_say_and_no_figure_can_take_a_column(tmp_path):
    settings = toy.tiny_run(tmp_path, steps=2)
    toy.train_here(settings)
    toy.train_here(settings | {"steps": 3, "resume": True})
    log = tmp_path / "run/log.txt"
    starts = logfile.read_starts(log)
    assert [(start.after_step, start.saved_step, start.ranks) for start in starts] == [(0, 2, 1), (2, 3, 1)]
    assert starts[0].torch_version == torch.__version__ and starts[0].cpu_threads == torch.get_num_threads()
    assert all(metrics.TRAINERS_NAMES.fullmatch(name) for row in toy.rows(settings) for name in row)

    def typed(path):
        return [replace(start, lines=[], other_facts={}) for start in logfile.read_starts(path)]

    recorded, text = typed(log), log.read_text()
    for dropped in ("facts:", "(versions:|hardware:|resuming after|saved)"):
        log.write_text(re.sub(f"^{dropped} .*\n", "", text, flags=re.M))
        assert typed(log) == recorded


def test_the_logs_of_both_releases_give_a_record(tmp_path):
    first = tmp_path / "log.txt"
    first.write_bytes(lzma.decompress(Path(__file__).with_name("log_51cb47b.txt.xz").read_bytes()))
    start = logfile.read_starts(first)[-1]
    assert (start.settings["seed"], start.ranks, start.saved_step) == (3, 1, start.settings["steps"])
    assert start.source_digests == logfile.digests(start.source) and start.cpu_threads

    first.write_text(
        'settings: {"steps": 300}\nversions: Python 3.12.3, torch 2.11.0+cu130, CUDA 13.0, Triton 3.6.0\n'
        "hardware: 8 x NVIDIA H100 80GB HBM3 (sm_90, 79.2 GiB), nccl, Linux\nresuming after step 100\n"
        "diverged: the training loss is nan at step 101\n"
    )
    (start,) = logfile.read_starts(first)
    assert (start.ranks, start.cpu_threads, start.torch_version) == (8, None, "2.11.0+cu130")
    assert (start.after_step, start.saved_step, start.diverged_after_step) == (100, None, 100)


def test_notes_add_to_the_record_and_half_a_line_is_passed_over(tmp_path):
    with opened(tmp_path) as log:
        log.note(microbatch_rows=4, saved_step=1)
        log.note(saved_step=2)
        log.stopped()
        log.say('facts: {"saved_step": 3')
    (start,) = logfile.read_starts(tmp_path / "log.txt")
    assert (start.saved_step, start.stopped, start.other_facts) == (2, True, {"microbatch_rows": 4})
    with opened(tmp_path) as log:
        log.note(ranks="two")
    with pytest.raises(Refusal, match="where ranks is 'two'"):
        logfile.read_starts(tmp_path / "log.txt")


def test_a_run_is_marked_as_diverged_until_a_resume_gets_past_that_step(tmp_path):
    def start(after, until, diverges=False):
        with suppress(Diverged), opened(tmp_path, after) as log:
            log.validation(after, 3.0, after, [])
            for step in range(after + 1, until + 1):
                log.training(step, 4.0, step, {})
            if diverges:
                raise Diverged("the training loss is nan")
        return {run.diverged for path in (tmp_path, tmp_path / "log.txt") for run in compare.read_runs([path])}

    assert start(0, 4, diverges=True) == {True}
    assert start(2, 4) == {True}
    assert start(4, 5) == {False}
    with pytest.raises(Diverged), opened(tmp_path, after=5):
        raise Diverged("the validation loss is nan")
    assert compare.read_runs([tmp_path])[0].diverged


def test_the_trainer_alone_marks_a_run_that_diverges(tmp_path, refusal):
    settings = toy.tiny_run(tmp_path, head_lr=1e38, steps=12)
    assert "so the run stops" in refusal(*toy.flags(settings))
    assert compare.read_runs([tmp_path / "run"])[0].diverged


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

    for owner, name in [(warmup, "warm_up"), (validation, "mean_loss"), (progress.State, "save")]:
        monkeypatch.setattr(owner, name, slow(getattr(owner, name)))
    settings = toy.tiny_run(tmp_path, steps=3, save_every=1)
    toy.train_here(settings)
    assert skipped[0] == 7e6 and 0 < toy.rows(settings)[-1]["train_time_s"] < 1e5


def test_running_out_of_memory_names_the_settings_and_keeps_out_dir_free(tmp_path, refusal, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n1 GiB")

    settings = toy.tiny_run(tmp_path, steps=1, ffn_cache="dense")
    with monkeypatch.context() as patch:
        patch.setattr(train_gpt, "forward_backward", exhausted)
        line = refusal(*toy.flags(settings))
    assert line.endswith("lower model_dim, num_layers or seq_len, or set ffn_cache to bitsparse, or set lean to true")
    toy.train_here(settings)


@pytest.mark.gpu
def test_the_memory_cap_holds_on_a_gpu(tmp_path):
    settings = toy.tiny_run(tmp_path, vocab_size=50304, memory_cap_gb=0.01)
    result = toy.finish(toy.start_training(settings, env=os.environ.copy()))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "error: out of GPU memory under memory_cap_gb 0.01; lower model_dim" in result.stderr
