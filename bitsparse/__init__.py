"""BitSparse: keep the activations of ReLU feed-forward blocks as a bitmask and their nonzero values, losslessly."""

from .arena import Arena, ArenaStats
from .ffn import ffn
from .packed import Packed, pack, unpack

__all__ = ["Arena", "ArenaStats", "Packed", "ffn", "pack", "unpack"]
