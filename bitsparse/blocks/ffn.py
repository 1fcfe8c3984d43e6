"""`ffn`: a ReLU or squared-ReLU feed-forward block that keeps its hidden activations packed."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fp8 import Options, fp8_block
from ..ops import block_of_rows, under_autocast
from ..reference.hidden import activate
from ..storage.arena import BaseArena

DTYPES = torch.bfloat16, torch.float16, torch.float32


def ffn(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    activation: Literal["relu", "relu2"] = "relu2",
    arena: BaseArena | None = None,
    sign_packing: bool = False,
    fp8: bool = False,
) -> Tensor:
    """linear(activation(linear(x, w_up, b_up)), w_down, b_down), with weights as `nn.Linear` holds them.

    For backward it keeps x, a mask, and the nonzero values of the ReLU. With an `arena` the values go there and the
    host never waits. With none they get a tensor of their exact size, for one wait. `sign_packing` drops their sign
    bits.

    `fp8` runs the matmuls in FP8 and keeps FP8 values. Unlike the rest, that changes the results.
    """
    squared = is_squared(activation)
    x, w_up, w_down, b_up, b_down = autocast(x, w_up, w_down, b_up, b_down)
    check_block(x, w_up, w_down, b_up, b_down)

    needs_hidden = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, w_up, w_down, b_up))
    handle = None if arena is None else arena.handle
    if fp8:
        return fp8_block(x, (w_up, w_down, b_up, b_down), handle, Options(squared, needs_hidden, sign_packing))
    if not needs_hidden or x.numel() == 0 or w_down.numel() == 0:
        return F.linear(activate(F.linear(x, w_up, b_up).relu_(), squared), w_down, b_down)
    return block_of_rows(x, w_up, w_down, b_up, b_down, handle, squared, sign_packing)


def is_squared(activation: str) -> bool:
    if activation not in ("relu", "relu2"):
        raise ValueError(f"activation must be 'relu' or 'relu2', not {activation!r}")
    return activation == "relu2"


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a linear layer would multiply `x`."""
    return torch.get_autocast_dtype(x.device.type) if under_autocast(x) else x.dtype


def autocast(x: Tensor, *parameters: Tensor | None) -> tuple[Any, ...]:
    """The tensors as a linear layer would take them."""
    if not under_autocast(x):
        return x, *parameters
    dtype = compute_dtype(x)
    return x.to(dtype), *[None if parameter is None else parameter.to(dtype) for parameter in parameters]


def check_block(x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None) -> None:
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be bfloat16, float16 or float32, not {x.dtype}")
    if x.ndim == 0 or w_up.ndim != 2 or w_down.ndim != 2:
        raise ValueError(f"x needs a dimension and each weight two, but they have {x.ndim}, {w_up.ndim}, {w_down.ndim}")
    hidden, out = w_up.shape[0], w_down.shape[0]
    for name, tensor, shape in (
        ("w_up", w_up, (hidden, x.shape[-1])),
        ("w_down", w_down, (out, hidden)),
        ("b_up", b_up, (hidden,)),
        ("b_down", b_down, (out,)),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, as nn.Linear holds it, not {tuple(tensor.shape)}")
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but x is {x.dtype}: cast one of them, or use torch.autocast")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device} but x is on {x.device}")
