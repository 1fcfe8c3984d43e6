"""`pack_saved` and `estimate`. Needs only torch."""

import contextlib
import copy

import pytest
import torch
from patch_support import HIDDEN, WIDTH, Allocations, gradients, mlp, pair, rows, saved_bytes, stack
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitsparse


def with_and_without(function, x):
    """Bytes alive after forward, without and with packing. The gradients must have the same bits."""
    sizes, grads = [], []
    for context in contextlib.nullcontext, bitsparse.pack_saved:
        leaf = x.detach().requires_grad_()
        with Allocations() as allocations, context():
            loss = function(leaf)
        sizes.append(allocations.nbytes)
        grads += torch.autograd.grad(loss, leaf, retain_graph=True)
        grads += torch.autograd.grad(loss, leaf)
    assert grads[0].count_nonzero()
    for grad in grads[1:]:
        torch.testing.assert_close(grad, grads[0], rtol=0, atol=0, equal_nan=True)
    return sizes


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_tensor_saved_three_times_is_packed_once(dtype):
    def function(x):
        r = (x - 1).relu()
        return r.square().sum() + r.view(-1).sin().sum() + r.mT.cos().sum()

    x = noise(3, 50, 70, dtype=dtype)
    x[0, 0, :2] = torch.tensor([torch.nan, torch.inf])
    before, after = with_and_without(function, x)
    assert before - after == x.nbytes - bitsparse.pack((x - 1).relu()).nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_negative_zeros_take_one_bit_and_come_back(dtype):
    up = noise(101, 131, dtype=dtype)
    gate = (up.flip(0) - 1).relu()
    product = (gate * up).requires_grad_().clone()
    with Allocations() as allocations, bitsparse.pack_saved():
        node = product.sin().grad_fn
    assert allocations.nbytes == bitsparse.pack(gate).nbytes + (gate.numel() + 7) // 8
    assert torch.equal(node._saved_self.view(torch.uint8), product.view(torch.uint8))


def test_channels_last_convolution():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(inplace=True), nn.Conv2d(16, 2, 3))
    x = noise(2, 3, 24, 24).contiguous(memory_format=torch.channels_last)
    before, after = with_and_without(lambda x: net(x).sum(), x)
    assert after < 0.7 * before


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tanh().sum(),
        lambda x: (x + 2).relu().sum(),  # 2% zeros do not pay for the mask
        lambda x: (x[:2, :2] - 1).relu().sum() + x.sum(),  # smaller than a mask
        lambda x: x.clamp(min=1).sub(1)[:8].sin().sum(),  # a slice
        lambda x: x.double().relu().sum(),
    ],
)
def test_left_dense_where_that_is_smaller(function):
    before, after = with_and_without(function, noise(128, 128))
    assert after == before


def test_tensors_that_their_owners_keep_are_left_alone():
    weight, mask = nn.Parameter(noise(128, 128).relu()), torch.ones(128, 128).tril()
    before, after = with_and_without(lambda x: (x @ weight.T * mask).sum(), noise(128, 128).relu())
    assert after == before


def test_a_tensor_changed_between_two_saves_is_packed_again():
    x = noise(128, 128).requires_grad_()
    with bitsparse.pack_saved():
        h = x.clamp(min=0)
        loss = h.sin().sum()
        loss = loss + h.mul_(2).sin().sum()
    loss.backward()
    torch.testing.assert_close(x.grad, (x.cos() + 2 * (2 * x).cos()) * (x > 0))


def test_overwriting_a_dense_saved_tensor_still_raises():
    with bitsparse.pack_saved():
        y = noise(64, 64).requires_grad_().exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


def test_double_backward():
    x = noise(128, 128).requires_grad_()
    with bitsparse.pack_saved():
        loss = x.relu().pow(3).sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(grad.sum(), x)[0], 6 * x.relu())


def test_outer_hooks_get_the_packed_parts():
    x = noise(128, 128).requires_grad_()

    def forward(_):
        with bitsparse.pack_saved(), bitsparse.pack_saved():
            return x.relu().sum()

    nbytes, loss = saved_bytes(nn.Module(), forward)
    assert nbytes == bitsparse.pack(x.relu()).nbytes
    assert torch.equal(torch.autograd.grad(loss, x)[0], (x > 0).float())


def test_inside_a_checkpoint_nothing_is_kept():
    def inner(x):
        with bitsparse.pack_saved():
            return x.relu().square().sum()

    assert with_and_without(lambda x: checkpoint(inner, x, use_reentrant=False), noise(128, 128)) == [4, 4]


def test_estimate_against_a_count_by_hand(capsys):
    dense, patched = pair(stack(2))
    x = rows(4096)
    result = bitsparse.estimate(dense, x)
    printed = capsys.readouterr().out
    assert bitsparse.estimate(patched, x) == result

    hidden_bytes = 4096 * HIDDEN * 4
    for name, hidden in ("0", dense[0][:2](x)), ("1", dense[1][:2](dense[0](x))):
        row = result[name]
        assert (row.path, row.dense_bytes) == ("fused", hidden_bytes)
        assert row.nonzero_share == pytest.approx(float((hidden > 0).float().mean()))
        assert row.share_of_kept == pytest.approx(HIDDEN / (2 * HIDDEN + 2 * WIDTH))
        line = next(line for line in printed.splitlines() if line.startswith(name))
        share, packed = f"{row.nonzero_share:.1%}", f"{row.packed_bytes / 2**20:.2f}"
        assert line.split()[:6] == [name, "fused", share, "3.00", packed, "42.9%"]

    patched(x).sum().backward()
    nbytes, _ = saved_bytes(patched, lambda model: model(x))
    assert nbytes - 2 * x.nbytes == pytest.approx(sum(row.packed_bytes for row in result.values()), rel=1e-3)


def test_estimate_changes_nothing_and_names_idle_blocks(capsys):
    model = nn.Sequential(mlp().requires_grad_(False), nn.BatchNorm1d(WIDTH), mlp(nn.Dropout()))
    state, attributes = copy.deepcopy(model.state_dict()), copy.deepcopy([set(vars(m)) for m in model.modules()])
    assert [row.path for row in bitsparse.estimate(model, rows()).values()] == ["unused", "hooks"]
    assert "frozen, checkpointed or not called" in capsys.readouterr().out
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.gpu
def test_hook_path_on_a_gpu():
    dense, patched = (model.cuda().bfloat16() for model in pair(mlp(nn.Dropout())))
    x = rows(1000).cuda().bfloat16()
    results = []
    for model in dense, patched:
        torch.manual_seed(0)
        nbytes, loss = saved_bytes(model, lambda m: m(x).float().square().sum())
        results.append((nbytes, gradients(model, loss)))
    assert results[1][0] < results[0][0]
    torch.testing.assert_close(results[1][1], results[0][1], rtol=0, atol=0)
