"""The functions of `reference` in Triton. On Hopper most are epilogues of a matmul, and elsewhere a pass after it.

All compute in fp32. As the compiler's kernels do, they leave out a rounding whose result would not be stored, such as
that of the gains. Launch settings are fixed, from measurements on an H100.
"""

from .head import add_product, differentiate_logits, logits_and_totals
from .mlp import activate, differentiate
from .norm import add_to_stream, along, normalize, normalize_backward, row_scales, sum_squares, through_norm
from .rotary import rotate_backward, rotated_qkv
from .weights import fold, unfold

__all__ = [
    "activate",
    "add_product",
    "add_to_stream",
    "along",
    "differentiate",
    "differentiate_logits",
    "fold",
    "logits_and_totals",
    "normalize",
    "normalize_backward",
    "rotate_backward",
    "rotated_qkv",
    "row_scales",
    "sum_squares",
    "through_norm",
    "unfold",
]
