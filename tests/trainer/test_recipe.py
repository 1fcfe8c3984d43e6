"""The parts of the recipe that ten steps of golden numbers are too blunt to check."""

import math

import pytest
import torch

import train_gpt
from bitsparse.compiler import compat, segments
from speedrun import ranks, validation
from speedrun.distributed import gradients as summing
from speedrun.hardware import memory
from train_gpt import Settings

import toy

SMALL = toy.TINY | {"num_layers": 2, "seq_len": 32, "batch_tokens": 192, "val_tokens": 32, "compile": False}


def small_model(**changes):
    """With nonzero projections, or most gradients would be zero."""
    model = train_gpt.build_model(Settings(**SMALL | changes), toy.CPU)
    for name, parameter in model.named_parameters():
        if name.endswith("proj.weight"):
            torch.nn.init.normal_(parameter, std=0.05)
    return model, *torch.randint(64, (2, 6, 32))


def test_initial_weights():
    settings = Settings(**SMALL | {"vocab_size": 512})
    for name, parameter in train_gpt.build_model(settings, toy.CPU).named_parameters():
        assert parameter.dtype == (torch.bfloat16 if name == "embed.weight" else torch.float32)
        if name.endswith(("bias", "proj.weight", "gains")):
            assert (parameter == name.endswith("gains")).all(), name
        else:
            variance = 1 if name == "embed.weight" else 0.33 / parameter.size(1)
            assert parameter.float().var().item() == pytest.approx(variance, rel=0.05), name


def test_the_seed_decides_the_weights():
    a, b, c = (small_model(seed=seed)[0].embed.weight for seed in (0, 0, 1))
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_only_muon_decays_weights_and_the_schedule_scales_it():
    model, *_ = small_model()
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with ranks.joined(toy.CPU):
        train_gpt.update(train_gpt.build_optimizers(model), step=65, steps=100)  # half of the full rate
    for name, parameter in model.named_parameters():
        decayed = name.startswith("blocks.") and parameter.ndim == 2
        torch.testing.assert_close(parameter, before[name] * (1 - decayed * 0.5 * 0.035 * 0.025), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("changes", "scales"),
    [
        ({"warmup_steps": 4, "cooldown_frac": 0.4}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ({"cooldown_frac": 0}, [1] * 10),
    ],
)
def test_each_setting_reaches_its_optimizer(changes, scales):
    rates = {"muon_lr": 0.1, "embed_lr": 0.2, "head_lr": 0.3, "vector_lr": 0.4}
    rest = {"muon_weight_decay": 0.5, "muon_momentum": 0.6, "adam_weight_decay": 0.7, "adam_beta1": 0.1}
    settings, (model, *_) = Settings(**rates, **rest, **changes, adam_beta2=0.2), small_model(num_layers=1)
    muon, adamw = train_gpt.build_optimizers(model, settings)
    assert (muon.defaults["weight_decay"], muon.defaults["momentum"]) == (0.5, 0.6)
    assert (adamw.defaults["weight_decay"], adamw.defaults["betas"]) == (0.7, (0.1, 0.2))
    groups = {parameter: group for group in muon.param_groups + adamw.param_groups for parameter in group["params"]}
    watched = [model.blocks[0].attn.q.weight, model.embed.weight, model.proj.weight, model.proj.bias]
    with ranks.joined(toy.CPU):
        for step, scale in enumerate(scales):
            train_gpt.update([muon, adamw], step, 10, settings)
            assert [groups[p]["lr"] for p in watched] == pytest.approx([scale * rate for rate in rates.values()])


def test_stacked_muon_equals_the_formula_one_matrix_at_a_time():
    torch.manual_seed(0)
    matrices = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(64, 16), (16, 64), (16, 64), (64, 16), (16, 64)]]
    expected, buffers = ([torch.zeros_like(matrix) for matrix in matrices] for _ in range(2))
    muon = train_gpt.Muon([(str(n), m) for n, m in enumerate(matrices)], lr=0.1, weight_decay=0, momentum=0.95)
    with ranks.joined(toy.CPU):
        for _ in range(3):
            for n, matrix in enumerate(matrices):
                matrix.grad = torch.randn_like(matrix) * 10.0**n
                buffers[n] = 0.95 * buffers[n] + 0.05 * matrix.grad
                u, _, vt = torch.linalg.svd(0.05 * matrix.grad + 0.95 * buffers[n], full_matrices=False)
                expected[n] -= 0.1 * math.sqrt(max(1, matrix.size(0) / matrix.size(1))) * u @ vt
            muon.step()
    for matrix, exact in zip(matrices, expected, strict=True):
        assert (matrix - exact).norm() < 0.03 * exact.norm()


def test_norm_epsilon():
    """With a mean square equal to epsilon, the output is 1 / sqrt(2)."""
    x = torch.full((1, 1, 128), math.sqrt(1.19e-7), dtype=torch.bfloat16)
    norm = train_gpt.RMSNorm(128)
    for y in (norm(x), train_gpt.rms_norm(x)):
        torch.testing.assert_close(y.float(), torch.full(x.shape, math.sqrt(0.5)), rtol=0.01, atol=0)


def test_validation_schedule():
    steps = [step for step in range(3351) if Settings().validates_at(step)]
    assert steps == [*range(0, 3001, 125), *range(3025, 3351, 25)]
    assert [step for step in range(301) if Settings(steps=300, val_every=0).validates_at(step)] == [0, 300]


def test_microbatch_seqs_is_an_upper_limit():
    assert [Settings().microbatch_rows(count) for count in (1, 8, 16, 512)] == [64, 64, 32, 1]
    assert Settings(microbatch_seqs=100).microbatch_rows(1) == 64


def test_the_arena_is_a_share_of_one_hidden_tensor_a_layer():
    assert small_model(microbatch_seqs=3)[0].arena.nbytes == 0.25 * 2 * (3 * 32 * 512 * 2)
    assert small_model(ffn_cache="dense")[0].arena is None


@pytest.mark.parametrize("cache", ["dense", "bitsparse", "checkpoint"])
def test_without_lean_a_model_compiles_once_to_train_and_once_to_validate_and_keeps_what_it_should(monkeypatch, cache):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(compat, "inductor", backend)
    monkeypatch.setattr(segments, "_compiled", {})
    changes = {"ffn_cache": cache, "lean": False, "num_layers": 1}
    model, inputs, targets = small_model(**changes, compile=True)
    eager = small_model(**changes | {"ffn_cache": "dense"})[0]

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t.detach(), lambda t: t):
        loss = train_gpt.forward_backward(model, inputs, targets)
    assert (192 * 512 in saved) == (cache == "dense")
    assert loss.item() == pytest.approx(train_gpt.forward_backward(eager, inputs, targets).item(), rel=1e-3)
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 0.05 * theirs.grad.norm()

    train_gpt.forward_backward(model, *torch.randint(64, (2, 6, 32)))
    assert len(graphs) == 1
    val = torch.randint(64, (2, 8, 32))  # a whole microbatch, and a part of one
    validation.first_pass(model, val, 6)
    validation.mean_loss(model, val, 6, must_stop=bool)
    validation.nonzero_shares(model, val)
    assert len(graphs) == 2
    torch._dynamo.reset()  # or later tests would find this back end's graphs


@pytest.mark.parametrize("lean", [False, True])
def test_ffn_cache_changes_only_the_memory(lean):
    gradients, kept = {}, {}
    for cache in ("dense", "bitsparse", "checkpoint"):
        model, inputs, targets = small_model(ffn_cache=cache, lean=lean)
        train_gpt.forward_backward(model, inputs, targets)
        kept[cache] = memory.kept_for_backward(lambda: model(inputs, targets))  # noqa: B023
        gradients[cache] = [parameter.grad.float() for parameter in model.parameters()]
    hidden_bytes = 2 * 192 * 512 * 2
    assert kept["dense"] - kept["checkpoint"] == pytest.approx((1 if lean else 2) * hidden_bytes, rel=0.01)
    assert kept["bitsparse"] - kept["checkpoint"] == pytest.approx(hidden_bytes / 16, rel=0.1)  # the masks
    for cache in ("bitsparse", "checkpoint"):
        for ours, dense in zip(gradients[cache], gradients["dense"], strict=True):
            assert (ours - dense).norm() <= 0.01 * dense.norm()


def test_gradients_are_summed_in_one_buffer_for_each_type(monkeypatch):
    model, inputs, targets = small_model(lean=True)
    train_gpt.forward_backward(model, inputs, targets)
    own = [parameter.grad.clone() for parameter in model.parameters()]
    sent = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda buffer: sent.append(buffer.mul_(2)))
    summing.sum_over_ranks(model)
    assert not sent  # by a single rank
    monkeypatch.setattr(ranks, "count", lambda: 2)
    model.zero_grad()
    train_gpt.forward_backward(model, inputs, targets, sum_over_ranks=True)
    assert [buffer.dtype for buffer in sent] == [torch.bfloat16, torch.float32]
    assert all(torch.equal(parameter.grad, 2 * grad) for parameter, grad in zip(model.parameters(), own, strict=True))
    summing.sum_over_ranks(model)
    assert [buffer.data_ptr() for buffer in sent[2:]] == [buffer.data_ptr() for buffer in sent[:2]]


def test_validation_loss_does_not_depend_on_the_microbatch():
    model, *_ = small_model()
    val = torch.randint(64, (2, 7, 32))
    with ranks.joined(toy.CPU):
        losses = [validation.mean_loss(model, val, size, must_stop=bool) for size in (1, 3, 6)]
    assert losses == pytest.approx([model(*val).item() / (7 * 32)] * 3, abs=1e-5)


def test_nonzero_shares_are_by_layer():
    model, *val = small_model()
    torch.nn.init.constant_(model.blocks[1].mlp.fc.bias, -100)
    assert validation.nonzero_shares(model, torch.stack(val)) == pytest.approx([0.5, 0], abs=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("lean", [False, True])
def test_a_step_never_waits_for_the_work_that_it_has_queued(tmp_path, monkeypatch, lean):
    """PyTorch's debug mode refuses every wait but that for an event, and the loop's events are of earlier passes."""
    update = train_gpt.update

    def update_and_watch(optimizers, step, *rest):
        update(optimizers, step, *rest)
        torch.cuda.set_sync_debug_mode("error" if step < 4 else "default")

    monkeypatch.setattr(train_gpt, "update", update_and_watch)
    settings = toy.tiny_run(tmp_path, lean=lean, val_every=0, microbatch_seqs=2)
    try:
        toy.train_here(settings, torch.device("cuda", 0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(toy.losses(settings, "train_loss")) == 6
