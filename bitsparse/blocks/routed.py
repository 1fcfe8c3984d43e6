"""`routed_ffn`: a mixture of ReLU or squared-ReLU experts that keeps their hidden activations packed.

The choices of all tokens are sorted by expert into the rows of one matrix, which is multiplied in groups and packed
like any block's: a tile may span several experts. Of the four tensors that autograd would keep for each row, only the
ReLU's output is needed. The inputs can be gathered again, and a routing weight's gradient is the inner product of the
activation and its gradient.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..ops import define_block, plain_context
from ..reference.routing import Routing, route
from ..storage import keeping
from ..storage.arena import BaseArena
from ..storage.format import UNIT_BYTES, Tiles, aligned, tile_count
from .ffn import DTYPES, autocast, check_block, is_squared


def routed_ffn(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    experts: Tensor,
    weights: Tensor,
    activation: Literal["relu", "relu2"] = "relu2",
    arena: BaseArena | None = None,
    sign_packing: bool = False,
) -> Tensor:
    """For each token, the sum over its choices j of weights[j] * ffn(x, w_up[experts[j]], w_down[experts[j]]).

    x is [..., width], w_up [experts, hidden, width] and w_down [experts, out, hidden]. `experts` and `weights` are
    [..., choices]. A choice that names no expert, such as -1, adds nothing. The rest is as in `ffn`.
    """
    squared = is_squared(activation)
    x, w_up, w_down = autocast(x, w_up, w_down)
    _check(x, w_up, w_down, experts, weights)
    shape = *x.shape[:-1], w_down.shape[1]
    if experts.numel() == 0:  # zeros, with zeros for gradients
        return sum((t.flatten()[:0].sum().to(x.dtype) for t in (x, w_up, w_down, weights)), x.new_zeros(shape))
    needs_hidden = torch.is_grad_enabled() and any(t.requires_grad for t in (x, w_up, w_down, weights))
    x, experts, weights = (t.reshape(-1, t.shape[-1]) for t in (x, experts, weights))
    if not needs_hidden:
        return _inference(x, w_up, w_down, weights, experts, squared).view(shape)
    handle = None if arena is None else arena.handle
    return _block(x, w_up, w_down, weights, experts, handle, squared, sign_packing).view(shape)


def suits_grouped_mm(w_up: Tensor, w_down: Tensor, dtype: torch.dtype) -> bool:
    return all(size > 0 and size * dtype.itemsize % UNIT_BYTES == 0 for size in (*w_up.shape[1:], w_down.shape[1]))


def _check(x: Tensor, w_up: Tensor, w_down: Tensor, experts: Tensor, weights: Tensor) -> None:
    if w_up.ndim != 3 or w_down.ndim != 3 or w_up.shape[0] != w_down.shape[0] or w_up.shape[0] == 0:
        shapes = f"{tuple(w_up.shape)} and {tuple(w_down.shape)}"
        raise ValueError(f"w_up and w_down must hold one matrix for each of the same experts, but are {shapes}")
    check_block(x, w_up[0], w_down[0], None, None)
    if experts.shape != weights.shape or experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        shapes = f"{tuple(experts.shape)} and {tuple(weights.shape)}"
        raise ValueError(
            f"experts and weights must both list the choices of x's {tuple(x.shape[:-1])} tokens: {shapes}"
        )
    if experts.dtype not in (torch.int32, torch.int64) or weights.dtype not in DTYPES:
        types = f"{experts.dtype} and {weights.dtype}"
        raise TypeError(f"experts must be int32 or int64, and weights bfloat16, float16 or float32, not {types}")
    if experts.device != x.device or weights.device != x.device:
        raise ValueError(f"experts and weights are on {experts.device} and {weights.device}, but x is on {x.device}")
    if not suits_grouped_mm(w_up, w_down, x.dtype):
        sizes = f"{w_up.shape[2]}, {w_up.shape[1]} and {w_down.shape[1]}"
        raise ValueError(f"grouped matmuls need widths that are multiples of {UNIT_BYTES // x.itemsize}, not {sizes}")


def _up(x: Tensor, w_up: Tensor, routing: Routing) -> Tensor:
    """z for each row. The matmul leaves those without an expert unwritten, which would fill the arena with noise."""
    z = F.grouped_mm(x.index_select(0, routing.tokens), aligned(w_up).mT, offs=routing.ends)
    return z.masked_fill_(~routing.has_expert[:, None], 0)


def _down(h: Tensor, w_down: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    outputs = F.grouped_mm(h, aligned(w_down).mT, offs=routing.ends)
    return kernels_for(h).combine(outputs, routing, weights.contiguous())


@torch.library.custom_op("bitsparse::routed_inference", mutates_args=())
def _inference(x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, experts: Tensor, squared: bool) -> Tensor:
    with plain_context(x):
        routing = route(experts, len(w_up))
        r = _up(x, w_up, routing).relu_()
        return _down(r.square_() if squared else r, w_down, weights, routing)


@_inference.register_fake
def _(x: Tensor, w_up: Tensor, w_down: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], w_down.shape[1])


def _forward(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    experts: Tensor,
    handle: Tensor | None,
    squared: bool,
    sign_packing: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, then the fields of `Routing` and of `Kept`."""
    with plain_context(x):
        routing = route(experts, len(w_up))
        z = _up(x, w_up, routing)

        def activate_into(tiles: Tiles | None) -> Tensor:
            assert tiles is not None
            kernels_for(z).activate_and_pack(z, tiles, squared)
            return z

        cache = keeping.Cache(keeping.PACKED, sign_packing, handle)
        like_inputs = x[:1].expand(len(z), -1)  # one row for each choice
        h, (mask, prefix, values, tag) = cache.keep(activate_into, like_inputs, z.size(1))
        return _down(h, w_down, weights, routing), *routing, mask, prefix, values, tag


def _fake_forward(
    x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, experts: Tensor, handle: Any, *_: bool
) -> tuple[Tensor, ...]:
    routing = (x.new_empty(shape, dtype=torch.int32) for shape in (experts.numel(), experts.shape, w_up.shape[0]))
    kept = keeping.fake_kept(handle, tile_count(experts.numel(), w_up.shape[1]), x)
    return x.new_empty(x.shape[0], w_down.shape[1]), *routing, *kept


def _weight_gradients(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    gradients = F.grouped_mm(dy.T, x, offs=ends)
    # On Blackwell and on AMD's GPUs, PyTorch's kernel has left an expert without rows unwritten.
    if x.is_cuda and (torch.version.hip or torch.cuda.get_device_capability(x.device)[0] > 9):
        gradients.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return gradients


def _gradients(
    dy: Tensor,
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    saved: list[Tensor],
    needs: list[bool],
    squared: bool,
    sign_packing: bool,
) -> list[Tensor]:
    need_x, need_w_up, need_w_down, need_weights = needs
    with plain_context(x):
        kernels = kernels_for(x)
        routing = Routing(*saved[:3])
        tiles = keeping.reopen(saved[3:], sign_packing)
        tokens = routing.tokens
        ends = routing.ends
        w_up = aligned(w_up)
        rows = x.index_select(0, tokens)
        dy = dy.index_select(0, tokens)
        hidden = x.new_empty(len(rows), w_up.size(1))
        kernels.unpack(hidden, tiles)
        if not tiles.complete:
            kernels.recompute_routed(hidden, tiles, rows, w_up, ends)
        dz = F.grouped_mm(dy, aligned(w_down), offs=ends)
        d_weights = kernels.differentiate_routed(hidden, dz, routing, weights.contiguous(), squared)
        dw_down = _weight_gradients(dy, hidden, ends) if need_w_down else None
        del dy, hidden
        dw_up = _weight_gradients(dz, rows, ends) if need_w_up else None
        del rows
        dx = kernels.combine(F.grouped_mm(dz, w_up, offs=ends), routing, None) if need_x else None
        return [grad for grad in (dx, dw_up, dw_down, d_weights if need_weights else None) if grad is not None]


_block = define_block("routed", _forward, _fake_forward, _gradients, inputs=4, adds_bias=False)
