import random

import pytest
import torch
from checks import bits, random_bits

import bitsparse
from bitsparse.storage.format import BITS_DTYPE


@pytest.mark.parametrize("sign_packing", [False, True])
@pytest.mark.parametrize("dtype", BITS_DTYPE, ids=str)
def test_any_shape_strides_and_density_come_back_to_the_bit(device, dtype, sign_packing):
    rng = random.Random(0)
    shapes = [(), (0,), (3, 0, 2), (1,), (4096,), (4097,)]
    shapes += [tuple(rng.randint(1, 30) for _ in range(rng.randint(1, 3))) for _ in range(20)] + [(130, 200)] * 6
    for shape in shapes:
        x = random_bits(shape, dtype, rng.choice([0, 0.002, rng.random(), 1]), signed=not sign_packing).to(device)
        if x.ndim:
            x = rng.choice([x, x.transpose(0, -1), x[..., ::2], x[1:], x[:1].expand(5, *shape[1:]) if len(x) else x])
        back = bitsparse.unpack(bitsparse.pack(x, sign_packing))
        assert (back.shape, back.dtype, back.device) == (x.shape, x.dtype, x.device)
        assert torch.equal(bits(back), bits(x))


@pytest.mark.parametrize("dtype", [dtype for dtype in BITS_DTYPE if dtype.itemsize < 4], ids=str)
def test_every_bit_pattern(device, dtype):
    limits = torch.iinfo(BITS_DTYPE[dtype])
    for first, sign_packing in (limits.min, False), (0, True):
        patterns = torch.arange(first, limits.max + 1, device=device).to(BITS_DTYPE[dtype]).repeat(40)
        assert torch.equal(bits(bitsparse.unpack(bitsparse.pack(patterns.view(dtype), sign_packing))), patterns)


@pytest.mark.parametrize(
    ("count", "sign_packing", "nbytes"), [(410, False, 1336), (410, True, 1285), (2048, False, 4612)]
)
def test_a_tile_has_the_papers_size(device, count, sign_packing, nbytes):
    tile = (torch.randperm(4096) < count).view(64, 64).to(device, torch.bfloat16)
    assert nbytes <= bitsparse.pack(tile, sign_packing).nbytes < nbytes + 16


@pytest.mark.parametrize("value", [-1.0, -0.0])
@pytest.mark.parametrize("dtype", BITS_DTYPE, ids=str)
def test_sign_packing_refuses_a_sign_bit(device, dtype, value):
    x = torch.ones(9000)
    x[7001] = value
    with pytest.raises(ValueError, match="sign bit"):
        bitsparse.pack(x.to(dtype).to(device), sign_packing=True)


def test_packed_values_hold_no_spare_memory():
    packed = bitsparse.pack(torch.randn(300, 300).relu())
    assert packed.values.untyped_storage().nbytes() == packed.values.nbytes < 0.55 * 300 * 300 * 4


def test_other_types_are_refused():
    with pytest.raises(TypeError, match="torch.int32"):
        bitsparse.pack(torch.ones(4, dtype=torch.int32))
