"""Trials and sweeps."""

import gc
import shlex
import shutil
import signal
import sys
import weakref

import pytest
import torch

import sweep
import train_gpt
from bitsparse.compiler import compat, segments
from speedrun import compare
from speedrun.analysis import compare_figure
from speedrun.errors import Refusal

import toy


@pytest.fixture
def run_sweep(monkeypatch, capsys):
    """Runs sweep.py's main in this process, and returns what it printed."""
    monkeypatch.setattr("speedrun.ranks.own_device", lambda: toy.CPU)

    def run(settings, *words, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            sweep.main([*toy.flags(settings), *map(str, words)])
        printed = capsys.readouterr()
        assert exit.value.code == code, printed.err
        return printed.err if code else printed.out

    return run


@pytest.fixture
def verdict_after(monkeypatch, capsys):
    """Runs the command that a sweep printed last."""
    monkeypatch.setattr(compare_figure, "draw", lambda *_: None)

    def run(printed):
        compare.main(shlex.split(printed.rpartition("compare with: python -m speedrun.compare")[2]))
        return capsys.readouterr().out

    return run


def test_a_killed_sweep_goes_on_and_its_trials_equal_runs_of_their_own(tmp_path, run_sweep, verdict_after):
    settings = toy.tiny_run(tmp_path, steps=12, val_every=0, save_every=4)
    words = ["--grid", "muon_lr", "0.035", "0.02", "--seeds", "4", "1"]
    folders = [tmp_path / f"run/muon_lr={rate}/seed{seed}" for seed in (4, 1) for rate in (0.035, 0.02)]
    process = toy.start(sys.executable, toy.ROOT / "sweep.py", *toy.flags(settings), *words)
    toy.wait_for((folders[1] / "checkpoint_000004.pt").exists, process)
    process.kill()
    assert toy.finish(process).returncode == -signal.SIGKILL
    first_log = (folders[0] / "log.txt").read_bytes()

    printed = run_sweep(settings, *words)
    assert (
        f"trial 1 of 4: {folders[0]} has finished\n" in printed and (folders[0] / "log.txt").read_bytes() == first_log
    )
    for folder, seed in ((folders[1], 4), (folders[3], 1)):
        alone = settings | {"muon_lr": 0.02, "seed": seed, "out_dir": str(tmp_path / f"alone{seed}")}
        toy.train_here(alone)
        assert toy.losses({"out_dir": folder}) == toy.losses(alone)
    assert len({toy.losses({"out_dir": folder}, "val_loss")[-1] for folder in folders}) == 4
    report = verdict_after(printed)
    assert "muon_lr=0.02 against muon_lr=0.035:" in report and "paired over 2 seeds" in report

    again = run_sweep(settings, "--grid", "muon_lr", "2e-2", "0.0350", "--seeds", 1, 4)
    assert again.count("has finished") == 4 and "step:" not in again
    assert "holds a run with steps 12 (not 11); delete it" in run_sweep(settings | {"steps": 11}, *words, code=1)


def test_two_ranks_stop_on_a_signal_and_pass_over_a_trial_that_diverges(tmp_path, run_sweep, verdict_after):
    settings = toy.tiny_run(tmp_path, steps=10**4, repeat_data=True, val_every=0)
    words = ["--grid", "head_lr", "1e38", "0.003", "0.001"]
    process = toy.start(*toy.on_ranks(2), toy.ROOT / "sweep.py", *toy.flags(settings), *words)
    metrics = tmp_path / "run/head_lr=0.003/seed0/metrics.jsonl"
    toy.wait_for(lambda: metrics.exists() and "train_loss" in metrics.read_text(), process)
    process.terminate()
    printed = toy.finish(process).stdout
    assert printed.count("diverged: ") == 1 and printed.count("the same command goes on from here") == 1
    assert list(metrics.parent.glob("checkpoint_*.pt")) and not (tmp_path / "run/head_lr=0.001").exists()

    assert "seed0 has diverged" in run_sweep(settings, *words[:3])
    report = verdict_after(shlex.quote(settings["out_dir"]))
    assert "seed0 diverged after step" in report and "No verdict: head_lr=1e+38/seed0 diverged." in report


@pytest.mark.parametrize("cache", ["dense", "bitsparse"])
def test_seeds_and_rates_compile_nothing_again_and_free_their_models(tmp_path, run_sweep, monkeypatch, cache):
    graphs, models, build_model = [], [], train_gpt.build_model

    def counting(graph, _):
        graphs.append(len(models))
        return graph

    def build(*arguments):
        assert not any(model() for model in models)
        model = build_model(*arguments)
        models.append(weakref.ref(model.proj.weight))
        return model

    monkeypatch.setattr(compat, "inductor", counting)
    monkeypatch.setattr(segments, "_compiled", {})  # not another test's
    monkeypatch.setattr(train_gpt, "build_model", build)
    torch.compiler.reset()
    settings = toy.tiny_run(tmp_path, steps=1, compile=True, ffn_cache=cache)
    run_sweep(settings, "--grid", "muon_lr", 0.01, 0.02, "--seeds", 0, 1)
    torch.compiler.reset()
    gc.collect()
    assert len(models) == 4 and set(graphs) == {1}


def test_arms_from_python_and_from_config_files(tmp_path, run_sweep, monkeypatch):
    settings = toy.tiny_run(tmp_path, steps=1)
    arms = {"base": {}, "../low rate": {"muon_lr": 0.01, "lean": True}}
    assert sweep.sweep(train_gpt.Settings(**settings), arms, [7]) == 0
    low, base = sorted((tmp_path / "run").glob("*/seed7"))
    assert base.parent.name == "base" and toy.rows({"out_dir": low})[1]["lr"] == 0.01
    with pytest.raises(Refusal, match="unknown setting moun_lr"):
        sweep.sweep(train_gpt.Settings(**settings), {"typo": {"moun_lr": 0.01}}, [0])

    monkeypatch.chdir(tmp_path)
    for name, rate in (("a", 0.011), ("b", 0.012)):
        (tmp_path / f"{name}.toml").write_text(f'muon_lr = {rate}\nout_dir = "elsewhere"')
    (tmp_path / "base.toml").write_text("muon_lr = 1.0\nwarmup_steps = 2")
    run_sweep(settings, "--config", "base.toml", "--grid", "config", "a.toml", "b.toml")
    assert toy.rows({"out_dir": tmp_path / "run/config=b.toml/seed0"})[1]["lr"] == 0.012 / 2


def test_initial_weights_are_checked_for_every_arm_that_will_read_them(tmp_path, run_sweep):
    settings = toy.tiny_run(tmp_path, steps=1)
    arms = {"first": {}, "second": {"init_from": str(tmp_path / "run/first/seed0")}}
    assert sweep.sweep(train_gpt.Settings(**settings), arms, [0]) == 0

    later = settings | {"init_from": tmp_path / "run/second/seed0", "out_dir": tmp_path / "later"}
    assert "num_layers is 2, but" in run_sweep(later, "--grid", "num_layers", 1, 2, code=1)
    assert not (tmp_path / "later").exists()
    run_sweep(later)
    shutil.rmtree(tmp_path / "run")
    assert "has finished" in run_sweep(later)


def test_a_seed_that_diverges_at_its_first_validation_counts_against_its_arm(tmp_path, run_sweep, verdict_after):
    settings = toy.tiny_run(tmp_path, steps=1)
    weights = train_gpt.build_model(train_gpt.Settings(**settings), toy.CPU).state_dict()
    torch.save(weights, tmp_path / "good.pt")
    weights["proj.weight"].fill_(torch.nan)
    torch.save(weights, tmp_path / "bad.pt")
    words = ["--grid", "init_from", tmp_path / "good.pt", tmp_path / "bad.pt"]
    assert "No verdict: " in verdict_after(run_sweep(settings, *words))
    assert "seed0 has diverged" in run_sweep(settings, *words)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--grid moun_lr 1", "did you mean muon_lr?"),
        ("--grid muon_lr 0.1,0.2", "it must be a number"),
        ("--grid muon_lr=0.1,0.2", "has no values"),
        ("--grid seed 0 1", "as in --seeds 0 1 2"),
        ("--seeds -1", "whole number from 0"),
        ("--grid init_from RUN.pt", "run.pt"),
        ("--grid steps 2 99", "too little for 99"),
        ("--grid muon_lr 0.1 0.2 --out_dir RUN/{seed}", "gives two trials one folder"),
        (" ".join(f"--grid {name}_lr 1 2 3 4 5 6" for name in ("muon", "head", "embed", "vector")), "1,296 trials"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_trial(tmp_path, run_sweep, words, cause):
    settings = toy.tiny_run(tmp_path)
    (line,) = run_sweep(settings, *words.replace("RUN", settings["out_dir"]).split(), code=1).splitlines()
    assert cause in line and not (tmp_path / "run").exists()
