"""What only a GPU can show: real sizes, offsets past 32 bits, and that the host never waits."""

import pytest
import torch
from blocks import assert_equal_to_dense, dense, make_block, results
from checks import error
from triton import knobs

import bitsparse
from bitsparse import Arena, ffn
from bitsparse.kernels import choice

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["chosen", "unfused", "portable"])
def kernels(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "unfused":
        monkeypatch.setattr(choice, "_fusing_pays", lambda *sizes: False)
    if request.param == "portable":
        monkeypatch.setattr(choice, "is_hopper", lambda device: False)


@pytest.fixture
def large_card():
    if torch.cuda.get_device_properties().total_memory < 30 << 30:
        pytest.skip("needs 30 GiB")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shift", [0, 9])
def test_many_blocks_for_each_processor_repeat_exactly(kernels, shift):
    block, dy = make_block(16_500, 768, 3072, torch.bfloat16, "cuda")
    block[3].data += shift
    for nbytes in 0, 10 << 20, 110 << 20:
        got = results(ffn(*block, arena=Arena(nbytes)), block, dy)
        assert_equal_to_dense(got, block, dy)
    for _ in range(5):  # a race would show as a difference
        again = results(ffn(*block, arena=Arena(nbytes)), block, dy)
        assert all(torch.equal(a, b) for a, b in zip(got, again, strict=True))


@pytest.mark.xdist_group("large")
def test_a_block_past_2_to_the_31_values(kernels, large_card):
    block, dy = make_block((1 << 19) + 4096, 64, 4096, torch.bfloat16, "cuda")
    block[3].data += 1.5
    dy[:-8192] = 0  # the gradients then come from the rows on both sides of the boundary
    last = [block[0][-8192:].detach().requires_grad_(), *block[1:]]
    want = results(dense(*last), last, dy[-8192:])
    for nbytes in 0, 5 << 30:
        arena = Arena(nbytes)
        y, dx, *rest = results(ffn(*block, arena=arena), block, dy)
        assert all(error(a, b) < 0.005 for a, b in zip([y[-8192:], dx[-8192:], *rest], want, strict=True))
    assert arena.stats().missed_tiles == 0 and arena.stats().used_bytes > 1 << 31


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=str)
def test_a_tensor_past_2_to_the_31_values(large_card, dtype):
    pattern = torch.randint(0, 128, (((1 << 31) + 70_000) * dtype.itemsize,), dtype=torch.uint8, device="cuda")
    back = bitsparse.unpack(bitsparse.pack(pattern.view(dtype), sign_packing=True))
    assert torch.equal(back.view(torch.uint8), pattern)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_never_waits_for_the_device(compiled):
    block, dy = make_block(8192, 768, 3072, torch.bfloat16, "cuda")
    f = torch.compile(lambda *a, **k: ffn(*a, **k), fullgraph=True) if compiled else ffn
    arenas = Arena(), Arena(5 << 20), Arena(50 << 20)
    results(f(*block, arena=arenas[1]), block, dy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for arena in arenas * 4:
            arena.reset()
            results(f(*block, arena=arena), block, dy)
        y = f(*block, arena=arena)
        arena.reset()
        got = results(y, block, dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal_to_dense(got, block, dy)


def test_a_new_row_count_compiles_nothing(kernels, monkeypatch):
    def step(rows):
        block, dy = make_block(rows, 768, 3072, torch.bfloat16, "cuda")
        results(ffn(*block, arena=Arena(rows * 1000)), block, dy)

    step(64), step(16_384)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for rows in 1, 17, 128, 3000, 9001:
        step(rows)
    assert compiled == []
