"""Models from transformers with squared ReLU, at toy size."""

import pytest
import torch
from patch_support import build, tokens
from small_gpt import compiled, counts
from torch import nn

import bitsparse

SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = tokens()


class LossOnly(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


@pytest.mark.parametrize(("family", "dtype"), [("arcee", torch.bfloat16), ("nemotron", torch.float32)])
def test_asked_only_for_the_loss_it_gets_its_mlps_and_a_chunked_head(family, dtype, device):
    model = compiled(LossOnly(build(family, **SIZES)).to(device, dtype))
    model(TOKENS.to(device)).backward()
    assert bitsparse.report(model)["MLP"].count == 1
    assert counts(model)["chunked head"] == 1
    assert bitsparse.verify(model, TOKENS.to(device))


def test_with_its_logits_the_report_names_them_and_not_the_cap():
    plain = build("arcee", **SIZES)
    model = compiled(plain)
    output = model(input_ids=TOKENS, labels=TOKENS, use_cache=False)
    torch.testing.assert_close(output.logits, plain(input_ids=TOKENS).logits)
    (reason,) = bitsparse.report(model)["head"].missed
    assert "a use of all the logits" in reason
