"""The back end of any GPU: the steps of `reference` in plain Triton, each a pass before or after cuBLAS.

All compute in fp32. As the compiler's kernels do, they leave out a rounding whose result would not be stored, such as
that of the gains. Launch settings are fixed, from measurements on an H100.
"""

# ruff: noqa: F401  (these are the members of `interface.Kernels`)

from ...reference import fused
from . import fp8
from .attention import attend, attend_backward
from .dropout import drop
from .head import add_product, differentiate_logits, factorize, logits_and_totals
from .lookup import add_gated_rows, add_to_rows
from .mix import mix, mix_backward
from .mlp import activate, differentiate
from .norm import add_to_stream, along, normalize, normalize_backward, row_scales, sum_squares, through_norm
from .recompute_fp8 import recompute_e4m3
from .rotary import make_turns, rotate_backward, rotated_qkv
from .routed import combine, differentiate_routed, recompute_routed
from .tiles import activate_and_pack, pack, recompute_and_differentiate, unpack, unpack_and_differentiate
from .weights import fold, unfold
