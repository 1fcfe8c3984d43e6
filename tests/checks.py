"""What the library's and the lean path's tests share."""

import gc
import os

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bitsparse.storage.format import BITS_DTYPE

# Kernel tests run on a GPU, and on a CPU in the process that test_interpreter.py starts.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DEVICE = "cpu" if INTERPRETING else "cuda"
needs_kernels = [] if INTERPRETING else [pytest.mark.gpu]


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30)).item()


def bits(x):
    return x.view(BITS_DTYPE[x.dtype])


def random_bits(shape, dtype, density, signed=True):
    """Any bit pattern of the type, NaNs and subnormals among them, on the CPU."""
    limits = torch.iinfo(BITS_DTYPE[dtype])
    values = torch.randint(limits.min if signed else 1, limits.max + 1, shape, dtype=BITS_DTYPE[dtype])
    return (values * (torch.rand(shape) < density)).view(dtype)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {StorageWeakRef(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := StorageWeakRef(tensor.untyped_storage())) not in given:
                self.made[storage] = tensor.untyped_storage().nbytes()
        return result


def bytes_left_by(run):
    """The bytes that `run` allocates and that live as long as its result, whatever holds them."""
    with _Recorder() as recorder:
        result = run()
    gc.collect()
    return sum(nbytes for storage, nbytes in recorder.made.items() if not storage.expired()), result


def saved_by(run):
    """The tensors that `run` saves for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run()
    return saved
