"""Compiles what lies between the stand-ins of a graph. Equal stretches, such as one in each block, compile once."""

import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from . import compat

# The compiler gains nothing on views and on attention itself, so the unedited model never waits for it.
_VIEWS = {"transpose", "permute", "flatten", "unflatten", "view", "reshape", "contiguous", operator.getitem}
_NOTHING_TO_FUSE = _VIEWS | {F.scaled_dot_product_attention}
_CASTS = {"to", "type_as", "float", "bfloat16"}
_SATURATING = {"sigmoid", torch.sigmoid, "tanh", torch.tanh}
_compiled: dict[Any, Callable[..., Any]] = {}


def _erase_idle_casts(graph: fx.Graph) -> None:
    """Those that return their argument. They would have a stretch compiled for nothing, or tell equal ones apart."""
    for node in graph.nodes:
        is_cast = node.op == "call_method" and node.target in _CASTS and compat.example(node) is not None
        if is_cast and compat.example(node) is compat.example(node.args[0]):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _widen_saturating(graph: fx.Graph) -> None:
    """Their slope comes from their result, and near 1 bf16 holds little of it. Inductor might keep just that result."""
    for node in list(graph.nodes):
        if node.target in _SATURATING and not node.kwargs and compat.example(node).dtype == torch.bfloat16:
            with graph.inserting_before(node):
                wide = graph.call_method("float", node.args)
                result = graph.create_node(node.op, node.target, (wide,))
            node.op = "call_method"
            node.target = "bfloat16"
            node.args = (result,)


def _outline(module: fx.GraphModule, nodes: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """A graph of these nodes alone, with the nodes that feed it and those of its own that others use."""
    own, graph = set(nodes), fx.Graph()
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in own)
    inputs = [source for source in sources if source.op != "get_attr"]
    copies = {source: graph.placeholder(f"input_{at}") for at, source in enumerate(inputs)}
    for at, node in enumerate([*(source for source in sources if source.op == "get_attr"), *nodes]):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"value_{at}")
        copies[node].meta = dict(node.meta)
    for source in inputs:
        copies[source].meta = {"example_value": compat.example(source)}
    outputs = [node for node in nodes if not own.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(module, graph), inputs, outputs


def run_compiled(module: fx.GraphModule, *inputs: Any) -> Any:
    """Compiles it first, if no equal graph has met inputs of these layouts."""
    return _compiled_for(module, inputs)(*inputs)


def _compiled_for(module: fx.GraphModule, inputs: tuple[Any, ...]) -> Callable[..., Any]:
    storages = [each.untyped_storage() for each in inputs if isinstance(each, Tensor)]
    layouts = tuple(_layout(each, storages) if isinstance(each, Tensor) else each for each in inputs)
    targets = tuple(module if node.op == "get_attr" else node.target for node in module.graph.nodes)
    key = module.code, targets, layouts, compat.global_modes()
    if key not in _compiled:
        _compiled[key] = compat.inductor(module, list(inputs))
    return _compiled[key]


def _compiled_at_first_call(module: fx.GraphModule) -> Callable[..., Any]:
    """Only then are the inputs' strides known. The guards of the whole graph keep them the same from there on."""
    run = None

    def segment(*inputs: Any) -> Any:
        nonlocal run
        run = run or _compiled_for(module, inputs)
        return run(*inputs)

    return segment


def _layout(tensor: Tensor, storages: list[torch.UntypedStorage]) -> tuple[Any, ...]:
    shared_with = storages.index(tensor.untyped_storage())
    kind = type(tensor), tensor.dtype, tensor.device, tensor.requires_grad
    return *kind, tensor.shape, tensor.stride(), tensor.storage_offset(), shared_with


def compile_between(module: fx.GraphModule, calls: Collection[fx.Node]) -> None:
    """Replaces each stretch of nodes between these calls with one call that runs it compiled."""
    graph = module.graph

    def is_fixed(node: fx.Node) -> bool:
        return node in calls or (node.target is operator.getitem and node.args[0] in calls)

    _erase_idle_casts(graph)
    if calls:  # With none, the graph is compiled just as torch.compile would.
        _widen_saturating(graph)
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if isinstance(compat.example(node.args[0]), tuple | list):  # so that no tuple passes between two stretches
            node.all_input_nodes[0].append(node)
    computing = [node for node in graph.nodes if node.op.startswith("call_")]
    stretches = [list(nodes) for fixed, nodes in itertools.groupby(computing, is_fixed) if not fixed]
    for nodes in stretches:
        if all(node.target in _NOTHING_TO_FUSE for node in nodes):
            continue
        inner, inputs, outputs = _outline(module, nodes)
        with graph.inserting_before(nodes[-1].next):
            call = graph.call_function(_compiled_at_first_call(inner), tuple(inputs))
            for at, output in enumerate(outputs):
                result = graph.call_function(operator.getitem, (call, at))
                result.meta = output.meta
                output.replace_all_uses_with(result)
        for node in reversed(nodes):
            graph.erase_node(node)
