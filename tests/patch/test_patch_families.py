"""Each transformers family at toy size, and the ways in which people train them."""

import copy
import inspect

import accelerate
import pytest
import torch
import transformers
from patch_support import (
    arena_bytes,
    assert_equal_gradients,
    build,
    compare,
    error,
    gradients,
    kept_and_gradients,
    lm_loss,
    mlp,
    pair,
    recomputed_tiles,
    rows,
    tokens,
    with_lora,
)

import bitsparse

MLPS = ["model.layers.0.mlp", "model.layers.1.mlp"]
# The blocks that patch must name, and how many of them take the fused path.
FAMILIES = {
    "nemotron_h": (["model.layers.1.mixer", "model.layers.3.mixer"], 2),
    "nemotron_h/moe": (["model.layers.1.mixer.experts", "model.layers.1.mixer.shared_experts"], 2),
    "nemotron_h/latent": (["model.layers.1.mixer.experts", "model.layers.1.mixer.shared_experts"], 2),
    "nemotron": (MLPS, 2),
    "arcee": (MLPS, 2),
    "jais2": (MLPS, 2),
    "nanochat": (MLPS, 2),
    "persimmon": (MLPS, 2),
    "bitnet": (MLPS, 0),
    "opt": (["model.decoder.layers.0", "model.decoder.layers.1"], 0),
    "m2m_100": (["model.encoder.layers.0", "model.decoder.layers.0"], 0),
    "t5": (["encoder.block.0.layer.1.DenseReluDense", "decoder.block.0.layer.2.DenseReluDense"], 0),
}
BOTH_PATHS = pytest.mark.parametrize("family", ["nemotron_h", "t5"])


def one_batch(model):
    return lm_loss(model, tokens())


@pytest.mark.parametrize("family", FAMILIES)
def test_same_gradients_in_fewer_bytes_as_estimated(family):
    names, fused = FAMILIES[family]
    dense = build(family)
    patched = copy.deepcopy(dense)
    assert bitsparse.patch(patched) == names
    before, after = compare(dense, patched, one_batch, fused)
    assert after < before

    torch.manual_seed(1)
    table = bitsparse.estimate(dense, input_ids=tokens(), labels=tokens(), use_cache=False)
    assert list(table) == names
    assert sum(row.path == "fused" for row in table.values()) == fused
    assert sum(row.dense_bytes - row.packed_bytes for row in table.values()) == pytest.approx(before - after, rel=0.01)


@pytest.mark.parametrize(
    ("family", "changes", "activation"),
    [("llama", {}, "SiLU"), ("gpt2", {}, "GELU"), ("t5", {"feed_forward_proj": "gated-gelu"}, "GELU")],
)
def test_nothing_to_compress_is_refused(family, changes, activation):
    with pytest.raises(ValueError, match=f"nothing to compress.*its activations: .*{activation}.*exact zeros"):
        bitsparse.patch(build(family, **changes))


@BOTH_PATHS
def test_saving_loading_and_generation(family, tmp_path):
    dense, patched = pair(build(family).eval())
    assert list(patched.state_dict()) == list(dense.state_dict())
    assert repr(patched) == repr(dense)
    for model, folder in (dense, "dense"), (patched, "patched"):
        model.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "dense").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()
    loaded = type(dense).from_pretrained(tmp_path / "patched")
    expected, *others = (m.generate(tokens(5), max_new_tokens=4, do_sample=False) for m in (dense, patched, loaded))
    assert all(torch.equal(other, expected) for other in others)
    assert bitsparse.arena_stats(patched) == {}


@pytest.mark.parametrize("family", ["persimmon", "t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(family, dtype):
    def forward(model):
        with torch.autocast("cpu", dtype):
            return one_batch(model) * 256  # as a gradient scaler would

    dense, patched = pair(build(family).eval())
    exact = gradients(dense, one_batch(dense) * 256)
    before, rounded = kept_and_gradients(dense, forward)
    gradients(patched, forward(patched))
    with recomputed_tiles() as counts:
        after, actual = kept_and_gradients(patched, forward)
    assert after < before
    assert counts == [0] * FAMILIES[family][1]
    for name in exact:
        assert actual[name].dtype == torch.float32
        assert error(actual[name], exact[name]) <= 1.5 * error(rounded[name], exact[name]), name


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("targets", "dtype", "fused"),
    [
        (["up_proj", "down_proj"], torch.float32, 2),
        (["down_proj"], torch.float32, 2),  # the first ReLU needs no gradient
        (["up_proj"], torch.float32, 2),
        (["q_proj"], torch.float32, 2),
    ],
)
def test_lora(patch_first, targets, dtype, fused):
    def adapt(model):
        return with_lora(model, targets, lora_dropout=0.1)

    dense, patched = adapt(build("arcee").to(dtype)), build("arcee").to(dtype)
    if patch_first:
        bitsparse.patch(patched)
    patched = adapt(patched)
    if not patch_first:
        assert bitsparse.patch(patched) == ["base_model.model." + name for name in MLPS]
    assert all(p.abs().sum() > 0 for name, p in patched.named_parameters() if "lora_" in name)
    before, after = compare(dense, patched, one_batch, fused)
    assert after < before

    merged = patched.merge_and_unload().requires_grad_()
    with recomputed_tiles() as counts:
        one_batch(merged).backward()
    assert len(counts) == 2


@BOTH_PATHS
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(family, reentrant):
    dense, patched = pair(build(family))
    unchecked, _ = kept_and_gradients(dense, one_batch)
    for model in dense, patched:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before, after = compare(dense, patched, one_batch, 0)
    assert after <= before < unchecked


@BOTH_PATHS
def test_two_forward_passes_before_one_backward(family):
    def forward(model):
        return lm_loss(model, tokens()) + 2 * lm_loss(model, tokens(20, seed=1))

    before, after = compare(*pair(build(family)), forward, 2 * FAMILIES[family][1])
    assert after < before


@pytest.mark.parametrize("family", ["arcee", "opt"])
def test_changing_sequence_lengths(family):
    dense, patched = pair(build(family))
    gradients(patched, one_batch(patched))
    for length in 96, 32, 150, 27, 64:  # no length needs a pass to settle, and a short one keeps little
        with recomputed_tiles() as counts:
            results = [kept_and_gradients(m, lambda m, n=length: lm_loss(m, tokens(n))) for m in (dense, patched)]
        (before, expected), (after, actual) = results
        assert_equal_gradients(actual, expected)
        assert after < before
        assert counts == [0] * FAMILIES[family][1]


@pytest.mark.parametrize("family", ["arcee", "opt"])
def test_trainer(family, tmp_path):
    data = [{"input_ids": ids, "labels": ids, "unused": 0} for seed in range(6) for ids in tokens(seed=seed)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, optim="sgd",
        learning_rate=0.1, use_cpu=True, report_to="none", save_steps=3, disable_tqdm=True,
    )  # fmt: skip
    dense, patched = pair(build(family))
    start = copy.deepcopy(dense.state_dict())
    with recomputed_tiles() as counts:
        losses = [
            transformers.Trainer(m, arguments, train_dataset=data).train().training_loss for m in (dense, patched)
        ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
    torch.testing.assert_close(patched.state_dict(), dense.state_dict(), rtol=1e-5, atol=1e-7)
    assert all(not torch.equal(p, start[name]) for name, p in patched.named_parameters() if p.ndim == 2)
    fused = FAMILIES[family][1]
    assert counts[fused:] == [0] * 5 * fused
    assert arena_bytes(patched) == 0
    assert kept_and_gradients(patched, one_batch)[0] < kept_and_gradients(dense, one_batch)[0]


def test_signature_of_a_patched_layer():
    dense, patched = (model.model.decoder.layers[0] for model in pair(build("opt")))
    assert inspect.signature(patched.forward) == inspect.signature(dense.forward)


def test_accelerate_wraps_a_model_that_is_itself_a_block():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        dense, patched = (accelerator.prepare(model) for model in pair(mlp()))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for fused in 1, 0:
        with recomputed_tiles() as counts:
            output = patched(rows())
            output.sum().backward()
        assert torch.equal(output, dense(rows()))
        assert len(counts) == fused
        bitsparse.unpatch(patched)
