"""The stand-ins against the plain recipe, in the real model."""

import copy

import pytest
import torch
from checks import error
from models import SEQ_LEN, WIDTH, batch, build, gradients

from bitsparse.blocks import head
from bitsparse.blocks.options import Options
from bitsparse.compiler.models import runner_of
from bitsparse.kernels import choice as backends
from bitsparse.reference.head import Cap
from speedrun.hardware import memory

EVERY_PIECE = {"embedding": 1, "qkv": 2, "projection": 2, "MLP": 2, "head": 1}
CACHES = [{"ffn_cache": cache} for cache in ("dense", "bitsparse", "checkpoint")] + [
    {"arena_density": 0.1, "sign_packing": True, "attention_cache": "recompute"}
]


def names(settings):
    return "-".join(map(str, settings.values()))


def assert_as_good_as_plain(device, settings):
    truth = gradients(build(device).float(), passes=2, plain=True)
    model = build(device, **settings)
    runner_of(model).options.head_chunk = 200
    plain, ours = gradients(model, passes=2, plain=True), gradients(model, passes=2)
    attention = {"attention": 2} if backends.is_hopper(torch.device(device)) else {}
    assert runner_of(model).pieces.counts == EVERY_PIECE | attention
    assert error(ours.pop("loss"), truth["loss"]) < 1e-3
    for name, grad in ours.items():
        assert error(grad, truth[name]) <= 1.5 * error(plain[name], truth[name]), name


def test_in_bf16_gradients_are_the_recipes():
    assert_as_good_as_plain("cpu", {})


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("settings", CACHES, ids=names)
def test_on_a_gpu_gradients_are_the_recipes(settings, fused, monkeypatch):
    monkeypatch.setattr(backends, "_fusing_pays", lambda *sizes: fused)
    assert_as_good_as_plain("cuda", settings)


@pytest.mark.parametrize("settings", CACHES, ids=names)
def test_in_fp32_gradients_are_the_recipes_to_rounding(settings):
    model = build("cpu", **settings).float()
    runner_of(model).options.head_chunk = 100
    truth, ours = (gradients(model, rows=2, passes=2, plain=plain) for plain in (True, False))
    assert runner_of(model).pieces.counts == EVERY_PIECE and ours.keys() == truth.keys()
    for name, grad in ours.items():
        assert error(grad, truth[name]) < 1e-5, name


@pytest.mark.parametrize(("settings", "widths"), list(zip(CACHES, (10, 6.25, 6, 2.25), strict=True)), ids=str)
def test_what_a_block_keeps_in_tensors_of_the_models_width(device, settings, widths):
    def kept(layers, rows):
        model, tokens = build(device, num_layers=layers, replay=False, **settings), batch(rows, device)
        model(*tokens)
        if device == "cpu":
            return memory.kept_for_backward(lambda: model(*tokens))
        before = torch.cuda.memory_allocated()
        loss = model(*tokens)  # noqa: F841
        return torch.cuda.memory_allocated() - before

    a_block_a_row = (kept(2, 4) - kept(2, 2) - kept(1, 4) + kept(1, 2)) / 2
    assert a_block_a_row / (SEQ_LEN * WIDTH * 2) == pytest.approx(widths + 0.05, abs=0.06)  # with the norms' scales


def test_the_head_never_holds_more_than_a_chunk_of_logits():
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((1, 1024, 8), (500, 8)))
    with torch.profiler.profile(profile_memory=True) as profile:
        (loss,) = head.loss(Options(head_chunk=64), x, torch.randint(500, (1, 1024)), Cap(15, 15), 1e-7, weight=weight)
        loss.backward()
    assert 64 * 500 * 4 <= max(event.self_cpu_memory_usage for event in profile.events()) < 1024 * 500


@pytest.mark.parametrize("attention_cache", ["keep", "recompute"])
def test_gradients_go_to_whoever_asks_for_them(device, attention_cache):
    model = build(device, attention_cache=attention_cache).float()
    first, seen = gradients(model, rows=2), []
    parameters = dict(model.named_parameters())
    loss = 3 * model(*batch(2, device))
    returned = dict(
        zip(parameters, torch.autograd.grad(loss, list(parameters.values()), retain_graph=True), strict=True)
    )
    hooked, chosen = "blocks.0.attn.k.weight", "blocks.1.mlp.fc.bias"
    parameters[hooked].register_hook(seen.append)
    loss.backward(inputs=[parameters[hooked], parameters[chosen]])
    assert error(seen[0], first[hooked]) < 1e-5
    for name, parameter in parameters.items():
        assert error(returned[name], first[name]) < 1e-5, name
        assert error(parameter.grad, first[name] * (2 if name in (hooked, chosen) else 1)) < 1e-5, name


def test_a_hook_after_accumulation_sees_the_whole_gradient(device):
    model, seen = build(device).float(), []
    first = gradients(model, rows=2)["blocks.0.mlp.fc.weight"]
    model.blocks[0].mlp.fc.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    (3 * model(*batch(2, device))).backward()
    assert len(seen) == 1 and error(seen[0], 2 * first) < 1e-5


@pytest.mark.parametrize("attention_cache", ["keep", "recompute"])
def test_a_weight_that_changes_before_backward_is_an_error(attention_cache):
    model = build("cpu", attention_cache=attention_cache).float()
    loss = model(*batch(2, "cpu"))
    with torch.no_grad():
        model.blocks[0].attn.q.weight.mul_(2)
    with pytest.raises(RuntimeError, match="in ?place"):
        loss.backward()


def test_a_model_keeps_its_kernels_after_the_tracers_limit_was_put_back():
    gradients(build("cpu").float(), rows=2)
    with torch._dynamo.config.patch(recompile_limit=1):
        model = build("cpu").float()
        gradients(model, rows=7)
    assert runner_of(model).pieces.counts == EVERY_PIECE


def test_a_copy_of_the_model_is_a_model_of_its_own():
    model = build("cpu").float()
    want = gradients(model, rows=2)
    twin = copy.deepcopy(model)
    assert error(gradients(twin, rows=2)["proj.weight"], want["proj.weight"]) < 1e-6
    assert runner_of(twin).pieces.counts == EVERY_PIECE and twin.arena is not model.arena
