"""How a packed matrix gets from forward to backward: as ordinary saved tensors, with its values in an arena or not."""

from typing import NamedTuple

import torch
from torch import Tensor

from .arena import find_arena, new_tag
from .format import CURSOR, MISS, MISSED, UNIT_BYTES, Store, Tiles, new_index, new_store, roomy_store

_NO_ARENA = -1


class Kept(NamedTuple):
    mask: Tensor
    prefix: Tensor
    values: Tensor  # empty when an arena has them
    tag: Tensor  # on the CPU: the arena and its pass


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


def release(tiles: Tiles, tag: Tensor, exact: bool) -> Kept:
    """What to save once the tiles are packed. `exact` waits for the device, to learn how many values there are."""
    values, counters = tiles.store
    own = values[: int(counters[CURSOR]) * UNIT_BYTES].clone() if exact else values.new_empty(0)
    return Kept(tiles.mask, tiles.prefix, own, tag)


def empty_kept(count: int, like: Tensor, exact: bool) -> Kept:
    """The shapes that `release` returns, for tracing."""
    values = like.new_empty(torch.library.get_ctx().new_dynamic_size() if exact else 0, dtype=torch.uint8)
    return Kept(*new_index(count, like), values, like.new_empty(2, dtype=torch.int64, device="cpu"))


def reopen(kept: Kept, sign_packing: bool) -> Tiles:
    """The saved tiles, all marked as misses if their values are gone."""
    arena = find_arena(kept.tag)
    if arena is not None and (found := arena._lookup(kept.tag)) is not None:
        return Tiles(kept.mask, kept.prefix, found[0], sign_packing, complete=found[1])
    store = Store(kept.values, new_store(0, kept.mask.device).counters)
    if len(kept.values):
        return Tiles(kept.mask, kept.prefix, store, sign_packing, complete=True)
    store.counters[MISSED].fill_(len(kept.prefix))
    return Tiles(kept.mask, torch.full_like(kept.prefix, MISS), store, sign_packing)
