"""What each node of a traced graph does, as ATen operations, and which tensors something may change in place.

The tracer's nodes are Python calls, of which there are many spellings. Each is run here on fake tensors in inference
mode, where operations reach a dispatch mode before they are decomposed: a linear layer, a norm and cross-entropy are
one operation each, and autocast shows as casts.

Version counters miss many changes, so purity is proved instead: a node counts as pure only if all that it ran is known
to change nothing. The storages that any other node touches count as changed.
"""

import operator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from . import compat
from .compat import example

# Calls that may return their argument without running any operation.
_MAY_DO_NOTHING = {"contiguous", "to", "type_as", "float", "bfloat16", "half", operator.getitem, operator.pos}


class Call(NamedTuple):
    name: str  # such as "aten.add"
    operator: compat.Operator
    arguments: dict[str, Any]
    result: Any


class Run(NamedTuple):
    """A node, run on fake tensors."""

    inputs: dict[fx.Node, Any]
    calls: list[Call]
    result: Any


@dataclass
class Operations:
    runs: dict[fx.Node, Run] = field(default_factory=dict)  # of the pure nodes that are open to view
    impure: set[fx.Node] = field(default_factory=set)
    changed: dict[torch.UntypedStorage, fx.Node] = field(default_factory=dict)  # with the first node that may do it
    switches: set[fx.Node] = field(default_factory=set)  # nodes that set a mode, such as autocast, for those after them
    unknown_switch: fx.Node | None = None
    other_grad_mode: set[fx.Node] = field(default_factory=set)  # than that of the graph as a whole

    def changer_of(self, value: Any) -> fx.Node | None:
        """The node that may change one of these example tensors."""
        return next((self.changed[storage] for storage in storages_of(value) if storage in self.changed), None)


class _Recorder(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.ops.prim.device.default:
            arguments = compat.named_arguments(func, args, kwargs or {})
            self.calls.append(Call(compat.name_of(func), func, arguments, result))
        return result


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf for leaf in compat.leaves(value) if isinstance(leaf, Tensor)]


def storages_of(value: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_of(value) if compat.is_plain(tensor)]


def subgraphs_of(node: fx.Node) -> list[fx.GraphModule]:
    owner = node.graph.owning_module
    attributes = [
        operator.attrgetter(str(each.target))(owner) for each in node.all_input_nodes if each.op == "get_attr"
    ]
    return [attribute for attribute in attributes if isinstance(attribute, fx.GraphModule)]


def find(graph: fx.Graph) -> Operations:
    found = Operations()
    fake_mode = compat.FakeTensorMode()
    grad_enabled = torch.is_grad_enabled()
    autocasts: dict[fx.Node, ExitStack] = {}
    with ExitStack() as all_autocasts:
        for node in graph.nodes:
            if not node.op.startswith("call_"):
                continue
            if grad_enabled != torch.is_grad_enabled():
                found.other_grad_mode.add(node)
            touched = [example(each) for each in (node, *node.all_input_nodes)]
            if tensors_of(touched):
                if not _is_pure(node, fake_mode, found.runs):
                    found.impure.add(node)
                    found.changed = dict.fromkeys(storages_of(touched), node) | found.changed
                continue
            if node.target is compat.SET_GRAD_ENABLED:
                grad_enabled = node.args[0]
            elif node.target is compat.ENTER_AUTOCAST:
                autocasts[node] = all_autocasts.enter_context(ExitStack())
                autocasts[node].enter_context(_autocast(*node.args))
            elif node.target is compat.EXIT_AUTOCAST and node.args[0] in autocasts:
                autocasts[node.all_input_nodes[0]].close()
            elif example(node) is not None:  # arithmetic on numbers
                continue
            elif not compat.is_harmless_switch(node.target):
                found.unknown_switch = found.unknown_switch or node
            found.switches.add(node)
    return found


def _autocast(*arguments: Any) -> AbstractContextManager[Any]:
    return torch.autocast(*arguments)


def _is_pure(node: fx.Node, fake_mode: compat.FakeTensorMode, runs: dict[fx.Node, Run]) -> bool:
    """Adds the node's run to `runs`, if it is pure and has one."""
    if compat.is_higher_order(node.target):  # a checkpoint, an autograd function, flex attention, a Triton kernel
        inner = [find(module.graph) for module in subgraphs_of(node)]
        return bool(inner) and not any(each.impure or each.unknown_switch for each in inner)
    is_known = node.op == "call_method" or compat.is_operator(node.target) or compat.is_torch_function(node.target)
    if node.op == "call_module" or not is_known or not tensors_of(example(node)):
        return False
    examples = {each: example(each) for each in node.all_input_nodes}
    if not all(compat.is_plain(leaf) for leaf in compat.leaves([example(node), examples]) if leaf is not None):
        return node.target is operator.getitem
    try:
        run = _run(node, examples, fake_mode)
    except Exception:  # Whatever cannot be seen through runs as written.
        return False
    if any(compat.is_mutable(call.operator) for call in run.calls) or not (run.calls or node.target in _MAY_DO_NOTHING):
        return False
    runs[node] = run
    return True


def _run(node: fx.Node, examples: dict[fx.Node, Any], fake_mode: compat.FakeTensorMode) -> Run:
    def fresh(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    with torch.inference_mode(), fake_mode:
        inputs = {each: compat.map_only(Tensor, fresh, value) for each, value in examples.items()}
        args: Any = fx.map_arg(node.args, inputs.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, inputs.__getitem__)
        with _Recorder() as recorder:
            if isinstance(node.target, str):
                result = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                result = node.target(*args, **kwargs)
    return Run(inputs, recorder.calls, result)
