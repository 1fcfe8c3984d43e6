"""Recognises the pieces that have kernels, in the terms of the canonical form.

Each recogniser starts from a piece's result and reads down to its inputs. Where the code differs from the kernel it
raises `Mismatch`, which is what `report` shows.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch

from ..blocks.head import MAX_SOFTCAP
from ..reference.head import Cap
from .terms import Layout, Term, Terms

MAX_WIDTH = 8192  # a norm's kernel holds whole rows
_GATED_CHANNELS = 16  # a gate is spread over a multiple of this, the least that a kernel's matmul takes

Found = TypeVar("Found")


class Mismatch(Exception):
    def __init__(self, term: Term, expected: str, found: str = "") -> None:
        if term.kind == "changed":
            found = f"{term.origin.operation}, which may change a tensor in place,"
        super().__init__(f"{found or term.origin.operation} stands where the kernel has {expected}")
        self.term = term


class Norm(NamedTuple):
    x: Term
    gains: Term | None
    width: int
    eps: float


class Linear(NamedTuple):
    product: Term
    x: Term
    weight: Term
    bias: Term | None
    fan_in: int
    fan_out: int


class MLP(NamedTuple):
    up: Linear
    down: Linear
    squared: bool


class Loss(NamedTuple):
    layer: Linear
    targets: Term
    cap: Cap
    padding: int  # last outputs of the layer that are sliced off
    reduction: str
    ignore_index: int


class Embedding(NamedTuple):
    table: Term
    tokens: Term
    norm: Norm


class GatedEmbedding(NamedTuple):
    lookup: Term
    gates: Term  # each is spread over an equal part of a token's row


Product = tuple[float, Counter[Term]]  # a number, and each factor's exponent


@dataclass
class Recogniser:
    """Reads one piece. It looks past roundings to bf16, and lists them: only a piece that runs in bf16 may have any."""

    terms: Terms
    roundings: list[Term] = field(default_factory=list)

    def exact(self, term: Term) -> Term:
        if term.kind != "round":
            return term
        self.roundings.append(term)
        return term.operands[0]

    def require_type(self, dtype: torch.dtype, *terms: Term) -> None:
        """A piece runs in one type. In bf16 a kernel may keep more precision, but in fp32 a rounding is mathematics."""
        differing = [term for term in terms if term.dtype != dtype]
        if dtype != torch.bfloat16:
            differing += self.roundings
        if differing:
            raise Mismatch(differing[0], "one type throughout", found="a change of type")

    def expect(self, term: Term, kind: str, expected: str) -> Term:
        term = self.exact(term)
        if term.kind != kind:
            raise Mismatch(term, expected)
        return term

    def either_way(self, term: Term, read: Callable[[Term, Term], Found]) -> Found:
        """For the operands of a sum or a product. Of two mismatches, it raises the one from deeper down."""
        first, second = term.operands
        try:
            return read(first, second)
        except Mismatch as one:
            try:
                return read(second, first)
            except Mismatch as other:
                raise (other if one.term is self.exact(first) else one) from None

    def row(self, term: Term, width: int, expected: str) -> Term:
        """The vector that the term repeats for each token."""
        vector = self.terms.source(self.exact(term), Layout.of([term.numel // width, width], [0, 1]))
        if vector is None or vector.numel != width:
            raise Mismatch(term, expected)
        return self.exact(vector)

    def norm(self, term: Term) -> Norm:
        def with_gains(normed: Term, gains: Term) -> Norm:
            x, width, eps = self.expect(normed, "norm", "an RMS norm").operands
            return Norm(x, self.row(gains, width, "a gain for each channel"), width, eps)

        term = self.exact(term)
        if term.kind == "mul":
            norm = self.either_way(term, with_gains)
        else:
            x, width, eps = self.expect(term, "norm", "an RMS norm").operands
            norm = Norm(x, None, width, eps)
        if norm.width > MAX_WIDTH:
            raise Mismatch(term, f"at most {MAX_WIDTH}", found=f"a norm of {norm.width} channels")
        return norm

    def norm_before(self, layer: Linear) -> Norm:
        norm = self.norm(layer.x)
        if norm.width != layer.fan_in:
            raise Mismatch(layer.x, f"one of {layer.fan_in}", found=f"a norm of {norm.width} channels")
        return norm

    def linear(self, term: Term) -> Linear:
        def layer(product: Term, bias: Term | None = None) -> Linear:
            product = self.expect(product, "linear", "a linear layer")
            x, weight, fan_in, fan_out = product.operands
            bias = bias and self.row(bias, fan_out, "a bias")
            return Linear(product, x, self.exact(weight), bias, fan_in, fan_out)

        term = self.exact(term)
        return self.either_way(term, layer) if term.kind == "add" else layer(term)

    def added(self, term: Term, read: Callable[[Term], Found]) -> tuple[Found, Term]:
        """A branch, and the residual stream that it is added to."""
        total = self.expect(term, "add", "the addition to the residual stream")
        return self.either_way(total, lambda stream, branch: (read(branch), stream))

    def mlp(self, term: Term) -> MLP:
        down = self.linear(term)
        hidden = self.exact(down.x)
        squared = hidden.kind == "power" and hidden.operands[1] == 2
        relu = self.expect(hidden.operands[0] if squared else hidden, "relu", "ReLU or its square")
        up = self.linear(relu.operands[0])
        if up.fan_out != down.fan_in:
            raise Mismatch(relu, "one hidden width", found="a reshape")
        return MLP(up, down, squared)

    def product(self, term: Term) -> Product:
        term = self.exact(term)
        if term.kind == "scale":
            number, factors = self.product(term.operands[0])
            return number * term.operands[1], factors
        if term.kind == "mul":
            (number, factors), (other_number, others) = map(self.product, term.operands)
            return number * other_number, factors + others
        if term.kind == "power" and term.operands[1] == 2:
            number, factors = self.product(term.operands[0])
            return number**2, factors + factors
        return 1, Counter([term])

    def affine(self, term: Term) -> tuple[Term, float, float]:
        """As x, a factor and a constant."""
        term = self.exact(term)
        if term.kind not in ("scale", "shift"):
            return term, 1, 0
        inner, number = term.operands
        x, factor, constant = self.affine(inner)
        return (x, factor * number, constant * number) if term.kind == "scale" else (x, factor, constant + number)

    def loss(self, term: Term) -> Loss:
        logits, targets, width, reduction, ignore_index = self.expect(term, "cross_entropy", "cross-entropy").operands
        if targets is None:
            raise Mismatch(term, "a plain sum or mean", found=f"cross-entropy with {reduction}")
        z, cap = self._capped(logits)
        is_sliced = z.kind == "view"
        layer = self.linear(z.operands[0] if is_sliced else z)
        classes = Layout.of([layer.product.numel // layer.fan_out, width], [layer.fan_out, 1])
        if not (z.operands[1] == classes if is_sliced else layer.fan_out == width):
            raise Mismatch(z, "each token's logits, or the first of them")
        if targets.dtype != torch.int64 or targets.numel * width != z.numel:
            raise Mismatch(term, "one int64 class for each token", found="another kind of target")
        return Loss(layer, targets, cap, layer.fan_out - width, reduction, ignore_index)

    def _capped(self, logits: Term) -> tuple[Term, Cap]:
        curve, limit, _ = self.affine(logits)  # A constant changes no softmax.
        if curve.kind in ("tanh", "sigmoid"):
            z, slope, constant = self.affine(curve.operands[0])
            if min(limit, slope) <= 0:
                raise Mismatch(curve, "a rising one", found="a cap that falls")
            halving = 2 if curve.kind == "sigmoid" else 1  # sigmoid(t) = (1 + tanh(t / 2)) / 2
            cap = Cap(limit / halving, halving / slope, constant / slope, is_tanh=True)
        else:
            z, cap = self._rooted(curve, limit)
        if cap.limit > MAX_SOFTCAP:
            raise Mismatch(curve, f"one of at most {MAX_SOFTCAP}", found=f"a cap of {cap.limit:g}")
        return z, cap

    def _rooted(self, curve: Term, factor: float) -> tuple[Term, Cap]:
        """factor · number · z / sqrt(inner · z² + constant)."""
        number, factors = self.product(curve)
        roots = [each for each in factors if each.kind == "power" and each.operands[1] == -0.5]
        expected = "a soft cap: tanh, sigmoid or c·z / sqrt(z² + c²)"
        if factors.total() != 2 or len(roots) != 1:
            differing = next(iter(factors))
            raise Mismatch(differing, expected, found="no cap" if differing.kind in ("linear", "add") else "")
        z = next(each for each in factors if each is not roots[0])
        squares, constant = self.expect(roots[0].operands[0], "shift", expected).operands
        inner, squared = self.product(squares)
        if squared != Counter({z: 2}) or min(inner, constant, factor * number) <= 0:
            raise Mismatch(roots[0], expected, found="another function")
        return z, Cap(factor * number / math.sqrt(inner), math.sqrt(constant / inner))

    def mix(self, term: Term) -> list[tuple[Term, Term]]:
        """a·x + b·y, as two pairs of a scalar and a tensor."""

        def weighted(spread: Term, tensor: Term) -> tuple[Term, Term]:
            view = self.expect(spread, "view", "a scalar")
            source, layout = view.operands
            if layout.dimensions != ((view.numel, 0),):
                raise Mismatch(view, "a scalar")
            return self.terms.view(source, Layout((), layout.offset)), tensor

        products = [self.expect(each, "mul", "a product") for each in self.expect(term, "add", "a sum").operands]
        pairs = [self.either_way(product, weighted) for product in products]
        self.require_type(term.dtype, *products)
        return pairs

    def gated_embedding(self, term: Term) -> GatedEmbedding:
        def gated(rows: Term, spread: Term) -> GatedEmbedding:
            lookup = self.expect(rows, "embedding", "an embedding")
            width = lookup.operands[2]
            for part in range(_GATED_CHANNELS, width + 1, _GATED_CHANNELS):
                layout = Layout.of([term.numel // part, part], [1, 0])
                if width % part == 0 and (gates := self.terms.source(spread, layout)):
                    return GatedEmbedding(lookup, gates)
            raise Mismatch(spread, "a gate for each head")

        return self.either_way(self.expect(term, "mul", "a gate"), gated)

    def embedding(self, term: Term) -> Embedding:
        norm = self.norm(term)
        table, tokens, width = self.expect(norm.x, "embedding", "an embedding").operands
        if width != norm.width:
            raise Mismatch(term, f"one of {width}", found=f"a norm of {norm.width} channels")
        return Embedding(table, tokens, norm)
