"""`report`, the warning, and `estimate` beside them."""

import functools
import warnings

import pytest
import torch
from patch_support import (
    HIDDEN,
    WIDTH,
    assert_equal_gradients,
    build,
    gradients,
    kept_and_gradients,
    lm_loss,
    mlp,
    pair,
    recomputed_tiles,
    rows,
    saved_bytes,
    square_loss,
    stack,
    tokens,
    with_lora,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import bitsparse

HIDDEN_BYTES = 64 * HIDDEN * 4


def warnings_of(model, forward=square_loss, steps=3):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            forward(model).backward()
    return [str(warning.message) for warning in caught if "BitSparse" in str(warning.message)]


def paths(model):
    return [row.path for row in bitsparse.report(model).values()]


def test_each_block_with_its_path_and_bytes(capsys):
    dense, model = pair(nn.Sequential(mlp().requires_grad_(False), mlp(), mlp(), nn.Sequential(*mlp(), *mlp())))
    model[2][0].register_forward_hook(lambda *_: None)
    assert paths(model) == ["unused"] * 4
    with recomputed_tiles() as counts:
        assert not warnings_of(model, steps=1)
    first = bitsparse.report(model)
    assert [row.recomputed_tiles for row in first.values()] == [0, 3, 0, 6] and sum(counts) == 9
    assert "too small" in first["1"].reason

    before, after = (kept_and_gradients(m, square_loss)[0] for m in (dense, model))
    with torch.no_grad():
        square_loss(model)  # as validation does
    capsys.readouterr()
    found = bitsparse.report(model)
    assert paths(model) == ["unused", "fused", "hooks", "fused"] and "up layer has hooks" in found["2"].reason
    assert [row.dense_bytes / HIDDEN_BYTES for row in found.values()] == [0, 1, 1, 2]
    assert [row[4:] for row in found.values()] == [(0, 0), (3, 0), (0, 0), (6, 0)]
    assert sum(row.dense_bytes - row.kept_bytes for row in found.values()) == pytest.approx(before - after, rel=0.01)
    assert capsys.readouterr().out.splitlines()[2].split()[:7] == "1 fused 0.05 0.03 0 of 3".split()


def test_only_the_last_pass_counts():
    _, model = pair(stack(2))
    (square_loss(model) + square_loss(model)).backward()
    assert [row.tiles for row in bitsparse.report(model).values()] == [6, 6]
    for _ in range(40):
        square_loss(model[1])  # abandoned
    square_loss(model[1]).backward()
    assert [row.tiles for row in bitsparse.report(model).values()] == [0, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: build("nemotron_h/latent"),
        lambda: with_lora(build("arcee"), ["q_proj", "up_proj", "down_proj"], lora_dropout=0.1),
        lambda: with_lora(build("arcee").bfloat16(), ["q_proj", "down_proj"]),
        lambda: with_lora(build("arcee"), ["q_proj"]),
    ],
    ids=["experts", "LoRA with dropout", "LoRA on bfloat16", "frozen"],
)
def test_report_and_estimate_agree_with_the_allocator(make):
    dense, model = pair(make())
    assert not warnings_of(model, lambda m: lm_loss(m, tokens(96)), steps=1)
    before, after = (kept_and_gradients(m, lambda m: lm_loss(m, tokens(96)))[0] for m in (dense, model))
    reported = sum(row.dense_bytes - row.kept_bytes for row in bitsparse.report(model).values())
    torch.manual_seed(1)
    estimates = bitsparse.estimate(dense, input_ids=tokens(96), labels=tokens(96), use_cache=False).values()
    assert set(paths(model)) == {row.path for row in estimates} == {"fused"}
    assert sum(row.dense_bytes - row.packed_bytes for row in estimates) == pytest.approx(before - after, rel=0.01)
    assert reported == pytest.approx(before - after, rel=0.01)


class Checkpointed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layers, self.options = stack(2), options

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x + self.layers[0][2].bias, **self.options)
        return x


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_is_reported_once_and_estimated(kind, capsys):
    dense, model = pair(Checkpointed(**CHECKPOINTS[kind]))
    (said,) = warnings_of(model)
    assert "saves nothing" in said and "gradient checkpointing" in said
    assert paths(model) == ["unchanged"] * 2
    assert kept_and_gradients(model, square_loss)[0] == kept_and_gradients(dense, square_loss)[0]
    assert [row[2:4] for row in bitsparse.estimate(model, rows()).values()] == [(0, 0)] * 2
    assert kind == "reentrant" or "cannot tell" in capsys.readouterr().out


def test_checkpointing_some_blocks_is_no_cause_for_a_warning():
    _, model = pair(stack(2))
    assert not warnings_of(model, lambda m: checkpoint(m[1], m[0](rows()), use_reentrant=False).sum())
    assert paths(model) == ["fused", "unchanged"]


@pytest.mark.parametrize(("least_bytes", "recomputed"), [(0, 3), (64, 0)])
def test_offloading_is_reported(least_bytes, recomputed):
    def forward(model):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().clone() if t.nbytes >= least_bytes else t, lambda t: t
        ):
            return square_loss(model)

    _, model = pair(stack(2))
    said = warnings_of(model, forward)
    assert len(said) == 1 and "offloading" in said[0]
    for row in bitsparse.report(model).values():
        assert "offloading" in row.reason and row.recomputed_tiles == recomputed
        assert row.dense_bytes == 0 and (row.kept_bytes > 0) == (recomputed == 0)


def dense_activations(*between):
    model = mlp(*between)
    nn.init.constant_(model[0].bias, 9)
    return model


@pytest.mark.parametrize(
    ("make", "forward", "cause"),
    [
        (dense_activations, square_loss, "keeps more .*too few zeros"),
        (lambda: dense_activations(nn.Hardtanh(0, 99)), square_loss, "saves nothing.*too few zeros"),
        (lambda: mlp().double(), lambda m: m(rows().double()).sum(), "saves nothing.*float64"),
        (
            lambda: nn.Sequential(nn.Linear(WIDTH, 48), nn.ReLU(), nn.Linear(48, 1)).requires_grad_(False),
            lambda m: m(rows().requires_grad_()).sum(),
            "keeps more .*keeping its input",
        ),
    ],
)
def test_a_patch_that_does_not_pay_says_why(make, forward, cause):
    _, model = pair(make())
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for _ in range(4):
            forward(model).backward()
    assert len(caught) == 1


def test_compiled_blocks(capsys):
    torch.compiler.reset()
    dense, model = pair(nn.Sequential(mlp(), mlp(nn.Tanh()), mlp(nn.Tanh())))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    (said,) = warnings_of(compiled)
    assert "compiled code can only be fused" in said
    found = bitsparse.report(compiled)
    assert paths(compiled) == ["fused", "unchanged", "unchanged"]
    before, after = (saved_bytes(m, square_loss)[0] for m in (dense, compiled))
    assert sum(row.dense_bytes - row.kept_bytes for row in found.values()) == pytest.approx(before - after, rel=0.01)
    estimates = bitsparse.estimate(compiled, rows()).values()
    assert [row.path for row in estimates] == paths(compiled) and "cannot tell" in capsys.readouterr().out
    assert sum(row.dense_bytes - row.packed_bytes for row in estimates) == pytest.approx(before - after, rel=0.01)


def test_dropout_after_a_compiled_block_leaves_it_fused():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
            self.idle, self.dropout = nn.Dropout(0.0), nn.Dropout(0.5)

        def forward(self, x):
            return self.dropout(self.down(self.idle(self.up(x).relu().square())))

    torch.compiler.reset()
    torch.manual_seed(0)
    dense, model = pair(Block())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = gradients(dense, square_loss(dense))
    assert_equal_gradients(gradients(model, square_loss(compiled)), expected)
    assert paths(model) == ["fused"]


def test_a_compiled_checkpoint():
    torch.compiler.reset()
    dense, model = pair(Checkpointed(use_reentrant=False))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with recomputed_tiles() as counts:
        (said,) = warnings_of(compiled, steps=1)
    assert "gradient checkpointing" in said and counts == [0, 0] and paths(model) == ["unchanged"] * 2
    square_loss(dense).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in dense.parameters()])


def test_estimate_previews_pack_saved_where_patch_finds_nothing():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 2, 3)), torch.randn(2, 3, 24, 24)
    (row,) = bitsparse.estimate(model, x).values()
    before = kept_and_gradients(model, lambda m: m(x).sum())[0]
    with bitsparse.pack_saved():
        after = kept_and_gradients(model, lambda m: m(x).sum())[0]
    assert row.path == "pack_saved" and row.dense_bytes - row.packed_bytes == before - after > 0
    assert bitsparse.estimate(nn.Sequential(nn.Linear(WIDTH, 8), nn.GELU()), rows())[""][2:] == (0, 0, 0)
