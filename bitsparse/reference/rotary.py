"""The norm and the rotary of q and k, in plain PyTorch.

A turn T takes a pair of channels (a, b) to (a·cos + b·sin, b·cos − a·sin). Tables are used as given, so it also
multiplies the pair's length by ρ = sqrt(cos² + sin²). Backward keeps only the result y. With its gradient g, the
head's factor f and the norm's scale σ, the gradient of the layer's output is

    σ Tᵀ (f g − y ⟨g, y⟩ / (f · width))         if the norm comes last
    σ Tᵀ (f g − y ⟨g, y⟩ / (f · width · ρ²))    if it comes first
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .hidden import Up

SHORTEST = 2.0**-40  # A table's ρ is raised to this, far below rounding, so that y still tells what was turned.
SPARE_POSITIONS = 20  # `turns` goes on past the last position, as the next row of tokens would


class Turning(NamedTuple):
    """Either frequencies, one for each pair of channels, or both tables, as [positions, pairs]."""

    angular_freq: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    direction: int = 1  # -1 negates the sines

    @property
    def source(self) -> Tensor:
        source = self.cos if self.angular_freq is None else self.angular_freq
        assert source is not None
        return source

    def dtype_for(self, activations: torch.dtype) -> torch.dtype:
        """One that holds the tables exactly, or else is finer than the activations."""
        if self.cos is not None and self.sin is not None:
            return torch.promote_types(self.cos.dtype, self.sin.dtype)
        return torch.float16 if activations == torch.bfloat16 else torch.float32


class Heads(NamedTuple):
    """How the layer's outputs are split into q, k and v, and how q and k are normed."""

    width: int  # of a head
    queries: int  # heads of q
    keys: int  # heads of k, and also of v
    positions: int  # tokens in a row
    eps: float
    norm_is_first: bool = True
    q_factor: float = 1.0
    k_factor: float = 1.0

    @property
    def counts(self) -> list[int]:
        return [self.queries, self.keys, self.keys]

    def parts(self, qkv: Tensor) -> list[Tensor]:
        """q, k and v, each as [tokens, heads, width]. They lie one after the other in a flat tensor."""
        tokens = qkv.numel() // (sum(self.counts) * self.width)
        pieces = qkv.split([tokens * count * self.width for count in self.counts])
        return [piece.view(tokens, -1, self.width) for piece in pieces]


class Rotated(NamedTuple):
    """What backward needs of a call of `rotated_qkv`."""

    qkv: Tensor
    head_scales: Tensor
    bias: Tensor | None
    scales: Tensor
    turns: Tensor


class LayerGradient(NamedTuple):
    """Of the layer that makes q, k and v. `lean` explains these."""

    u: Tensor  # [tokens, outputs]
    d_bias: Tensor  # [parts, outputs]; the rows sum to the bias's gradient
    products: Tensor  # [heads of q, k and v, tokens]; the rows sum to ⟨u, z − b⟩

    @classmethod
    def empty(cls, rotated: Rotated, heads: Heads, device: torch.device | str | None = None) -> "LayerGradient":
        """`d_bias` is zeros, with a part for each 64 positions of at least four rows. A back end may use fewer."""
        tokens = len(rotated.scales)
        count = sum(heads.counts)
        parts = math.ceil(heads.positions / 64) * max(tokens // heads.positions, 4)
        outputs = count * heads.width
        return cls(
            u=rotated.qkv.new_empty(tokens, outputs, device=device),
            d_bias=rotated.scales.new_zeros(0 if rotated.bias is None else parts, outputs, device=device),
            products=rotated.scales.new_empty(count, tokens, device=device),
        )


class Part(NamedTuple):
    """q, k or v, with its share of `Rotated` and of the `LayerGradient` that backward fills."""

    y: Tensor  # [tokens, heads, width]
    heads: Heads
    factor: float
    scales: Tensor
    bias: Tensor | None
    head_scales: Tensor | None  # v has neither of these two
    turns: Tensor | None
    gradient: LayerGradient


def parts_of(rotated: Rotated, heads: Heads, gradient: LayerGradient) -> list[Part]:
    parts = []
    first = 0
    for y, factor in zip(heads.parts(rotated.qkv), (heads.q_factor, heads.k_factor, 1.0), strict=True):
        own = slice(first, first + y.size(1))
        columns = slice(own.start * heads.width, own.stop * heads.width)
        is_turned = first < len(rotated.head_scales)
        part = Part(
            y=y,
            heads=heads,
            factor=factor,
            scales=rotated.scales,
            bias=None if rotated.bias is None else rotated.bias[columns],
            head_scales=rotated.head_scales[own] if is_turned else None,
            turns=rotated.turns if is_turned else None,
            gradient=LayerGradient(gradient.u[:, columns], gradient.d_bias[:, columns], gradient.products[own]),
        )
        parts.append(part)
        first = own.stop
    return parts


def make_turns(turning: Turning, positions: int, dtype: torch.dtype) -> Tensor:
    """For each position its cosines and then its sines, for activations of this type."""
    position = torch.arange(positions + SPARE_POSITIONS, device=turning.source.device) % positions
    if turning.cos is None or turning.sin is None:
        angle = position[:, None] * turning.source
        cos, sin = angle.cos(), angle.sin()
    else:
        cos, sin = turning.cos[position].float(), turning.sin[position].float()
        cos = cos.masked_fill(cos.abs() + sin.abs() < SHORTEST, SHORTEST)
    return torch.cat([cos, turning.direction * sin], 1).to(turning.dtype_for(dtype))


def rotated_qkv(up: Up, scales: Tensor, heads: Heads, turns: Tensor) -> tuple[Tensor, Tensor]:
    """q, k and v as `Heads.parts` reads them, and σ as [heads of q and k, tokens]."""
    z = (up.x @ up.weight.T) * scales[:, None] + (0 if up.bias is None else up.bias)
    qk, v = z.unflatten(1, (-1, heads.width)).tensor_split([heads.queries + heads.keys], 1)
    turned = _turn(qk, heads, turns, 1)
    head_scales = torch.rsqrt((qk if heads.norm_is_first else turned).square().mean(2) + heads.eps)
    q, k = (turned * head_scales[..., None] * _factors(heads, z)).tensor_split([heads.queries], 1)
    return torch.cat([q.flatten(), k.flatten(), v.flatten()]).type_as(up.x), head_scales.T.contiguous()


def rotate_backward(part: Part, grad: Tensor) -> None:
    """Fills `part.gradient`, from the gradient of `part.y`."""
    heads = part.heads
    y = part.y.float()
    dz = grad.float()
    products = (dz * y).sum(2, keepdim=True)
    if part.turns is not None and part.head_scales is not None:
        sigma = part.head_scales.T[..., None]
        along = products / (part.factor * heads.width)
        if heads.norm_is_first:
            cos, sin = _cos_and_sin(part.turns, len(y), heads)
            along = along / (cos.square() + sin.square()).tile(2)
        dz = sigma * _turn(part.factor * dz - y * along, heads, part.turns, -1)
        products *= heads.eps * sigma.square()  # A norm leaves no gradient along its input, but for epsilon.
    if part.bias is not None:
        products -= (dz * part.bias.view(-1, heads.width)).sum(2, keepdim=True)
        part.gradient.d_bias[0] = dz.sum(0).flatten()
    part.gradient.u.copy_(dz.flatten(1) * part.scales[:, None])
    part.gradient.products.copy_(products[..., 0].T * part.scales)


def _factors(heads: Heads, like: Tensor) -> Tensor:
    return like.new_tensor([heads.q_factor] * heads.queries + [heads.k_factor] * heads.keys)[:, None]


def _cos_and_sin(turns: Tensor, tokens: int, heads: Heads) -> tuple[Tensor, ...]:
    position = torch.arange(tokens, device=turns.device) % heads.positions
    return turns[position, None].float().chunk(2, dim=-1)


def _turn(x: Tensor, heads: Heads, turns: Tensor, direction: int) -> Tensor:
    """x is [tokens, heads, channels]."""
    a, b = x.chunk(2, dim=-1)
    cos, sin = _cos_and_sin(turns, len(x), heads)
    return torch.cat([a * cos + direction * b * sin, b * cos - direction * a * sin], dim=-1)
