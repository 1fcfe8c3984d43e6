"""The arrangements of q, k and v that get the kernel, and those that keep only their norm and their layers."""

from collections import Counter

import models
import pytest
import torch
import torch.nn.functional as F
from checks import bytes_left_by, error
from small_gpt import (
    EVERY_PIECE,
    GPT,
    HEAD,
    ROWS,
    SEQ_LEN,
    WIDTH,
    assert_close,
    assert_plain_gradients,
    batch,
    compiled,
    counts,
    gradients,
    variant,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bitsparse
from benchmarks import edits
from bitsparse.blocks import attention
from bitsparse.blocks.options import Options

HEADS = WIDTH // HEAD
NORM_AND_LAYERS = EVERY_PIECE - Counter(["qkv"]) + Counter(["part of qkv"])


def with_merged_layer(self, dtype=torch.float32):
    GPT.__init__(self, dtype)
    del self.q, self.k, self.v
    self.qkv = nn.Linear(WIDTH, 3 * WIDTH)


def separate(self, x):
    return [self.split_heads(self.linear(x, layer)) for layer in (self.q, self.k, self.v)]


def chunked(self, x):
    return [self.split_heads(part) for part in self.linear(x, self.qkv).chunk(3, -1)]


def unbound(self, x):
    return self.linear(x, self.qkv).view(len(x), SEQ_LEN, 3, HEADS, HEAD).unbind(2)


def v_first(self, x):
    v, q, k = chunked(self, x)
    return q, k, v


def by_head(self, x):
    return self.linear(x, self.qkv).view(len(x), SEQ_LEN, HEADS, 3, HEAD).unbind(3)


def turned(self, x, heads_first):
    angles = self.angles(SEQ_LEN)
    return self.turn(*self.halves(x.float()), angles[:, 0] if heads_first else angles).type_as(x)


def arranged(steps, layers=separate, **members):
    """Each letter of `steps` is one for q and k: the Norm, the Rotary, or the Transposition to heads first."""

    def prepare(self, x):
        for at, step in enumerate(steps):
            if step == "T":
                x = x.transpose(1, 2)
            else:
                x = self.norm_heads(x) if step == "N" else turned(self, x, "T" in steps[:at])
        return x

    def attention(self, x):
        q, k, v = layers(self, x)
        y = self.attend(prepare(self, q), prepare(self, k), v.transpose(1, 2))
        return self.linear(self.merge_heads(y), self.out)

    merged = {} if layers is separate else {"__init__": with_merged_layer}
    return variant(attention=attention, **merged, **members)


@pytest.mark.parametrize(
    ("steps", "layers"),
    [
        *[(steps, separate) for steps in ("RNT", "NTR", "RTN", "TNR", "TRN")],
        ("NRT", chunked),
        ("TRN", chunked),
        ("RNT", unbound),
    ],
)
def test_either_order_either_layout_and_a_merged_matrix_get_the_kernel(steps, layers):
    assert counts(assert_plain_gradients(arranged(steps, layers))) == EVERY_PIECE


def with_tables(self, dtype=torch.float32):
    """They need not be the cosines and sines of anything."""
    GPT.__init__(self, dtype)
    self.register_buffer("tables", torch.randn(SEQ_LEN + 5, 1, HEAD))
    self.tables[5] = 0


def turn_back(a, b, cos, sin):
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def turn_by_tables(self, a, b, _):
    return turn_back(a, b, *self.tables[5:].chunk(2, -1))


def with_one_head_of_k_and_v(self, dtype=torch.float32):
    GPT.__init__(self, dtype)
    self.k = nn.Linear(WIDTH, HEAD)
    self.v = nn.Linear(WIDTH, HEAD)


def attend_in_groups(self, q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


OTHER_FORMS = {
    "tables": {"__init__": with_tables, "turn": turn_by_tables},
    "the other direction": {"turn": lambda self, a, b, angles: turn_back(a, b, angles.cos(), angles.sin())},
    "narrow k and v": {"__init__": with_one_head_of_k_and_v, "attend": attend_in_groups},
    "a scale on each": {"attend": lambda self, q, k, v: GPT.attend(self, 1.2 * q, k / -2, v)},
}


@pytest.mark.parametrize("steps", ["NRT", "RNT"])
@pytest.mark.parametrize("name", OTHER_FORMS)
def test_tables_scales_and_narrow_heads_get_the_kernel(name, steps):
    assert counts(assert_plain_gradients(arranged(steps, **OTHER_FORMS[name]))) == EVERY_PIECE


def test_a_view_that_needs_the_heads_first_still_works():
    def attend(self, q, k, v):
        q, k = (x.view(-1, SEQ_LEN, HEAD) for x in (q, k))
        return F.scaled_dot_product_attention(q, k, v.flatten(0, 1), is_causal=True).view(-1, HEADS, SEQ_LEN, HEAD)

    assert counts(assert_plain_gradients(arranged("TNR", attend=attend))) == EVERY_PIECE


def attend_by_strides(self, q, k, v):
    return GPT.attend(self, q.as_strided(q.shape, q.stride()), k, v)


def attend_to_a_changed_copy(self, q, k, v):
    return GPT.attend(self, q, k, v.transpose(1, 2).contiguous().mul_(2).transpose(1, 2))


def turn_by_head(self, a, b, angles):
    return GPT.turn(self, a, b, torch.arange(HEADS)[:, None, None] * self.frequencies)


NEARLY = {
    "no rotary": lambda: arranged("NT"),
    "no norm": lambda: arranged("RT"),
    "a norm of all heads together": lambda: arranged("RNT", norm_heads=lambda self, x: F.rms_norm(x, x.shape[-2:])),
    "a turn that changes lengths": lambda: arranged("RNT", turn=lambda self, a, b, at: GPT.turn(self, a, 2 * b, at)),
    "a turn by the head's number": lambda: arranged("TNR", turn=turn_by_head),
    "v in the first third": lambda: arranged("NRT", v_first),
    "q, k and v side by side in each head": lambda: arranged("NRT", by_head),
    "code that reads q by its strides": lambda: arranged("TNR", attend=attend_by_strides),
    "a copy of v that is changed in place": lambda: arranged("NRT", chunked, attend=attend_to_a_changed_copy),
}


@pytest.mark.parametrize("name", NEARLY)
def test_anything_else_keeps_the_norm_and_the_layers(name, capsys):
    model = assert_plain_gradients(NEARLY[name]())
    assert counts(model) == NORM_AND_LAYERS
    assert bitsparse.report(model)["qkv"].missed
    assert "as written; 1 × lean for the norm and the layers" in capsys.readouterr().out


@pytest.mark.parametrize("change", [lambda x: 1.2 * x, torch.tanh], ids=["a scale", "tanh"])
def test_code_between_the_kernel_and_attention_is_no_miss(change):
    model = assert_plain_gradients(variant(rotate=lambda self, x: change(GPT.rotate(self, x))))
    assert bitsparse.report(model)["qkv"] == (1, ())


def test_a_scale_does_not_hide_why_the_kernel_is_lost():
    model = assert_plain_gradients(variant(rotate=lambda self, x: 1.2 * self.norm_heads(x)))
    (reason,) = bitsparse.report(model)["qkv"].missed
    assert "stands where the kernel has the two halves of a rotary" in reason and ": mul " not in reason


def test_a_layer_whose_result_is_dropped_gets_no_gradient():
    kind = arranged("RT", attend=lambda self, q, k, v: GPT.attend(self, q, k.detach(), v))
    model = assert_plain_gradients(kind)
    assert counts(model) == NORM_AND_LAYERS and model.k.weight.grad is None


def normed_layers(trained):
    x = torch.randn(ROWS, SEQ_LEN, WIDTH, requires_grad=True)
    weights = {f"weight_{at}": torch.randn(HEAD, WIDTH, requires_grad=at < trained) for at in range(3)}
    gains = torch.ones(WIDTH, requires_grad=True)
    return lambda: attention.normed_layers(Options(), x, 1e-5, 3, gains=gains, **weights)[:3]


def test_the_normed_tensor_is_not_kept():
    nbytes, results = bytes_left_by(normed_layers(trained=3))
    weights = 3 * HEAD * WIDTH * 4
    assert nbytes == sum(result.nbytes for result in results) + weights


@pytest.mark.parametrize("trained", [0, 1, 3])
def test_a_frozen_layer_gets_no_matmul_for_its_weight(trained):
    total = sum(result.sum() for result in normed_layers(trained)())
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        total.backward()
    assert counter.get_total_flops() == (3 + trained) * 2 * ROWS * SEQ_LEN * WIDTH * HEAD


def test_the_kernel_is_announced_as_back_when_it_takes_over_from_the_wider_piece():
    kind = variant(is_normed=True, norm_heads=lambda self, x: GPT.norm_heads(self, x) if self.is_normed else x)
    model = compiled(kind())
    want = gradients(model)
    model.is_normed = False
    with pytest.warns(RuntimeWarning, match="have lost their kernels: 1 × qkv"):
        model(*batch())
    model.is_normed = True
    with pytest.warns(RuntimeWarning, match="have their kernels back: 1 × qkv"):
        assert_close(gradients(model), want)


MERGED = {
    "self.q, self.k, self.v = Linear(width, width), Linear(width, width), Linear(width, width)": (
        "self.qkv = Linear(width, 3 * width)"
    ),
    "linear(x).unflatten(-1, (-1, HEAD_DIM)) for linear in (self.q, self.k, self.v)": (
        "part.unflatten(-1, (-1, HEAD_DIM)) for part in self.qkv(x).chunk(3, -1)"
    ),
}


@pytest.mark.parametrize("name", ["merged", "rotary_before_norm", "rotary_tables", "narrow_k_and_v"])
def test_in_bf16_the_recipes_gradients_are_as_good_as_plain(device, name):
    recipe = edits.edited(MERGED if name == "merged" else edits.EDITS[name])
    truth = models.gradients(models.build(device, recipe).float(), rows=2, passes=2, plain=True)
    model = models.build(device, recipe)
    plain, ours = (models.gradients(model, rows=2, passes=2, plain=plain) for plain in (True, False))
    assert counts(model)["qkv"] == 2
    assert error(ours.pop("loss"), truth["loss"]) < 1e-3
    for name, grad in ours.items():
        assert error(grad, truth[name]) <= 1.5 * error(plain[name], truth[name]), name
