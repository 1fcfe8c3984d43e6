"""Random mixtures of spellings and edits. A spelling keeps every kernel, and any mixture gives the plain gradients."""

import random

import pytest
import torch
import torch.nn.functional as F
from checks import error
from small_gpt import (
    CAP,
    EPS,
    EVERY_PIECE,
    GPT,
    HEAD,
    SEQ_LEN,
    VOCABULARY,
    WIDTH,
    assert_close,
    assert_plain_gradients,
    compiled,
    counts,
    gradients,
    variant,
)
from torch.utils.checkpoint import checkpoint

from bitsparse.compiler import compat, segments

SEEDS = range(8)  # An even one runs in fp32, and an odd one in bf16.


def norm_by_hand(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).type_as(x)


def norm_by_division(x):
    wide = x.float()
    return (wide / (EPS + (wide * wide).mean(dim=-1, keepdim=True)).sqrt()).to(x.dtype)


def linear_on_rows(self, x, layer):
    rows = torch.addmm(layer.bias.type_as(x), x.flatten(0, 1), layer.weight.type_as(x).t())
    return rows.view(*x.shape[:2], -1)


def turn_with_a_negative_sine(self, a, b, angles):
    cos = torch.cos(angles)
    sin = torch.sin(angles)
    return torch.cat((a * cos + b * sin, a * (-sin) + b * cos), 3)


def turn_with_the_factors_swapped(self, a, b, angles):
    cos = angles.cos()
    sin = angles.sin()
    return torch.concat([sin * b + cos * a, cos * b - sin * a], dim=-1)


def relu_times_itself(self, z):
    hidden = F.relu(z)
    return hidden * hidden


# For each step of the model, other ways to write the same mathematics.
SPELLINGS = {
    "embed": [lambda self, tokens: F.embedding(tokens, self.table.weight)],
    "norm": [
        lambda self, x, gains: F.rms_norm(x, x.shape[-1:], gains.type_as(x), EPS),
        lambda self, x, gains: (F.rms_norm(x.float(), (WIDTH,), eps=EPS) * gains).type_as(x),
        lambda self, x, gains: gains.to(x.dtype) * norm_by_hand(x),
        lambda self, x, gains: norm_by_division(x) * gains.type_as(x)[None, None],
    ],
    "linear": [
        lambda self, x, layer: x @ layer.weight.type_as(x).T + layer.bias.type_as(x),
        lambda self, x, layer: layer.bias.to(x) + torch.matmul(x, layer.weight.to(x).mT),
        linear_on_rows,
    ],
    "split_heads": [
        lambda self, x: x.view(x.size(0), x.size(1), -1, HEAD),
        lambda self, x: torch.reshape(x, (-1, SEQ_LEN, WIDTH // HEAD, HEAD)).contiguous(),
    ],
    "norm_heads": [
        lambda self, x: norm_by_hand(x),
        lambda self, x: norm_by_division(x),
        lambda self, x: F.rms_norm(x.float(), [HEAD], None, EPS).type_as(x),
    ],
    "angles": [
        lambda self, count: torch.outer(torch.arange(count, dtype=torch.float32), self.frequencies)[None, :, None, :],
        lambda self, count: self.frequencies * torch.arange(0, count).float().view(-1, 1, 1),
        lambda self, count: (torch.arange(count).unsqueeze(1) * self.frequencies).unsqueeze(1),
    ],
    "halves": [
        lambda self, x: torch.chunk(x, 2, 3),
        lambda self, x: x.split(HEAD // 2, -1),
        lambda self, x: (x[..., : HEAD // 2], x[..., HEAD // 2 :]),
        lambda self, x: x.unflatten(-1, (2, -1)).unbind(-2),
    ],
    "turn": [turn_with_a_negative_sine, turn_with_the_factors_swapped],
    "merge_heads": [
        lambda self, y: y.transpose(1, 2).contiguous().view(-1, SEQ_LEN, WIDTH),
        lambda self, y: y.permute(0, 2, 1, 3).reshape(len(y), -1, WIDTH),
    ],
    "activate": [
        lambda self, z: F.relu(z) ** 2,
        lambda self, z: torch.pow(torch.relu(z), 2.0).type_as(z),
        relu_times_itself,
    ],
    "add": [
        lambda self, stream, branch: branch + stream,
        lambda self, stream, branch: torch.add(stream, branch.view_as(stream)),
        lambda self, stream, branch: stream.add(branch).type_as(branch),
    ],
    "cap": [
        lambda self, z: CAP * z * (z.square() + CAP**2).rsqrt(),
        lambda self, z: z / torch.sqrt(z * z + CAP * CAP) * CAP,
        lambda self, z: z * (1 + (z / CAP) ** 2) ** -0.5,
    ],
    "loss": [
        lambda self, logits, targets: F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1), reduction="sum"),
        lambda self, logits, targets: F.cross_entropy(logits.transpose(1, 2), targets, reduction="sum"),
        lambda self, logits, targets: F.nll_loss(
            logits.log_softmax(-1).flatten(0, 1), targets.flatten(), reduction="sum"
        ),
    ],
}


def add_in_place(self, stream, branch):
    total = stream.clone()
    total += branch
    return total


def mlp_with_its_activation_used_twice(self, x):
    hidden = self.activate(self.linear(x, self.up))
    return self.linear(hidden, self.down) + hidden[..., :WIDTH]


def mlp_with_a_frozen_half(self, x):
    with torch.no_grad():
        z = self.linear(x, self.up)
    return self.linear(self.activate(z), self.down)


def parallel_block(self, x):
    normed = self.norm(x, self.attention_gains)
    return self.add(self.add(x, self.attention(normed)), self.mlp(normed))


def post_norm_block(self, x):
    x = self.norm(self.add(x, self.attention(x)), self.attention_gains)
    return self.norm(self.add(x, self.mlp(x)), self.mlp_gains)


def loss_with_a_penalty(self, logits, targets):
    return GPT.loss(self, logits, targets) + 0.1 * logits.logsumexp(-1).square().sum()


def interleaved_turn(self, a, b, angles):
    return torch.stack([a * angles.cos() + b * angles.sin(), b * angles.cos() - a * angles.sin()], -1).flatten(-2)


def loss_with(**arguments):
    return lambda self, logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **arguments)


# For each step, other mathematics. Most of it is close to what a kernel computes.
EDITS = {
    "embed": [
        lambda self, tokens: F.embedding(tokens, self.table.weight, padding_idx=3),
        lambda self, tokens: F.embedding(tokens, self.table.weight, scale_grad_by_freq=True),
        lambda self, tokens: self.table(tokens.flip(1)),
        lambda self, tokens: F.embedding(tokens, self.head.weight.type_as(self.table.weight)),
    ],
    "norm": [
        lambda self, x, gains: F.rms_norm(x, (WIDTH,), eps=0.5),
        lambda self, x, gains: F.rms_norm(x, (SEQ_LEN, WIDTH)) * gains.type_as(x),
        lambda self, x, gains: F.rms_norm(x * gains.type_as(x), (WIDTH,)),
        lambda self, x, gains: F.rms_norm(x, (WIDTH,)) * gains[:SEQ_LEN, None].type_as(x),
        lambda self, x, gains: F.rms_norm(x, (WIDTH,)) * (1 + gains).type_as(x),
        lambda self, x, gains: x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + EPS),
        lambda self, x, gains: x * torch.rsqrt(x.square().mean(1, keepdim=True) + EPS),
        lambda self, x, gains: F.layer_norm(x, (WIDTH,), gains.type_as(x)),
    ],
    "linear": [
        lambda self, x, layer: F.linear(x, layer.weight.type_as(x)),
        lambda self, x, layer: F.linear(x, layer.weight.type_as(x)) - layer.bias.type_as(x),
        lambda self, x, layer: F.linear(x, layer.weight.detach().type_as(x), layer.bias.type_as(x)),
        lambda self, x, layer: F.linear(x, F.normalize(layer.weight).type_as(x), layer.bias.type_as(x)),
        lambda self, x, layer: GPT.linear(self, x, self.q if layer is self.k else layer),
    ],
    "split_heads": [lambda self, x: x.unflatten(-1, (HEAD, -1)).transpose(-1, -2)],
    "norm_heads": [
        lambda self, x: x,
        lambda self, x: F.rms_norm(x, x.shape[-2:]),
        lambda self, x: F.normalize(x, dim=-1),
    ],
    "angles": [
        lambda self, count: torch.arange(0, 2 * count, 2.0)[:, None, None] * self.frequencies,
        lambda self, count: -GPT.angles(self, count),
        lambda self, count: torch.arange(count)[:, None, None] * self.last_gains[: HEAD // 2],
        lambda self, count: torch.arange(WIDTH // HEAD)[:, None] * self.frequencies,
    ],
    "halves": [lambda self, x: x.chunk(2, -1)[::-1], lambda self, x: (x[..., ::2], x[..., 1::2])],
    "turn": [
        lambda self, a, b, angles: GPT.turn(self, a, -b, angles),
        lambda self, a, b, angles: GPT.turn(self, a, b.detach(), angles),
        interleaved_turn,
    ],
    "attend": [
        lambda self, q, k, v: F.scaled_dot_product_attention(k, q, v, scale=0.5),
        lambda self, q, k, v: (q @ k.mT / HEAD).softmax(-1) @ v + q,
        lambda self, q, k, v: GPT.attend(self, q, k[:, :1].expand_as(k), v),
    ],
    "activate": [
        lambda self, z: z.relu(),
        lambda self, z: z.square().relu(),
        lambda self, z: z.relu() * z.relu().detach(),
        lambda self, z: z.relu_().square(),
        lambda self, z: F.leaky_relu(z, 0.5).square(),
        lambda self, z: F.dropout(z.relu().square(), 0.25),
    ],
    "mlp": [mlp_with_its_activation_used_twice, mlp_with_a_frozen_half, lambda self, x: GPT.mlp(self, x.roll(1, 1))],
    "add": [
        lambda self, stream, branch: stream - branch,
        lambda self, stream, branch: torch.add(stream, branch, alpha=0.5),
        lambda self, stream, branch: stream.detach() + branch,
        lambda self, stream, branch: stream[:, :1] + branch,
        lambda self, stream, branch: branch + branch,
        add_in_place,
    ],
    "block": [
        parallel_block,
        post_norm_block,
        lambda self, x: GPT.block(self, x) + x,
        lambda self, x: checkpoint(GPT.block, self, x, use_reentrant=False),
    ],
    "cap": [
        lambda self, z: z,
        lambda self, z: CAP * torch.tanh(z / CAP),
        lambda self, z: 2 * CAP * torch.sigmoid(z / CAP),
        lambda self, z: -GPT.cap(self, z),
        lambda self, z: z * torch.rsqrt(z.square() + CAP**2),
        lambda self, z: CAP * z * torch.rsqrt(z.detach().square() + CAP**2),
    ],
    "loss": [
        loss_with(),
        loss_with(ignore_index=5),
        loss_with(label_smoothing=0.2),
        loss_with(weight=torch.linspace(0, 1, VOCABULARY)),
        lambda self, logits, targets: GPT.loss(self, logits[:, :-1], targets[:, 1:]),
        loss_with_a_penalty,
    ],
}
ARGUMENTS = [
    {},
    {"ffn_cache": "dense", "inductor": True},
    {"ffn_cache": "checkpoint", "attention_cache": "recompute"},
    {"arena_density": 0.6, "sign_packing": True, "attention_cache": "recompute", "inductor": True},
]


@pytest.fixture(autouse=True)
def idle_inductor(monkeypatch):
    """The graph is cut into stretches as for Inductor, but they run as they are."""
    monkeypatch.setattr(compat, "inductor", lambda module, inputs: module)
    monkeypatch.setattr(segments, "_compiled", {})


def respelled(seed):
    """Each step goes through its spellings in a shuffled order, so that the seeds try every one in both types."""
    members = {}
    for step, spellings in SPELLINGS.items():
        turn, place = divmod(seed // 2, len(spellings))
        shuffled = random.Random(f"{step} {turn} {seed % 2}").sample(spellings, len(spellings))
        members[step] = shuffled[place]
    return members


def flat(results):
    return torch.cat([result.float().flatten() for result in results.values()])


def compile_and_compare(members, seed):
    kind = variant(**members)
    dtype = torch.bfloat16 if seed % 2 else torch.float32
    model = compiled(kind(dtype), **random.Random(seed).choice(ARGUMENTS))
    got = gradients(model)
    exact = gradients(kind())
    if dtype == torch.float32:
        assert_close(got, exact)
        return model
    plain = gradients(kind(dtype))
    assert got.keys() == plain.keys()
    usual_error = error(flat(plain), flat(exact))
    for name, truth in exact.items():  # With so few values, plain PyTorch's own error may be small by chance.
        assert error(got[name], truth) < 3 * max(usual_error, error(plain[name], truth)), name
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_a_respelling_keeps_every_kernel(seed):
    members = respelled(seed)
    assert_close(gradients(variant(**members)()), gradients(GPT()))
    assert counts(compile_and_compare(members, seed)) == EVERY_PIECE


@pytest.mark.parametrize("seed", SEEDS)
def test_any_edit_gives_the_plain_models_gradients(seed):
    chance = random.Random(f"edits {seed}")
    edits = {step: chance.choice(EDITS[step]) for step in chance.sample(list(EDITS), 3)}
    compile_and_compare(respelled(seed) | edits, seed)


def test_a_checkpoint_whose_input_is_named_like_a_cast():
    def block(self, x):
        return checkpoint(GPT.block, self, x.double().to(x.dtype), use_reentrant=False)

    model = assert_plain_gradients(variant(block=block), inductor=True)
    assert counts(model) == EVERY_PIECE
