"""Every kernel compiles for the GPUs that it is meant for, with none present."""

import re

import pytest
import torch
from offline_build import building_for

from bitsparse.fp8 import E4M3, E5M2, Scaled
from bitsparse.kernels import portable
from bitsparse.kernels.hopper import attention, fp8, fused, head, lean, rotary, tiles
from bitsparse.reference.attention import Attended
from bitsparse.reference.fp8 import Activation, Targets
from bitsparse.reference.head import Cap, Walk
from bitsparse.reference.hidden import Hidden, RowScaled, Up
from bitsparse.reference.lean import Layers, Mix
from bitsparse.reference.lookup import Gated, Order
from bitsparse.reference.rotary import Heads, LayerGradient, Rotated, Turning, parts_of
from bitsparse.storage.format import Tiles, new_index, new_store

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


Z, UP = empty(128, 3072), Up(empty(128, 768), empty(3072, 768), empty(3072))
TILES = Tiles(*new_index(96, Z), new_store(1024, Z.device), sign_packing=True)
HIDDEN = Hidden(Z, Z, torch.empty(2, 3072), squared=True)
QKV, HEADS = Up(UP.x, empty(2304, 768), empty(2304)), Heads(128, 6, 6, 16, 1e-7)
TURNS = torch.empty(36, 128, dtype=torch.float16)
ATTENDED = Attended(*empty(4, 2, 6, 128, 128), torch.empty(2, 6, 128))
ROTATED = Rotated(empty(128 * 2304), torch.empty(12, 128), QKV.bias, torch.empty(128), TURNS)
PARTS = parts_of(ROTATED, HEADS, LayerGradient.empty(ROTATED, HEADS))
CAP, TANH = Cap(15.0, 15.0), Cap(11.5, 15.0, 5.0, is_tanh=True)


def launch_tile_kernels(kernels, matrix):
    kernels.pack(matrix, TILES)
    kernels.unpack(matrix, TILES)
    kernels.activate_and_pack(Z, TILES, squared=True)
    kernels.unpack_and_differentiate(HIDDEN, TILES)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_portable_kernels(capability):
    e4m3, scale = torch.float8_e4m3fn, torch.ones(())
    wide, layers = empty(128, 8192), Layers((torch.empty(3072, 768),), (torch.empty(3072),), torch.empty(768))
    without_bias = layers._replace(biases=(None,))
    targets = torch.zeros(128, dtype=torch.int64)
    with building_for(capability) as built:
        launch_tile_kernels(portable, Z.to(e4m3))
        portable.recompute_and_differentiate(HIDDEN, TILES, UP)
        for x in UP.x, wide:
            portable.normalize_backward(x, torch.empty(x.size(1)), 1e-7, portable.normalize(x, None, 1e-7), x)
        scales = portable.row_scales(portable.sum_squares(wide, wide), 8192, 1e-7).scales
        portable.make_turns(Turning(torch.empty(64)), 16, torch.bfloat16)
        portable.rotated_qkv(QKV, scales, HEADS, TURNS)
        for part in PARTS[1:]:
            portable.rotate_backward(part, part.y)
        portable.through_norm(UP.x, empty(768, 768), UP.x, scales, UP.x)
        portable.mix_backward(Mix(UP.x, UP.x, scale, scale), portable.mix(Mix(UP.x, UP.x, scale, scale))[0], UP.x)
        gated = Gated(UP.weight, empty(128, 6))
        portable.add_to_rows(UP.weight, Order.of(targets), portable.add_gated_rows(UP.x, targets, gated), gated)
        portable.attend_backward(ATTENDED, 0.1, ATTENDED.out, (None,) * 3)
        portable.fold(layers, torch.bfloat16)
        for each in layers, without_bias:
            portable.unfold(each.weights[0], HIDDEN.grad_sums, each, each, fresh=False)
        portable.differentiate(portable.activate(UP, True, None), HIDDEN, UP.x, UP.weight.T)
        portable.differentiate_logits(Z, targets, portable.logits_and_totals(*UP, CAP)[1], TANH)
        portable.factorize(UP, targets, Walk(CAP, [], True, True))
        if capability >= 89:
            r, x, weight = (Scaled(matrix.to(e4m3), scale) for matrix in (Z, UP.x, UP.weight))
            portable.recompute_e4m3(r, TILES, x, weight, UP.bias, Z.dtype)
    assert len(built) == 34 + (capability >= 89)
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability] for kernel in built)
    for kernel in built:  # A sum that the compiler takes twice, in two layouts, can triple a kernel's time.
        assert kernel.asm["ttgir"].count('"tt.reduce"') <= kernel.asm["ttir"].count('"tt.reduce"'), kernel.name


def test_fp8_kernels():
    x, h, one, scales = UP.x.to(E4M3), Z.to(E4M3), torch.ones(()), torch.empty(128)
    up, down = Up(x, UP.weight.to(E4M3), UP.bias.half()), empty(768, 3072).to(E4M3)
    activation = Activation(up, scales, squared=True)
    with building_for(90) as built:
        tiles.pack(h, TILES)
        tiles.unpack(h, TILES)
        fp8.largest_norm(UP.x)
        fp8.quantize(UP.x, one, E5M2, ("plain", "shuffled"), scales)
        fp8.activate(activation, TILES, torch.zeros((), dtype=torch.int64))
        fp8.recompute_misses(activation, TILES)
        fp8.add_to_stream(h, down, scales, UP.bias, UP.x)
        fp8.differentiate(x.to(E5M2), up.weight, activation, h, TILES, h.view(E5M2))
        fp8.differentiate(x.to(E5M2), up.weight, activation._replace(squared=False), h, None, h.view(E5M2))
        fp8.through_norm(h.to(E5M2), down, scales, UP.x, scales, UP.x)
        fp8.left_factor(up._replace(bias=UP.bias), scales, torch.zeros(128, dtype=torch.int64), CAP)
        fp8.add_product(torch.empty(128, 768), h.to(E5M2), Scaled(down.to(E5M2), one))
        targets = Targets(scales.long(), scales, scales)
        fp8.add_targets(UP.x, UP.x, Scaled(up.weight, one), torch.empty(3072, 832), targets)
    assert len(built) == 16
    assert_matmuls_fit(built, 8)


def test_hopper_kernels():
    scales = torch.empty(128)
    scaled = HIDDEN._replace(scaled=RowScaled(scales, scales, UP.bias, torch.empty(48, 128)))
    with building_for(90) as built:
        launch_tile_kernels(tiles, Z)
        fused.up_and_pack(UP, TILES, squared=True, row_scales=scales)
        fused.down_and_unpack(scaled, TILES, UP.x, UP.weight.T.contiguous())
        fused.recompute_and_differentiate(scaled, TILES, UP)
        lean.activate(UP, True, scales)
        lean.differentiate(Z, scaled._replace(activation=None), UP.x, UP.weight.T.contiguous())
        lean.add_to_stream(*UP, Z)
        lean.through_norm(Z, UP.weight, UP.x, scales, UP.x)
        rotary.rotated_qkv(QKV, scales, HEADS, TURNS)
        rotary.rotated_qkv(QKV, scales, Heads(64, 24, 6, 16, 1e-7, False, 1.2), torch.empty(36, 64))
        for cap in CAP, TANH:
            head.factorize(UP, torch.zeros(128, dtype=torch.int64), Walk(cap, [], True, True))
        attention.attend_backward(ATTENDED, 0.1, ATTENDED.out, (*PARTS[:2], None))
    assert len(built) == 21
    assert all(kernel.metadata.shared <= SHARED_BYTES[90] for kernel in built)
    assert_matmuls_fit(built, 11)


def assert_matmuls_fit(built, count):
    matmuls = [kernel for kernel in built if kernel.name == "matmul_kernel"]
    assert len(matmuls) == count
    for kernel in matmuls:
        assert kernel.metadata.shared <= SHARED_BYTES[90]
        # The matmul must leave its halves where the epilogue looks for them: after three slots of 32 KiB.
        ptx = kernel.asm["ptx"]
        registers = set(re.findall(r"stmatrix\S* \[(%r\d+)\]", ptx))
        offsets = {int(n) for r in registers for n in re.findall(rf"add.s32\s+{r}, %r\d+, (\d+);", ptx)}
        assert min(offsets) == 3 << 15
