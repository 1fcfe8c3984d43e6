"""The feed-forward block with FP8 matmuls.

Every matmul operand is scaled so that its largest value is the largest of its type: e4m3 for inputs, weights and
activations, and e5m2 for gradients. That rounding changes the arithmetic. The cache does not: it holds relu(z) in e4m3
exactly as forward used it, and `dense_fp8_ffn` is the same block without packing.

Only packing and unpacking are opaque ops. The rest is plain PyTorch, so that torch.compile can fuse the casts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels import kernels_for
from .ops import TAGS, plain_context, refuse_double_backward
from .reference.hidden import activate, unsigned_relu
from .reference.scaled import E4M3, E5M2, Scaled, matmul, round_to, scale_for
from .storage import keeping
from .storage.format import Tiles, aligned, tile_count


def _quantize(x: Tensor, dtype: torch.dtype) -> Scaled:
    scale = scale_for(x.abs().amax(), dtype)
    return Scaled(round_to(x, scale, dtype), scale)


def _activation(r: Scaled, squared: bool) -> Scaled:
    if not squared:
        return r
    limit = torch.finfo(E4M3).max
    return Scaled((activate(r.data.float(), squared) / limit).to(E4M3), r.scale * r.scale * limit)


@torch.library.custom_op("bitsparse::fp8_pack", mutates_args=(), tags=TAGS)
def _pack(r: Tensor, handle: Tensor | None, sign_packing: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def pack_into(tiles: Tiles | None) -> Tensor:
        assert tiles is not None
        kernels_for(r).pack(aligned(r), tiles)
        return r

    with plain_context(r):
        _, (mask, prefix, values, tag) = keeping.Cache(keeping.PACKED, sign_packing, handle).keep(
            pack_into, r, r.size(1)
        )
    return mask, prefix, values, tag


@_pack.register_fake
def _(r: Tensor, handle: Tensor | None, sign_packing: bool) -> tuple[Tensor, ...]:
    return tuple(keeping.fake_kept(handle, tile_count(*r.shape), r))


@torch.library.custom_op("bitsparse::fp8_unpack", mutates_args=(), tags=TAGS)
def _unpack(
    dy: Tensor, kept: list[Tensor], up: list[Tensor], b_up: Tensor | None, r_scale: Tensor, sign_packing: bool
) -> Tensor:
    """relu(z) in e4m3. `up` is the data and scale of x, then of w_up. Taking dy keeps this op out of forward."""
    x = Scaled(aligned(up[0]), up[1])
    w_up = Scaled(aligned(up[2]), up[3])
    kernels = kernels_for(dy)
    with plain_context(dy):
        tiles = keeping.reopen(kept, sign_packing)
        r = x.data.new_empty(len(x.data), len(w_up.data))
        kernels.unpack(r, tiles)
        kernels.recompute_e4m3(Scaled(r, r_scale), tiles, x, w_up, b_up, dy.dtype)
    return r


@_unpack.register_fake
def _(dy: Tensor, kept: list[Tensor], up: list[Tensor], *_: Any) -> Tensor:
    return up[0].new_empty(up[0].shape[0], up[2].shape[0])


class Options(NamedTuple):
    squared: bool
    packed: bool = False  # otherwise relu(z) is kept dense
    sign_packing: bool = False


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, w_up, w_down, b_up, b_down, handle, *ctx.options = inputs
        squared, packed, sign_packing = ctx.options
        x8, w_up8, w_down8 = _quantize(x, E4M3), _quantize(w_up, E4M3), _quantize(w_down, E4M3)
        r = _quantize(unsigned_relu(matmul(x8, w_up8.T, x.dtype, b_up)), E4M3)
        cache = _pack(r.data, handle, sign_packing) if packed else (r.data,)
        # The weights are saved as they came, and rounded again in backward: their owner holds them anyway.
        ctx.save_for_backward(*x8, w_up, w_down, b_up, r.scale, *cache)
        return matmul(_activation(r, squared), w_down8.T, x.dtype, b_down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_double_backward()
        squared, packed, sign_packing = ctx.options
        need_x, need_w_up, need_w_down, need_b_up, need_b_down = ctx.needs_input_grad[:5]
        x_data, x_scale, w_up, w_down, b_up, r_scale, *cache = ctx.saved_tensors
        x, w_up, dy8 = Scaled(x_data, x_scale), _quantize(w_up, E4M3), _quantize(dy, E5M2)
        r = Scaled(_unpack(dy, cache, [*x, *w_up], b_up, r_scale, sign_packing) if packed else cache[0], r_scale)

        dx = dw_up = db_up = None
        dw_down = matmul(dy8.T, _activation(r, squared), dy.dtype) if need_w_down else None
        if need_x or need_w_up or need_b_up:
            dz, values = matmul(dy8, _quantize(w_down, E4M3), dy.dtype).float(), r.data.float()
            dz = torch.where(values == 0, 0, dz * (2 * r.scale * values) if squared else dz)
            dz8 = _quantize(dz, E5M2)
            dx = matmul(dz8, w_up, dy.dtype) if need_x else None
            dw_up = matmul(dz8.T, x, dy.dtype) if need_w_up else None
            db_up = dz.sum(0).to(dy.dtype) if need_b_up else None
        return dx, dw_up, dw_down, db_up, dy.sum(0) if need_b_down else None, *[None] * 4


def fp8_block(x: Tensor, weights: tuple[Any, ...], handle: Tensor | None, options: Options) -> Tensor:
    """`weights` are w_up, w_down, b_up and b_down."""
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype == torch.float32:
        raise TypeError("FP8 blocks take bfloat16 or float16: cast x and the weights, or use torch.autocast")
    if any(size % 16 or not size for size in (*rows.shape, *weights[1].shape)):
        sizes = f"{rows.shape[0]} rows, and widths {x.shape[-1]}, {weights[1].shape[1]} and {weights[1].shape[0]}"
        raise ValueError(f"FP8 matmuls need sizes that are multiples of 16, but this block has {sizes}")
    with torch.autocast(x.device.type, enabled=False):
        y = _Block.apply(rows, *weights, handle, *options)
    return y.view(*x.shape[:-1], -1)


def dense_fp8_ffn(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    activation: str = "relu2",
) -> Tensor:
    """The baseline for `ffn(..., fp8=True)`: the same arithmetic, with relu(z) kept as a dense e4m3 tensor."""
    return fp8_block(x, (w_up, w_down, b_up, b_down), None, Options(activation == "relu2"))
