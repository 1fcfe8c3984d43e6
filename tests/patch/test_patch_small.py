"""A remembered block that is too small to fuse goes around the op, and must give what the op gives."""

import contextlib

import pytest
import torch
from patch_support import WIDTH, Allocations, Squared, arena_bytes, error, pair, recomputed_tiles, stack

import bitsparse
from bitsparse.patching import small
from bitsparse.reference import tiles as reference
from bitsparse.storage.format import Store, Tiles, tile_count

pytestmark = pytest.mark.filterwarnings("ignore:The BitSparse patch")


class Played:
    """Stands for a Hopper kernel on a CPU: it checks the launch, and has the reference do the work."""

    def __init__(self, work):
        self.work, self.launches = work, 0

    def __getitem__(self, grid):
        def launch(operand, cache, rows, columns, *constants, num_warps):
            assert 0 <= grid[0] * num_warps - tile_count(rows, columns) < num_warps
            assert cache.mask.shape == (tile_count(rows, columns), 128) and cache.nbytes == cache.store.nbytes
            tiles = Tiles(cache.mask, cache.prefix, Store(cache.store, cache.counters), cache.SIGN_PACKING.value)
            self.work(operand, tiles, *constants)
            self.launches += 1

        return launch


@pytest.fixture(params=["reference", "played", pytest.param("cuda", marks=pytest.mark.gpu)])
def models(request, monkeypatch):
    """The dense model, the patched one and an input. On a Hopper, bf16 takes kernels with launchers of their own."""
    device = "cuda" if request.param == "cuda" else "cpu"
    dense, patched = pair(stack(2).to(device, torch.float32 if request.param == "reference" else torch.bfloat16))
    x = torch.randn(2, 45, 2 * WIDTH, device=device).type_as(dense[0][0].weight)
    if request.param != "played":
        yield dense, patched, x
        return
    from bitsparse.kernels.hopper import tiles as hopper

    def pack(z, tiles, activate, squared):
        assert activate
        reference.activate_and_pack(z, tiles, squared)

    def unpack(hidden, tiles):
        reference.unpack_and_differentiate(hidden._replace(squared=hidden.squared.value), tiles)

    monkeypatch.setattr(small, "tile_backend", lambda like: hopper)
    monkeypatch.setattr(hopper, "pack_kernel", Played(pack))
    monkeypatch.setattr(hopper, "unpack_kernel", Played(unpack))
    monkeypatch.setattr(hopper, "recompute_and_differentiate", reference.recompute_and_differentiate)
    for name in "packer", "unpacker":  # so that their caches never hold a played kernel
        monkeypatch.setattr(hopper, name, getattr(hopper, name).__wrapped__)
    yield dense, patched, x
    assert hopper.pack_kernel.launches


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
    patched(x[:1, :1, ::2] * 0)  # which leaves the blocks remembered, and the arena too small
    with recomputed_tiles() as counts:
        for _ in range(4):
            assert_near(results(patched, x), dense_results(dense, x))
    assert len(counts) == 16 and any(counts[:4]) and not any(counts[-4:])
    assert all(0 < row.kept_bytes < row.dense_bytes for row in bitsparse.report(patched).values())
    assert "SmallBlock" in repr(patched(x[..., ::2]).grad_fn.next_functions)


@pytest.mark.parametrize("bias", [False, True])
def test_a_squared_relu(models, bias):
    dense, patched, x = models
    for block in *dense, *patched:
        block[1], block[0].bias = Squared(), block[0].bias if bias else None
    for _ in range(3):
        assert_near(results(patched, x), dense_results(dense, x))
    assert "SmallBlock" in repr(patched(x[..., ::2]).grad_fn.next_functions)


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
