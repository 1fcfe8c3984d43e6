"""LoRA, Liger-Kernel and routed experts in transformers' models."""

import copy

import peft
import pytest
import torch
from patch_support import (
    HIDDEN,
    WIDTH,
    assert_equal_gradients,
    build,
    compare,
    error,
    fused_calls,
    gradients,
    kept_and_gradients,
    lm_loss,
    pair,
    recomputed_tiles,
    rows,
    saved_bytes,
    square_loss,
    tokens,
    with_lora,
)
from torch import nn
from transformers.activations import ReLUSquaredActivation
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

import bitsparse

pytestmark = pytest.mark.filterwarnings("ignore:The BitSparse patch")


def one_batch(model):
    return lm_loss(model, tokens())


def adapted(targets=("0", "2"), dtype=torch.float32, **options):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(WIDTH, HIDDEN), ReLUSquaredActivation(), nn.Linear(HIDDEN, WIDTH))
    return with_lora(block.to(dtype), list(targets), **options)


@pytest.mark.parametrize("targets", ["0", "2", "02"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("base_trains", [False, True])
def test_lora_gives_the_gradients_and_random_numbers_of_peft(targets, dropout, base_trains):
    model = adapted(targets, lora_dropout=dropout)
    if base_trains:
        model.requires_grad_()

    def forward(model):
        torch.manual_seed(1)
        return (model(rows(70).view(2, 35, WIDTH)) * torch.rand(WIDTH)).square().sum()

    before, after = compare(*pair(model), forward, 1)
    assert after < before


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("autocast", [False, True])
def test_lora_in_bfloat16_is_as_exact_as_peft(device, dropout, autocast):
    dense, patched = (model.to(device) for model in pair(adapted(dtype=torch.bfloat16, lora_dropout=dropout)))
    x, wide = rows(17000 if device == "cuda" else 512).bfloat16().to(device), copy.deepcopy(dense).float()

    def forward(model):
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16, enabled=autocast and model is not wide):
            return model(x.float() if model is wide else x).float().square().sum()

    exact, rounded = gradients(wide, forward(wide)), gradients(dense, forward(dense))
    for _ in range(3):  # with every tile recomputed, and then with none
        actual = gradients(patched, forward(patched))
        for name in exact:
            assert actual[name].dtype == torch.float32
            assert error(actual[name], exact[name]) <= 1.5 * error(rounded[name], exact[name]), name
    (row,) = bitsparse.report(patched).values()
    assert (row.path, row.recomputed_tiles) == ("fused", 0)


def second_adapter(model):
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["2"], init_lora_weights=False))


def both_adapters(model):
    second_adapter(model)
    model.base_model.set_adapter(["default", "second"])


@pytest.mark.parametrize(
    ("options", "change", "fused"),
    [
        ({"use_rslora": True}, lambda m: None, 1),
        ({"lora_dropout": 0.5}, lambda m: m.eval(), 1),
        ({}, lambda m: (m.merge_adapter(), m.requires_grad_()), 1),
        ({}, lambda m: (m.disable_adapter_layers(), m.requires_grad_()), 1),
        ({}, lambda m: (second_adapter(m), m.set_adapter("second")), 1),
        ({}, both_adapters, 0),
        ({"use_dora": True}, lambda m: None, 0),
        ({"lora_bias": True}, lambda m: None, 0),
        ({}, lambda m: m.base_model.model[2].lora_A.default.register_forward_hook(lambda _, x, y: 2 * y), 0),
    ],
    ids=["rsLoRA", "eval", "merged", "disabled", "switched", "two at once", "DoRA", "bias", "hook"],
)
def test_the_states_of_an_adapter(options, change, fused):
    models = pair(adapted(**options))
    for model in models:
        torch.manual_seed(3)
        change(model)
    compare(*models, square_loss, fused)


def test_float32_adapters_on_float16_weights_keep_their_range():
    _, model = pair(adapted(dtype=torch.float16))
    assert fused_calls(model, lambda m: m(rows().half()).sum()) == 0
    assert "could overflow" in bitsparse.report(model)["base_model.model"].reason


@pytest.mark.parametrize(
    "make",
    [
        lambda: build("arcee"),
        lambda: with_lora(build("arcee"), "all-linear", lora_dropout=0.1),
        lambda: build("nemotron_h/latent"),
    ],
    ids=["plain", "LoRA", "experts"],
)
def test_compiled(make):
    torch.compiler.reset()
    dense, patched = pair(make())
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    before, loss = saved_bytes(dense, one_batch)
    expected = gradients(dense, loss)
    assert_equal_gradients(gradients(patched, one_batch(compiled)), expected)
    with recomputed_tiles() as counts:
        after, loss = saved_bytes(compiled, one_batch)
        assert_equal_gradients(gradients(patched, loss), expected)
    assert counts == [0, 0]
    saving = sum(row.dense_bytes - row.kept_bytes for row in bitsparse.report(patched).values())
    assert before - after > 0.9 * saving > 0


@pytest.mark.parametrize("patch_first", [True, False])
def test_ligers_activation(patch_first, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from transformers.activations import ACT2FN

    dense, model = build("nemotron"), build("nemotron")
    monkeypatch.setitem(ACT2FN, "relu2", ReLUSquaredActivation)  # Liger changes this for the whole process.
    if patch_first:
        bitsparse.patch(model)
    liger.apply_liger_kernel_to_nemotron(model=model, fused_linear_cross_entropy=False)
    assert type(model.model.layers[0].mlp.act_fn).__name__ == "LigerReLUSquared"
    if not patch_first:
        bitsparse.patch(model)
    before, after = compare(dense, model, one_batch, 2)
    assert after < before


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_each_implementation_of_the_experts(implementation):
    model = build("nemotron_h/latent")
    model.set_experts_implementation(implementation)
    before, after = compare(*pair(model), one_batch, 2)
    assert after < before


def test_experts_that_someone_else_implements_are_left_to_them(monkeypatch):
    dense, patched = pair(build("nemotron_h/moe"))
    doubled = {"grouped_mm": lambda *arguments: 2 * grouped_mm_experts_forward(*arguments)}
    monkeypatch.setattr(ALL_EXPERTS_FUNCTIONS, "_local_mapping", doubled)
    compare(dense, patched, one_batch, 1)


def test_lora_on_the_experts():
    targets = ["experts.up_proj", "experts.down_proj"]
    before, after = compare(*pair(with_lora(build("nemotron_h/moe"), [], target_parameters=targets)), one_batch, 1)
    assert after < before


def test_experts_under_autocast_compute_in_the_type_that_transformers_does():
    def forward(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(rows(), torch.arange(128).view(64, 2) % 2, torch.ones(64, 2)).square().sum()

    dense, patched = pair(build("nemotron_h/moe").model.layers[1].mixer.experts)
    assert_equal_gradients(gradients(patched, forward(patched)), kept_and_gradients(dense, forward)[1])
