"""BitSparse: keep the activations of ReLU feed-forward blocks as a bitmask and their nonzero values, losslessly."""

from . import pickles  # noqa: F401  (so that old ones open)
from .blocks.ffn import ffn
from .blocks.routed import routed_ffn
from .compiler.models import compile
from .compiler.reporting import PieceReport
from .compiler.verifying import verify
from .packed import Packed, pack, unpack
from .patching.estimate import BlockEstimate, estimate
from .patching.patch import arena_stats, patch, unpatch
from .patching.report import BlockReport
from .patching.saved import pack_saved
from .reports import report
from .storage.arena import Arena, ArenaStats

__version__ = "0.3.0"
__all__ = ["PieceReport", "compile", "verify"]
__all__ += ["Arena", "ArenaStats", "Packed", "ffn", "pack", "routed_ffn", "unpack"]
__all__ += ["BlockEstimate", "BlockReport", "arena_stats", "estimate", "pack_saved", "patch", "report", "unpatch"]
