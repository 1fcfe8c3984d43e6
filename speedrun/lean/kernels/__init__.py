"""The functions of `reference` in Triton. Each is one pass over memory, and computes in fp32.

Launch settings are fixed, from measurements on an H100. Sums over tokens are written in parts and added afterwards, so
that results repeat exactly.
"""

from .head import add_product, differentiate_logits, logits_and_totals
from .norm import add_and_normalize, normalize_backward
from .rotary import rotate, rotate_backward

__all__ = [
    "add_and_normalize",
    "add_product",
    "differentiate_logits",
    "logits_and_totals",
    "normalize_backward",
    "rotate",
    "rotate_backward",
]
