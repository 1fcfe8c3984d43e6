"""A GPT that knows nothing of BitSparse and is quick to trace. Each step is a method, which a test may replace."""

from collections import Counter

import torch
import torch.nn.functional as F
from checks import error
from torch import nn

import bitsparse
from bitsparse.compiler.models import runner_of

WIDTH = 32
HEAD = 16
HIDDEN = 128
VOCABULARY = 48
ROWS = 3
SEQ_LEN = 24
EPS = 1e-5
CAP = 4.0
EVERY_PIECE = Counter({"embedding": 1, "qkv": 1, "projection": 1, "MLP": 1, "head": 1})


class GPT(nn.Module):
    """It has one block. Activations have the embedding's type, and the other parameters are cast to it at use."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, WIDTH).bfloat16().to(dtype)  # the same numbers in either type
        self.q = nn.Linear(WIDTH, WIDTH)
        self.k = nn.Linear(WIDTH, WIDTH)
        self.v = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.first_gains = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.attention_gains = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.mlp_gains = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.last_gains = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.register_buffer("frequencies", torch.rand(HEAD // 2))

    def embed(self, tokens):
        return self.table(tokens)

    def norm(self, x, gains):
        return F.rms_norm(x, (WIDTH,), eps=EPS) * gains.type_as(x)

    def linear(self, x, layer):
        return F.linear(x, layer.weight.type_as(x), layer.bias.type_as(x))

    def split_heads(self, x):
        return x.unflatten(-1, (-1, HEAD))

    def norm_heads(self, x):
        return F.rms_norm(x, (HEAD,), eps=EPS)

    def angles(self, count):
        return torch.arange(count, dtype=torch.float32)[:, None, None] * self.frequencies

    def halves(self, x):
        return x.chunk(2, dim=-1)

    def turn(self, a, b, angles):
        return torch.cat([a * angles.cos() + b * angles.sin(), b * angles.cos() - a * angles.sin()], dim=-1)

    def rotate(self, x):
        a, b = self.halves(self.norm_heads(x).float())
        return self.turn(a, b, self.angles(x.size(1))).type_as(x)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def merge_heads(self, y):
        return y.transpose(1, 2).flatten(2)

    def attention(self, x):
        q = self.rotate(self.split_heads(self.linear(x, self.q)))
        k = self.rotate(self.split_heads(self.linear(x, self.k)))
        v = self.split_heads(self.linear(x, self.v))
        y = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.linear(self.merge_heads(y), self.out)

    def activate(self, z):
        return z.relu().square()

    def mlp(self, x):
        return self.linear(self.activate(self.linear(x, self.up)), self.down)

    def add(self, stream, branch):
        return stream + branch

    def block(self, x):
        x = self.add(x, self.attention(self.norm(x, self.attention_gains)))
        return self.add(x, self.mlp(self.norm(x, self.mlp_gains)))

    def trunk(self, tokens):
        return self.block(self.norm(self.embed(tokens), self.first_gains))

    def cap(self, z):
        return CAP * z * torch.rsqrt(z.square() + CAP**2)

    def loss(self, logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    def forward(self, tokens, targets):
        x = self.norm(self.trunk(tokens), self.last_gains)
        return self.loss(self.cap(self.linear(x, self.head).float()), targets)


def variant(**members):
    """A class of its own, which shares no trace with another."""
    return type("Variant", (GPT,), members)


def compiled(model, inductor=False, **arguments):
    return bitsparse.compile(model, inductor=inductor, **arguments)


def counts(model):
    return runner_of(model).pieces.counts


def batch(seed=0, rows=ROWS):
    return torch.randint(VOCABULARY, (2, rows, SEQ_LEN), generator=torch.Generator().manual_seed(seed))


def gradients(model, rows=ROWS):
    """The loss and the gradients of two passes, so that the second adds to a `.grad`."""
    model.zero_grad()
    total = 0
    for seed in range(2):
        torch.manual_seed(seed)
        loss = model(*batch(seed, rows))
        (3 * loss).backward()
        total += loss.detach()
    return {"loss": total} | {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_close(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert error(got[name], want[name]) < 2e-5, name


def assert_plain_gradients(kind, **arguments):
    """Returns the compiled model. The plain one is another instance, since a pass may change its parameters."""
    model = compiled(kind(), **arguments)
    assert_close(gradients(model), gradients(kind()))
    return model
