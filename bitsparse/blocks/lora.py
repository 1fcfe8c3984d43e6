"""The feed-forward block with low-rank adapters (LoRA) on either projection.

The up adapter rides in the block's own matmul: z = [x, t] @ [w_up, B].T with t = scale * dropout(x) @ A.T. So z makes
no trip through memory for it, and a missed tile is recomputed as in any block. The down adapter reads the activation,
which backward unpacks for it, and its dropout mask is kept as one bit a value.

PEFT multiplies its float32 adapters in float32, for which it copies the hidden tensor. Here each thin matrix is
split into two 16-bit ones that add up to it, and thin products come out in float32, which is as exact without the copy.
Dropout draws the masks that PEFT's layer would.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..ops import define_block, plain_context
from ..reference.hidden import Up
from ..storage import keeping
from ..storage.arena import BaseArena
from ..storage.format import TILE, aligned, tile_count
from . import core
from .ffn import autocast, check_block, compute_dtype, is_squared


class Adapter(NamedTuple):
    """Adds scale * dropout(x) @ a.T @ b.T to a linear layer's output."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float
    casts_input: bool = True  # to the type of `a` before the dropout, whose random numbers depend on the type


def lora_ffn(
    x: Tensor,
    parameters: tuple[Any, ...],
    up: Adapter | None,
    down: Adapter | None,
    activation: str,
    arena: BaseArena | None,
) -> Tensor:
    """`ffn` with adapters. `parameters` are w_up, w_down, b_up and b_down, and x is not empty."""
    squared, dtype = is_squared(activation), compute_dtype(x)
    rows, w_up, w_down, b_up, b_down = autocast(x, *parameters)
    check_block(rows, w_up, w_down, b_up, b_down)
    rows = rows.reshape(-1, x.shape[-1])
    dropped = keep = None
    if up is not None and up.dropout:
        dropped = F.dropout(x.to(up.a.dtype) if up.casts_input else x, up.dropout).to(dtype).reshape(rows.shape)
    if down is not None and down.dropout:
        like = rows.new_empty(rows.shape[0], w_up.shape[0], dtype=down.a.dtype if down.casts_input else dtype)
        keep = torch.native_dropout(like, down.dropout, True)[1]
    up_pair = (None, None) if up is None else (up.a.float() * up.scale, up.b.float())
    down_pair = (None, None) if down is None else (down.a.float() * (down.scale / (1 - down.dropout)), down.b.float())
    handle = None if arena is None else arena.handle
    y = _block(rows, w_up, w_down, b_up, dropped, *up_pair, *down_pair, b_down, keep, handle, squared, False)
    return y.view(*x.shape[:-1], w_down.shape[0])


def _halves(thin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Two 16-bit matrices whose sum is as near to a float32 one as matters."""
    high = thin.to(dtype)
    return high, (thin - high).to(dtype)


def _wide_mm(a: Tensor, b: Tensor) -> Tensor:
    """The product of 16-bit matrices in float32. Only a GPU has a matmul for that."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def _reduce(matrix: Tensor, thin: Tensor) -> Tensor:
    """matrix @ thin in float32, where `thin` has a column for each rank."""
    if matrix.dtype == torch.float32:
        return matrix @ thin
    return torch.add(*_wide_mm(matrix, torch.cat(_halves(thin, matrix.dtype), 1)).chunk(2, 1))


def _factors(left: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Two matrices of this type with the same left @ right.T as two thin ones in float32."""
    if dtype == torch.float32:
        return left, right
    (left_high, left_low), (right_high, right_low) = _halves(left, dtype), _halves(right, dtype)
    return torch.cat([left_high, left_high, left_low], 1), torch.cat([right_high, right_low, right_high], 1)


def _expand(left: Tensor, right: Tensor, out: Tensor, add: bool) -> Tensor:
    """Writes or adds left @ right.T to `out`."""
    left, right = _factors(left, right, out.dtype)
    return out.addmm_(left, right.T, beta=int(add))


def _widened(x: Tensor, w_up: Tensor, b_up: Tensor | None, t_up: Tensor, up_b: Tensor | None) -> Up:
    """The up projection and its adapter as one, padded so that rows stay aligned."""
    if up_b is not None:
        t_up, up_b = _factors(t_up, up_b, x.dtype)
        padding = 0, -(x.size(1) + t_up.size(1)) % TILE
        x, w_up = torch.cat([x, F.pad(t_up, padding)], 1), torch.cat([w_up, F.pad(up_b, padding)], 1)
    return core.aligned_up(x, w_up, b_up)


def _forward(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    dropped: Tensor | None,
    up_a: Tensor | None,
    up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    b_down: Tensor | None,
    keep: Tensor | None,
    handle: Tensor | None,
    squared: bool,
    sign_packing: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, each adapter's low-rank activations, `keep` as bits, and the fields of `Kept`.

    `dropped` is x after the up adapter's dropout, and `keep` the mask of the down adapter's.
    """
    with plain_context(x):
        t_up = _unused(x) if up_a is None else _reduce(x if dropped is None else dropped, up_a.T)
        cache = keeping.Cache(keeping.PACKED, sign_packing, handle)
        h, (mask, prefix, values, tag) = core.activate(_widened(x, w_up, b_up, t_up, up_b), squared, cache)
        y = F.linear(h, w_down, b_down)
        bits = _new_bits(x, keep)
        if keep is not None:
            kernels_for(x).drop(h, bits, aligned(keep))
        t_down = _unused(x) if down_a is None else _reduce(h, down_a.T)
        if down_b is not None:
            _expand(t_down, down_b, y, add=True)
        return y, t_up, t_down, bits, mask, prefix, values, tag


def _unused(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.float32)


def _new_bits(x: Tensor, keep: Tensor | None) -> Tensor:
    return x.new_empty(0 if keep is None else (keep.numel() + 7) // 8, dtype=torch.uint8)


def _fake_forward(x: Tensor, w_up: Tensor, w_down: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, _, up_a, _, down_a, _, _, keep, handle, _, _ = rest
    low_rank = (_unused(x) if a is None else a.new_empty(x.shape[0], a.shape[0]) for a in (up_a, down_a))
    kept = keeping.fake_kept(handle, tile_count(x.shape[0], w_up.shape[0]), x)
    return x.new_empty(x.shape[0], w_down.shape[0]), *low_rank, _new_bits(x, keep), *kept


def _gradients(
    dy: Tensor,
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    dropped: Tensor | None,
    up_a: Tensor | None,
    up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    saved: list[Tensor],
    needs: list[bool],
    squared: bool,
    sign_packing: bool,
) -> list[Tensor]:
    need_x, need_w_up, need_w_down, need_b_up, need_dropped, need_up_a, need_up_b, need_down_a, need_down_b = needs
    t_up, t_down, bits, *kept = saved
    with plain_context(x):
        dy = aligned(dy)
        tiles = keeping.reopen(kept, sign_packing)
        dt_down: Any = None if down_b is None else _reduce(dy, down_b)
        up = _widened(x, w_up, b_up, t_up, up_b)
        needs_dz = need_x or need_w_up or need_b_up or need_dropped or need_up_a or need_up_b
        needs_h = need_w_down or need_down_a or not needs_dz
        hidden = core.new_hidden(up, squared, activation=needs_h, grad=needs_dz, sums=need_b_up)
        h: Any = hidden.activation
        dz: Any = hidden.grad
        sums: Any = hidden.grad_sums
        if down_a is None or dz is None:
            core.down_and_unpack(hidden, tiles, up, dy, aligned(w_down))
        else:
            _expand(dt_down, down_a.T, dz, add=False)
            if bits.numel():
                kernels_for(x).drop(dz, bits)
            dz.addmm_(dy, w_down)
            core.unpack(hidden, tiles, up)

        dw_down = dy.T @ h if need_w_down else None
        if need_down_a and bits.numel():
            kernels_for(x).drop(h, bits)
        d_down_a = _reduce(h.T, dt_down).T.contiguous() if need_down_a else None
        del hidden, h, up

        dt_up: Any = _reduce(dz, up_b) if up_b is not None and needs_dz else None
        dx = dz @ w_up if need_x else None
        if dx is not None and up_a is not None and dropped is None:
            _expand(dt_up, up_a.T, dx, add=True)
        found = (
            dx,
            dz.T @ x if need_w_up else None,
            dw_down,
            sums.sum(0).to(x.dtype) if need_b_up else None,
            _expand(dt_up, up_a.T, x.new_empty(x.shape), add=False) if need_dropped and up_a is not None else None,
            _reduce((x if dropped is None else dropped).T, dt_up).T.contiguous() if need_up_a else None,
            _reduce(dz.T, t_up) if need_up_b else None,
            d_down_a,
            _reduce(dy.T, t_down) if need_down_b else None,
        )
        return [grad for grad in found if grad is not None]


_block = define_block("lora", _forward, _fake_forward, _gradients, inputs=9)
