"""The hidden layer of a feed-forward block, whatever its cache. `ffn`, `lora` and `mlp` add what lies around it.

Forward makes the activation and keeps it packed, dense or not at all. Backward has it again, from the cache or from
the up projection, and makes the gradient of z.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import kernels_for
from ..reference.hidden import Hidden, RowScaled, Up
from ..storage import keeping
from ..storage.format import Tiles, aligned, tile_grid
from ..storage.keeping import Cache


def aligned_up(x: Tensor, weight: Tensor, bias: Tensor | None) -> Up:
    return Up(aligned(x), aligned(weight), None if bias is None else aligned(bias))


def activate(
    up: Up, squared: bool, cache: Cache, row_scales: Tensor | None = None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The activation, and what to save for backward. Only the fused kernels take `row_scales`: see `RowScaled`."""

    def activate_into(tiles: Tiles | None) -> Tensor:
        if tiles is None:
            return kernels_for(up.x).activate(up, squared, row_scales)
        return up_and_pack(up, tiles, squared, row_scales)

    return cache.keep(activate_into, up.x, up.weight.size(0))


def differentiate(
    up: Up, squared: bool, cache: Cache, saved: Sequence[Tensor], dy: Tensor, w_down: Tensor, scaled: RowScaled | None
) -> Hidden:
    """The whole of `Hidden`, from what `activate` gave to save and the gradient of the down projection's output."""
    is_packed = cache.kind == keeping.PACKED
    hidden = new_hidden(up, squared, activation=is_packed, grad=True, sums=True)._replace(scaled=scaled)
    if is_packed:
        down_and_unpack(hidden, keeping.reopen(saved, cache.sign_packing), up, dy, w_down)
        return hidden
    kernels = kernels_for(dy)
    activation = saved[0] if cache.kind == keeping.DENSE else kernels.activate(up, squared, hidden.row_scales)
    kernels.differentiate(activation, hidden, dy, w_down)
    return hidden._replace(activation=activation)


def new_hidden(up: Up, squared: bool, *, activation: bool, grad: bool, sums: bool) -> Hidden:
    """Room for those of its tensors that are asked for."""
    x = up.x
    rows = x.size(0)
    columns = up.weight.size(0)
    return Hidden(
        x.new_empty(rows, columns) if activation else None,
        x.new_empty(rows, columns) if grad else None,
        x.new_empty(tile_grid(rows, columns)[0], columns, dtype=torch.float32) if sums else None,
        squared,
    )


def up_and_pack(up: Up, tiles: Tiles, squared: bool, row_scales: Tensor | None = None) -> Tensor:
    """Packs relu(z) and returns the activation."""
    kernels = kernels_for(up.x)
    if fused := kernels.fused(up.x, up.weight):
        return fused.up_and_pack(up, tiles, squared, row_scales)
    assert row_scales is None
    activation = F.linear(*up)
    kernels.activate_and_pack(activation, tiles, squared)
    return activation


def down_and_unpack(hidden: Hidden, tiles: Tiles, up: Up, dy: Tensor, w_down: Tensor) -> None:
    """Completes `hidden`, from the store where it holds a tile and from `up` where it does not."""
    if hidden.grad is None:
        unpack(hidden, tiles, up)
    elif fused := kernels_for(dy).fused(dy, w_down):
        fused.down_and_unpack(hidden, tiles, dy, w_down)
        _recompute_misses(hidden, tiles, up)
    else:
        torch.mm(dy, w_down, out=hidden.grad)
        unpack(hidden, tiles, up)


def unpack(hidden: Hidden, tiles: Tiles, up: Up) -> None:
    """The same, for a `hidden.grad` that already holds the activation's gradient."""
    kernels_for(up.x).unpack_and_differentiate(hidden, tiles)
    _recompute_misses(hidden, tiles, up)


def _recompute_misses(hidden: Hidden, tiles: Tiles, up: Up) -> None:
    if not tiles.complete:
        kernels = kernels_for(up.x)
        steps = kernels.fused(up.x, up.weight) or kernels
        steps.recompute_and_differentiate(hidden, tiles, up)
