"""Which calls of attention get the backward that repeats exactly."""

import pytest
import torch
import torch.nn.functional as F
from small_gpt import GPT, batch, compiled, counts, variant

import bitsparse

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


def test_it_needs_lean():
    with pytest.raises(ValueError, match="deterministic needs lean"):
        compiled(GPT(), lean=False, deterministic=True)
