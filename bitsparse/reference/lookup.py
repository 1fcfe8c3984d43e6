"""Rows of an embedding table and their gradient, in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Order(NamedTuple):
    """The tokens, sorted, so that the gradients of equal ones can be added up in one order every time."""

    tokens: Tensor  # int32
    places: Tensor  # where each stood

    @classmethod
    def of(cls, tokens: Tensor) -> "Order":
        return cls(*tokens.flatten().int().sort(stable=True))


class Gated(NamedTuple):
    """Each token's row of the table, of which each equal part is multiplied by a gate."""

    table: Tensor
    gates: Tensor  # [tokens, parts]


def add_gated_rows(x: Tensor, tokens: Tensor, gated: Gated) -> Tensor:
    rows = _by_gate(F.embedding(tokens, gated.table), gated.gates)
    return (x + (rows * gated.gates[..., None]).flatten(1)).type_as(x)


def add_to_rows(d_table: Tensor | None, order: Order, grad: Tensor, gated: Gated | None = None) -> Tensor | None:
    """Adds the gradient of each token's row to the table's, if it has one. Returns the gradient of the gates."""
    tokens = torch.empty_like(order.tokens).scatter_(0, order.places, order.tokens)
    d_rows = grad.float()
    d_gates = None
    if gated is not None:
        d_parts = _by_gate(grad, gated.gates)
        d_gates = (d_parts * _by_gate(gated.table[tokens], gated.gates)).sum(2)
        d_rows = (d_parts * gated.gates[..., None]).flatten(1)
    if d_table is not None:
        d_table += d_rows.new_zeros(d_table.shape).index_add_(0, tokens, d_rows).type_as(d_table)
    return d_gates


def _by_gate(rows: Tensor, gates: Tensor) -> Tensor:
    return rows.float().unflatten(1, (gates.size(1), -1))
