"""The back end of a Hopper GPU. A step takes the portable kernel where its shapes do not suit the Hopper one."""

# ruff: noqa: F401, F811  (these are the members of `interface.Kernels`)

import torch
from torch import Tensor

from ...reference.attention import Attended, Parts
from ...reference.head import Cap, Factors, Walk
from ...reference.hidden import Hidden, Up
from ...reference.rotary import Heads
from ...storage.format import Tiles
from .. import portable
from ..choice import fuses, suits_hopper_attention, suits_hopper_tiles
from ..interface import FusedKernels
from ..portable import (
    add_gated_rows,
    add_to_rows,
    along,
    attend,
    combine,
    differentiate_logits,
    differentiate_routed,
    drop,
    fold,
    make_turns,
    mix,
    mix_backward,
    normalize,
    normalize_backward,
    recompute_and_differentiate,
    recompute_e4m3,
    recompute_routed,
    rotate_backward,
    row_scales,
    sum_squares,
    unfold,
)
from . import attention, fp8, head, lean, rotary
from . import fused as epilogues
from . import tiles as warp_tiles

# cuBLAS leaves a fifth of the processors idle on a long sum with a result of this shape, which is that of q, k and v at
# a width of 768. As a batch of eight sums it fills them.
_UNEVEN_PRODUCT = 2304, 768
_LONG_SUM = 32768


def fused(x: Tensor, weight: Tensor) -> FusedKernels | None:
    return epilogues if fuses(x, weight) else None


def pack(matrix: Tensor, tiles: Tiles) -> None:
    step = warp_tiles.pack if suits_hopper_tiles(matrix) else portable.pack
    step(matrix, tiles)


def unpack(matrix: Tensor, tiles: Tiles) -> None:
    step = warp_tiles.unpack if suits_hopper_tiles(matrix) else portable.unpack
    step(matrix, tiles)


def activate_and_pack(z: Tensor, tiles: Tiles, squared: bool) -> None:
    step = warp_tiles.activate_and_pack if suits_hopper_tiles(z) else portable.activate_and_pack
    step(z, tiles, squared)


def unpack_and_differentiate(hidden: Hidden, tiles: Tiles) -> None:
    step = warp_tiles.unpack_and_differentiate if suits_hopper_tiles(hidden.like) else portable.unpack_and_differentiate
    step(hidden, tiles)


def activate(up: Up, squared: bool, scales: Tensor | None) -> Tensor:
    step = lean.activate if fuses(up.x, up.weight) else portable.activate
    return step(up, squared, scales)


def differentiate(activation: Tensor, hidden: Hidden, dy: Tensor, w_down: Tensor) -> None:
    step = lean.differentiate if fuses(dy, w_down) else portable.differentiate
    step(activation, hidden, dy, w_down)


def add_product(total: Tensor, a: Tensor, b: Tensor, fresh: bool) -> None:
    if fresh and total.shape == _UNEVEN_PRODUCT and len(b) >= _LONG_SUM and len(b) % 8 == 0 and b.itemsize == 2:
        parts = torch.bmm(a.T.unflatten(0, (8, -1)).mT, b.unflatten(0, (8, -1)), out_dtype=torch.float32)
        torch.sum(parts, 0, out=total)
    else:
        portable.add_product(total, a, b, fresh)


def add_to_stream(x: Tensor, weight: Tensor, bias: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    step = lean.add_to_stream if fuses(x, weight) else portable.add_to_stream
    return step(x, weight, bias, stream)


def through_norm(u: Tensor, weight: Tensor, x: Tensor, along: Tensor, d_stream: Tensor | None) -> tuple[Tensor, Tensor]:
    step = lean.through_norm if fuses(u, weight) else portable.through_norm
    return step(u, weight, x, along, d_stream)


def rotated_qkv(up: Up, scales: Tensor, heads: Heads, turns: Tensor) -> tuple[Tensor, Tensor]:
    step = rotary.rotated_qkv if rotary.suits(heads) and fuses(up.x, up.weight) else portable.rotated_qkv
    return step(up, scales, heads, turns)


def attend_backward(attended: Attended, scale: float, grad: Tensor, parts: Parts) -> tuple[Tensor | None, ...]:
    step = attention.attend_backward if suits_hopper_attention(grad) else portable.attend_backward
    return step(attended, scale, grad, parts)


def factorize(up: Up, targets: Tensor, walk: Walk) -> Factors:
    step = head.factorize if fuses(up.x, up.weight) else portable.factorize
    return step(up, targets, walk)


def logits_and_totals(x: Tensor, weight: Tensor, bias: Tensor, cap: Cap) -> tuple[Tensor, Tensor]:
    step = head.logits_and_totals if fuses(x, weight) else portable.logits_and_totals
    return step(x, weight, bias, cap)
