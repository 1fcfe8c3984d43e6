"""Sums gradients over the ranks, in a few large collectives that follow the last backward pass.

A replayed pass leaves its gradients in these very buffers, so nothing is copied.
"""

import torch.distributed as dist
from torch import Tensor, nn

from bitsparse.compiler import flat
from speedrun import ranks


def side_by_side(model: nn.Module) -> list[Tensor]:
    """The buffers that now hold every `.grad`, with zeros for a missing one. A single rank needs none."""
    if ranks.count() == 1:
        return []
    return [bucket.gather() for bucket in flat.buckets(model.parameters())]


def sum_over_ranks(model: nn.Module) -> None:
    """Every rank ends with the summed `.grad`. Frozen parameters are left out, so all ranks must freeze the same."""
    for buffer in side_by_side(model):
        dist.all_reduce(buffer)
