"""A replayed pass gives what an eager one gives, whatever changes between passes."""

import gc
import weakref

import pytest
import torch
from checks import error
from models import batch, build, gradients

import bitsparse
import train_gpt
from benchmarks.edits import edited
from bitsparse.compiler import graphs
from bitsparse.compiler.models import runner_of
from bitsparse.kernels import choice as backends

SECOND = "return x + self.mlp(self.norm2(x))"


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    monkeypatch.setattr(backends, "_fusing_pays", lambda *sizes: True)


def pair(recipe=train_gpt, **settings):
    return [build("cuda", recipe, replay=replays, **settings) for replays in (False, True)]


def why_not(model):
    return runner_of(model).replay.why_not


def assert_alike(want, got):
    assert got.keys() == want.keys()
    for name, grad in got.items():
        assert error(grad, want[name]) < 2e-3, name  # sums are taken in no fixed order


def assert_same_passes(models, passes=4):
    assert_alike(*(gradients(model, passes=passes) for model in models))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{}, {"attention_cache": "recompute"}, {"lean": False}, {"lean": False, "ffn_cache": "dense"}], ids=str
)
def test_accumulation_as_the_density_and_the_misses_change(settings):
    models, misses = pair(arena_density=0.3, **settings), []
    for shift in (0, -3, 4):
        for model in models:
            for block in model.blocks:
                block.mlp.fc.bias.data += shift
        assert_same_passes(models)
        misses.append(models[1].arena and models[1].arena.stats().missed_tiles)
    assert not why_not(models[1]) and why_not(models[0])
    assert models[1].arena is None or misses[1] == 0 < misses[0] < misses[2]
    assert runner_of(models[1]).replay.nbytes > 0 < graphs.idle_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_dropout_draws_anew_in_each_replay(compile):
    models = pair(
        edited({SECOND: "return x + F.dropout(self.mlp(self.norm2(x)), 0.5, self.training)"}), compile=compile
    )
    assert_same_passes(models, passes=5)
    first, second = (train_gpt.forward_backward(models[1], *batch(8, "cuda")) for _ in range(2))
    assert first != second and not why_not(models[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("step", "replayed"), [(float, False), (lambda step: torch.tensor(step, device="cuda"), True)])
def test_an_edit_that_depends_on_the_step_and_the_data(step, replayed):
    loss = "self.loss(self.trunk(tokens) * (1 + self.step) * (tokens[..., None] > 99), targets) * (1 + self.step)"
    models = pair(edited({"self.loss(self.trunk(tokens), targets)": loss}))
    said = []
    for model in models:
        runner_of(model).announce = said.append
    for at in range(8):
        for model in models:
            model.step = step(at)
        assert_same_passes(models)
    assert (not why_not(models[1])) == replayed
    assert any("no longer replayed: it reads a Python value that keeps changing" in line for line in said) != replayed


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("return x + self.mlp(self.norm2(x)) if x.abs().max() > 1 else x", "not traced as one graph"),
        ("return x + self.mlp(self.norm2(x)) * torch.rand(())", "on the CPU"),
        ("return x + self.mlp(self.norm2(x)) * torch.tensor([0.5] * 256, device='cuda').type_as(x)", ""),
    ],
)
def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_why(change, reason):
    models = pair(edited({SECOND: change}))
    assert_same_passes(models)
    assert why_not(models[1]) and reason in why_not(models[1])


@pytest.mark.gpu
def test_a_dropped_model_frees_its_graphs_in_one_collection():
    cycle = [build("cuda", train_gpt, replay=True)]
    cycle.append(cycle)
    gradients(cycle[0], passes=4)
    assert not why_not(cycle[0])
    held = [weakref.ref(runner_of(cycle[0]).replay._graphs), weakref.ref(cycle[0].arena)]
    del cycle
    gc.collect()
    assert [each() is None for each in held] == [True, True]


@pytest.mark.gpu
def test_other_uses_of_a_replayed_pass():
    models, results = pair(arena_density=0.3), []
    assert_same_passes(models)
    for model in models:
        held = {name: parameter.grad for name, parameter in model.named_parameters()}
        model.zero_grad()  # the old gradients are still held, so they must stay as they are
        first, second = (model(*batch(8, "cuda", seed)) for seed in (7, 8))
        (first + 2 * second).backward()
        asked = torch.autograd.grad(model(*batch(8, "cuda")), model.proj.weight)[0]
        results.append([held, {name: parameter.grad for name, parameter in model.named_parameters()}, {"": asked}])
    for want, got in zip(*results, strict=True):
        assert_alike(want, got)
    for model in models:
        model.proj.weight.data = 2 * model.proj.weight.data
    assert_same_passes(models, passes=5)


@pytest.mark.gpu
def test_a_second_backward_and_a_gradient_hook():
    models, results = pair(), []
    assert_same_passes(models)
    for model in models:
        model.zero_grad()
        model.proj.weight.register_hook(lambda grad: 2 * grad)
        loss = model(*batch(8, "cuda"))
        loss.backward(retain_graph=True)
        loss.backward()
        results.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert not why_not(models[1])
    assert_alike(*results)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(models[1](*batch(8, "cuda")), models[1].proj.weight, create_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"fp8": True}, {"attention_cache": "recompute"}], ids=str)
def test_verify_passes_on_this_card(settings):
    assert bitsparse.verify(build("cuda", **settings), *batch(8, "cuda"))
