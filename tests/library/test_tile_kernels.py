"""The kernels against `reference`, which reads what they write and writes what they read."""

import pytest
import torch
from checks import INTERPRETING, KERNEL_DEVICE, bits, error, needs_kernels, random_bits

from bitsparse import reference
from bitsparse.kernels import choice, portable
from bitsparse.kernels.portable import dropout, routed
from bitsparse.reference.hidden import Hidden, Up
from bitsparse.reference.routing import route
from bitsparse.storage.format import CURSOR, MISS, MISSED, Store, Tiles, new_index, new_store, tile_count

pytestmark = needs_kernels
GUARD = 8192


@pytest.fixture(params=["portable"] if INTERPRETING else ["portable", "hopper"])
def kernels(request):
    torch.manual_seed(0)
    if request.param == "portable":
        return portable
    if not choice.is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    from bitsparse.kernels.hopper import backend

    return backend


def shape_for(kernels, dtype):
    if kernels is not portable and dtype.itemsize > 2:
        pytest.skip("the Hopper kernels take no 32-bit type")
    return (70, 100) if kernels is portable else (133, 192)


def guarded_tiles(matrix, nbytes, sign_packing):
    buffer = torch.full((nbytes + 2 * GUARD,), 0xA5, dtype=torch.uint8, device=matrix.device)
    store = Store(buffer[GUARD : GUARD + nbytes], new_store(0, matrix.device).counters)
    return Tiles(*new_index(tile_count(*matrix.shape), matrix), store, sign_packing), buffer


def guards_stand(buffer):
    return bool((buffer[:GUARD] == 0xA5).all() and (buffer[-GUARD:] == 0xA5).all())


@pytest.mark.parametrize("sign_packing", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
def test_pack_and_unpack_share_the_reference_format(kernels, dtype, sign_packing):
    shape = shape_for(kernels, dtype)
    for density in 0, 0.001, 0.18, 0.97, 1:
        matrix = random_bits(shape, dtype, density, signed=not sign_packing).to(KERNEL_DEVICE)
        packed = {}
        for writer, reader in (kernels, reference), (reference, kernels):
            packed[writer], buffer = guarded_tiles(matrix, 1 << 17, sign_packing)
            writer.pack(matrix, packed[writer])
            taller = random_bits((shape[0] + 64, shape[1]), dtype, 1).to(KERNEL_DEVICE)
            below = bits(taller[shape[0] :]).clone()
            reader.unpack(taller[: shape[0]], packed[writer])
            assert torch.equal(bits(taller), torch.cat([bits(matrix), below])) and guards_stand(buffer)
        assert torch.equal(packed[kernels].mask, packed[reference].mask)
        assert torch.equal(packed[kernels].store.counters, packed[reference].store.counters)


def test_tiles_that_do_not_fit_are_marked_and_counted(kernels):
    matrix = random_bits(shape_for(kernels, torch.float16), torch.float16, 0.5).to(KERNEL_DEVICE)
    for nbytes in 0, 16, 4800, 6000:
        tiles, buffer = guarded_tiles(matrix, nbytes, False)
        kernels.pack(matrix, tiles)
        assert tiles.store.counters[MISSED] == (tiles.prefix == MISS).sum() > 0 and guards_stand(buffer)
        assert tiles.store.counters[CURSOR] * 16 >= 2 * bits(matrix).count_nonzero()


# The interpreter cannot compute in bf16.
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32] + [torch.bfloat16] * (not INTERPRETING), ids=str)
@pytest.mark.parametrize("squared", [False, True])
def test_the_block_steps_equal_the_reference(kernels, dtype, squared):
    rows, columns = shape_for(kernels, dtype)
    # Small whole numbers, so that every matmul is exact.
    up = Up(*(torch.randint(-2, 3, s).to(KERNEL_DEVICE, dtype) for s in ((rows, 40), (columns, 40), (columns,))))
    z, g = torch.nn.functional.linear(*up), torch.randn(rows, columns).to(KERNEL_DEVICE, dtype)
    for nbytes in 0, 2504 * dtype.itemsize, 1 << 17:
        outcomes = []
        for backend in kernels, reference:
            h, (tiles, buffer) = z.clone(), guarded_tiles(z, nbytes, sign_packing=squared)
            backend.activate_and_pack(h, tiles, squared)
            sums = torch.full((-(-rows // 64), columns), torch.nan, device=KERNEL_DEVICE)
            hidden = Hidden(torch.full_like(z, torch.nan), g.clone(), sums, squared)
            backend.unpack_and_differentiate(hidden, tiles)
            backend.recompute_and_differentiate(hidden, tiles, up)
            assert guards_stand(buffer)
            outcomes.append((h, tiles.mask, *hidden.tensors))
        (*ours, our_sums), (*theirs, their_sums) = outcomes
        assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))
        assert error(our_sums, their_sums) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_dropout_by_bits_equals_the_reference(dtype):
    matrix, keep = random_bits((61, 75), dtype, 1).to(KERNEL_DEVICE), torch.rand(61, 75, device=KERNEL_DEVICE) < 0.7
    for writer, reader in (dropout, reference), (reference, dropout):
        first, second, mask = matrix.clone(), matrix.clone(), torch.empty(572, dtype=torch.uint8, device=KERNEL_DEVICE)
        writer.drop(first, mask, keep)
        reader.drop(second, mask)
        assert torch.equal(bits(first), bits(matrix) * keep) and torch.equal(bits(second), bits(first))


@pytest.mark.parametrize("squared", [False, True])
def test_the_routed_steps_equal_the_reference(squared):
    torch.manual_seed(0)
    # Expert 0 ends with a block of rows, 1 has none, and the last choices name no expert.
    experts = torch.tensor([0] * 128 + [2] * 3 + [3] * 30 + [4] + [-1] * 6)[torch.randperm(168)].view(-1, 3)
    routing, live = route(experts.to(KERNEL_DEVICE), 5), 162
    x, w_up, g = (torch.randint(-2, 3, s).to(KERNEL_DEVICE, torch.float16) for s in ((168, 8), (5, 136, 8), (168, 136)))
    weights = torch.randint(1, 5, experts.shape).to(KERNEL_DEVICE) / 4
    tiles, _ = guarded_tiles(g, 0, False)
    tiles.prefix.fill_(MISS)[1::4] = 0
    tiles.store.counters[MISSED] = 7
    g[live:] = torch.nan
    outcomes = []
    for backend in routed, reference:
        hidden, grad = torch.ones_like(g), g.clone()
        backend.recompute_routed(hidden, tiles, x, w_up, routing.ends)
        d_weights = backend.differentiate_routed(hidden, grad, routing, weights, squared)
        sums = [backend.combine(g, routing, given) for given in (weights, None)]
        outcomes.append((hidden[:live], grad[:live], d_weights, *sums))
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(*outcomes, strict=True))
