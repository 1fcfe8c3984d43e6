"""The lean FP8 steps off Hopper. They are those of `reference`, but pack and unpack in kernels, which never wait."""

# ruff: noqa: F401  (these are the members of `interface.FP8Kernels`)

import torch
from torch import Tensor

from ...reference import fp8 as reference_fp8
from ...reference.fp8 import (
    Activation,
    HiddenGradient,
    add_product,
    add_targets,
    add_to_stream,
    largest_norm,
    left_factor,
    quantize,
    recompute_misses,
    through_norm,
)
from ...reference.tiles import with_misses_from
from ...storage.format import Tiles
from .tiles import pack, unpack


def activate(activation: Activation, tiles: Tiles | None, saturated: Tensor | None) -> Tensor:
    h = reference_fp8.activate(activation, None, saturated)
    if tiles is not None:
        pack(h, tiles)
    return h


def differentiate(
    dy: Tensor, w_down: Tensor, activation: Activation, h: Tensor, tiles: Tiles | None, dz: Tensor
) -> HiddenGradient:
    if tiles is not None:
        held = torch.empty_like(h)
        unpack(held, tiles)
        h = with_misses_from(h, held, tiles)
    return reference_fp8.differentiate(dy, w_down, activation, h, None, dz)
