"""Code that treats each token's logits alone runs a chunk at a time, and any other code gets all the logits."""

import pytest
import torch
import torch.nn.functional as F
from checks import error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import bitsparse
from bitsparse.blocks import chunked
from bitsparse.compiler.models import runner_of
from bitsparse.compiler.pieces import HEAD_IN_CHUNKS

ROWS, POSITIONS, WIDTH = 4, 6, 8
CLASSES = TOKENS = ROWS * POSITIONS  # equal, so that a mix-up of the two would raise no error
CHUNK = 7


class Scored(nn.Module):
    def __init__(self, score):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(CLASSES, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("class_weights", torch.rand(CLASSES) + 0.5)
        self.score = score

    def forward(self, tokens, targets):
        return self.score(self, self.head(self.embed(tokens)), targets)


def entropy(z, targets, **arguments):
    return F.cross_entropy(z.flatten(0, 1), targets.flatten(), ignore_index=3, **arguments)


def added_in_place(m, z, t):
    loss = entropy(z, t)
    loss += z.logsumexp(-1).mean()
    return loss


def changed_in_place(m, z, t):
    z[..., 0] = 0
    return entropy(z, t)


def with_unused_code(m, z, t):
    z.tanh().sum(-1)
    return entropy(z, t)


def scaled_without_gradients(m, z, t):
    with torch.no_grad():
        largest = z.amax(-1, keepdim=True)
    return entropy(z / largest, t)


# These have their gradients after one walk through the logits.
IN_ONE_WALK = {
    "no cap": lambda m, z, t: entropy(z, t),
    "another cap on a padded vocabulary": lambda m, z, t: entropy(2 * torch.erf(z[..., :20].float() / 2), t % 20),
    "weights and smoothing": lambda m, z, t: entropy(z, t, weight=m.class_weights, label_smoothing=0.1),
    "a z-loss": lambda m, z, t: entropy(z, t, reduction="sum") / 5 + 0.1 * z.logsumexp(-1).square().mean(),
    "a masked mean": lambda m, z, t: (entropy(z, t, reduction="none").view_as(t) * (t > 5)).sum() / (t > 5).sum(),
    "by hand": lambda m, z, t: -z.log_softmax(2).gather(2, t[..., None]).squeeze(2).mean(),
    "nll_loss": lambda m, z, t: F.nll_loss(z.log_softmax(-1).view(-1, CLASSES), t.view(-1)),
    "classes first": lambda m, z, t: F.cross_entropy(z.transpose(1, 2), t),
    "a trained temperature": lambda m, z, t: entropy(z / m.temperature, t) * m.temperature,
    "a factor for each class": lambda m, z, t: entropy(z * m.class_weights, t),
    "a trained factor for each token": lambda m, z, t: entropy(z * m.embed(t)[..., :1], t),
    "figures beside the loss": lambda m, z, t: (entropy(z, t), z.argmax(-1) == t, z.detach().square().mean()),
    "a constant added": lambda m, z, t: entropy(z, t) + 1,
    "a root of the loss": lambda m, z, t: entropy(z, t).sqrt(),
    "unused code": with_unused_code,
}
IN_TWO_WALKS = {
    "no reduction": lambda m, z, t: entropy(z, t, reduction="none"),
    "two losses": lambda m, z, t: (entropy(z, t), z.square().mean()),
    "a product of losses": lambda m, z, t: entropy(z, t) * z.square().mean(),
    "a quotient of losses": lambda m, z, t: entropy(z, t) / z.square().mean(),
    "the hardest tokens": lambda m, z, t: entropy(z, t, reduction="none").topk(5).values.sum(),
    "a factor for each position": lambda m, z, t: (z.logsumexp(-1) * m.class_weights[:POSITIONS]).sum(),
    "a mean of each row": lambda m, z, t: z.logsumexp(-1).mean(-1).square().sum(),
    "every pair of tokens": lambda m, z, t: (z.mean(-1).view(-1) * z.amax(-1).view(-1, 1)).square().sum(),
    "added in place": added_in_place,
}
WHOLE = {
    "returned logits": lambda m, z, t: (entropy(z, t), z),
    "centred over tokens": lambda m, z, t: entropy(z - z.mean((0, 1)), t),
    "scaled by a sum": lambda m, z, t: entropy(z / z.square().mean(), t),
    "a softmax over tokens": lambda m, z, t: entropy(z.flatten(0, 1).softmax(0).view_as(z), t),
    "transposed": lambda m, z, t: entropy(z.flatten(0, 1).T[None], t),
    "one token's value for a class": lambda m, z, t: entropy(z * z.mean(-1).flatten(), t),
    "shifted": lambda m, z, t: entropy(z[:, 1:], t[:, :-1]),
    "dropout": lambda m, z, t: entropy(F.dropout(z), t),
    "changed in place": changed_in_place,
    "a part without gradients": scaled_without_gradients,
}
SCORES = IN_ONE_WALK | IN_TWO_WALKS | WHOLE


def compiled(model, inductor=False):
    model = bitsparse.compile(model, ffn_cache="dense", inductor=inductor)
    runner_of(model).options.head_chunk = CHUNK
    return model


def batch(device="cpu"):
    return torch.randint(CLASSES, (2, ROWS, POSITIONS), generator=torch.Generator().manual_seed(1)).to(device)


def results_of(model, call=None):
    """The outputs, then the gradients after two passes."""
    model.zero_grad()
    for _ in range(2):
        torch.manual_seed(2)
        outputs = (call or model)(*batch(model.temperature.device))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        sum((output * torch.randn_like(output)).sum() for output in outputs if output.requires_grad).backward()
    return [*outputs, *(parameter.grad for parameter in model.parameters())]


def assert_alike(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.shape, ours.dtype, ours.requires_grad) == (theirs.shape, theirs.dtype, theirs.requires_grad)
            assert error(ours.float(), theirs.float()) < 1e-5 if theirs.any() else not ours.any()


@pytest.mark.parametrize("name", SCORES)
def test_it_computes_what_the_plain_model_does(name, monkeypatch):
    walks = []
    run = chunked._Walk.run
    monkeypatch.setattr(chunked._Walk, "run", lambda *arguments: walks.append(1) or run(*arguments))
    plain = Scored(SCORES[name])
    model = compiled(plain)
    assert_alike(results_of(model), results_of(plain))
    assert len(walks) == 2 * (1 if name in IN_ONE_WALK else 2 if name in IN_TWO_WALKS else 0)


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.numel = max(self.numel, result.numel())
        return result


@pytest.mark.parametrize("name", ["a z-loss", "no reduction", "unused code", "returned logits"])
def test_all_the_logits_exist_only_if_they_must(name, monkeypatch):
    model = compiled(Scored(SCORES[name]))
    largest = Largest()
    call = bitsparse.compiler.programs.Program.__call__

    def watched(*arguments):  # A mode around the model would keep it from being traced.
        with largest:
            return call(*arguments)

    monkeypatch.setattr(bitsparse.compiler.programs.Program, "__call__", watched)
    outputs = model(*batch())
    with largest:
        (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
    assert largest.numel == (TOKENS if name in WHOLE else max(CHUNK, WIDTH)) * CLASSES


def test_through_inductor_with_gradients_and_without(device):
    plain = Scored(SCORES["a z-loss"]).to(device)
    model = compiled(plain, inductor=True)
    runner_of(model).options.head_chunk = TOKENS // 2
    for _ in range(2):  # on a GPU, the second time is replayed
        assert_alike(results_of(model), results_of(plain))
    with torch.no_grad():
        assert_alike([model(*batch(device))], [plain(*batch(device))])
    assert runner_of(model).pieces.counts[HEAD_IN_CHUNKS] == 1


@pytest.mark.parametrize("name", ["weights and smoothing", "no reduction", "classes first"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_is_as_good_as_the_plain_model(name, autocast, device):
    plain = Scored(SCORES[name]).to(device, torch.float32 if autocast else torch.bfloat16)
    model = compiled(plain)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert bitsparse.verify(model, *batch(device))
        assert model(*batch(device)).dtype == plain(*batch(device)).dtype
    assert runner_of(model).pieces.counts[HEAD_IN_CHUNKS] == 1


@pytest.mark.parametrize("name", ["no cap", "no reduction"])
def test_with_a_frozen_head_and_under_a_checkpoint(name):
    plain = Scored(SCORES[name])
    plain.head.weight.requires_grad_(False)
    model = compiled(plain)
    got = results_of(model, lambda *inputs: checkpoint(model, *inputs, use_reentrant=False))
    assert_alike(got, results_of(plain))
    assert runner_of(model).pieces.counts[HEAD_IN_CHUNKS] == 1


def test_the_report_says_that_it_runs_in_chunks_and_why(capsys):
    model = compiled(Scored(SCORES["another cap on a padded vocabulary"]))
    model(*batch())
    assert bitsparse.report(model)["head"].count == 0
    assert f"as written, a chunk of tokens at a time: {__file__}:" in capsys.readouterr().out
