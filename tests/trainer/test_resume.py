"""Stopping, killing and resuming."""

import lzma
import math
import resource
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

import train_gpt
from bitsparse.compiler.runner import Runner
from speedrun.state import checkpoints, progress

import toy

LONG = {"steps": 10, "save_every": 2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    settings = toy.tiny_run(tmp_path_factory.mktemp("unbroken"), **LONG, keep_checkpoints=9)
    toy.train_here(settings)
    return settings


def cut_at(step, unbroken, folder, **changes):
    """The unbroken run's folder without its checkpoints after `step`, and the settings that resume it."""
    shutil.copytree(unbroken["out_dir"], folder / "run")
    for at, path in checkpoints.listed(folder / "run").items():
        if at > step:
            path.unlink()
    return toy.tiny_run(folder, **LONG | {"resume": True} | changes)


def assert_identical(settings, unbroken):
    assert toy.losses(settings) == toy.losses(unbroken)
    torch.testing.assert_close(toy.final_weights(settings), toy.final_weights(unbroken), rtol=0, atol=0)
    times = [row["train_time_s"] for row in toy.rows(settings)]
    assert times == sorted(times)


def assert_close(settings, unbroken):
    for kind in ("train_loss", "val_loss"):
        assert toy.losses(settings, kind) == pytest.approx(toy.losses(unbroken, kind), abs=0.01)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def has_reached(step, settings):
    log = Path(settings["out_dir"], "log.txt")
    return log.exists() and f"\nstep:{step}/" in log.read_text()


KILLED_WHILE_SAVING_STEP_6 = """
import os, runpy, sys, torch
save = torch.save
def save_half(checkpoint, file):
    save(checkpoint, file)
    if checkpoint["step"] == 6:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), 9)
torch.save = save_half
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_sigkill_while_saving(unbroken, tmp_path):
    settings = toy.tiny_run(tmp_path, **LONG)
    killed = toy.finish(toy.start_training(settings, [sys.executable, "-c", KILLED_WHILE_SAVING_STEP_6], cwd=toy.ROOT))
    assert killed.returncode == -signal.SIGKILL and (tmp_path / "run" / "checkpoint_000006.pt.partial").exists()
    with (tmp_path / "run" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "val_l')

    assert "resuming after step 4" in toy.train(settings | {"resume": True}).stdout
    assert_identical(settings, unbroken)
    left = sorted(path.name for path in (tmp_path / "run").iterdir())
    assert left == ["checkpoint_000008.pt", "checkpoint_000010.pt", "log.txt", "metrics.jsonl"]


@pytest.mark.parametrize("step", [8, 10])
def test_resuming_at_a_shards_end_and_after_the_last_step(unbroken, tmp_path, step):
    settings = cut_at(step, unbroken, tmp_path)
    toy.train_here(settings)
    assert_identical(settings, unbroken)


def test_a_run_goes_on_in_fp8_and_back_and_resumes_exactly_there(unbroken, tmp_path, capsys):
    first, second, third = (tmp_path / name for name in "abc")
    in_fp8 = cut_at(4, unbroken, first, lean=True, fp8=True, keep_checkpoints=9)
    toy.train_here(in_fp8)
    assert "changed: fp8 from False to True" in capsys.readouterr().out
    assert [row.get("fp8_saturated") for row in toy.rows(in_fp8) if "train_loss" in row] == [None] * 4 + [0] * 6
    toy.train_here(again := cut_at(6, in_fp8, second, lean=True, fp8=True))
    assert_identical(again, in_fp8)
    toy.train_here(back := cut_at(6, in_fp8, third))
    for settings in in_fp8, back:
        assert_close(settings, unbroken)
        assert toy.losses(settings) != toy.losses(unbroken)


def test_rows_without_a_checkpoint_are_never_erased(unbroken, tmp_path, refusal):
    settings, run = cut_at(0, unbroken, tmp_path), tmp_path / "run"
    rows = (run / "metrics.jsonl").read_bytes()
    assert "holds a run whose checkpoints are gone" in refusal(*toy.flags(settings))
    assert (run / "metrics.jsonl").read_bytes() == rows

    # As a job leaves it that is killed before its first save, for the second time.
    (run / "log.txt").write_text((run / "log.txt").read_text().partition("\nsaved ")[0])
    (run / "metrics_before_restart_1.jsonl").write_text("first")
    toy.train_here(settings)
    assert_identical(settings, unbroken)
    assert [path.read_bytes() for path in sorted(run.glob("metrics_before_restart_*"))] == [b"first", rows]


@pytest.mark.parametrize(("resume", "words"), [(False, "holds a run"), (True, "another run saved")])
def test_a_run_that_starts_as_another_ends_erases_nothing(unbroken, tmp_path, refusal, monkeypatch, resume, words):
    look, first = progress.starting_point, Path(unbroken["out_dir"])

    def look_too_early(*arguments):
        start = look(*arguments)
        shutil.copytree(first, tmp_path / "run")
        return start

    monkeypatch.setattr(progress, "starting_point", look_too_early)
    assert words in refusal(*toy.flags(toy.tiny_run(tmp_path, **LONG, resume=resume)))
    assert contents(tmp_path / "run") == contents(first)


def test_a_run_in_a_folder_named_tilde_is_not_started_again(unbroken, tmp_path, refusal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copytree(unbroken["out_dir"], "~/a")
    assert "pass --out_dir ./~/a" in refusal(*toy.flags(toy.tiny_run(tmp_path, out_dir="~/a", resume=True)))
    assert progress.starting_point(train_gpt.Settings(**unbroken | {"out_dir": "./~/a", "resume": True}))[0].step == 10


def test_ctrl_c_saves(unbroken, tmp_path, refusal):
    settings = toy.tiny_run(tmp_path, **LONG | {"save_every": 0})
    process = toy.start_training(settings, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    toy.wait_for(lambda: has_reached(3, settings), process)
    process.send_signal(signal.SIGSTOP)
    try:
        assert "another run is writing" in refusal(*toy.flags(settings), "--resume", "true")
    finally:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
    result = toy.finish(process)
    (step,) = checkpoints.listed(tmp_path / "run")
    assert (result.returncode, result.stderr) == (130, "")
    assert 3 <= step < 10 and f"stopped after step {step}" in result.stdout
    toy.train_here(settings | {"resume": True})
    assert_identical(settings, unbroken)


@pytest.mark.parametrize(("signal_at", "passes", "saved"), [(1, 1, 0), (2, 2, 0), (3, 3, 0), (6, 6, 1), (11, 11, 2)])
def test_a_stop_within_a_validation_or_a_step_leaves_no_trace(tmp_path, monkeypatch, signal_at, passes, saved):
    """The run makes 2 passes to validate, 4 in each of two steps, and 2 to validate."""
    settings = toy.tiny_run(tmp_path, steps=2, val_tokens=32, microbatch_seqs=2, out_dir=str(tmp_path / "whole"))
    toy.train_here(settings)
    stopped = settings | {"out_dir": str(tmp_path / "stopped")}
    call = toy.signalling(Runner.call, signal_at)
    with monkeypatch.context() as patch, train_gpt.ranks.joined(toy.CPU):
        patch.setattr(Runner, "call", call)
        assert train_gpt.train(train_gpt.Settings(**stopped), toy.CPU) == 143
    assert call.count == passes and list(checkpoints.listed(tmp_path / "stopped")) == [saved]
    toy.train_here(stopped | {"resume": True})
    assert_identical(stopped, settings)


def test_two_ranks_resume_from_one_and_one_from_two(unbroken, tmp_path):
    settings = cut_at(2, unbroken, tmp_path, save_every=0)
    (tmp_path / "run" / "log.txt").unlink()
    process = toy.start_training(settings | {"microbatch_seqs": 2, "ffn_cache": "dense"}, toy.on_ranks(2))
    toy.wait_for(lambda: has_reached(4, settings), process)
    process.terminate()
    assert toy.finish(process).stdout.count("stopped after step") == 1
    saved, _ = checkpoints.newest(tmp_path / "run")
    assert 4 <= saved["step"] < 10 and saved["optimizer"].keys() == saved["model"].keys()
    toy.train_here(settings | {"ffn_cache": "checkpoint", "lean": True})
    assert_close(settings, unbroken)


def test_two_ranks_resume_exactly_after_one_is_killed(tmp_path):
    settings = toy.tiny_run(tmp_path, steps=8, save_every=2, keep_checkpoints=9)
    process = toy.start_training(settings, toy.on_ranks(2))
    toy.wait_for(lambda: has_reached(6, settings), process)
    ranks = psutil.Process(process.pid).children()
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    assert toy.finish(process).returncode != 0
    assert not any(rank.is_running() for rank in ranks)

    before = toy.losses(settings)
    for step, path in checkpoints.listed(tmp_path / "run").items():
        if step > 2:  # so that steps 3 to 6 run twice
            path.unlink()
    toy.train(settings | {"resume": True}, toy.on_ranks(2))
    assert toy.losses(settings)[: len(before)] == before and toy.rows(settings)[-1]["step"] == 8


def test_a_full_disk_leaves_the_previous_checkpoint(unbroken, tmp_path):
    settings = cut_at(6, unbroken, tmp_path, keep_checkpoints=1)
    (tmp_path / "run" / "log.txt").unlink()
    limit = (1 << 20, 1 << 20)  # no file may grow past this, and a checkpoint is larger
    result = toy.finish(
        toy.start_training(settings, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "cannot write" in line and "checkpoint_000008.pt" in line
    assert max(checkpoints.listed(tmp_path / "run")) == 6 and not list(tmp_path.glob("run/*.partial"))
    toy.train_here(settings)
    assert_identical(settings, unbroken)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"resume": False}, "holds a run; pass --resume true"),
        ({"num_layers": 2}, "pass --num_layers 1"),
        ({"model_dim": 256}, "pass --model_dim 128"),
        ({"vocab_size": 128}, "pass --vocab_size 64"),
        ({"seq_len": 4}, "pass --seq_len 8"),
        ({"batch_tokens": 32}, "pass --batch_tokens 64"),
        ({"steps": 5}, "has reached step 6"),
        ({"steps": 13}, "pass --steps 12"),
    ],
)
def test_refusals_leave_the_run_alone(unbroken, tmp_path, refusal, changes, words):
    settings = cut_at(6, unbroken, tmp_path, **changes)
    before = contents(tmp_path / "run")
    assert words in refusal(*toy.flags(settings))
    assert contents(tmp_path / "run") == before


def test_the_data_position_is_by_name(unbroken, tmp_path, refusal):
    settings = cut_at(6, unbroken, tmp_path)
    (tmp_path / "train_0.bin").unlink()
    assert "stopped in train_1.bin" in refusal(*toy.flags(settings | {"train_files": tmp_path / "train_2.bin"}))
    toy.train_here(settings)
    assert_identical(settings, unbroken)


@pytest.mark.parametrize(
    ("step", "words"), [(3, "the training loss is nan at step 4"), (4, "a weight is nan at step 4")]
)
def test_a_non_finite_run_keeps_its_last_good_checkpoint(tmp_path, refusal, monkeypatch, step, words):
    update = train_gpt.update

    def diverge(optimizers, done, *rest):
        update(optimizers, done, *rest)
        if done + 1 == step:
            # Not a query's weight: on some CPUs, attention turns such a NaN into 0.
            optimizers[0].param_groups[-1]["params"][0].data[0, 0] = math.nan

    monkeypatch.setattr(train_gpt, "update", diverge)
    assert words in refusal(*toy.flags(toy.tiny_run(tmp_path, save_every=2, keep_checkpoints=1)))
    (path,) = checkpoints.listed(tmp_path / "run").values()
    saved = torch.load(path, weights_only=True)
    assert saved["step"] == 2 and all(weight.isfinite().all() for weight in saved["model"].values())


def test_init_from_takes_a_state_dict_a_checkpoint_or_a_run(unbroken, tmp_path, refusal):
    weights = toy.final_weights(unbroken)
    original = weights | {"blocks.0.attn.rotary.angular_freq": torch.zeros(64)}
    torch.save({f"_orig_mod.{name}": value for name, value in original.items()}, tmp_path / "weights.pt")
    torch.save({"model": {f"module._orig_mod.{name}": value for name, value in weights.items()}}, tmp_path / "ddp.pt")
    for source in (*tmp_path.glob("*.pt"), unbroken["out_dir"], f"{unbroken['out_dir']}/checkpoint_000010.pt"):
        model = train_gpt.build_model(train_gpt.Settings(**unbroken, init_from=str(source)), toy.CPU)
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    torch.save({"format": 99}, tmp_path / "future.pt")
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pt")
    torch.save({name: value for name, value in weights.items() if name != "proj.bias"}, tmp_path / "part.pt")
    cases = {"future.pt": "format 99", "other.pt": "no embed.weight", "part.pt": "proj.bias", "val_0.bin": "damaged"}
    for name, words in (cases | {"absent.pt": "does not exist", ".": "holds no checkpoint"}).items():
        assert words in refusal(*toy.flags(toy.tiny_run(tmp_path, init_from=tmp_path / name)))
    assert "pass --num_layers 1" in refusal(
        *toy.flags(toy.tiny_run(tmp_path, init_from=unbroken["out_dir"], num_layers=3))
    )


def test_format_1_still_resumes(tmp_path, capsys):
    """The fixture is step 2 of toy.tiny_run, with most of each matrix zeroed so that it is small. Never remake it."""
    (tmp_path / "run").mkdir()
    fixture = Path(__file__).parent / "checkpoint_format_1.pt.xz"
    (tmp_path / "run" / "checkpoint_000002.pt").write_bytes(lzma.decompress(fixture.read_bytes()))
    (tmp_path / "run" / "log.txt").write_bytes(lzma.decompress(fixture.with_name("log_51cb47b.txt.xz").read_bytes()))
    settings = toy.tiny_run(tmp_path, resume=True)
    toy.train_here(settings)
    assert "changed: the source of train_gpt.py, " in capsys.readouterr().out
    assert toy.losses(settings, "val_loss") == pytest.approx([4.0896, 3.9971, 3.9354], abs=0.01)
