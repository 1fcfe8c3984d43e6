"""Every private part of PyTorch that the library relies on, and every name that Triton changed.

After an upgrade, look here first.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

CHILDREN, PARAMETERS = "_modules", "_parameters"  # among a module's attributes
REPLICATE = "_replicate_for_data_parallel"  # the method with which nn.DataParallel copies a module
scaled_mm = torch._scaled_mm
current_gpu = getattr(torch._C, "_cuda_getDevice", int)  # which a build without CUDA lacks, and is never asked
dispatch_modes = torch._C._len_torch_dispatch_stack  # how many are in force
is_batched = torch._C._functorch.is_legacy_batchedtensor  # as is_grads_batched=True makes a gradient
in_func_transform = torch._C._are_functorch_transforms_active

# Named once, since a small block would feel the lookups.
_any_autocast = torch._C._is_any_autocast_enabled
_is_tracing = torch._C._is_tracing
_graph_task = torch._C._current_graph_task_id
_top_saved_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_every = nn.modules.module


def is_plain_eager() -> bool:
    """Whether a forward pass runs with no autocast, mode, transform, tracer, recomputation or global hook about."""
    return not (
        _any_autocast()
        or dispatch_modes()
        or in_func_transform()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or _graph_task() != -1
        or _top_saved_hooks(False)
        or _every._global_forward_hooks
        or _every._global_forward_pre_hooks
        or _every._global_backward_hooks
        or _every._global_backward_pre_hooks
    )


def is_plain_backward() -> bool:
    """Whether a backward pass runs with no autocast, mode, transform or compiler about, and makes no graph."""
    return not (
        is_dynamo_compiling() or dispatch_modes() or in_func_transform() or is_grad_enabled() or _any_autocast()
    )


def saved_hooks() -> tuple[Callable, Callable] | None:
    """The saved-tensor hooks in force. Only the innermost pair runs."""
    return _top_saved_hooks(False)


def saved_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


def in_backward() -> bool:
    """Whether autograd is running. A forward that is called then is being recomputed."""
    return _graph_task() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Runs the callback when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(parameter: Tensor) -> bool:
    """In backward: whether this parameter's gradient goes straight to `.grad`, past no hook that would read it."""
    if not (parameter.is_leaf and parameter.requires_grad) or parameter._backward_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # its answer under torch.autograd.grad
        return False


def bare_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an autograd function, without the host time that it spends on `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def stream_finder(device: torch.device) -> Callable[[], int]:
    """Gives the current stream's number, for a tenth of the host time that making a `torch.cuda.Stream` takes.

    That is 0 for a GPU's default stream, and -1 where there are no streams.
    """
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else lambda: -1


def on_current_device(tensor: Tensor) -> bool:
    """Whether Triton would launch where the tensor is."""
    return not tensor.is_cuda or tensor.get_device() == current_gpu()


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


def attributes_as_they_are(layer: nn.Module) -> dict[str, Any]:
    """The layer's own, less those in which every module keeps its tensors and the details of its hooks.

    A layer that gains a hook or a child no longer equals its entry.
    """
    watched = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", CHILDREN
    own, common = vars(layer), vars(nn.Module()).keys() - {"training"}
    return {name: own[name] for name in own.keys() - common} | {name: dict(own[name]) for name in watched}


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    return tensor._version


def relauncher(compiled: Any, device: torch.device) -> Callable[..., None]:
    """Launches a kernel that Triton has launched before, given the number of programs and the arguments."""
    run, handles, stream = compiled.run, (compiled.function, compiled.packed_metadata), stream_finder(device)
    knobs = sys.modules["triton"].knobs.runtime

    def launch(programs: int, *arguments: Any) -> None:
        # The profilers' hooks cost host time even when none is set.
        if getattr(hooks := knobs.launch_enter_hook, "calls", hooks):
            compiled[programs, 1, 1](*arguments, stream=stream())
        else:
            run(programs, 1, 1, stream(), *handles, None, None, None, *arguments)

    return launch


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
