"""One feed-forward block in each way of keeping its activations, on random weights with a chosen nonzero share."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import bitsparse
from benchmarks.one_tensor import one_tensor_ffn
from bitsparse.fp8 import dense_fp8_ffn
from bitsparse.storage.format import TILE, UNIT_BYTES, tile_count

Block = Callable[..., Tensor]  # of x, the fields of Weights and the activation's name


class Weights(NamedTuple):
    w_up: Tensor
    w_down: Tensor
    b_up: Tensor
    b_down: Tensor | None


def normal(*shape: int, device: torch.device, scale: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=scale)


def random_weights(width: int, hidden: int, nonzero: float, device: torch.device, down_bias: bool = False) -> Weights:
    """The up bias makes `nonzero` of the activations positive, for a standard normal input.

    The output is small, so that a stream that it is added to stays close to standard normal.
    """
    w_up = normal(hidden, width, device=device, scale=width**-0.5)
    w_down = normal(width, hidden, device=device, scale=hidden**-0.5 / 8)
    b_up = w_up.new_full((hidden,), NormalDist().inv_cdf(nonzero))
    b_down = w_up.new_zeros(width).requires_grad_() if down_bias else None
    return Weights(w_up.requires_grad_(), w_down.requires_grad_(), b_up.requires_grad_(), b_down)


def nonzero_share(x: Tensor, weights: Weights) -> float:
    """On the first 1,024 rows."""
    with torch.no_grad():
        return (F.linear(x[:1024], weights.w_up, weights.b_up) > 0).float().mean().item()


def roomy_bytes(rows: int, hidden: int, nonzero: float) -> int:
    """An arena that holds one block's values with room to spare."""
    return int(tile_count(rows, hidden) * (TILE * TILE * 2 * min(1, 1.25 * nonzero) + UNIT_BYTES))


def dense(x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor, b_down: Tensor | None, activation: str) -> Tensor:
    r = F.linear(x, w_up, b_up).relu()
    return F.linear(r.square() if activation == "relu2" else r, w_down, b_down)


def checkpointed(x: Tensor, *rest: Tensor | str | None) -> Tensor:
    return checkpoint(dense, x, *rest, use_reentrant=False, preserve_rng_state=False)


def cached(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor,
    b_down: Tensor | None,
    activation: Literal["relu", "relu2"],
    arena: bitsparse.Arena,
    *,
    sign_packing: bool = False,
    fp8: bool = False,
) -> Tensor:
    return bitsparse.ffn(x, w_up, w_down, b_up, b_down, activation, arena, sign_packing, fp8)


# Those with "bitsparse" in their name take an arena as one more argument.
BLOCKS: dict[str, Block] = {
    "dense": dense,
    "checkpoint": checkpointed,
    "one_tensor": one_tensor_ffn,
    "bitsparse": cached,
    "bitsparse_signpacked": partial(cached, sign_packing=True),
    "bitsparse_empty_arena": cached,
    "fp8_dense": dense_fp8_ffn,
    "fp8_bitsparse": partial(cached, fp8=True),
    "fp8_bitsparse_signpacked": partial(cached, sign_packing=True, fp8=True),
}


def needs_compiler(arm: str) -> bool:
    """The others are hand-written kernels that the compiler would call as they are."""
    return arm != "one_tensor" and not arm.startswith("bitsparse")


def gradient_error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The largest |got - wanted| / |wanted| among the tensors."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return torch.stack([norm(a - b) / norm(b) for a, b in zip(got, wanted, strict=True)]).max().item()
