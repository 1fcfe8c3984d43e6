import json
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from toy_experiments import ROOT, SIZES, measure, shards

import train_gpt
from benchmarks import gpt, loss, plot
from speedrun import compare
from speedrun.config import read_settings
from speedrun.errors import Refusal
from speedrun.logs import logfile
from speedrun.state import checkpoints


def test_a_record_is_made_arm_by_arm_and_stores_its_source_once(tmp_path):
    run = SIZES | {"batch_tokens": 32, "val_tokens": 32, "steps": 2, "val_every": 1, "compile": False}
    (tmp_path / "run.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in run.items()))
    flags = shards(tmp_path) | {"run_config": str(tmp_path / "run.toml"), "arms": ["dense", "lean_bitsparse"]}
    flags |= {"seeds": [3, 5], "overrides": ["microbatch_seqs=1"]}
    record = tmp_path / "loss"
    first = measure(loss, record, **flags, only=["lean_bitsparse"], runs_dir=str(tmp_path / "one machine"))
    assert [(row["arm"], row["seed"], row["steps_with_misses"], row["train_time_s"] > 0) for row in first["rows"]] == [
        ("lean_bitsparse", seed, 2, True) for seed in (3, 5)
    ]

    flags |= {"only": ["dense"], "at_once": 2, "runs_dir": str(tmp_path / "another")}
    *runs, gap = measure(loss, record, **flags)["rows"]
    last = {(row["arm"], row["seed"]): row["val_loss"] for row in runs}
    gaps = [last["lean_bitsparse", seed] - last["dense", seed] for seed in (3, 5)]
    assert (gap["arm"], gap["against"], gap["pairs"]) == ("lean_bitsparse", "dense", 2)
    assert gap["mean"] == pytest.approx(statistics.mean(gaps)) and 0 < abs(gap["mean"]) < 0.01
    assert gap["high"] - gap["mean"] == pytest.approx(12.7062 * abs(gaps[0] - gaps[1]) / 2, rel=1e-4)
    assert len({row["weights_sha256"] for row in runs}) == 4
    last_weights = checkpoints.read_weights(tmp_path / f"another/dense_seed{runs[-1]['seed']}")[0]
    assert runs[-1]["weights_sha256"] == gpt.digest(last_weights)
    for row in runs:
        assert (
            ("ms" in row) == (row.get("measured_by", {}).get("command") == first["command"]) == (row["arm"] != "dense")
        )

    assert sum("class GPT(" in path.read_text(errors="replace") for path in record.iterdir()) == 1
    (start,) = logfile.read_starts(record / "dense_seed5.log")
    assert start == logfile.read_starts(tmp_path / "another/dense_seed5/log.txt")[0]
    assert (
        start.settings["microbatch_seqs"] == 1 and start.source["train_gpt.py"] == (ROOT / "train_gpt.py").read_text()
    )
    assert [run.val_loss[2] for run in compare.read_runs(sorted(record.glob("*.jsonl")))] == [
        last[key] for key in sorted(last)
    ]

    with pytest.raises(SystemExit, match="holds a run; pass --resume true"):
        measure(loss, record, **flags)
    assert len(plot.read_results(record)["rows"]) == 5


def test_an_arm_that_lost_a_run_gets_no_difference_and_one_pair_no_interval():
    runs = [{"arm": "a", "seed": 0, "val_loss": 4.0}, {"arm": "a", "seed": 1, "val_loss": 5.0}]
    runs += [{"arm": "b", "seed": 0, "val_loss": 3.0}, {"arm": "b", "seed": 1, "error": "Diverged"}]
    runs += [{"arm": "c", "seed": 1, "val_loss": 5.5}]
    assert list(loss.differences(runs, "abcd")) == [
        {"kind": "difference", "arm": "c", "against": "a", "pairs": 1, "mean": 0.5}
    ]


def test_times_are_compared_on_the_seeds_that_both_arms_have():
    runs = [("a", 0, 30.0), ("a", 1, 10.0), ("b", 1, 9.0)]
    rows = [{"arm": arm, "seed": seed, "val_loss": 4.0, "train_time_s": seconds} for arm, seed, seconds in runs]
    assert [gap["time_ratio"] for gap in loss.differences(rows, "ab")] == [0.9]


def test_the_committed_config_has_dense_bitsparse_the_default_and_fp8_on_four_seeds(monkeypatch):
    monkeypatch.chdir(ROOT)
    flags, default = ["--config", "configs/experiments/loss.toml"], train_gpt.Settings()
    planned = loss.plan(read_settings(loss.Settings, flags))
    again, with_dense_cache = (planned.pop(5).settings for _ in range(2))
    assert again == replace(planned[2].settings, out_dir=again.out_dir)
    assert with_dense_cache == replace(again, ffn_cache="dense", out_dir=with_dense_cache.out_dir)
    arms = ("dense", False), ("bitsparse", False), *[(default.ffn_cache, default.lean)] * 3
    assert [(each.settings.ffn_cache, each.settings.lean, each.settings.seed) for each in planned] == [
        (*arm, seed) for seed in range(4) for arm in arms
    ]
    assert [each.settings.steps for each in planned] == ([300] * 4 + [310]) * 4
    assert planned[0].folder == Path("runs/loss/dense_seed0")
    assert [each.settings.microbatch_seqs for each in planned[:5]] == [default.microbatch_seqs] * 2 + [16] * 3
    assert [each.settings.fp8 for each in planned[:5]] == [False] * 3 + [True] * 2
    with pytest.raises(Refusal, match="lean is no arm"):
        loss.plan(read_settings(loss.Settings, [*flags, "--overrides", "[lean.steps=3]"]))
    further = loss.plan(read_settings(loss.Settings, [*flags, "--first_seed_arms", "[checkpoint]"]))
    assert [each.folder.name for each in further if each not in planned] == ["checkpoint_seed0"]
