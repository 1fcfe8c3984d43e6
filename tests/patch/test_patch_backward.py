"""The fused path with strided tensors, repeated backward passes, and backward under autocast or a mode."""

import contextlib

import pytest
import torch
from patch_support import WIDTH, Allocations, Squared, arena_bytes, error, pair, recomputed_tiles, stack

import bitsparse

pytestmark = pytest.mark.filterwarnings("ignore:The BitSparse patch")


@pytest.fixture
def models(device):
    """The dense model, the patched one and an input."""
    dense, patched = pair(stack(2).to(device, torch.float32 if device == "cpu" else torch.bfloat16))
    return dense, patched, torch.randn(2, 45, 2 * WIDTH, device=device).type_as(dense[0][0].weight)


def results(model, x, around_backward=contextlib.nullcontext, arrange=lambda x: x):
    """With an input and a gradient that are not contiguous, an output that is overwritten, and two backward passes."""
    leaves = [x.clone().requires_grad_(), *model.parameters()]
    y = model(arrange(leaves[0][..., 1::2])).mul_(2)
    with around_backward():
        grads = [torch.autograd.grad(y, leaves, x[..., ::2], retain_graph=True) for _ in range(2)]
    return [y.detach(), *grads[0], *grads[1]]


def dense_results(model, x):
    """Given a strided batch, a Linear rounds before it adds its bias, and in bf16 that flips some of the ReLUs."""
    return results(model, x, arrange=torch.Tensor.contiguous)


def assert_near(actual, expected):
    limit = 1e-5 if expected[0].dtype == torch.float32 else 2e-2
    assert max(error(ours.float(), theirs.float()) for ours, theirs in zip(actual, expected, strict=True)) < limit
    assert all(ours.isfinite().all() for ours in actual)


def test_gradients_with_and_without_misses(models):
    dense, patched, x = models
    patched(x[:1, :1, ::2] * 0)  # which leaves the arena too small
    with recomputed_tiles() as counts:
        for _ in range(4):
            assert_near(results(patched, x), dense_results(dense, x))
    assert len(counts) == 16 and any(counts[:4]) and not any(counts[-4:])
    assert all(0 < row.kept_bytes < row.dense_bytes for row in bitsparse.report(patched).values())


@pytest.mark.parametrize("bias", [False, True])
def test_a_squared_relu(models, bias):
    dense, patched, x = models
    for block in *dense, *patched:
        block[1], block[0].bias = Squared(), block[0].bias if bias else None
    for _ in range(3):
        assert_near(results(patched, x), dense_results(dense, x))


@pytest.mark.parametrize("context", ["autocast", "a dispatch mode"])
def test_an_unusual_backward(models, context):
    dense, patched, x = models
    around = {"autocast": lambda: torch.autocast(x.device.type, torch.float16), "a dispatch mode": Allocations}[context]
    for _ in range(3):
        assert_near(results(patched, x, around), dense_results(dense, x))


def test_the_arena_lives_as_long_as_what_autograd_saved(models):
    _, patched, x = models
    for _ in range(3):
        results(patched, x)
    y = patched(x[..., ::2])
    assert arena_bytes(patched) > 0
    y.sum().backward()
    assert arena_bytes(patched) == 0
    patched(x[..., ::2])
    assert arena_bytes(patched) == 0
