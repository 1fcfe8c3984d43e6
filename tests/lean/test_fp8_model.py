"""The model with fp8, against the plain recipe and against itself with other caches."""

from dataclasses import replace

import pytest
import torch
from checks import error
from models import SEQ_LEN, WIDTH, batch, build, gradients

import train_gpt
from bitsparse import Arena
from bitsparse.blocks import head, mlp
from bitsparse.blocks.options import FP8, Options
from bitsparse.compiler import reporting
from bitsparse.compiler.models import runner_of
from bitsparse.reference.head import IGNORED, Cap
from speedrun import validation
from speedrun.hardware import memory

pytestmark = pytest.mark.usefixtures("needs_fp8")


def assert_near(ours, truth, limit=0.2):
    """e5m2 rounds by 5% and e4m3 by 3%, several times over. That is noise, and must not scale a gradient."""
    for name, want in truth.items():
        assert error(ours[name], want) < limit, name
        assert abs((ours[name].float() * want).sum() / want.square().sum() - 1) < limit / 5, name


def test_gradients_are_the_recipes_to_the_precision_of_fp8(device):
    truth, model = gradients(build(device).float(), passes=2, plain=True), build(device, fp8=True)
    runner_of(model).options.head_chunk = 200
    ours = gradients(model, passes=2)
    assert_near(ours, truth)
    assert error(ours["loss"], truth["loss"]) < 2e-3 and not runner_of(model).options.fp8.left_out
    bf16 = gradients(build(device), passes=2)
    for name in "blocks.1.mlp.fc.weight", "proj.weight":
        assert error(ours[name], truth[name]) > 2 * error(bf16[name], truth[name])


def block(device, width=128, hidden=320, tokens=203):
    with torch.device(device):
        x, dy = torch.randn(2, tokens, width).bfloat16()
        shapes = {"gains": (width,), "w_up": (hidden, width), "b_up": (hidden,), "w_down": (width, hidden)}
        parameters = {name: torch.randn(shape) * (width**-0.5 if shape[1:] else 0.5) for name, shape in shapes.items()}
        return x, dy, parameters | {"b_down": torch.randn(width)}


def results(run, x, dy, parameters):
    leaves = {name: each.clone().requires_grad_() for name, each in {"x": x, **parameters}.items()}
    y = run(**leaves)
    grads = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.type_as(y)), strict=True))
    return grads | {"x": grads["x"] - dy, "y": y.detach() - x}  # without the stream, which would hide an error


def in_fp8(options, squared=True):
    return lambda x, **parameters: mlp.mlp(options, x, squared, 1e-7, stream=x, **parameters)[0]


def in_fp32(x, gains, w_up, b_up, w_down, b_down, squared=True):
    r = (torch.rms_norm(x.float(), x.shape[-1:], gains, 1e-7) @ w_up.T + b_up).relu()
    return x + (r * r if squared else r) @ w_down.T + b_down


@pytest.mark.parametrize("squared", [True, False])
def test_the_cache_changes_no_gradient(device, squared):
    case = block(device)
    want = results(in_fp8(Options(fp8=FP8()), squared), *case)
    assert_near(want, results(lambda **named: in_fp32(**named, squared=squared), *case), 0.15 if squared else 0.25)
    arenas = [Arena(nbytes, device) for nbytes in (1 << 20, 1 << 20, 10_000, 0)]
    caches = [("bitsparse", arena, at in (1, 2)) for at, arena in enumerate(arenas)] + [("bitsparse",), ("checkpoint",)]
    for cache in caches:
        for name, got in results(in_fp8(Options(*cache, fp8=FP8()), squared), *case).items():
            assert error(got, want[name]) <= (1e-6 if got.ndim == 1 else 0), name  # vectors are summed atomically
    assert arenas[1].stats().used_bytes == pytest.approx(arenas[0].stats().used_bytes * 7 / 8, rel=0.01)
    assert 0 == arenas[0].stats().missed_tiles < arenas[2].stats().missed_tiles < arenas[3].stats().missed_tiles


@pytest.mark.parametrize("what", ["x", "w_up", "dy", "one row of dy"])
def test_a_hundredfold_jump_saturates_nothing(device, what):
    (x, dy, parameters), options = block(device), Options(fp8=FP8())
    results(in_fp8(options), x, dy, parameters)
    tensor = {"x": x, "dy": dy, **parameters}[what.split()[-1]]
    (tensor[7] if "row" in what else tensor).mul_(100)
    ours, truth = results(in_fp8(options), x, dy, parameters), results(in_fp32, x, dy, parameters)
    if what == "x":  # bf16 cannot hold the branch beside so large a stream
        del truth["x"], truth["y"]
    assert_near(ours, truth, 0.25)
    assert options.fp8.take_saturated(x.device) == 0


def test_values_that_saturate_are_counted_once(device):
    (x, dy, parameters), options = block(device, width=2048, hidden=64, tokens=70), Options("checkpoint", fp8=FP8())
    parameters["gains"].fill_(1)
    x[[3, 69]] = parameters["w_up"][[5, 63]].bfloat16()
    assert all(each.isfinite().all() for each in results(in_fp8(options), x, dy, parameters).values())
    assert (options.fp8.take_saturated(x.device), options.fp8.take_saturated(x.device)) == (2, 0)


def test_at_step_0_only_the_head_has_a_gradient(device):
    settings = train_gpt.Settings(vocab_size=512, num_layers=1, model_dim=WIDTH, seq_len=SEQ_LEN, batch_tokens=512)
    models = (train_gpt.build_model(replace(settings, fp8=fp8), torch.device(device)) for fp8 in (False, True))
    truth, ours = (gradients(model) for model in models)
    assert_near(ours, {name: truth.pop(name) for name in ("loss", "proj.weight", "proj.bias")}, 0.1)
    assert not any(ours[name].any() for name in truth)


@pytest.mark.parametrize("spread", [0.3, 3, 30], ids=["early", "typical", "confident"])
def test_the_head(device, spread):
    with torch.device(device):
        x, weight = torch.randn(330, 128).bfloat16(), torch.randn(1088, 128) * spread / 128**0.5
        bias, targets = torch.randn(1088) * spread / 10, torch.randint(1088, (330,))
    targets[::2] = (x[::2].float() @ weight.T + bias).argmax(1)
    targets[1], targets[3], targets[-1] = 0, IGNORED, 1087

    def recipe(x, weight, bias):
        logits = torch.rms_norm(x.float(), (128,), None, 1e-7) @ weight.T + bias
        return torch.nn.functional.cross_entropy(Cap(15, 15).of(logits), targets, reduction="sum")

    def lean(x, **parameters):
        return head.loss(Options(head_chunk=200, fp8=FP8()), x, targets, Cap(15, 15), 1e-7, **parameters)[0]

    found = []
    for run in lean, recipe:
        leaves = {"x": x, "weight": weight, "bias": bias}
        leaves = {name: each.clone().requires_grad_() for name, each in leaves.items()}
        (loss := run(**leaves)).backward()
        found.append({name: each.grad.float() for name, each in leaves.items()} | {"loss": loss.detach()})
    assert_near(*found, 0.1)
    assert not found[0]["x"][3].any()


def test_rounding_the_heads_weights_pushes_x_nowhere(device):
    """If all words have the same weights, no x is better than another."""
    with torch.device(device):
        x, row, targets = torch.randn(64, 128).bfloat16(), torch.randn(128), torch.randint(256, (64,))
    x[:, :64], row[64:] = 0, 0  # so that every logit is zero, and exact
    weight = row.repeat(256, 1).requires_grad_()
    head.loss(Options(fp8=FP8()), x.requires_grad_(), targets, Cap(15, 15), 1e-7, weight=weight)[0].backward()
    assert x.grad.float().mean(0).norm() < 0.01 * row.norm()


def test_validation_runs_in_bf16(device):
    tokens = batch(2, device)
    fp8, bf16 = (validation.first_pass(build(device, fp8=fp8), tokens, 2) for fp8 in (True, False))
    assert fp8 == bf16 != build(device, fp8=True)(*tokens).item() / tokens[0].numel()


def test_a_block_keeps_one_byte_for_each_hidden_value():
    def kept(rows, **settings):
        model, tokens = build("cpu", ffn_cache="dense", **settings), batch(rows, "cpu")
        return memory.kept_for_backward(lambda: model(*tokens))

    saved = (kept(4) - kept(2)) - (kept(4, fp8=True) - kept(2, fp8=True))
    assert saved == pytest.approx(2 * 2 * SEQ_LEN * 4 * WIDTH, rel=0.01)
    assert 2 * build("cpu", fp8=True).arena.nbytes == build("cpu").arena.nbytes


def test_what_fp8_cannot_take_stays_in_bf16_with_a_warning(monkeypatch):
    monkeypatch.setattr(train_gpt, "SOFTCAP", 30.0)
    model = build("cpu", fp8=True)
    assert_near(gradients(model), gradients(build("cpu").float(), plain=True))
    warnings = [line for line in reporting.describe(runner_of(model)) if "warning" in line]
    assert len(warnings) == 1 and "a soft cap of at most 15" in warnings[0]


@pytest.mark.gpu
def test_a_replayed_pass_equals_an_eager_one():
    replayed, eager = build("cuda", fp8=True), build("cuda", fp8=True, replay=False)
    ours, theirs = gradients(replayed, passes=5), gradients(eager, passes=5)
    assert runner_of(replayed).replay.nbytes and all(error(ours[name], want) < 1e-2 for name, want in theirs.items())
