"""The caps and the forms of cross-entropy that run in the head's kernel."""

import pytest
import torch
import torch.nn.functional as F
from small_gpt import (
    CAP,
    EVERY_PIECE,
    GPT,
    ROWS,
    SEQ_LEN,
    VOCABULARY,
    assert_plain_gradients,
    batch,
    compiled,
    counts,
    variant,
)

import bitsparse

CLASSES = VOCABULARY - 5


def tanh_cap(self, z):
    return CAP * torch.tanh(z / CAP)


def entropy(logits, targets, **arguments):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), targets.view(-1), **arguments)


def with_tied_weights(self, dtype=torch.float32):
    GPT.__init__(self, dtype)
    self.head.weight = self.table.weight


IN_THE_KERNEL = {
    "tanh": {"cap": tanh_cap},
    "a shifted sigmoid": {"cap": lambda self, z: 9 * torch.sigmoid((z + 0.5) / 3)},
    "a root of another slope": {"cap": lambda self, z: 7 * z / (z * z + 4).sqrt()},
    "a mean that ignores a class": {"loss": lambda self, z, targets: entropy(z, targets, ignore_index=7)},
    "a mean that ignores -1": {
        "loss": lambda self, z, targets: entropy(z, targets.masked_fill(targets < 9, -1), ignore_index=-1)
    },
    "a padded vocabulary": {
        "cap": lambda self, z: tanh_cap(self, z[..., :CLASSES]),
        "loss": lambda self, z, targets: entropy(z, targets % CLASSES),
    },
    "tied weights": {"__init__": with_tied_weights},
}
IN_CHUNKS = {
    "a cap that falls": {"cap": lambda self, z: -tanh_cap(self, z)},
    "a cap too wide for fp32": {"cap": lambda self, z: 100 * torch.tanh(z / 100)},
    "the last classes": {
        "cap": lambda self, z: tanh_cap(self, z[..., -CLASSES:]),
        "loss": lambda self, z, targets: entropy(z, targets % CLASSES),
    },
}


@pytest.mark.parametrize("name", IN_THE_KERNEL)
def test_a_bounded_cap_and_a_usual_loss_get_the_kernel(name):
    assert counts(assert_plain_gradients(variant(**IN_THE_KERNEL[name]))) == EVERY_PIECE


@pytest.mark.parametrize("name", IN_CHUNKS)
def test_what_only_looks_like_them_runs_in_chunks(name):
    model = assert_plain_gradients(variant(**IN_CHUNKS[name]))
    assert counts(model)["chunked head"] == 1
    assert bitsparse.report(model)["head"].missed


def test_fp8_says_that_it_leaves_out_a_padded_head(capsys):
    model = compiled(variant(cap=IN_THE_KERNEL["a padded vocabulary"]["cap"])(torch.bfloat16), fp8=True)
    tokens, targets = batch()
    model(tokens, targets % 8).backward()
    bitsparse.report(model)
    assert "fp8 does not apply to a head whose last outputs are sliced off" in capsys.readouterr().out


def test_a_target_in_the_padding_is_an_error_as_in_the_plain_model():
    kind = variant(cap=IN_THE_KERNEL["a padded vocabulary"]["cap"])
    tokens, _ = batch()
    for model in kind(), compiled(kind()):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            model(tokens, torch.full_like(tokens, CLASSES))


def test_the_loss_of_each_token_gets_the_kernel_where_it_needs_no_gradient():
    kind = variant(loss=lambda self, z, targets: entropy(z, targets, reduction="none", ignore_index=7))
    model = compiled(kind())
    with torch.no_grad():
        losses = model(*batch())
        torch.testing.assert_close(losses, kind()(*batch()))
    assert losses.shape == (ROWS * SEQ_LEN,) and counts(model)["head"] == 1
    model(*batch()).sum().backward()
    assert counts(model)["chunked head"] == 1
