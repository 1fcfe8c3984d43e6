"""BitSparse: keep the activations of ReLU feed-forward blocks as a bitmask and their nonzero values, losslessly."""

from .arena import Arena, ArenaStats
from .ffn import ffn
from .packed import Packed, pack, unpack
from .patching.estimate import BlockEstimate, estimate
from .patching.patch import arena_stats, patch, unpatch
from .patching.saved import pack_saved

__version__ = "0.1.0"
__all__ = ["Arena", "ArenaStats", "Packed", "ffn", "pack", "unpack"]
__all__ += ["BlockEstimate", "arena_stats", "estimate", "pack_saved", "patch", "unpatch"]
