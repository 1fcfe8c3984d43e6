"""Packs tensors as autograd saves them, for code that `ffn` cannot replace.

The code runs as it is and gets back the very bits it saved, so its gradients do not change at all. The price is that
the host waits for the device to learn each tensor's size, and that packing and unpacking are passes of their own.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import compat
from ..packed import Packed, pack, unpack
from ..storage.format import BITS_DTYPE
from .ledger import Call, Record

_SAMPLE = 8192  # values looked at before a whole tensor is packed


@contextlib.contextmanager
def pack_saved() -> Iterator[None]:
    """Within this context, activations that autograd saves are stored without their zeros, where that is smaller.

    Wrap the forward pass; backward can run outside. Parameters, inputs and other tensors that autograd did not compute
    are left alone, since their owners keep them anyway. It has no effect in compiled code or inside a checkpoint.
    """
    with packing(is_computed):
        yield


def is_computed(tensor: Tensor) -> bool:
    return compat.base(tensor).grad_fn is not None


def packing(wanted: Callable[[Tensor], bool], record: Record | None = None) -> contextlib.AbstractContextManager[Any]:
    """Hooks that pack the saved tensors that are `wanted`, and pass what they keep to any hooks already in force."""
    # torch.func.grad allows no hooks, and a checkpoint's drop every tensor and need the same ones again later.
    if torch.compiler.is_compiling() or not compat.saved_hooks_allowed() or under_checkpoint_hooks():
        return contextlib.nullcontext()
    saver = _Saver(wanted, compat.saved_hooks(), record)
    return torch.autograd.graph.saved_tensors_hooks(saver.save, saver.restore)


def under_checkpoint_hooks() -> bool:
    """Whether this is the forward or the recomputation of a checkpoint that is not reentrant."""
    hooks = compat.saved_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def is_hidden(widths: frozenset[int], tensor: Tensor) -> bool:
    """Whether a saved tensor has rows of a hidden width. Weights have too, but are saved transposed."""
    return tensor.ndim > 0 and tensor.shape[-1] in widths and tensor.stride(-1) == 1 and not is_parameter(tensor)


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(compat.base(tensor), nn.Parameter)


def is_packable(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor that fills its storage. Packing a slice would not free the rest."""
    return (
        type(tensor) is Tensor
        and tensor.dtype in BITS_DTYPE
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
    )


class PackedStorage(NamedTuple):
    """All of a tensor's memory, in its order.

    A gate such as relu(gate) * up gives -0.0 wherever it is shut and up is negative. The tile format would store each
    of those as a value, so they are packed as zeros, and one more bit a value says where they stood.
    """

    packed: Packed
    negative_zeros: Tensor | None = None  # uint8, for eight values each

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + (0 if self.negative_zeros is None else self.negative_zeros.nbytes)

    def unpack(self) -> Tensor:
        flat = unpack(self.packed)
        if self.negative_zeros is not None:
            flags = self.negative_zeros[:, None] >> _places_in_a_byte(flat) & 1
            bits = flat.view(BITS_DTYPE[flat.dtype])
            bits.masked_fill_(flags.flatten()[: len(flat)].view(torch.bool), _negative_zero(bits))
        return flat


def pack_if_smaller(tensor: Tensor) -> PackedStorage | None:
    bits = tensor.detach().as_strided((tensor.numel(),), (1,), 0).view(BITS_DTYPE[tensor.dtype])
    # Packing a dense tensor would briefly triple it for nothing, so a sample goes first. Its step must not keep
    # hitting the same columns.
    step = max(1, len(bits) // _SAMPLE)
    while math.gcd(step, len(bits)) > 1:
        step += 1
    sample = bits[::step]
    zeros, negative_zeros = torch.stack([sample == 0, sample == _negative_zero(bits)]).sum(1).tolist()
    pays_for_a_bit = len(sample) / (8 * bits.itemsize)  # zeros that save as much as one bit a value costs
    if negative_zeros > pays_for_a_bit:
        is_negative_zero = bits == _negative_zero(bits)
        flags = F.pad(is_negative_zero.view(torch.uint8), (0, -len(bits) % 8)).view(-1, 8)
        flag_bytes = (flags << _places_in_a_byte(bits)).sum(1, dtype=torch.uint8)
        stored = PackedStorage(pack(bits.masked_fill(is_negative_zero, 0).view(tensor.dtype)), flag_bytes)
    elif zeros >= pays_for_a_bit / 2:
        stored = PackedStorage(pack(bits.view(tensor.dtype)))
    else:
        return None
    return stored if stored.nbytes < bits.nbytes else None


def _negative_zero(bits: Tensor) -> int:
    """The sign bit alone."""
    return torch.iinfo(bits.dtype).min


def _places_in_a_byte(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


class _Saver:
    """Turns each saved tensor into a function that gives it back, and tells a block's record the bytes."""

    def __init__(
        self, wanted: Callable[[Tensor], bool], outer: tuple[Callable, Callable] | None, record: Record | None
    ) -> None:
        self.wanted, self.outer, self.record = wanted, outer, record
        self.call = Call(witness=weakref.ref(self))  # autograd holds on to the hooks of each tensor that it saves
        if record is not None:
            record.add(self.call)
        # A ReLU's output is saved by the ReLU and again by whatever reads it, often as a view. They share one copy.
        self.seen: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, PackedStorage | None]]
        self.seen = weakref.WeakKeyDictionary()

    def save(self, tensor: Tensor) -> Callable[[], Tensor]:
        stored = None
        if is_packable(tensor):
            stored = self._pack_once(tensor) if self.wanted(tensor) else None
        elif (
            self.record is not None and not tensor.is_nested and tensor.layout == torch.strided and self.wanted(tensor)
        ):
            self._leave(tensor)
        if stored is None:
            return self._keep(tensor)
        packed = stored.packed
        shape, strides, layout = tensor.shape, tensor.stride(), (packed.shape, packed.dtype, packed.sign_packing)
        mask, prefix, values = self._keep(packed.mask), self._keep(packed.prefix), self._keep(packed.values)
        negative_zeros = None if stored.negative_zeros is None else self._keep(stored.negative_zeros)

        def load() -> Tensor:
            packed = Packed(*layout, mask(), prefix(), values())
            flags = None if negative_zeros is None else negative_zeros()
            return PackedStorage(packed, flags).unpack().as_strided(shape, strides)

        return load

    def restore(self, saved: Callable[[], Tensor]) -> Tensor:
        if self.record is not None:
            self.call.reached = True
            self.record.ledger.note_backward()
        return saved()

    def _leave(self, tensor: Tensor) -> None:
        kind = type(tensor).__name__ if type(tensor) is not Tensor else tensor.dtype
        what = "slices of larger tensors" if kind in BITS_DTYPE else f"of type {kind}"
        self.call.remark = f"it has hidden tensors that cannot be packed, being {what}"
        self._count(tensor.nbytes, tensor.nbytes)

    def _count(self, dense_bytes: int, kept_bytes: int) -> None:
        self.call.dense_bytes += dense_bytes
        self.call.kept_bytes += kept_bytes

    def _pack_once(self, tensor: Tensor) -> PackedStorage | None:
        storage, contents = tensor.untyped_storage(), (compat.version(tensor), tensor.dtype)
        if storage not in self.seen or self.seen[storage][0] != contents:
            self.seen[storage] = contents, pack_if_smaller(tensor)
            self._count(tensor.nbytes, (self.seen[storage][1] or tensor).nbytes)
        return self.seen[storage][1]

    def _keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        if self.outer is not None:
            return functools.partial(self.outer[1], self.outer[0](tensor))
        return functools.partial(_unchanged, tensor.detach(), compat.version(tensor))


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    # Autograd makes this check itself only while no hooks are set.
    if compat.version(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that is needed for gradient computation has been modified by an "
            f"inplace operation: it is at version {compat.version(tensor)}, and was saved at version {version}"
        )
    return tensor
