"""The FP8 steps in plain PyTorch: the path off Hopper, and the oracle for the same functions in `kernels`.

An FP8 matmul sums along the rows of both operands, so every product here is a @ b.T, and a matrix that is also summed
along its columns exists twice. A transposed matrix of tokens has them in the order of `shuffled`.

The MLP's hidden tensors are in units in which the activation's largest value is that of e4m3.
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..storage.format import TILE, Tiles
from .head import Cap, columns_of
from .hidden import Up, unsigned_relu
from .lean import sum_squares
from .scaled import E4M3, E5M2, Scaled, matmul, round_to
from .tiles import pack, unpack, with_misses_from

LARGEST = torch.finfo(E4M3).max
Layout = Literal["plain", "transposed", "shuffled"]


class Activation(NamedTuple):
    """z = scales * (x @ weight.T) + bias in fp16, and then its ReLU, squared or not, in e4m3."""

    up: Up
    scales: Tensor  # one for each row
    squared: bool


class HiddenGradient(NamedTuple):
    dz: Tensor  # e5m2
    dz_shuffled: Tensor
    activation_shuffled: Tensor
    sums: Tensor  # of dz's columns, in parts
    products: Tensor  # of each row of dz and z - bias, over `span`, in parts


class Targets(NamedTuple):
    """One entry for each token."""

    columns: Tensor
    left: Tensor  # factor of the target's logit
    right: Tensor


def largest_norm(matrix: Tensor) -> Tensor:
    """Of the rows. It bounds every entry, and every inner product with a unit vector."""
    return torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).amax()


def ceiling(squared: bool) -> float:
    """The z whose activation is the largest value."""
    return LARGEST**0.5 if squared else LARGEST


def span(squared: bool) -> float:
    """More than z - bias can be, at any width that a stand-in takes."""
    return 4 * ceiling(squared)


def gradient_unit(squared: bool) -> float:
    """What turns dy @ w_down, both at their bounds, into a dz of an eighth of its range. fp16 can then sum four."""
    return 1 / (8 * LARGEST * (2 * ceiling(squared) if squared else 1))


def shuffled(tokens: int, device: torch.device) -> Tensor:
    """Where each token stands in a transposed matrix. It is the order in which an epilogue's lanes hold them."""
    token = torch.arange(tokens, device=device)
    return token & ~60 | (token & 12) << 2 | (token & 48) >> 2


def quantize(
    x: Tensor, scale: Tensor, dtype: torch.dtype, layouts: tuple[Layout, ...], factors: Tensor | None = None
) -> list[Scaled]:
    """x in each of the layouts, with each row multiplied by its entry of `factors`."""
    data = round_to(x if factors is None else x * factors[:, None], scale, dtype)
    return [Scaled(_laid_out(data, layout), scale) for layout in layouts]


def activate(activation: Activation, tiles: Tiles | None, saturated: Tensor | None) -> Tensor:
    """Packs the result too, if there are `tiles`, and adds the number of its largest values to `saturated`."""
    z = _product(activation.up, activation.scales).half()
    r = unsigned_relu(z)
    h = (r * r if activation.squared else r).clamp(max=LARGEST).to(E4M3)
    if tiles is not None:
        pack(h, tiles)
    if saturated is not None:
        saturated += (h.view(torch.uint8) >= 0x7E).sum()
    return h


def recompute_misses(activation: Activation, tiles: Tiles) -> Tensor:
    """A matrix that has the activation in the tiles that missed."""
    return activate(activation, None, None)


def add_to_stream(h: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    total = stream + _product(Up(h, weight, bias), scales).type_as(stream)
    return total, sum_squares(total)


def differentiate(
    dy: Tensor, w_down: Tensor, activation: Activation, h: Tensor, tiles: Tiles | None, dz: Tensor
) -> HiddenGradient:
    """The activation comes from `tiles` where they hold it, and else from h. dz, the result, may be h."""
    if tiles is not None:
        held = torch.empty_like(h)
        unpack(held, tiles)
        h = with_misses_from(h, held, tiles)
    squared = activation.squared
    h_shuffled = _laid_out(h, "shuffled")
    r = h.float().sqrt() if squared else h.float()
    grad = _product(Up(dy, w_down, None), r.new_full((1,), gradient_unit(squared))) * (2 * r if squared else r != 0)
    products = (grad * (r - activation.up.bias)).sum(1)[None] / span(squared)  # type: ignore[operator]
    return HiddenGradient(dz.copy_(grad), _laid_out(dz, "shuffled"), h_shuffled, grad.sum(0, keepdim=True), products)


def through_norm(
    dz: Tensor, weight: Tensor, scales: Tensor, x: Tensor, along: Tensor, d_stream: Tensor
) -> tuple[Tensor, Tensor]:
    """dx, and its column sums in parts."""
    dx = _product(Up(dz, weight, None), scales) - x * along[: len(x), None] + d_stream
    return dx.type_as(x), dx.sum(0, keepdim=True)


def left_factor(up: Up, scales: Tensor, targets: Tensor, cap: Cap) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's logit for its target, its softmax's total, and the head's left factor, plain and shuffled."""
    z = _product(up, scales).bfloat16().float()
    e = cap.of(z).exp()
    left = round_to(e * cap.slope(z), e.new_ones(()), E5M2)
    return z.gather(1, columns_of(targets))[:, 0], e.sum(1), left, _laid_out(left, "shuffled")


def add_product(total: Tensor, a: Tensor, b: Scaled) -> None:
    """total += a @ b.T, both in e5m2. cuBLAS has no such matmul."""
    total += (a.bfloat16() @ b.data.bfloat16().T).float() * b.scale


def add_targets(x: Tensor, dx: Tensor, weight: Scaled, total: Tensor, targets: Targets) -> None:
    """Adds the targets' terms to the gradient of the weight, which the bias's follows, and to dx, which replaces x."""
    inputs = F.pad(x, (0, 1), value=1) * (targets.left * targets.right)[:, None]
    total[:, : inputs.size(1)].index_add_(0, targets.columns, inputs)
    rows = weight.data.view(torch.uint8)[targets.columns].view(E4M3).float()
    torch.addcmul(dx, rows, (targets.left * weight.scale)[:, None], out=x)


def _product(up: Up, scales: Tensor) -> Tensor:
    one = scales.new_ones(())
    product = matmul(Scaled(up.x, one), Scaled(up.weight.T, one), torch.float32) * scales[:, None]
    return product if up.bias is None else product + up.bias


def _laid_out(data: Tensor, layout: Layout) -> Tensor:
    if layout == "plain":
        return data
    rows = F.pad(data.view(torch.uint8), (0, 0, 0, -len(data) % TILE))
    rows = rows[shuffled(len(rows), rows.device)] if layout == "shuffled" else rows  # that order is its own inverse
    return rows.T.contiguous().view(data.dtype)
