"""Every private part of PyTorch that the trainer relies on. After an upgrade, look here first."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from bitsparse.compat import version


def is_alone(tensor: Tensor) -> bool:
    """Whether no other tensor has its storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2  # the storage's Python object is one


def example(argument: Any) -> Any:
    """What the tracer found a node of its graph to hold: fake tensors, which alias as the real ones will."""
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def mutated_storages(graph: fx.Graph) -> set[torch.UntypedStorage]:
    values = [example(node) for node in graph.nodes]
    return {value.untyped_storage() for value in values if isinstance(value, Tensor) and version(value)}


def nodes_in_other_modes(graph: fx.Graph) -> set[fx.Node]:
    """Those under an autocast, or with gradients switched on or off, inside the traced code."""
    inside, depth, grad = set(), 0, torch.is_grad_enabled()
    for node in graph.nodes:
        if depth or grad != torch.is_grad_enabled():
            inside.add(node)
        if node.target in (torch.amp._enter_autocast, torch.autograd.grad_mode._enter_inference_mode):
            depth += 1
        elif node.target in (torch.amp._exit_autocast, torch.autograd.grad_mode._exit_inference_mode):
            depth -= 1
        elif node.target is torch._C._set_grad_enabled:
            grad = node.args[0]
    return inside


def traced_code() -> CodeType:
    """In a back end of torch.compile: the function whose graph it was given."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


def ends_in_a_break(module: fx.GraphModule) -> str:
    """Why the tracer stopped before the function's end, or nothing."""
    reason: Any = module.compile_subgraph_reason
    return reason.reason.splitlines()[0] if reason.graph_break else ""


def stop_tracing(code: CodeType) -> None:
    """From now on the function runs as Python. The functions that it calls are traced instead."""
    torch._dynamo.eval_frame.skip_code(code)


def configure_tracer() -> None:
    config = torch._dynamo.config
    config.skip_nnmodule_hook_guards = False  # or a hook that is added after the first pass never fires
    config.recompile_limit = max(config.recompile_limit, 256)  # models of one class share this limit
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 4096)


def inductor(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """The default back end of torch.compile."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs)  # type: ignore[return-value]


def checkpoint_operator() -> Callable[..., Any]:
    """What the tracer makes of torch.utils.checkpoint: it takes a graph, and that graph's inputs."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint


def arena_pass(arena: Any) -> int | None:
    """A number that each reset changes."""
    return None if arena is None else arena._pass


def is_plain(value: Tensor) -> bool:
    """Whether an `example` stands for an ordinary tensor, of sizes that are known."""
    fake = type(value) is torch._subclasses.FakeTensor and value.layout == torch.strided
    return (
        fake and not torch._C._functorch.is_functorch_wrapped_tensor(value) and all(type(n) is int for n in value.shape)
    )


def global_modes() -> str:
    """The switches that compiled code depends on: gradients, autocast, determinism, the matmuls' precision."""
    return str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())


def is_opaque(target: Any) -> bool:
    """Whether a function in a traced graph is not PyTorch's own, so that the tracer did not look inside."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(target).startswith(("aten.", "prims.", "bitsparse."))
    return (getattr(target, "__module__", None) or "torch").split(".")[0] not in (
        "torch",
        "_operator",
        "builtins",
        "math",
    )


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
