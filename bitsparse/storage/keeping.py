"""How a block's activation gets from forward to backward: packed, dense, or not at all.

What a block keeps are ordinary saved tensors. Packed values are among them, or else in an arena.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .arena import find_arena, new_tag
from .format import CURSOR, MISS, MISSED, UNIT_BYTES, Store, Tiles, new_index, new_store, roomy_store, tile_count

PACKED = "bitsparse"
DENSE = "dense"
EMPTY = "checkpoint"

_NO_ARENA = -1


class Kept(NamedTuple):
    """What a packed cache saves."""

    mask: Tensor
    prefix: Tensor
    values: Tensor  # empty when an arena has them
    tag: Tensor  # on the CPU: the arena and its pass


class Cache(NamedTuple):
    kind: str  # PACKED, DENSE or EMPTY
    sign_packing: bool = False
    handle: Tensor | None = None  # of the arena. With none, packed values get a tensor of their exact size

    def keep(
        self, activate: Callable[[Tiles | None], Tensor], x: Tensor, columns: int
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The activation, and what to save for backward. It has `columns`, and the rows and the type of x.

        `activate` makes the activation, and packs it into the tiles if it is given any.
        """
        if self.kind != PACKED:
            activation = activate(None)
            return activation, (activation,) if self.kind == DENSE else ()
        tiles, tag = claim(self.handle, tile_count(x.size(0), columns), x, self.sign_packing)
        activation = activate(tiles)
        values, counters = tiles.store
        if self.handle is None:  # This waits for the device, to learn how many values there are.
            own_values = values[: int(counters[CURSOR]) * UNIT_BYTES].clone()
        else:
            own_values = values.new_empty(0)
        return activation, Kept(tiles.mask, tiles.prefix, own_values, tag)


def claim(handle: Tensor | None, count: int, like: Tensor, sign_packing: bool) -> tuple[Tiles, Tensor]:
    """Somewhere to pack `count` tiles of `like`'s type, and the tag for them."""
    arena = None if handle is None else find_arena(handle)
    mask, prefix = new_index(count, like)
    if arena is not None:
        store, tag = arena._reserve(mask, like)
    else:
        # A handle outlives its arena when checkpointing runs a forward pass again. Every tile then misses.
        tag = new_tag(_NO_ARENA, 0)
        store = roomy_store(count, like.dtype, like.device) if handle is None else new_store(0, like.device)
    return Tiles(mask, prefix, store, sign_packing), tag


def fake_kept(handle: Tensor | None, count: int, like: Tensor) -> Kept:
    """The shapes that a packed cache saves for `count` tiles, for tracing."""
    nbytes = torch.library.get_ctx().new_dynamic_size() if handle is None else 0
    values = like.new_empty(nbytes, dtype=torch.uint8)
    return Kept(*new_index(count, like), values, like.new_empty(2, dtype=torch.int64, device="cpu"))


def reopen(saved: Sequence[Tensor], sign_packing: bool) -> Tiles:
    """The tiles that a packed cache saved, all marked as misses if their values are gone."""
    kept = Kept(*saved)
    arena = find_arena(kept.tag)
    if arena is not None and (found := arena._lookup(kept.tag)) is not None:
        return Tiles(kept.mask, kept.prefix, found[0], sign_packing, complete=found[1])
    store = Store(kept.values, new_store(0, kept.mask.device).counters)
    if len(kept.values):
        return Tiles(kept.mask, kept.prefix, store, sign_packing, complete=True)
    store.counters[MISSED].fill_(len(kept.prefix))
    return Tiles(kept.mask, torch.full_like(kept.prefix, MISS), store, sign_packing)
