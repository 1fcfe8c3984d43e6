"""Lays gradients side by side in a few large buffers, so that one operation clears or sums many of them.

The layout depends on the parameters alone. So ranks agree on it, and code that sums gradients finds those of a replayed
pass already in place.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

_BUCKET_BYTES = 2**28  # unless one parameter is larger
_ALIGNMENT_BYTES = 256


@dataclass
class Bucket:
    """The layout of one buffer."""

    parameters: list[Tensor] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    strides: list[tuple[int, ...]] = field(default_factory=list)
    length: int = 0

    def add(self, parameter: Tensor) -> None:
        self.parameters.append(parameter)
        self.offsets.append(self.length)
        dense = parameter if parameter.is_contiguous() else torch.empty_like(parameter, device="meta")
        self.strides.append(dense.stride())
        unit = _ALIGNMENT_BYTES // parameter.itemsize
        self.length += -(-parameter.numel() // unit) * unit

    def new_buffer(self) -> Tensor:
        return self.parameters[0].new_zeros(self.length)

    def view(self, buffer: Tensor, index: int) -> Tensor:
        """The place of one parameter's gradient. Autograd does not count it as a view."""
        return buffer.as_strided(self.parameters[index].shape, self.strides[index], self.offsets[index]).detach()

    def gather(self) -> Tensor:
        """The buffer, with each `.grad` in its place, and zeros for a missing one. Those that are elsewhere move."""
        buffer = self._buffer_in_use()
        is_new = buffer is None
        if buffer is None:
            buffer = self.new_buffer()
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is None:
                parameter.grad = self.view(buffer, index).zero_()
            elif is_new:
                parameter.grad = self.view(buffer, index).copy_(parameter.grad.to_dense())
        return buffer

    def _buffer_in_use(self) -> Tensor | None:
        places = zip(self.parameters, self.offsets, self.strides, strict=True)
        present = [(each.grad, offset, stride) for each, offset, stride in places if each.grad is not None]
        if not present or any(grad.is_sparse for grad, _, _ in present):
            return None
        first = present[0][0]
        storage = first.untyped_storage()
        if storage.nbytes() != self.length * first.itemsize:
            return None
        for grad, offset, stride in present:
            if grad.data_ptr() != storage.data_ptr() + offset * grad.itemsize or grad.stride() != stride:
                return None
        return first.as_strided((self.length,), (1,), 0)


def buckets(parameters: Iterable[Tensor]) -> list[Bucket]:
    """For those that are not frozen."""
    every: list[Bucket] = []
    filling: dict[tuple[torch.device, torch.dtype], Bucket] = {}
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        kind = parameter.device, parameter.dtype
        if kind not in filling or filling[kind].length * parameter.itemsize + parameter.nbytes > _BUCKET_BYTES:
            filling[kind] = Bucket()
            every.append(filling[kind])
        filling[kind].add(parameter)
    return every
