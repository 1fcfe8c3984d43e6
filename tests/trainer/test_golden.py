"""The trainer against the numbers of the original recipe's code."""

import math
import tomllib

import pytest
import torch

import train_gpt
from speedrun import ranks
from speedrun.data import batches

import toy

ARMS = [(cache, lean) for lean in (False, True) for cache in ("dense", "bitsparse", "checkpoint")]


def assert_golden_run(settings):
    assert toy.losses(settings, "val_loss") == pytest.approx(toy.GOLDEN["val_loss"], abs=0.015)
    before, after = toy.golden_weights(), toy.final_weights(settings)
    changes = {name: (after[name].float() - before[name].float()).norm().item() for name in after}
    assert changes == pytest.approx(toy.GOLDEN["weight_change_norm"], rel=0.05)


def assert_golden_gradients(settings, device):
    settings = train_gpt.Settings(**settings)
    plan = batches.plan_batches(settings.train_files, settings.batch_tokens, 1)
    inputs, targets = next(batches.load_batches(plan, settings.batch_tokens, settings.seq_len, device))
    with ranks.joined(device):
        model = train_gpt.build_model(settings, device)
        rows = settings.microbatch_rows(1)
        for microbatch in zip(inputs.split(rows), targets.split(rows), strict=True):
            train_gpt.forward_backward(model, *microbatch)
    norms = {name: parameter.grad.float().norm().item() for name, parameter in model.named_parameters()}
    assert norms == pytest.approx(toy.GOLDEN["first_step_grad_norm"], rel=0.02)


@pytest.mark.parametrize(("cache", "lean"), [("dense", False), ("checkpoint", False), ("bitsparse", True)])
def test_ten_steps(tmp_path, cache, lean):
    settings = toy.golden_run(tmp_path, ffn_cache=cache, lean=lean)
    toy.train_here(settings)
    assert_golden_run(settings)


def test_ten_steps_through_inductor(tmp_path):
    settings = toy.golden_run(tmp_path, ffn_cache="bitsparse", lean=False, compile=True)
    toy.train_here(settings)
    assert_golden_run(settings)


def test_the_tracks_current_baseline(tmp_path):
    """Without lean, so that it rounds as the original does.

    Adam's first step moves each entry of the embedding by 0.7, by its gradient's sign. So even exact gradients give a
    loss 0.011 above the original's, and any other rounding is near the limit, on one side or the other by the CPU.
    """
    baseline = tomllib.loads((toy.ROOT / "configs" / "baseline_3250.toml").read_text())
    settings = baseline | toy.golden_run(tmp_path, lean=False)
    toy.train_here(settings)
    assert baseline["steps"] == 3250
    assert toy.losses(settings, "val_loss") == pytest.approx(toy.GOLDEN["val_loss_baseline_3250"], abs=0.015)
    whole = math.hypot(*toy.GOLDEN["first_step_grad_norm"].values())
    assert toy.losses(settings, "grad_norm")[0] == pytest.approx(whole / settings["batch_tokens"], rel=0.02)
    assert toy.losses(settings, "lr") == pytest.approx([0.025 * min(7, left) / 7 for left in range(10, 0, -1)])


@pytest.mark.parametrize(("cache", "lean"), ARMS)
def test_first_gradients(tmp_path, cache, lean):
    settings = toy.golden_run(tmp_path, ffn_cache=cache, lean=lean, microbatch_seqs=3)
    assert_golden_gradients(settings, toy.CPU)


def test_two_ranks_with_sign_packing_and_microbatches(tmp_path):
    settings = toy.golden_run(tmp_path, lean=True, sign_packing=True, microbatch_seqs=2)
    toy.train(settings, toy.on_forked_ranks(2), env=toy.environment_with_root())
    assert_golden_run(settings)


@pytest.mark.gpu
@pytest.mark.parametrize(("cache", "lean"), ARMS)
def test_on_a_gpu_through_nccl(tmp_path, cache, lean):
    settings = toy.golden_run(tmp_path, ffn_cache=cache, lean=lean, microbatch_seqs=4)
    toy.train_here(settings, torch.device("cuda", 0))
    assert_golden_run(settings)
    assert_golden_gradients(settings, torch.device("cuda", 0))
