"""The lean path against the plain recipe, in the real model."""

import pytest
import torch
from checks import bytes_left_by, error

import train_gpt
from bitsparse import backends
from speedrun import lean

WIDTH, SEQ_LEN = 256, 64


def build(device, layers=2, **settings):
    sizes = {"vocab_size": 512, "num_layers": layers, "model_dim": WIDTH, "seq_len": SEQ_LEN, "batch_tokens": 512}
    model = train_gpt.build_model(train_gpt.Settings(**sizes, **{"compile": False} | settings), torch.device(device))
    for name, parameter in model.named_parameters():
        if "proj" in name or parameter.ndim == 1:  # zero projections would hide every gradient before them
            parameter.data += torch.randn(parameter.shape).to(device) * (0.1 if parameter.ndim == 1 else WIDTH**-0.5)
    return model


def batch(rows, device):
    return torch.randint(512, (2, rows, SEQ_LEN), generator=torch.Generator().manual_seed(0)).to(device)


def gradients(model, device):
    loss = model(*batch(8, device))
    (3 * loss).backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("ffn_cache", "fused"), [("dense", False), ("bitsparse", False), ("bitsparse", True), ("checkpoint", False)]
)
def test_gradients_are_the_recipes(device, ffn_cache, fused, monkeypatch):
    monkeypatch.setattr(backends, "_fusing_pays", lambda *sizes: fused)  # on Hopper, the MLPs and the head
    monkeypatch.setattr(lean.head, "CHUNK_TOKENS", 200)
    truth = gradients(build(device, lean=False, ffn_cache="dense").float(), device)
    plain = gradients(build(device, lean=False, ffn_cache="dense"), device)
    ours = gradients(build(device, lean=True, ffn_cache=ffn_cache), device)
    assert error(ours.pop("loss"), truth["loss"]) < 1e-3
    for name, grad in ours.items():
        assert error(grad, truth[name]) <= 1.5 * error(plain[name], truth[name]), name


def test_in_fp32_gradients_are_the_recipes_to_rounding():
    truth = gradients(build("cpu", lean=False, ffn_cache="dense").float(), "cpu")
    for name, grad in gradients(build("cpu", lean=True).float(), "cpu").items():
        assert error(grad, truth[name]) < 1e-5, name


@pytest.mark.parametrize(("ffn_cache", "hidden"), [("dense", 8), ("bitsparse", 4 / 16), ("checkpoint", 0)])
def test_a_block_keeps_six_tensors_and_its_cache(device, ffn_cache, hidden):
    def kept(layers, rows):
        model, tokens = build(device, layers, lean=True, ffn_cache=ffn_cache), batch(rows, device)
        return bytes_left_by(lambda: model(*tokens))[0]

    a_block_a_row = (kept(2, 4) - kept(2, 2) - kept(1, 4) + kept(1, 2)) / 2
    assert a_block_a_row / (SEQ_LEN * WIDTH * 2) == pytest.approx(6 + hidden, abs=0.05)


def test_the_head_never_holds_more_than_a_chunk_of_logits(monkeypatch):
    monkeypatch.setattr(lean.head, "CHUNK_TOKENS", 64)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((1024, 8), (500, 8), (500,)))
    with torch.profiler.profile(profile_memory=True) as profile:
        lean.head_loss(x, weight, bias, torch.randint(500, (1024,)), 15.0).backward()
    assert 64 * 500 * 4 <= max(event.self_cpu_memory_usage for event in profile.events()) < 1024 * 500


def test_backward_can_run_twice(device):
    model = build(device, lean=True)
    loss, parameters = model(*batch(2, device)), list(model.parameters())
    first, second = (torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2))
    assert all(error(a, b) < 0.01 for a, b in zip(first, second, strict=True))
