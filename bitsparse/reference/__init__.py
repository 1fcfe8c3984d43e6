"""The steps of the blocks in plain PyTorch: the back end of a CPU, and the oracle for the kernels."""

# ruff: noqa: F401  (these are the members of `kernels.interface.Kernels`)

from torch import Tensor

from . import fp8
from .lean import (
    activate,
    add_product,
    add_to_stream,
    along,
    differentiate,
    differentiate_logits,
    fold,
    logits_and_totals,
    normalize,
    normalize_backward,
    rotate_backward,
    rotated_qkv,
    row_scales,
    sum_squares,
    through_norm,
    unfold,
)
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
