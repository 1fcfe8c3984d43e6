"""The compile experiment's cases from nanochat and autoresearch, on a stand-in for their models."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from toy_experiments import by_arm, measure, shards

from benchmarks import compile as compile_experiment
from benchmarks import compile_cases, projects
from speedrun.shards import write_shard

CPU = torch.device("cpu")
MODEL = Path(__file__).with_name("stand_in_project.py").read_text()
# As a script, it also imports what is not installed, reads its sizes from other names, and trains at once.
SCRIPT = f"""{MODEL}
from kernels import absent
from prepare import MAX_SEQ_LEN

def build_model_config(depth):
    return GPTConfig(MAX_SEQ_LEN, vocab_size, 8 * depth)

raise SystemExit("the script has started to train")
"""


@pytest.fixture
def flags(tmp_path):
    files = {"chat/nanochat/gpt.py": MODEL, "auto/train.py": SCRIPT}
    files["auto/prepare.py"] = "import absent\nMAX_SEQ_LEN = 4\nVOCAB_SIZE = 20\nFOLDER = absent.folder()\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    clones = {"nanochat_clone": str(tmp_path / "chat"), "autoresearch_clone": str(tmp_path / "auto")}
    sizes = {
        "nanochat_rows": 5,
        "autoresearch_rows": 5,
        "train_steps": 20,
        "warmup_steps": 2,
        "rate_factor": 1,
        "val_tokens": 200,
    }
    return shards(tmp_path) | clones | sizes | {"weights_file": str(tmp_path / "kept.pt"), "compile": False}


def test_each_arm_trains_and_all_are_measured_on_the_same_weights(flags, tmp_path):
    earlier = {"arm": "torch", "case": "speedrun", "ms": 1.0, "peak_mib": 2.0}
    (tmp_path / "out").mkdir()
    record = {"experiment": "compile", "files": [], "rows": [earlier]}
    (tmp_path / "out" / "results.json").write_text(json.dumps(record))
    choice = {"cases": ["autoresearch"], "arms": ["torch", "bitsparse"], "repeats": 1}
    results = measure(compile_experiment, tmp_path / "out", **flags, **choice)
    assert by_arm(results, case="speedrun")["torch"].items() >= earlier.items()

    theirs, ours = (by_arm(results, case="autoresearch")[arm] for arm in ("torch", "bitsparse"))
    assert (ours["rows"], ours["seq_len"], ours["pieces"]["MLP"]) == (5, 4, 1)
    first, second = ours["val_loss_by_seed"]
    assert first != second and max(first, second) < math.log(20) - 0.3
    assert ours["loss_gap"] == pytest.approx((first + second) / 2 - theirs["val_loss"])
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=0.01)
    assert all(1e-4 < error < 0.05 for _, error in theirs["gradient_errors"])  # as autocast leaves them
    ratios = [a / b for (_, a), (_, b) in zip(ours["gradient_errors"], theirs["gradient_errors"], strict=True)]
    assert ours["worst_gradient_error_ratio"] == max(ratios)


def test_nanochats_model_has_no_window_and_its_errors_add_up_over_uneven_parts(flags, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(compile_cases, "_PLAIN_ROWS", 2)
    with mock.patch.dict(sys.modules):
        case = compile_cases.build(compile_cases.Settings(**flags), "nanochat", CPU)
    assert case.model.config.window_pattern == "L" and case.batch[0].shape == (5, 8)
    errors = dict(case.gradient_errors(torch.compile(case.model, backend="eager")))
    assert "up.weight" in errors and max(errors.values()) < 1e-5


def test_plain_steps_replace_the_first_compiled_ones_and_train_alike(flags, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(compile_cases, "_PLAIN_ROWS", 2)
    losses = []
    for plain_steps in 0, 15:
        settings = compile_cases.Settings(**flags, loss_seeds=1, plain_steps=plain_steps)
        with mock.patch.dict(sys.modules):
            case = compile_cases.build(settings, "nanochat", CPU)
        compiled = mock.Mock(wraps=case.model)
        losses.append(case.train(compiled)["val_loss"])
        assert compiled.call_count == 20 - plain_steps
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


def test_losses_only_trains_all_arms_from_the_same_plain_steps_and_times_nothing(flags, tmp_path):
    choice = {"cases": ["autoresearch"], "arms": ["torch", "bitsparse"], "plain_steps": 3, "losses_only": True}
    results = measure(compile_experiment, tmp_path / "out", **flags, **choice)
    theirs, ours = (by_arm(results)[arm] for arm in ("torch", "bitsparse"))
    assert ours["start_sha256_by_seed"] == theirs["start_sha256_by_seed"]
    assert len(set(ours["start_sha256_by_seed"])) == 2
    assert ours["loss_gap"] == pytest.approx(ours["val_loss"] - theirs["val_loss"])
    assert results["complete"] and not ours.keys() & {"ms", "peak_mib", "gradient_errors"}


def test_the_rates_rise_hold_and_fall():
    settings = compile_cases.Settings(train_steps=8, warmup_steps=2, rate_factor=0.5)
    assert [8 * settings.share_of_rates(step) for step in range(8)] == [2, 4, 4, 4, 4, 3, 2, 1]


def test_the_attention_that_replaces_flash_attention_sees_every_earlier_position():
    zeros = torch.zeros(1, 3, 2, 1)
    values = torch.tensor([3.0, 5.0, 10.0]).view(1, 3, 1, 1).expand_as(zeros)
    assert projects._causal_attention(zeros, zeros, values, True, (1, 0))[0, :, 0, 0].tolist() == [3, 4, 6]


def test_tokens_are_numbered_by_frequency_and_the_rarest_share_an_id(tmp_path):
    write_shard(tmp_path / "a.bin", np.array([50256, 7, 7, 7, 50256, 900, 3]))
    ids = compile_cases.ids_by_frequency(str(tmp_path / "a.bin"), 4)
    assert ids[[7, 50256, 3, 900, 0]].tolist() == [0, 1, 2, 3, 3]


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"nanochat_clone": "absent"}, "pass --nanochat_clone"),
        ({"loss_seeds": 0}, "--loss_seeds 1"),
        ({"loss_seeds": 0, "losses_only": True}, "losses_only needs runs to train"),
    ],
)
def test_a_case_that_lacks_its_clone_or_its_weights_is_refused(flags, tmp_path, changes, cure):
    with pytest.raises(SystemExit, match=cure):
        measure(compile_experiment, tmp_path / "out", **flags | changes, cases=["nanochat"])
