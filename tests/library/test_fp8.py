import pytest
import torch
from blocks import dense, make_block, results
from checks import error, saved_by

from bitsparse import Arena, ffn
from bitsparse.fp8 import dense_fp8_ffn

pytestmark = pytest.mark.usefixtures("needs_fp8")


@pytest.mark.parametrize(("activation", "biases"), [("relu2", True), ("relu", False)])
def test_the_cache_does_not_change_the_gradients(device, activation, biases):
    block, dy = make_block(208, 144, 336, torch.bfloat16, device, biases)
    want = results(dense_fp8_ffn(*block, activation), block, dy)
    truths = results(dense(*block, activation), block, dy)
    assert all(error(a, truth) < 0.25 for a, truth in zip(want, truths, strict=True))
    for nbytes, sign_packing in (None, False), (1 << 20, False), (1 << 20, True), (10_000, True), (0, False):
        arena = None if nbytes is None else Arena(nbytes, device)
        got = results(ffn(*block, activation, arena, sign_packing, fp8=True), block, dy)
        # On a GPU a missed tile is summed in another order, and a few of its values then round the other way.
        recomputed = device == "cuda" and arena is not None and arena.stats().missed_tiles
        for ours, theirs, truth in zip(got, want, truths, strict=True):
            assert error(ours, theirs) <= (0.2 * error(theirs, truth) if recomputed else 0)


def test_values_take_eight_bits_or_seven(device):
    block, _ = make_block(256, 32, 512, torch.bfloat16, device, biases=False)
    for sign_packing, width in (False, 8), (True, 7):
        arena = Arena(1 << 20, device)
        ffn(*block, arena=arena, sign_packing=sign_packing, fp8=True)
        assert arena.stats().used_bytes == pytest.approx(256 * 512 / 2 * width / 8, rel=0.03)


def test_compiled_it_keeps_no_hidden_tensor(device):
    block, dy = make_block(1024, 16, 320, torch.bfloat16, device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    ours, theirs = (
        torch.compile(f, fullgraph=True, backend=backend)
        for f in (lambda *block, arena: ffn(*block, arena=arena, fp8=True), lambda *block: dense_fp8_ffn(*block))
    )
    arena = Arena(1 << 20, device)
    assert max(t.numel() for t in saved_by(lambda: ours(*block, arena=arena))) < 1024 * 320 / 8
    got, want = results(ours(*block, arena=arena), block, dy), results(theirs(*block), block, dy)
    assert all(error(a, b) < 0.01 for a, b in zip(got, want, strict=True))


def test_sizes_and_types_that_fp8_cannot_take_are_refused(device):
    with pytest.raises(ValueError, match="multiples of 16"):
        ffn(*make_block(17, 16, 64, torch.bfloat16, device)[0], fp8=True)
    with pytest.raises(TypeError, match="bfloat16 or float16"):
        ffn(*make_block(16, 16, 64, torch.float32, device)[0], fp8=True)
