"""The canonical form: terms, in which equal mathematics is one and the same object.

A term stands for a tensor's numbers in row-major order, without a shape, so a reshape changes nothing. These are the
kinds, with their operands:

    view(x, layout)       any selection, transposition or broadcast
    round(x)              fp32 to bf16. The way back changes no number, and leaves no term
    scale(x, number), shift(x, number), power(x, number), add(x, y), mul(x, y)
    relu(x), tanh(x), sigmoid(x), cos(x), sin(x), arange(count), mean(x, width), cat(x, y, width)
    norm(x, width, eps), linear(x, weight, fan_in, fan_out), embedding(table, tokens, width)
    log_softmax(x, width), cross_entropy(logits, targets, width, reduction, ignore_index)
    attention(q)          which is never equal to another term
    opaque, changed       anything else; the second kind may change in place, so no stand-in may touch it
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

_COMMUTE_WITH_VIEWS = ("round", "scale", "power")


class Layout(NamedTuple):
    dimensions: tuple[tuple[int, int], ...]  # sizes and strides
    offset: int = 0

    @classmethod
    def of(cls, sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Layout":
        """With as few dimensions as can be, so that equal layouts compare equal."""
        merged: list[tuple[int, int]] = []
        for size, stride in zip(sizes, strides, strict=True):
            if size == 1:
                continue
            if merged and merged[-1][1] == size * stride:
                size *= merged.pop()[0]
            merged.append((size, stride))
        return cls(tuple(merged), offset)

    @property
    def numel(self) -> int:
        return math.prod(size for size, _ in self.dimensions)


class Origin(NamedTuple):
    """Where a term was first computed."""

    node: fx.Node
    operation: str


@dataclass(eq=False, frozen=True)
class Term:
    kind: str
    operands: tuple[Any, ...]
    numel: int
    dtype: torch.dtype  # in which it was computed
    origin: Origin

    def __repr__(self) -> str:
        return f"<{self.kind} at {self.origin.node}>"


def unrounded(term: Term) -> Term:
    return term.operands[0] if term.kind == "round" else term


class Terms:
    """Makes the terms of one graph, each once."""

    def __init__(self) -> None:
        self.origin: Origin  # of the terms that are made from now on
        self.all: dict[Any, Term] = {}

    def make(self, kind: str, *operands: Any, numel: int | None = None, dtype: torch.dtype | None = None) -> Term:
        """By default it has the size and the type of its first operand."""
        numel = operands[0].numel if numel is None else numel
        dtype = dtype or operands[0].dtype
        return self.all.setdefault((kind, operands, numel, dtype), Term(kind, operands, numel, dtype, self.origin))

    def unique(self, kind: str, like: torch.Tensor, *operands: Any) -> Term:
        term = Term(kind, operands, like.numel(), like.dtype, self.origin)
        self.all[term] = term
        return term

    def view(self, x: Term, layout: Layout) -> Term:
        if layout == Layout.of([x.numel], [1]):
            return x
        if x.kind in _COMMUTE_WITH_VIEWS:
            inner, *numbers = x.operands
            return self.make(x.kind, self.view(inner, layout), *numbers, dtype=x.dtype)
        return self.make("view", x, layout, numel=layout.numel)

    def source(self, x: Term, layout: Layout) -> Term | None:
        """The term of which x is this view, if there is one."""
        if x.kind == "view" and x.operands[1] == layout:
            return x.operands[0]
        if layout == Layout.of([x.numel], [1]):
            return x
        if x.kind in _COMMUTE_WITH_VIEWS and (inner := self.source(x.operands[0], layout)):
            return self.make(x.kind, inner, *x.operands[1:], dtype=x.dtype)
        return None

    def power(self, x: Term, exponent: float, dtype: torch.dtype) -> Term:
        if x.kind == "power" and {x.operands[1], exponent} == {0.5, -1}:
            return self.make("power", x.operands[0], -0.5, dtype=dtype)
        return self.make("power", x, exponent, dtype=dtype)

    def mul(self, x: Term, y: Term, dtype: torch.dtype) -> Term:
        if x is y:
            return self.power(x, 2, dtype)
        return self._as_norm(x, y, dtype) or self._as_norm(y, x, dtype) or self.make("mul", x, y, dtype=dtype)

    def _as_norm(self, x: Term, factor: Term, dtype: torch.dtype) -> Term | None:
        """A norm that was written by hand: x, perhaps with its gains, times rsqrt(mean(x²) + eps)."""
        root = unrounded(factor)
        if root.kind != "power" or root.operands[1] != -0.5:
            return None
        spread = root.operands[0]
        total = spread.operands[0] if spread.kind == "view" else spread
        if total.kind != "shift" or total.operands[0].kind != "mean":
            return None
        mean, eps = total.operands
        squares, width = mean.operands
        if squares.kind != "power" or squares.operands[1] != 2:
            return None
        if spread is not self.view(total, Layout.of([total.numel, width], [1, 0])):
            return None
        normed = squares.operands[0]
        norm = self.make("norm", normed, width, eps, dtype=dtype)
        if factor is not root:
            norm = self.make("round", norm, dtype=torch.bfloat16)
        if x is normed:
            return norm
        if x.kind == "mul" and normed in x.operands:
            gains = x.operands[1 - x.operands.index(normed)]
            return self.make("mul", norm, gains, dtype=dtype)
        return None
