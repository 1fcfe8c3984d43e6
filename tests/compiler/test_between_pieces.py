"""Scalars on the stream, value embeddings with gates, autocast, and an attention that is a custom operation."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from checks import error
from small_gpt import EVERY_PIECE, GPT, assert_plain_gradients, compiled, counts, variant
from torch import nn

import bitsparse
from bitsparse.kernels.choice import is_hopper

WIDTH, HEAD, VOCABULARY, SEQ_LEN = 256, 64, 320, 128
QUERIES, KEYS = 4, 2
GATE_CHANNELS = slice(8, 20)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm = nn.RMSNorm(WIDTH)
        self.second_norm = nn.RMSNorm(WIDTH, elementwise_affine=False)
        self.qkv = nn.Linear(WIDTH, (QUERIES + 2 * KEYS) * HEAD, bias=False)
        self.values = nn.Embedding(VOCABULARY, KEYS * HEAD).bfloat16()
        self.gate = nn.Linear(12, KEYS, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x, tokens, cos, sin):
        def prepare(heads):
            a, b = heads.chunk(2, -1)
            return F.rms_norm(torch.cat([a * cos - b * sin, a * sin + b * cos], -1), (HEAD,)) * 1.1

        normed = self.first_norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (-1, HEAD)).split([QUERIES, KEYS, KEYS], 2)
        gates = 2 * self.gate(normed[..., GATE_CHANNELS]).sigmoid()
        v = self.values(tokens).view_as(v) * gates[..., None] + v
        q, k, v = (heads.transpose(1, 2) for heads in (prepare(q), prepare(k), v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.second_norm(x)).relu() ** 2)


class Autocast(nn.Module):
    """Its stream has the type of its embedding."""

    def __init__(self, stream_type):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, WIDTH).to(stream_type)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.shares = nn.Parameter(torch.tensor([[0.9, 0.2], [1.1, -0.3]]))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        angles = torch.rand(2 * SEQ_LEN, 1, HEAD // 2) * 6
        self.register_buffer("waves", torch.stack([angles.cos(), angles.sin()]).bfloat16())

    def forward(self, tokens, targets):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            first = x = F.rms_norm(self.table(tokens), (WIDTH,))
            for at, layer in enumerate(self.layers):
                x = layer(first * self.shares[at, 1] + self.shares[at, 0] * x, tokens, *self.waves[:, :SEQ_LEN])
            z = self.head(F.rms_norm(x, (WIDTH,)))[..., :300].float()
            return F.cross_entropy(10 * (0.1 * z).tanh().flatten(0, 1), targets.flatten(), ignore_index=0)


ON_A_BF16_STREAM = {"qkv": 2, "projection": 2, "MLP": 2, "head": 1, "scalars": 2}
ON_AN_FP32_STREAM = {"qkv without its norm": 2, "part of an MLP": 2, "head without its norm": 1}


@pytest.mark.parametrize(
    ("stream_type", "pieces"),
    [(torch.bfloat16, ON_A_BF16_STREAM), (torch.float32, ON_AN_FP32_STREAM)],
    ids=["bf16", "fp32"],
)
def test_under_autocast_the_kernels_run_on_either_stream(stream_type, pieces, device):
    model = compiled(Autocast(stream_type).to(device))
    tokens, targets = torch.randint(300, (2, 2, SEQ_LEN), generator=torch.Generator().manual_seed(0)).to(device)
    model(tokens, targets).backward()
    attention = 2 if is_hopper(tokens.device) else 0
    assert counts(model) == Counter(pieces | {"embedding": 1, "gated embedding": 2, "attention": attention})
    assert bitsparse.verify(model, tokens, targets)


def with_more_parameters(self, dtype=torch.float32):
    GPT.__init__(self, dtype)
    self.shares = nn.Parameter(torch.tensor([0.8, 0.3]))
    self.values = nn.Embedding(*self.table.weight.shape)
    self.gate = nn.Linear(5, 2)


def looped_trunk(self, tokens):
    first = x = self.norm(self.embed(tokens), self.first_gains)
    for _ in range(2):
        x = self.block(self.shares[0] * x + self.shares[1] * first)
    return x + first


def test_scalars_on_the_stream_get_a_kernel_and_the_report_lists_it(capsys):
    model = assert_plain_gradients(variant(__init__=with_more_parameters, trunk=looped_trunk))
    assert counts(model)["scalars"] == 2
    bitsparse.report(model)
    assert "scalars on the stream:    2 × lean" in capsys.readouterr().out


def gated(spread):
    def trunk(self, tokens):
        x = self.norm(self.embed(tokens), self.first_gains)
        normed = self.norm(x, self.attention_gains)
        q, k, v = (self.split_heads(self.linear(normed, layer)) for layer in (self.q, self.k, self.v))
        v = v + spread(self.gate(normed[..., 3:8]).sigmoid()) * self.split_heads(self.values(tokens))
        y = self.attend(*(heads.transpose(1, 2) for heads in (self.rotate(q), self.rotate(k), v)))
        x = x + self.linear(self.merge_heads(y), self.out)
        return x + self.mlp(self.norm(x, self.mlp_gains))

    return variant(__init__=with_more_parameters, trunk=trunk)


@pytest.mark.parametrize(
    ("spread", "count"),
    [
        (lambda gates: gates[..., None], 1),
        (lambda gates: gates.mean(-1)[..., None, None], 1),
        (lambda gates: gates.repeat(1, 1, 8)[..., None, :], 0),
    ],
    ids=["a gate for each head", "for each token", "for each channel"],
)
def test_a_gated_embedding_gets_a_kernel_if_whole_heads_share_a_gate(spread, count):
    assert counts(assert_plain_gradients(gated(spread))) == EVERY_PIECE + Counter({"gated embedding": count})


@torch.library.custom_op("tests::mixing", mutates_args=())
def mixing(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q + 2 * k + 3 * v).contiguous()


mixing.register_fake(lambda q, k, v: q.new_empty(q.shape))
mixing.register_autograd(lambda ctx, grad: (grad, 2 * grad, 3 * grad))


def test_a_custom_operation_runs_as_it_is_between_the_kernels():
    model = assert_plain_gradients(variant(attend=lambda self, q, k, v: mixing(q, k, v)))
    assert counts(model) == EVERY_PIECE


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.share = nn.Parameter(torch.tensor([0.2013]))

    def forward(self, x, y):
        return x - self.share.to(x.dtype) * y


def test_compiled_code_rounds_a_cast_scalar_no_more_than_torch_compile_does():
    x, y = torch.randn(2, 64, 64).bfloat16()
    model = bitsparse.compile(Scaled())
    exact = x.float() - model.share * y.float()
    found = model(x, y.requires_grad_())
    assert (found != exact.bfloat16()).sum() < (Scaled()(x, y) != exact.bfloat16()).sum() / 100


class Gate(nn.Module):
    """Every token has the same gates, so their rounding errors do not average out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.opening = nn.Parameter((2 + torch.rand(8, 4)).bfloat16())
        self.table = nn.Parameter(torch.rand(8, 32).bfloat16())

    def forward(self, tokens):
        x = self.table.new_full((len(tokens), 32), 0.5)
        gates = 2 * F.linear(x[:, :4], self.opening)[:, :2].sigmoid()  # as a matmul that Inductor has padded
        return (x.view(-1, 2, 16) + gates[..., None] * F.embedding(tokens, self.table).view(-1, 2, 16)).sum()


def test_a_nearly_open_gate_gets_its_slope_from_its_input_and_not_from_its_rounded_value():
    exact, plain, model = Gate().float(), Gate(), bitsparse.compile(Gate())
    for each in exact, plain, model:
        each(torch.arange(8)).backward()
    assert counts(model)["gated embedding"] == 1
    assert error(model.opening.grad, exact.opening.grad) < 0.02 < error(plain.opening.grad, exact.opening.grad)
