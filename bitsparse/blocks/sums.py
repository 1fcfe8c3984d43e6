"""A bias's gradient is the column sums of its layer's gradient. The stand-in that makes that gradient has them free.

So it notes them on the gradient, for the stand-in before it. But any code that gets hold of the gradient on its way
can change it unseen, through `.data` or in a kernel. A note therefore counts only when it goes from one node straight
to the next, past no hook.
"""

from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..reference.lean import Layers
from .gradients import rows_of


class Receiver(NamedTuple):
    """Stands for the node of a stand-in that has use for the sums."""

    tensor_hooks: Sized  # of its output, including those that are set later


class _Note(NamedTuple):
    receiver: Receiver
    version: int  # which autograd raises when it adds another gradient to this one
    sums: Tensor


def expect(output: Tensor) -> None:
    """Makes a receiver of the stand-in that has just returned this output."""
    node: Any = output.grad_fn
    if node is not None:
        node.as_receiver = Receiver(compat.hooks_of(output.register_hook))


def receiver_of(x: Tensor) -> Receiver | None:
    """In forward: who will get the gradient of this input."""
    return getattr(x.grad_fn, "as_receiver", None)


def send(node: Any, receiver: Receiver | None, grad: Tensor, sums: Tensor | None) -> Tensor:
    """In the backward of `node`: notes the sums on the gradient, and returns that."""
    if receiver is not None and sums is not None and not compat.hooks_of(node.register_hook):
        vars(grad)["column_sums"] = _Note(receiver, compat.version(grad), sums)
    return grad


def receive(node: Any, grad: Tensor, layer: Layers) -> Tensor:
    """In the backward of `node`: [parts, width], whose rows add up to the gradient of the layer's bias."""
    if layer.biases[0] is None:
        return grad.new_empty(0, grad.size(-1), dtype=torch.float32)
    note: _Note | None = vars(grad).get("column_sums")
    if note is not None and note.receiver is node.as_receiver and note.version == compat.version(grad):
        is_hooked = note.receiver.tensor_hooks or compat.hooks_of(node.register_prehook)
        if not is_hooked:
            return note.sums
    return rows_of(grad).sum(0, keepdim=True, dtype=torch.float32)
