"""Every kernel compiles for the GPUs that it is meant for, with none present."""

import re

import pytest
import torch
from offline_build import building_for

from bitsparse.fp8 import E4M3, E5M2, Scaled
from bitsparse.kernels import portable as lean
from bitsparse.kernels.hopper import fp8 as lean_fp8
from bitsparse.kernels.hopper import fused
from bitsparse.kernels.hopper import head as hopper_head
from bitsparse.kernels.hopper import lean as hopper
from bitsparse.kernels.hopper import tiles as hopper_tiles
from bitsparse.kernels.portable import fp8
from bitsparse.kernels.portable import tiles as portable
from bitsparse.reference.fp8 import Activation, Targets
from bitsparse.reference.hidden import Hidden, RowScaled, Up
from bitsparse.reference.lean import Heads, Layers
from bitsparse.storage.format import Tiles, new_index, new_store

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


Z, UP = empty(128, 3072), Up(empty(128, 768), empty(3072, 768), empty(3072))
TILES = Tiles(*new_index(96, Z), new_store(1024, Z.device), sign_packing=True)
HIDDEN = Hidden(Z, Z, torch.empty(2, 3072), squared=True)
QKV, HEADS = Up(UP.x, empty(2304, 768), empty(2304)), Heads(torch.empty(64), 16, 1e-7)


def launch_tile_kernels(kernels, matrix):
    kernels.pack(matrix, TILES)
    kernels.unpack(matrix, TILES)
    kernels.activate_and_pack(Z, TILES, squared=True)
    kernels.unpack_and_differentiate(HIDDEN, TILES)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_portable_kernels(capability):
    e4m3, scale = torch.float8_e4m3fn, torch.ones(())
    wide, layers = empty(128, 8192), Layers((torch.empty(3072, 768),), (torch.empty(3072),), torch.empty(768))
    targets = torch.zeros(128, dtype=torch.int64)
    with building_for(capability) as built:
        launch_tile_kernels(portable, Z.to(e4m3))
        portable.recompute_and_differentiate(HIDDEN, TILES, UP)
        for x in UP.x, wide:
            lean.normalize_backward(x, torch.empty(x.size(1)), 1e-7, lean.normalize(x, None, 1e-7), x)
        scales = lean.row_scales(lean.sum_squares(wide, wide), 8192, 1e-7).scales
        qkv, head_scales = lean.rotated_qkv(QKV, scales, HEADS)
        lean.rotate_backward(qkv, head_scales, QKV.bias, scales, HEADS, tuple(qkv))
        lean.fold(layers, torch.bfloat16)
        lean.unfold(layers.weights[0], HIDDEN.grad_sums, layers, layers, fresh=False)
        lean.differentiate(lean.activate(UP, True, None), HIDDEN, UP.x, UP.weight.T)
        lean.differentiate_logits(Z, targets, lean.logits_and_totals(*UP, 15.0)[1], 15.0)
        if capability >= 89:
            fp8.recompute(Z.to(e4m3), TILES, UP.x.to(e4m3), UP.weight.to(e4m3), UP.bias, (scale, scale), Z.dtype)
    assert len(built) == 19 + (capability >= 89)
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability] for kernel in built)


def test_fp8_kernels():
    x, h, one, scales = UP.x.to(E4M3), Z.to(E4M3), torch.ones(()), torch.empty(128)
    up, down = Up(x, UP.weight.to(E4M3), UP.bias.half()), empty(768, 3072).to(E4M3)
    activation = Activation(up, scales, squared=True)
    with building_for(90) as built:
        hopper_tiles.pack(h, TILES)
        hopper_tiles.unpack(h, TILES)
        lean_fp8.quantize(UP.x, one, E5M2, ("plain", "shuffled"), scales)
        lean_fp8.activate(activation, TILES, torch.zeros((), dtype=torch.int64))
        lean_fp8.recompute_misses(activation, TILES)
        lean_fp8.add_to_stream(h, down, scales, UP.bias, UP.x)
        lean_fp8.differentiate(x.to(E5M2), up.weight, activation, h, TILES, h.view(E5M2))
        lean_fp8.differentiate(x.to(E5M2), up.weight, activation._replace(squared=False), h, None, h.view(E5M2))
        lean_fp8.through_norm(h.to(E5M2), down, scales, UP.x, scales, UP.x)
        lean_fp8.left_factor(up._replace(bias=UP.bias), scales, torch.zeros(128, dtype=torch.int64), 15.0)
        lean_fp8.add_product(torch.empty(128, 768), h.to(E5M2), Scaled(down.to(E5M2), one))
        targets = Targets(scales.long(), scales, scales)
        lean_fp8.add_targets(UP.x, UP.x, Scaled(up.weight, one), torch.empty(3072, 832), targets)
    assert len(built) == 13
    assert_matmuls_fit(built, 8)


def test_hopper_kernels():
    scales = torch.empty(128)
    scaled = HIDDEN._replace(scaled=RowScaled(scales, scales, UP.bias, torch.empty(48, 128)))
    with building_for(90) as built:
        launch_tile_kernels(hopper_tiles, Z)
        fused.up_and_pack(UP, TILES, squared=True, row_scales=scales)
        fused.down_and_unpack(scaled, TILES, UP.x, UP.weight.T.contiguous())
        fused.recompute_and_differentiate(scaled, TILES, UP)
        hopper.activate(UP, True, scales)
        hopper.differentiate(Z, scaled._replace(activation=None), UP.x, UP.weight.T.contiguous())
        hopper.add_to_stream(*UP, Z)
        hopper.through_norm(Z, UP.weight, UP.x, scales, UP.x)
        hopper.rotated_qkv(QKV, scales, HEADS, empty(3, 128, 768), torch.empty(12, 128))
        hopper_head.factorize(*UP, torch.zeros(128, dtype=torch.int64), 15.0)
    assert len(built) == 16
    assert_matmuls_fit(built, 9)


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
