"""Every kernel compiles for the GPUs that it is meant for, with none present."""

import re

import pytest
import torch
from offline_build import building_for

from bitsparse.format import Tiles, new_index, new_store
from bitsparse.hidden import Hidden, Up
from bitsparse.kernels import fp8, portable
from bitsparse.kernels.hopper import fused
from bitsparse.kernels.hopper import tiles as hopper_tiles
from speedrun.lean import kernels as lean
from speedrun.lean.kernels import folded_head, hopper_head

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


Z, UP = empty(128, 3072), Up(empty(128, 768), empty(3072, 768), empty(3072))
TILES = Tiles(*new_index(96, Z), new_store(1024, Z.device), sign_packing=True)
HIDDEN = Hidden(Z, Z, torch.empty(2, 3072), squared=True)


def launch_tile_kernels(kernels, matrix):
    kernels.pack(matrix, TILES)
    kernels.unpack(matrix, TILES)
    kernels.activate_and_pack(Z, TILES, squared=True)
    kernels.unpack_and_differentiate(HIDDEN, TILES)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_portable_kernels(capability):
    e4m3, scale = torch.float8_e4m3fn, torch.ones(())
    gains, qkv, angular_freq = torch.empty(768), empty(1, 16, 3, 6, 128), torch.empty(64)
    targets = torch.zeros(128, dtype=torch.int64)
    with building_for(capability) as built:
        launch_tile_kernels(portable, Z.to(e4m3))
        portable.recompute_and_differentiate(HIDDEN, TILES, UP)
        lean.add_and_normalize(UP.x, (UP.x, gains), gains)
        lean.normalize_backward(UP.x, gains, UP.x, UP.x)
        lean.rotate(qkv, angular_freq)
        lean.rotate_backward(qkv, angular_freq, *qkv.unbind(2))
        lean.differentiate_logits(Z, targets, lean.logits_and_totals(*UP, 15.0)[1], 15.0)
        if capability >= 89:
            fp8.recompute(Z.to(e4m3), TILES, UP.x.to(e4m3), UP.weight.to(e4m3), UP.bias, (scale, scale), Z.dtype)
    assert len(built) == 11 + (capability >= 89)
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability] for kernel in built)


def test_hopper_kernels():
    with building_for(90) as built:
        launch_tile_kernels(hopper_tiles, Z)
        fused.up_and_pack(UP, TILES, squared=True)
        fused.down_and_unpack(HIDDEN, TILES, UP.x, UP.weight.T.contiguous())
        fused.recompute_and_differentiate(HIDDEN, TILES, UP)
        hopper_head.logits_and_totals(*UP, 15.0)
        folded_head.factorize(*UP, torch.zeros(128, dtype=torch.int64), 15.0)
    assert len(built) == 10
    for kernel in built[4:9]:
        assert kernel.metadata.shared <= SHARED_BYTES[90]
        # The matmul must leave its halves where the epilogue looks for them: after three slots of 32 KiB.
        ptx = kernel.asm["ptx"]
        registers = set(re.findall(r"stmatrix\S* \[(%r\d+)\]", ptx))
        offsets = {int(n) for r in registers for n in re.findall(rf"add.s32\s+{r}, %r\d+, (\d+);", ptx)}
        assert min(offsets) == 3 << 15
