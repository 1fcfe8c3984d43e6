"""BitSparse: keep the activations of ReLU feed-forward blocks as a bitmask and their nonzero values, losslessly."""

from .arena import Arena, ArenaStats
from .estimate import BlockEstimate, estimate
from .ffn import ffn
from .packed import Packed, pack, unpack
from .patch import arena_stats, patch, unpatch
from .saved import pack_saved

__all__ = [
    "Arena",
    "ArenaStats",
    "BlockEstimate",
    "Packed",
    "arena_stats",
    "estimate",
    "ffn",
    "pack",
    "pack_saved",
    "patch",
    "unpack",
    "unpatch",
]
