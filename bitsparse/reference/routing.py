"""The order in which `routed_ffn` lays out its rows: one for each choice of each token, sorted by expert."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """All int32. Choices that name no expert come last, from `ends[-1]` on."""

    choices: Tensor  # [rows]: each row's index into the flattened choices
    rows: Tensor  # [tokens, choices]: the inverse
    ends: Tensor  # [experts]: where each expert's rows end

    @property
    def tokens(self) -> Tensor:
        return self.choices // self.rows.size(1)

    @property
    def has_expert(self) -> Tensor:
        return torch.arange(len(self.choices), device=self.ends.device) < self.ends[-1]


def route(experts: Tensor, count: int) -> Routing:
    """Without a wait for the device."""
    ordered, order = torch.where(experts < 0, count, experts).clamp_(max=count).int().flatten().sort(stable=True)
    numbers = torch.arange(max(len(order), count), dtype=torch.int32, device=experts.device)
    rows = numbers.new_empty(experts.shape)
    rows.view(-1).scatter_(0, order, numbers[: len(order)])
    return Routing(order.int(), rows, torch.searchsorted(ordered, numbers[:count], right=True, out_int32=True))
