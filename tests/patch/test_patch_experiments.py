"""The `patch` and `nemotron` experiments at toy size."""

import json
import string
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from patch_support import assert_equal_gradients, build, gradients, lm_loss, tokens
from transformers.models.nemotron_h import modeling_nemotron_h

from benchmarks import mamba_scan, nemotron, nemotron_model, patch, plot
from examples import finetune_lora

CONFIGS = Path(__file__).parents[2] / "configs" / "experiments"
TOY = ["--width", "64", "--mlp_width", "512", "--vocab_size", "64", "--repeats", "1"]


def run(experiment, folder, *flags):
    name = experiment.__name__.removeprefix("benchmarks.")
    experiment.main(["--config", str(CONFIGS / f"{name}.toml"), "--out_dir", str(folder), *TOY, *flags])
    results = json.loads((folder / "results.json").read_text())
    assert results["complete"] and (folder / f"{name}.png").stat().st_size
    return results


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    for experiment in patch, nemotron:
        monkeypatch.setattr(experiment, "own_device", lambda: torch.device("cpu"))


def test_scan_equals_that_of_transformers():
    torch.manual_seed(0)
    shapes = {"x": (2, 29, 6, 3), "dt": (2, 29, 6), "A": (6,), "B": (2, 29, 2, 5), "C": (2, 29, 2, 5), "D": (6,)}
    leaves = {name: torch.randn(shape, requires_grad=True) for name, shape in (shapes | {"dt_bias": (6,)}).items()}
    x, dt, A, B, C, D, dt_bias = leaves.values()
    weights, results = torch.randn_like(x), []
    for scan in modeling_nemotron_h.mamba2_chunk_scan, mamba_scan.chunk_scan:
        y = scan(x, dt, -0.1 * A.exp(), B, C, chunk_size=8, D=D, dt_bias=dt_bias, dt_softplus=True, dt_limit=(0.2, 2))
        results.append((y, *torch.autograd.grad(y, list(leaves.values()), weights)))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


def test_default_model_is_the_8b(monkeypatch):
    monkeypatch.setattr(nemotron_model, "sparsify", lambda *_: None)
    model = nemotron_model.build(nemotron.Settings(), torch.device("meta"))
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(8.1e9, rel=1e-3)
    nemotron.follow_protocol(model)
    assert [layer.gradient_checkpointing for layer in model.model.layers] == [
        c == "M" for c in nemotron.Settings.pattern
    ]


@pytest.mark.parametrize("arm", ["bitsparse", "hook_path", "checkpoint", "one_tensor"])
def test_arms_compute_the_same_gradients(arm):
    model = build("nemotron_h")
    expected = gradients(model, lm_loss(model, tokens()))
    assert_equal_gradients(gradients(model, lm_loss(nemotron_model.arm_of(model, arm), tokens())), expected)


def test_patch(tmp_path):
    flags = "--pattern", "*" + "-" * 8, "--lengths", "[128]", "--cases", "[plain]"
    dense, patched, checkpointed, hooked = run(patch, tmp_path, *flags)["rows"]
    assert dense["nonzero_share"] == pytest.approx(0.08, abs=0.01)
    assert dense["loss"] == hooked["loss"] == checkpointed["loss"] == pytest.approx(patched["loss"], rel=1e-3)
    assert patched["arena_miss_share"] == 0 < patched["arena_demand_mib"] < patched["arena_mib"]
    assert max(patched["peak_mib"], hooked["peak_mib"]) < dense["peak_mib"]
    assert patched["time_ratio"] == patched["ms"] / dense["ms"]
    assert dense["hidden_mib"] == 8 * 2 * 128 * 512 * 2 / 2**20 and patched["hidden_ratio"] < 0.1


def test_patch_with_experts_and_lora(tmp_path):
    torch.compiler.reset()
    flags = "--pattern *- --lengths [128] --cases [experts,lora_compiled] --compiler eager --lora_rank 2 --experts 4"
    sizes = "--active_experts 2 --experts_width 64 --expert_mlp_width 64 --expert_densities [0.1]"
    rows = run(patch, tmp_path, *flags.split(), *sizes.split())["rows"]
    for case, ratio in ("experts", "expert_layers_ratio"), ("lora_compiled", "hidden_ratio"):
        dense, patched, checkpointed = plot.select(rows, case=case)
        assert dense["loss"] == checkpointed["loss"] == pytest.approx(patched["loss"], rel=1e-3)
        assert dense["nonzero_share"] == pytest.approx(dense["density"], abs=0.03)
        assert patched["paths"] == "fused" and patched[ratio] < (0.5 if case == "experts" else 0.1)


@pytest.mark.gpu
def test_ligers_loss_and_norms_give_the_models_own_gradients():
    pytest.importorskip("liger_kernel")
    dense, ids = build("nemotron_h", hybrid_override_pattern="*-*-").cuda(), tokens().cuda()
    expected, patched = gradients(dense, lm_loss(dense, ids)), nemotron_model.arm_of(dense, "bitsparse")
    finetune_lora.use_liger_norms(patched)
    assert_equal_gradients(gradients(patched, finetune_lora.liger_loss(patched, ids)), expected)


def test_nemotron(tmp_path):
    results = run(nemotron, tmp_path, "--pattern", "*" + "-" * 8, "--lengths", "[64, 128]")
    slopes = {row["arm"]: row["mib_per_token"] for row in plot.select(results["rows"], tokens=None)}
    assert list(slopes) == ["dense", "bitsparse", "checkpoint", "one_tensor"]
    assert all(row["ms"] > 0 for row in plot.select(results["rows"], tokens=128))
    assert slopes["checkpoint"] < slopes["bitsparse"] < slopes["dense"]
    assert slopes["one_tensor"] < slopes["dense"]
    assert plot.select(results["rows"], arm="bitsparse", tokens=128)[0]["arena_miss_share"] == 0
    assert "Random weights" in results["notes"][0] and "Mamba layers are checkpointed" in results["notes"][1]


def test_nemotron_with_a_checkpoint_and_too_little_memory(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    build("nemotron_h").save_pretrained(folder)
    letters = tokenizers.models.BPE({letter: index for index, letter in enumerate(string.ascii_lowercase)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(folder)
    monkeypatch.setattr(modeling_nemotron_h, "mamba2_chunk_scan", None)  # the fallback must not run
    step = nemotron.step

    def capped(model, ids):
        if ids.numel() > 128:
            raise torch.OutOfMemoryError
        step(model, ids)

    monkeypatch.setattr(nemotron, "step", capped)
    flags = "--checkpoint", str(folder), "--lengths", "[64, 128, 256]", "--arms", "[dense, bitsparse]"
    results = run(nemotron, tmp_path / "record", *flags)
    assert str(folder) in results["notes"][0]
    assert [row["out_of_memory"] for row in plot.select(results["rows"], tokens=256)] == [True, True]
    dense, patched = plot.select(results["rows"], tokens=128)
    assert dense["nonzero_share"] > 0.4 and dense["ms"] > 0 and patched["arena_miss_share"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--pattern", "MM"], "at least one -"),
        (["--width", "100"], "multiple of 64"),
        (["--lengths", "[]"], "at least one length"),
        (["--arms", "[sparse]"], "dense or bitsparse"),
        (["--text", "notes.txt"], "pass --checkpoint"),
    ],
)
def test_bad_settings_are_refused(tmp_path, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        run(nemotron, tmp_path, *flags)
