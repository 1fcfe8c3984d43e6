"""The head at sizes that take the Hopper matmul, and on the portable kernels, against the recipe's head."""

import pytest
import torch
import torch.nn.functional as F
from checks import error

from bitsparse.blocks import head
from bitsparse.blocks.options import Options
from bitsparse.reference.head import IGNORED, Cap

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("either_kernels")]

TOKENS, WIDTH, VOCABULARY = 4150, 128, 4160  # ragged against chunks, tiles and blocks


@pytest.fixture(params=["auto", "portable"])
def either_kernels(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("BITSPARSE_KERNELS", "portable")


def lean(x, weight, bias, targets, cap, padding):
    return head.loss(Options(head_chunk=2060), x, targets, cap, 1e-7, padding, weight=weight, bias=bias)[0]


def recipe(x, weight, bias, targets, cap, padding):
    x = F.rms_norm(x.float(), (WIDTH,), eps=1e-7).type_as(x)
    logits = F.linear(x, weight.type_as(x), bias.type_as(x))[:, : VOCABULARY - padding]
    return F.cross_entropy(cap.of(logits.float()), targets, reduction="sum")


def gradients(loss_of, *arguments):
    leaves = [tensor.clone().requires_grad_() for tensor in arguments[:3]]
    loss = loss_of(*leaves, *arguments[3:])
    return loss.detach(), *torch.autograd.grad(loss, leaves)


CASES = {
    "untrained": (0, 0, Cap(15.0, 15.0), 0),
    "typical": (3, 0, Cap(15.0, 15.0), 0),
    "confident": (30, 0, Cap(15.0, 15.0), 0),
    "largest totals": (3, 200, Cap(60.0, 60.0), 0),
    "smallest totals": (3, -200, Cap(60.0, 60.0), 0),
    "tanh": (3, 0, Cap(15.0, 15.0, is_tanh=True), 0),
    "tanh, confident": (30, 0, Cap(15.0, 15.0, is_tanh=True), 0),
    "padding that weighs as much as a class": (3, -40, Cap(15.0, 15.0, is_tanh=True), 47),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_the_recipes(name, monkeypatch):
    spread, offset, cap, padding = CASES[name]
    classes = VOCABULARY - padding
    monkeypatch.delattr(head, "_from_logits")
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, weight = torch.randn(TOKENS, WIDTH).bfloat16(), torch.randn(VOCABULARY, WIDTH) * spread / WIDTH**0.5
        bias, targets = torch.randn(VOCABULARY) * spread / 10 + offset, torch.randint(classes, (TOKENS,))
    targets[::2] = F.linear(x[::2].float(), weight, bias)[:, :classes].argmax(1)  # where the two terms nearly cancel
    targets[1], targets[3], targets[-1] = 0, IGNORED, classes - 1
    rest = weight, bias, targets, cap, padding
    truth, (loss, *ours) = gradients(recipe, x.float(), *rest)[1:], gradients(lean, x, *rest)
    plain_loss, *plain = gradients(recipe, x, *rest)
    assert error(loss, plain_loss) < 1e-4
    for name, a, b, want in zip(("x", "weight", "bias"), ours, plain, truth, strict=True):
        assert error(a, want) <= 1.5 * error(b, want), name
        assert error(a, b) < 0.01, name  # the same logits are rounded, so this is tighter where they are large


def test_tokens_with_equal_logits_do_not_share_their_rounding_errors():
    """Rounding to bf16 errs by about 1.6e-3, which is what would be left of it here."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, weight = torch.zeros(TOKENS, WIDTH).bfloat16(), torch.randn(VOCABULARY, WIDTH)
        bias, targets = torch.randn(VOCABULARY).bfloat16().float(), torch.zeros(TOKENS, dtype=torch.int64)
    rest = weight, bias, targets, Cap(15.0, 15.0), 0
    assert error(gradients(lean, x, *rest)[3][1:], gradients(recipe, x.float(), *rest)[3][1:]) < 6e-4
