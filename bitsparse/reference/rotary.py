"""The norm and the rotary of q and k, in plain PyTorch.

A turn T takes a pair of channels (a, b) to (a·cos + b·sin, b·cos − a·sin). Tables are used as given, so it also
multiplies the pair's length by ρ = sqrt(cos² + sin²). Backward keeps only the result y. With its gradient g, the
head's factor f and the norm's scale σ, the gradient of the layer's output is

    σ Tᵀ (f g − y ⟨g, y⟩ / (f · width))         if the norm comes last
    σ Tᵀ (f g − y ⟨g, y⟩ / (f · width · ρ²))    if it comes first
"""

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


def rotate_backward(
    qkv: Tensor,
    head_scales: Tensor,
    bias: Tensor,
    scales: Tensor,
    heads: Heads,
    turns: Tensor,
    grads: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    """u, and in parts db and ⟨u, z − b⟩, from the gradients of q, k and v. `lean` explains those."""
    q, k, v = (part.float() for part in heads.parts(qkv))
    dq, dk, dv = (grad.float().view(len(q), -1, heads.width) for grad in grads)
    y = torch.cat([q, k], 1)
    dy = torch.cat([dq, dk], 1)
    sigma = head_scales.T[..., None]
    factors = _factors(heads, y)
    inner = (dy * y).sum(2, keepdim=True)
    along = inner / (factors * heads.width)
    if heads.norm_is_first:
        cos, sin = _cos_and_sin(turns, len(y), heads)
        along = along / (cos.square() + sin.square()).tile(2)
    dz = torch.cat([sigma * _turn(factors * dy - y * along, heads, turns, -1), dv], 1).flatten(1)
    # A norm leaves no gradient along its input, but for epsilon.
    products = (inner * heads.eps * sigma.square()).sum((1, 2)) + (dv * v).sum((1, 2)) - (dz * bias).sum(1)
    return (dz * scales[:, None]).type_as(qkv), dz.sum(0, keepdim=True), (products * scales)[None]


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
