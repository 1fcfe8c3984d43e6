"""Every private part of PyTorch that the compiler relies on. After an upgrade, look here first.

Importing the tracer takes seconds, so that happens inside the functions.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, any_torch_dispatch_mode_on_stack

from ..storage.arena import Arena

__all__ = ["FakeTensorMode", "TorchDispatchMode"]

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
Operator = torch._ops.OpOverload

leaves = _pytree.tree_leaves
map_only = _pytree.tree_map_only
in_dispatch_mode = any_torch_dispatch_mode_on_stack  # one that the tracer does not work under
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp._enter_autocast
EXIT_AUTOCAST = torch.amp._exit_autocast
# These update running statistics, though their schemas do not say so.
_SECRETLY_MUTABLE = ("batch_norm", "instance_norm", "rrelu", "fused_moving_avg")


def storage_users(tensor: Tensor) -> int:
    """A count that rises with each other tensor on the same storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def example(argument: Any) -> Any:
    """What the tracer found a node of its graph to hold: fake tensors, which alias as the real ones will."""
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def is_plain(value: object) -> bool:
    """Whether an `example` stands for an ordinary tensor, of sizes that are known."""
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(value) and all(type(n) is int for n in value.shape)


def name_of(operator: Operator) -> str:
    """Such as "aten.add", for all its overloads."""
    return str(operator.overloadpacket)


def is_mutable(operator: Operator) -> bool:
    return operator._schema.is_mutable or any(name in name_of(operator) for name in _SECRETLY_MUTABLE)


def named_arguments(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of them, with the defaults that the dispatcher left out."""
    schema = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def is_operator(target: object) -> bool:
    """Whether it was registered with a schema, which says what it changes."""
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_torch_function(target: object) -> bool:
    """Whether it is one of PyTorch's or Python's functions on tensors, and not a helper of the tracer's."""
    module = getattr(target, "__module__", None) or "torch"
    if module.startswith(("torch._dynamo", "torch._higher_order_ops", "torch._functorch")) or is_higher_order(target):
        return False
    return module.split(".")[0] in ("torch", "_operator", "builtins", "math")


def is_harmless_switch(target: object) -> bool:
    """Whether a node without tensors changes nothing that a stand-in depends on."""
    module = getattr(target, "__module__", None) or ""
    return target is torch._C._log_api_usage_once or module.startswith("torch.nn.attention")


def checkpoint_operator() -> Callable[..., Any]:
    """What the tracer makes of torch.utils.checkpoint: it takes a graph, and that graph's inputs."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint


def is_selective(body: fx.GraphModule) -> bool:
    """Whether the checkpoint of this graph has a `context_fn`, which chooses among its operations."""
    return "_checkpoint_context_fn" in body.meta


def traced_code() -> CodeType:
    """In a back end of torch.compile: the function whose graph it was given."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


def inlined_code() -> list[CodeType]:
    """In a back end: every function that the tracer read for this graph."""
    return list(torch._guards.TracingContext.get_traced_code() or ())


def traced_whole(function: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    """Raises one of `tracer_refusals` where torch.compile would break the graph."""
    import torch._dynamo

    return torch._dynamo.optimize(backend, error_on_graph_break=True, dynamic=False)(function)


def without_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs an earlier trace whose guards hold, and otherwise the function itself."""
    import torch._dynamo

    return torch._dynamo.run(function)


def tracer_refusals() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.Unsupported, exc.UserError, exc.TorchRuntimeError, exc.UncapturedHigherOrderOpError


def explain_refusal(error: Exception) -> str:
    """In one line, with the user's file and line."""
    libraries = Path(torch.__file__).parent, Path(__file__).parents[1]
    stack = getattr(error, "real_stack", None) or ()
    frames = [frame for frame in stack if not any(map(Path(frame.filename).is_relative_to, libraries))]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    return f"{place}the tracer stops here ({str(error).strip().splitlines()[0]})"


def tracer_settings() -> AbstractContextManager[Any]:
    import torch._dynamo

    return torch._dynamo.config.patch(
        skip_nnmodule_hook_guards=False,  # or a hook that is added after the first pass never fires
        recompile_limit=1024,  # models of one class share their traces, and the runner has limits of its own
        accumulated_recompile_limit=8192,
        optimize_ddp=False,  # which cuts the graph at its buckets, and so through the pieces
    )


def forget_traces(code: CodeType) -> None:
    torch._dynamo.eval_frame.reset_code(code)


def stop_tracing(code: CodeType) -> None:
    """From now on the function runs as Python. The functions that it calls are traced instead."""
    torch._dynamo.eval_frame.skip_code(code)


def is_forced_eager() -> bool:
    import torch._dynamo

    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def forward_hooks(module: nn.Module) -> list[int]:
    """The ids of the hooks that a call of this module runs."""
    every = nn.modules.module
    own = [*module._forward_hooks, *module._forward_pre_hooks, *module._backward_hooks, *module._backward_pre_hooks]
    return [*own, *every._global_forward_hooks, *every._global_forward_pre_hooks]


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside a result of torch.compile."""
    return model._modules.get("_orig_mod") or model


@dataclass(frozen=True)
class _KeepingParameters:
    """Tells the partitioner which inputs cost nothing to keep for backward, as the tracer does for torch.compile.

    Or it would keep a parameter's cast to bf16 instead, and forward would use that rounded value too.
    """

    indices: tuple[int, ...]

    def __call__(self, joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        kwargs["static_lifetime_input_indices"] = list(self.indices)
        return min_cut_rematerialization_partition(joint, inputs, **kwargs)

    def uuid(self) -> str:
        """For the compiler's cache."""
        return repr(self)


def inductor(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """The default back end of torch.compile. What it makes is kept on disk for later processes.

    The cache of whole autograd graphs stays off, since its key misses an edit to a custom operation's backward.
    """
    from torch._functorch import config as autograd
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomPartitionerFn
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    CustomPartitionerFn.register(_KeepingParameters)
    parameters = tuple(index for index, each in enumerate(inputs) if isinstance(each, nn.Parameter))
    patches = {"custom_partitioner_fn": config.custom_partitioner_fn or _KeepingParameters(parameters)}
    # No size is symbolic, but without a ShapeEnv the compiler bypasses its cache.
    context = torch._guards.TracingContext(FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()))
    with torch._guards.tracing(context), autograd.patch(enable_autograd_cache=False):
        return compile_fx(module, inputs, config_patches=patches, ignore_shape_env=True)  # type: ignore[return-value]


def global_modes() -> str:
    """The switches that compiled code depends on: gradients, autocast, determinism, the matmuls' precision."""
    return str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())


def arena_pass(arena: Arena | None) -> int | None:
    """A number that each reset changes."""
    return None if arena is None else arena._pass


def keeps_graph() -> bool:
    """In backward: whether it was called with retain_graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextmanager
def refusing_waits() -> Iterator[None]:
    """An operation that would wait for the GPU raises a RuntimeError instead."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
