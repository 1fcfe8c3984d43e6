"""Every private part of PyTorch that the library relies on, and every name that Triton changed.

After an upgrade, look here first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

REPLICATE = "_replicate_for_data_parallel"  # the method with which nn.DataParallel copies a module
scaled_mm = torch._scaled_mm
dispatch_modes = torch._C._len_torch_dispatch_stack  # how many are in force
in_func_transform = torch._C._are_functorch_transforms_active


def saved_hooks() -> tuple[Callable, Callable] | None:
    """The saved-tensor hooks in force. Only the innermost pair runs."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a shared or missing child under each of its names."""
    return module._modules


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling the layer runs any hook, of its own or set on every module."""
    own = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    every = nn.modules.module
    forward = every._global_forward_hooks or every._global_forward_pre_hooks
    return bool(own or forward or every._global_backward_hooks or every._global_backward_pre_hooks)


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    return tensor._version


def gluon_barrier() -> Callable:
    from triton.experimental.gluon import language

    return getattr(language, "barrier", None) or language.thread_barrier


def gluon_start_load() -> Callable:
    from triton.experimental.gluon.language.nvidia.hopper import tma

    return getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
