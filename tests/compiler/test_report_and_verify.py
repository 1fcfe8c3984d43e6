"""What a compiled model tells its user: `report`, the announcements during a run, and `verify`."""

import pytest
import torch
import torch.nn.functional as F
from small_gpt import EVERY_PIECE, GPT, assert_close, batch, compiled, counts, gradients, variant
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bitsparse
from bitsparse import reference
from bitsparse.compiler import tracing, verifying
from bitsparse.compiler.models import runner_of


def first_line_of(function):
    """Of its body, as the report gives a place."""
    return f"{__file__}:{function.__code__.co_firstlineno + 1}"


def test_the_report_lists_every_piece(capsys):
    model = compiled(GPT())
    model(*batch())
    assert bitsparse.report(model) == dict.fromkeys(EVERY_PIECE, bitsparse.PieceReport(1, ()))
    printed = capsys.readouterr().out
    assert printed.count("1 × lean") == len(EVERY_PIECE)
    assert "warning" not in printed


def gelu(self, z):
    return F.gelu(z)


def sine_cap(self, z):
    return z.sin()


def layer_norm(self, x):
    return F.layer_norm(x, x.shape[-1:])


@pytest.mark.parametrize(
    ("step", "function", "piece", "operation"),
    [
        ("activate", gelu, "MLP", "gelu"),
        ("cap", sine_cap, "head", "sin"),
        ("norm_heads", layer_norm, "qkv", "layer_norm"),
    ],
)
def test_a_near_miss_has_its_file_line_and_operation(step, function, piece, operation, capsys):
    model = compiled(variant(**{step: function})())
    model(*batch())
    rows = bitsparse.report(model)
    count, (reason,) = rows.pop(piece)
    assert count == 0
    assert reason.startswith(f"{first_line_of(function)}: {operation} stands where the kernel has ")
    assert reason in capsys.readouterr().out
    assert all(row.count and not row.missed for row in rows.values())


def test_a_report_needs_a_compiled_model_that_has_run():
    with pytest.raises(ValueError, match="not patched or compiled"):
        bitsparse.report(GPT())
    with pytest.raises(ValueError, match="has not run yet"):
        bitsparse.report(compiled(GPT()))


class Breakable(GPT):
    """The tracer remembers where it broke a function, so these tests break one of their own."""

    def mlp(self, x):
        return self.down(self.activate(self.up(x)))


@torch.compiler.disable
def untraceable(*_):
    return None


def breaking_hook(module, inputs, output):
    untraceable(output)


def test_a_piece_that_a_hook_costs_is_announced_and_comes_back(capsys):
    model = compiled(Breakable())
    want = gradients(model)
    hook = model.up.register_forward_hook(breaking_hook)
    with pytest.warns(RuntimeWarning, match="have lost their kernels: 1 × MLP") as caught:
        assert_close(gradients(model), want)
    (announcement,) = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert first_line_of(breaking_hook) in announcement
    assert bitsparse.report(model)["MLP"].count == 0
    assert f"not traced as one graph: {first_line_of(breaking_hook)}" in capsys.readouterr().out

    hook.remove()
    with pytest.warns(RuntimeWarning, match="have their kernels back: 1 × MLP"):
        assert_close(gradients(model), want)
    assert counts(model) == EVERY_PIECE
    assert not runner_of(model).why_not_whole


def test_a_model_that_broke_at_first_is_tried_whole_again(monkeypatch):
    def activate(self, z):
        if self.is_logging:
            untraceable(z)
        return z.relu()

    monkeypatch.setattr(tracing, "_FIRST_WAIT", 2)
    model = compiled(variant(activate=activate, mlp=Breakable.mlp)())
    runner_of(model).announce = lambda message: None
    model.is_logging = True
    model(*batch())
    assert not counts(model)["MLP"]
    model.is_logging = False
    gradients(model)
    assert counts(model) == EVERY_PIECE
    assert not runner_of(model).why_not_whole


def test_counting_flops_costs_the_kernels_for_that_pass_alone():
    model = compiled(variant()())
    said = []
    runner_of(model).announce = said.append
    model(*batch())
    with FlopCounterMode(display=False) as counter:
        model(*batch())
    model(*batch())
    lost, back = said
    assert counter.get_total_flops()
    assert "dispatch mode" in lost
    assert "kernels back" in back
    assert counts(model) == EVERY_PIECE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_verify_passes_and_leaves_the_model_as_it_was(dtype, capsys):
    model = compiled(GPT(dtype))
    random_state = torch.get_rng_state()
    verdict = bitsparse.verify(model, *batch())
    assert verdict
    assert {"(the output)", "(small parameters)", "table.weight", "up.weight"} <= verdict.errors.keys()
    assert capsys.readouterr().out.endswith("passed: every error is within the limit\n")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), GPT(dtype).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.1)], ids=str)
def test_verify_names_the_gradient_of_a_wrong_kernel(dtype, factor, monkeypatch, capsys):
    right = reference.normalize_backward

    def wrong(*args, **kwargs):
        dx, *others = right(*args, **kwargs)
        return factor * dx, *others

    monkeypatch.setattr(reference, "normalize_backward", wrong)
    model = compiled(GPT(dtype))
    nn.init.zeros_(model.head.weight)  # which would hide every gradient before it
    verdict = bitsparse.verify(model, *batch())
    assert not verdict
    assert not verdict.errors["table.weight"].passes
    assert verdict.errors["head.weight"].passes
    printed = capsys.readouterr().out
    assert "WRONG" in next(line for line in printed.splitlines() if line.startswith("table.weight"))
    assert "FAILED" in printed
    assert not model.head.weight.any()


def with_shares(self, dtype=torch.bfloat16):
    GPT.__init__(self, dtype)
    self.shares = nn.Parameter(torch.tensor([0.8, 0.3]))


def mixing_block(self, x):
    return GPT.block(self, self.shares[0] * x + self.shares[1] * x.flip(1))


def test_verify_tells_a_scalars_bad_luck_from_a_wrong_kernel(monkeypatch):
    model = compiled(variant(__init__=with_shares, block=mixing_block)())
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 2 or parameter is model.shares)
    batches = [batch(seed) for seed in range(8)]
    assert all(bitsparse.verify(model, *inputs) for inputs in batches)
    with monkeypatch.context() as once:
        once.setattr(verifying, "_MOST_DRAWS", 1)
        assert not all(bitsparse.verify(model, *inputs) for inputs in batches)

    right = reference.mix_backward

    def wrong(*args):
        found = right(*args)
        return found._replace(d_scalars=1.2 * found.d_scalars)

    monkeypatch.setattr(reference, "mix_backward", wrong)
    assert not bitsparse.verify(model, *batch()).errors["(small parameters)"].passes


def test_verify_runs_a_random_model_in_eval_mode():
    def add(self, stream, branch):
        return stream + F.dropout(branch, 0.5, self.training)

    model = compiled(variant(add=add)())
    verdict = bitsparse.verify(model, *batch())
    assert verdict
    assert any("eval mode" in note for note in verdict.notes)
    assert model.training


def test_verify_needs_a_compiled_model_with_something_to_train():
    with pytest.raises(ValueError, match="is not compiled"):
        bitsparse.verify(GPT(), *batch())
    with pytest.raises(ValueError, match="not frozen"):
        bitsparse.verify(compiled(GPT().requires_grad_(False)), *batch())


class WithTable(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.register_buffer("table", torch.randn(8, 8))
        self.use = use

    def forward(self, x):
        return self.use(self.layer(x), self.table).square().sum()


def insisting(x, table):
    assert table.dtype == torch.bfloat16
    return x * table


@pytest.mark.parametrize("use", [insisting, torch.matmul])
def test_verify_takes_a_buffer_that_must_keep_its_type_or_must_not(use):
    torch.manual_seed(0)
    model = bitsparse.compile(WithTable(use).bfloat16(), inductor=False)
    verdict = bitsparse.verify(model, torch.randn(8, 8).bfloat16())
    assert verdict and 1e-4 < verdict.errors["layer.weight"].plain < 0.05
