"""The FP8 kernels against their reference. Inputs are small whole numbers, so that every matmul is exact."""

import pytest
import torch
from checks import bits, error

from bitsparse.blocks.fp8 import steps
from bitsparse.fp8 import E4M3, E5M2, Scaled
from bitsparse.kernels.hopper import fp8 as kernels
from bitsparse.reference import fp8 as reference
from bitsparse.reference.fp8 import Activation, shuffled
from bitsparse.reference.head import Cap
from bitsparse.reference.hidden import Up
from bitsparse.storage.format import Tiles, new_index, new_store, tile_count

pytestmark = pytest.mark.gpu
TOKENS, WIDTH, HIDDEN = 203, 192, 320


@pytest.fixture(autouse=True)
def on_hopper():
    if not steps.has_kernels(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


def whole(*shape, dtype=E4M3):
    return torch.randint(-2, 3, shape).float().to(dtype)


def both(name, *arguments):
    return zip(getattr(kernels, name)(*arguments), getattr(reference, name)(*arguments), strict=True)


def assert_transposed(transposed, plain):
    assert torch.equal(bits(transposed)[:, shuffled(len(plain), plain.device)], bits(plain).T)


def test_the_largest_norm():
    x = torch.randn(TOKENS, HIDDEN).bfloat16()
    for matrix in x, x.T, x * 0:
        torch.testing.assert_close(kernels.largest_norm(matrix), reference.largest_norm(matrix))
    x[-1, -1] = -torch.nan
    assert kernels.largest_norm(x).isnan()


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_rounding(dtype):
    x, factors = torch.randn(TOKENS, WIDTH).bfloat16() * 50, 2.0 ** torch.randint(-14, 12, (TOKENS,))
    for layouts in ("plain",), ("shuffled",), ("plain", "shuffled"), ("plain", "transposed"):
        for own_factors in factors, None:
            for ours, theirs in both("quantize", x, torch.tensor(0.5), dtype, layouts, own_factors):
                assert torch.equal(ours.data.float(), theirs.data.float())


@pytest.mark.parametrize("sign_packing", [False, True])
@pytest.mark.parametrize("squared", [True, False])
def test_the_hidden_steps(squared, sign_packing):
    up = Up(whole(TOKENS, WIDTH), whole(HIDDEN, WIDTH), whole(HIDDEN, dtype=torch.float16))
    activation = Activation(up, 2.0 ** torch.randint(-9, 0 if squared else 4, (TOKENS,)), squared)
    dy, w_down = (whole(TOKENS, WIDTH).float() * 1024).to(E5M2), (whole(HIDDEN, WIDTH).float() * 16).to(E4M3)
    for nbytes in 1 << 17, 9000:
        found = []
        for backend in kernels, reference:
            tiles = Tiles(
                *new_index(tile_count(TOKENS, HIDDEN), dy), new_store(nbytes // 16 * 16, dy.device), sign_packing
            )
            saturated = torch.zeros((), dtype=torch.int64)
            h, scratch = backend.activate(activation, tiles, saturated), backend.recompute_misses(activation, tiles)
            grads = backend.differentiate(dy, w_down, activation, scratch, tiles, scratch.view(E5M2))
            assert_transposed(grads.dz_shuffled, grads.dz)
            assert not grads.dz_shuffled.float()[:, shuffled(256, dy.device)[TOKENS:]].any()
            exact = bits(h), tiles.mask, saturated, bits(grads.activation_shuffled)
            found.append((exact, grads.dz.float(), grads.sums.sum(0), grads.products.sum(0)))
        (ours, *our_grads), (theirs, *their_grads) = found
        assert all(map(torch.equal, ours, theirs)) and ours[2] > 0
        # The kernel's dz is a few thousandths off before it is rounded, so some of it rounds the other way.
        assert all(map(float.__lt__, map(error, our_grads, their_grads), (0.03, 0.005, 0.01)))


def test_the_stream():
    h, weight, scales = whole(TOKENS, HIDDEN), whole(WIDTH, HIDDEN), torch.rand(TOKENS) / 8
    (x, stream), bias = torch.randn(2, TOKENS, WIDTH).bfloat16(), torch.randn(WIDTH).bfloat16()
    steps = {"add_to_stream": (h, weight, scales, bias, x)}
    steps["through_norm"] = h.float().to(E5M2), weight, scales, x, torch.randn(TOKENS + 1), stream
    for name, arguments in steps.items():
        rows, sums = both(name, *arguments)
        assert error(*rows) < 5e-3 and error(*(parts.sum(0) for parts in sums)) < 5e-3


def test_the_head():
    up, targets = Up(whole(TOKENS, WIDTH), whole(HIDDEN, WIDTH), whole(HIDDEN, dtype=torch.bfloat16)), torch.arange(203)
    hits, totals, left, left_shuffled = both(
        "left_factor", up, 2.0 ** torch.randint(-5, 0, (TOKENS,)), targets, Cap(15, 15)
    )
    assert torch.equal(*hits) and error(*totals) < 1e-5
    assert (bits(left[0]) != bits(left[1])).float().mean() < 1e-3
    assert_transposed(left_shuffled[0], left[0])
    a, b = whole(HIDDEN, 256, dtype=E5M2), Scaled(whole(WIDTH, 256, dtype=E5M2), torch.tensor(0.25))
    sums = torch.ones(2, HIDDEN, WIDTH)
    kernels.add_product(sums[0], a, b)
    reference.add_product(sums[1], a, b)
    assert torch.equal(*sums)


@pytest.mark.parametrize("tokens", [640, 8192])
def test_a_long_sum_of_one_sign_loses_no_small_terms(tokens):
    """The head's gradient is such a sum, less the targets' terms, which nearly cancel it."""
    a = torch.randn(HIDDEN, tokens).mul(1.5).exp().to(E5M2)
    b = Scaled(torch.rand(WIDTH, tokens).to(E5M2), torch.tensor(1.0))
    total, exact = torch.zeros(HIDDEN, WIDTH), a.double() @ b.data.double().T
    kernels.add_product(total, a, b)
    assert error(total, exact) < 0.015
