"""A remembered block that is too small to fuse goes around the op, and must give what the op gives."""

import contextlib

import pytest
import torch
from patch_support import WIDTH, Allocations, arena_bytes, error, pair, recomputed_tiles, stack

import bitsparse

pytestmark = pytest.mark.filterwarnings("ignore:The BitSparse patch")


def models(device):
    dense, patched = pair(stack(2).to(device, torch.bfloat16 if device == "cuda" else torch.float32))
    return dense, patched, torch.randn(2, 45, 2 * WIDTH, device=device).type_as(dense[0][0].weight)


def results(model, x, around_backward=contextlib.nullcontext):
    """With an input and a gradient that are not contiguous, an output that is overwritten, and two backward passes."""
    leaves = [x.clone().requires_grad_(), *model.parameters()]
    y = model(leaves[0][..., 1::2]).mul_(2)
    with around_backward():
        grads = [torch.autograd.grad(y, leaves, x[..., ::2], retain_graph=True) for _ in range(2)]
    return [y.detach(), *grads[0], *grads[1]]


def assert_near(actual, expected):
    limit = 1e-5 if expected[0].dtype == torch.float32 else 2e-2
    assert all(error(ours.float(), theirs.float()) < limit for ours, theirs in zip(actual, expected, strict=True))


def test_gradients_with_and_without_misses(device):
    dense, patched, x = models(device)
    patched(x[:1, :1, ::2] * 0)  # which leaves the blocks remembered, and the arena too small
    with recomputed_tiles() as counts:
        for _ in range(4):
            assert_near(results(patched, x), results(dense, x))
    assert len(counts) == 16 and any(counts[:4]) and not any(counts[-4:])
    assert all(0 < row.kept_bytes < row.dense_bytes for row in bitsparse.report(patched).values())
    assert "SmallBlock" in repr(patched(x[..., ::2]).grad_fn.next_functions)


@pytest.mark.parametrize("context", ["autocast", "a dispatch mode"])
def test_an_unusual_backward(device, context):
    dense, patched, x = models(device)
    around = {"autocast": lambda: torch.autocast(device, torch.float16), "a dispatch mode": Allocations}[context]
    for _ in range(3):
        assert_near(results(patched, x, around), results(dense, x))


def test_the_arena_lives_as_long_as_what_autograd_saved(device):
    _, patched, x = models(device)
    for _ in range(3):
        results(patched, x)
    y = patched(x[..., ::2])
    assert arena_bytes(patched) > 0
    y.sum().backward()
    assert arena_bytes(patched) == 0
    patched(x[..., ::2])
    assert arena_bytes(patched) == 0
