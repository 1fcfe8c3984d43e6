"""Which calls of attention get the backward that repeats exactly."""

import pytest
import torch
import torch.nn.functional as F
from small_gpt import GPT, batch, compiled, counts, variant
from torch.utils.checkpoint import checkpoint

import bitsparse
from bitsparse.blocks import causal
from bitsparse.kernels import choice

TAKEN = {
    "as it is": GPT.attend,
    "with a view that needs its strides": lambda self, q, k, v: (
        GPT.attend(self, q, k, v).transpose(1, 2).view(-1).view_as(q.transpose(1, 2)).transpose(1, 2)
    ),
    "by keyword, with a scale": lambda self, q, k, v: F.scaled_dot_product_attention(
        q, value=v, key=k, is_causal=True, scale=0.4
    ),
    "one head of k and v": lambda self, q, k, v: F.scaled_dot_product_attention(
        q, k[:, :1], v[:, 1:], is_causal=True, enable_gqa=True
    ),
}
LEFT = {
    "another mask": lambda self, q, k, v: F.scaled_dot_product_attention(q, k, v),
    "dropout": lambda self, q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True),
    "another type": lambda self, q, k, v: GPT.attend(self, q.float(), k.float(), v.float()).type_as(q),
    "q, k and v that differ": lambda self, q, k, v: GPT.attend(self, q, k[:, :, :9], v[:, :, :9]),
    "the shape": lambda self, q, k, v: GPT.attend(self, q[..., :8], k[..., :8], v[..., :8]).repeat(1, 1, 1, 2),
}


@pytest.mark.parametrize("name", TAKEN)
def test_causal_attention_gets_it_and_keeps_its_gradients(name, capsys):
    model = compiled(variant(attend=TAKEN[name])(torch.bfloat16), deterministic=True)
    model(*batch()).backward()
    bitsparse.report(model)
    assert "deterministic attention:  1 × lean" in capsys.readouterr().out
    assert bitsparse.verify(model, *batch())


@pytest.mark.parametrize("name", LEFT)
def test_any_other_runs_as_written_with_a_warning(name, capsys):
    model = compiled(variant(attend=LEFT[name])(torch.bfloat16), deterministic=True)
    model(*batch()).backward()
    bitsparse.report(model)
    assert not counts(model)["attention"]
    warning = capsys.readouterr().out.splitlines()[-1]
    assert warning.startswith("warning: this attention may not repeat exactly") and f"not take {name}" in warning


def k_without_gradients(q, k, v):
    with torch.no_grad():
        k = k.transpose(0, 0)
    return q, k, v


# What stands between the rotary and attention, and how many of q, k and v attention's backward then takes on.
BETWEEN = {
    "nothing": (lambda q, k, v: (q, k, v), 3),
    "views that undo each other": (lambda q, k, v: (q.permute(2, 0, 1, 3).permute(1, 2, 0, 3), k, v), 3),
    "casts there and back": (lambda q, k, v: (q.float().bfloat16(), k, v), 3),
    "a change of v": (lambda q, k, v: (q, k, v * v), 2),
    "v left out of backward": (lambda q, k, v: (q, k, v.detach()), 2),
    "a narrower cast": (lambda q, k, v: (q.half().to(q.dtype), k, v), 0),
    "a copy": (lambda q, k, v: (q.contiguous(), k, v), 0),
    "another use of k": (lambda q, k, v: (q, k, v + k), 0),
    "k for v": (lambda q, k, v: (q, v, k), 0),
    "a view of the bits": (lambda q, k, v: (q, k.view(torch.int16).view(k.dtype), v), 0),
    "views without gradients": (k_without_gradients, 0),
    "heads mixed with positions": (lambda q, k, v: (q, k.transpose(1, 2).view(k.shape), v), 0),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_its_backward_takes_on_only_what_comes_straight_from_the_rotary(name, monkeypatch):
    between, expected = BETWEEN[name]
    seen = set()
    attend = causal.attend_handed_over

    def noting(options, handover, v, scale):
        seen.add(handover.count)
        return attend(options, handover, v, scale)

    monkeypatch.setattr(causal, "attend_handed_over", noting)
    kind = variant(attend=lambda self, q, k, v: GPT.attend(self, *between(q, k, v)))
    model = compiled(kind(torch.bfloat16), deterministic=True)
    assert bitsparse.verify(model, *batch())
    assert seen == ({expected} if expected else set())


def test_k_may_be_the_values_too():
    model = compiled(
        variant(attend=lambda self, q, k, v: GPT.attend(self, q, k, k) + v)(torch.bfloat16), deterministic=True
    )
    assert bitsparse.verify(model, *batch())


def with_frozen_layers(model):
    for layer in model.q, model.k, model.v:
        layer.requires_grad_(False)
    return torch.autograd.grad(model(*batch()), model.table.weight)[0]


def for_a_second_time(model):
    loss = model(*batch())
    torch.autograd.grad(loss, model.v.weight, retain_graph=True)
    return torch.autograd.grad(loss, model.table.weight)[0]


def under_a_checkpoint(model):
    checkpoint(model, *batch(), use_reentrant=False).backward()
    return model.table.weight.grad


@pytest.mark.parametrize("gradient_of", [with_frozen_layers, for_a_second_time, under_a_checkpoint])
@pytest.mark.parametrize("name", ["nothing", "a change of v"])
def test_what_it_takes_on_reaches_the_layer_in_any_backward(name, gradient_of):
    kind = variant(attend=lambda self, q, k, v: GPT.attend(self, *BETWEEN[name][0](q, k, v)))
    usual = compiled(kind(torch.bfloat16), deterministic=True)
    usual(*batch()).backward()
    assert torch.equal(gradient_of(compiled(kind(torch.bfloat16), deterministic=True)), usual.table.weight.grad)


def test_a_loss_that_goes_around_attention_leaves_its_layers_no_gradient():
    def forward(self, tokens, targets):
        x = self.norm(self.embed(tokens), self.first_gains)
        return self.attention(self.norm(x, self.attention_gains)).float().sum(), x.float().square().sum()

    model = compiled(variant(forward=forward)(torch.bfloat16), deterministic=True)
    model(*batch())[1].backward()
    assert counts(model)["attention"] == counts(model)["qkv"] == 1
    assert model.first_gains.grad.any() and model.q.weight.grad is None


@pytest.mark.parametrize("keeps_pace", [False, True])
def test_by_default_it_runs_where_it_costs_no_time(keeps_pace, monkeypatch):
    monkeypatch.setattr(choice, "attention_keeps_pace", lambda q: keeps_pace)
    for arguments, expected in ({}, keeps_pace), ({"deterministic": False}, 0), ({"lean": False}, 0):
        model = compiled(variant()(torch.bfloat16), **arguments)
        model(*batch()).backward()
        assert counts(model)["attention"] == expected


def test_by_default_another_attention_gets_no_warning(capsys):
    model = compiled(variant(attend=LEFT["another mask"])(torch.bfloat16))
    model(*batch()).backward()
    bitsparse.report(model)
    assert "warning" not in capsys.readouterr().out


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="deterministic is True, False or"):
        compiled(GPT(), deterministic="true")


def test_it_needs_lean():
    with pytest.raises(ValueError, match="deterministic needs lean"):
        compiled(GPT(), lean=False, deterministic=True)
