"""Make the only rank of a process group work as rank 0 of many, and count what it would send.

Each collective is still called, on the group of one, so the host pays for it. No bytes travel.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from speedrun import ranks

KINDS = "all_reduce", "all_gather", "reduce_scatter", "broadcast"  # on the device; the kind "host" is all the others


class Collectives:
    """`calls` and `nbytes` count by kind. A gather's bytes are those of its result, and a sum's those of its input."""

    def __init__(self, world_size: int, device: torch.device) -> None:
        self._world_size = world_size
        self._device = device
        self.calls: Counter[str] = Counter()
        self.nbytes: Counter[str] = Counter()

    def clear(self) -> None:
        self.calls.clear()
        self.nbytes.clear()

    def per_step(self, steps: int) -> dict[str, float]:
        found = {
            "collectives": sum(self.calls[kind] for kind in KINDS),
            "collective_bytes": sum(self.nbytes[kind] for kind in KINDS),
            "host_collectives": self.calls["host"],
            "host_collective_bytes": self.nbytes["host"],
        }
        for kind in filter(self.calls.get, KINDS):
            found |= {f"{kind}_calls": self.calls[kind], f"{kind}_bytes": self.nbytes[kind]}
        return {key: total / steps for key, total in found.items()}

    @contextmanager
    def pretending(self) -> Iterator[None]:
        """Enter it inside `ranks.joined`, which would wait for the other ranks."""
        flat_gather = self._flat_gather(dist.all_gather_into_tensor)
        of_dist = {
            "get_world_size": lambda group=None: self._world_size,
            "all_reduce": self._in_place("all_reduce", dist.all_reduce),
            "broadcast": self._in_place("broadcast", dist.broadcast),
            "all_gather": self._list_gather(dist.all_gather),
            "all_gather_into_tensor": flat_gather,
            "reduce_scatter_tensor": self._scatter(dist.reduce_scatter_tensor),
        }
        of_ranks = {
            "count": lambda: self._world_size,
            "gather": self._gather_numbers,
            "gather_objects": self._gather_objects,
            "_all_gather": flat_gather,
        }
        with ExitStack() as stack:
            for module, stand_ins in ((dist, of_dist), (ranks, of_ranks)):
                for name, stand_in in stand_ins.items():
                    stack.enter_context(mock.patch.object(module, name, stand_in, create=True))
            yield

    def _count(self, kind: str, tensor: Tensor, copies: int = 1) -> None:
        kind = kind if tensor.device.type == self._device.type else "host"
        self.calls[kind] += 1
        self.nbytes[kind] += copies * tensor.nbytes

    def _in_place(self, kind: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def collective(tensor: Tensor | int, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(tensor, Tensor):  # the loss of a validation on no rows
                return None
            self._count(kind, tensor)
            return real(tensor, *args, **kwargs)

        return collective

    def _flat_gather(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def collective(everyone: Tensor, mine: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._count("all_gather", everyone)
            parts = everyone.view(self._world_size, -1)
            parts[1:].copy_(mine.flatten())
            return real(parts[0], mine.flatten(), *args, **kwargs)

        return collective

    def _list_gather(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def collective(everyone: list[Tensor], mine: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._count("all_gather", mine, self._world_size)
            for theirs in everyone[1:]:
                if not isinstance(theirs, nn.Parameter):  # at a rate of 0, its owner would send it back unchanged
                    theirs.copy_(mine)
            return real(everyone[:1], mine, *args, **kwargs)

        return collective

    def _scatter(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def collective(mine: Tensor, whole: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._count("reduce_scatter", whole)
            return real(mine, whole.view(self._world_size, *mine.shape)[0], *args, **kwargs)

        return collective

    def _gather_numbers(self, values: Iterable[float], *_: object) -> Tensor:
        everyone = torch.tensor([list(values)] * self._world_size, dtype=torch.float64)
        self.calls["host"] += 1
        self.nbytes["host"] += everyone.nbytes
        return everyone

    def _gather_objects(self, mine: Any) -> list[Any]:
        self.calls["host"] += 1
        self.nbytes["host"] += self._world_size * len(pickle.dumps(mine))
        return [mine] * self._world_size
