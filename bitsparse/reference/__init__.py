"""The steps of the blocks in plain PyTorch: the back end of a CPU, and the oracle for the kernels."""

# ruff: noqa: F401  (these are the members of `kernels.interface.Kernels`)

from torch import Tensor

from . import fp8
from .attention import attend, attend_backward
from .head import differentiate_logits, factorize, logits_and_totals
from .lean import (
    activate,
    add_product,
    add_to_stream,
    along,
    differentiate,
    fold,
    mix,
    mix_backward,
    normalize,
    normalize_backward,
    row_scales,
    sum_squares,
    through_norm,
    unfold,
)
from .lookup import add_gated_rows, add_to_rows
from .rotary import make_turns, rotate_backward, rotated_qkv
from .tiles import (
    activate_and_pack,
    combine,
    differentiate_routed,
    drop,
    pack,
    recompute_and_differentiate,
    recompute_e4m3,
    recompute_routed,
    unpack,
    unpack_and_differentiate,
)


def fused(x: Tensor, weight: Tensor) -> None:
    """PyTorch's matmul takes no epilogue."""
