"""Every private part of PyTorch that the library relies on, and every name that Triton changed.

After an upgrade, look here first.
"""

from collections.abc import Callable, Sized
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.utils.hooks import RemovableHandle

Function = TypeVar("Function", bound=Callable[..., Any])

REPLICATE = "_replicate_for_data_parallel"  # the method with which nn.DataParallel copies a module
scaled_mm = torch._scaled_mm
dispatch_modes = torch._C._len_torch_dispatch_stack  # how many are in force
is_batched = torch._C._functorch.is_legacy_batchedtensor  # as is_grads_batched=True makes a gradient
in_func_transform = torch._C._are_functorch_transforms_active
forbid_saved_hooks = torch._C._autograd._saved_tensors_hooks_disable  # with which a traced torch.func.grad starts


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """By cuDNN where PyTorch would choose it, or else by its flash kernel. Also each softmax total's logarithm."""
    chosen = torch._fused_sdp_choice(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    if chosen == SDPBackend.CUDNN_ATTENTION.value:
        out, log_totals, *_ = torch._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, is_causal=True, scale=scale
        )
    else:
        out, log_totals, *_ = torch._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale=scale)
    return out, log_totals.view(q.shape[:3])


def saved_hooks() -> tuple[Callable, Callable] | None:
    """The saved-tensor hooks in force. Only the innermost pair runs."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


def in_backward() -> bool:
    """Whether autograd is running. A forward that is called then is being recomputed."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Runs the callback when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(parameter: Tensor) -> bool:
    """In backward: whether this parameter's gradient goes straight to `.grad`, past no Python hook that would read it.

    Hooks that were set from C++ do not show.
    """
    if not (parameter.is_leaf and parameter.requires_grad) or parameter._backward_hooks:
        return False
    accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
    if hooks_of(accumulator.register_prehook) or hooks_of(accumulator.register_hook):
        return False
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # its answer under torch.autograd.grad
        return False


def hooks_of(register: Callable[[Any], RemovableHandle]) -> Sized:
    """A live view of the hooks that this method of a tensor or a node sets. Only a new hook's handle leads to them."""
    with register(lambda *_: None) as handle:
        hooks = handle.hooks_dict_ref()
    assert hooks is not None
    return hooks


def bare_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an autograd function, without the host time that it spends on `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def on_current_device(tensor: Tensor) -> bool:
    """Whether Triton would launch where the tensor is."""
    return not tensor.is_cuda or tensor.get_device() == torch.cuda.current_device()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """When the compiler of torch 2.11 traces a direct call of this, it answers True whatever it is doing."""
    return torch.compiler.is_exporting()


def with_side_effects(function: Callable[..., None], *args: Any) -> None:
    """Calls a function that sets attributes, which a compiled checkpoint would otherwise refuse."""
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
    else:
        function(*args)


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the result of `torch.compile`, or was compiled in place."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a shared or missing child under each of its names."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own, by name."""
    return module._parameters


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


def gluon_inline_asm() -> Callable | None:
    """The form that takes a buffer in shared memory, which Triton has from 3.9 on."""
    from triton.experimental.gluon import language

    return getattr(language, "inline_asm", None)


def gluon_start_load() -> Callable:
    from triton.experimental.gluon.language.nvidia.hopper import tma

    return getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
