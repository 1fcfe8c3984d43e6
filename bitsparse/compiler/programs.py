"""Turns a traced graph into a program: stand-ins where they are proved right, and the rest compiled as it is."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.utils.checkpoint import checkpoint

from ..blocks import mlp, recompute
from ..blocks.options import Options
from . import compat, rewriting, segments
from .canonical import Form
from .causal import Deterministic
from .operations import subgraphs_of
from .pieces import QKV_WITHOUT_NORM, Pieces


class Plan(NamedTuple):
    """The choices that change a graph. Models with equal plans share their traces."""

    lean: bool
    inductor: bool
    ffn_cache: str | None = None  # these two only without lean, whose stand-ins read them as they run
    sign_packing: bool = False
    deterministic: Deterministic = False  # only with lean

    @property
    def is_eager(self) -> bool:
        return not self.lean and not self.inductor and self.ffn_cache == "dense"


@dataclass(eq=False)
class Program:
    """A graph, ready to run."""

    run: Callable[..., Any]  # of `Options`, then the graph's inputs
    pieces: Pieces
    allows_dropping: bool  # q, k and v, which backward then recomputes

    def __call__(self, options: Options, *inputs: Any) -> Any:
        recomputes = options.recompute_attention and self.allows_dropping
        with recompute.dropping() if recomputes else nullcontext():
            return self.run(options, *inputs)


def build(plan: Plan, traced: fx.GraphModule) -> Program:
    graph = fx.Graph()  # the tracer still needs its own
    options = graph.placeholder("lean_options")
    graph.output(graph.graph_copy(traced.graph, {}))
    module = fx.GraphModule(traced, graph)

    pieces = Pieces()
    switches: set[fx.Node] = set()
    may_split = True
    if plan.lean:
        form = Form(graph)
        pieces = rewriting.stand_in(graph, form, options, plan.inductor, plan.deterministic)
        switches = form.operations.switches
        may_split = not form.operations.unknown_switch
    elif plan.ffn_cache != "dense" and torch.is_grad_enabled():
        pieces = _cache_mlps(plan, module, options)
    if not plan.inductor or (plan.lean and may_split):
        pieces.add(_keep_checkpoints(plan, module, options))
    if plan.inductor:
        calls = set(options.users)
        segments.compile_between(module, calls | switches if calls else calls)
    module.recompile()
    has_qkv = pieces.counts["qkv"] + pieces.counts[QKV_WITHOUT_NORM] > 0
    return Program(module.forward, pieces, has_qkv and recompute.allows_dropping(traced))


def _keep_checkpoints(plan: Plan, module: fx.GraphModule, options: fx.Node) -> Pieces:
    """The tracer turns a user's checkpoint into a mere hint for Inductor. This makes it a checkpoint of a program."""
    pieces = Pieces()
    for node in module.graph.find_nodes(op="call_function", target=compat.checkpoint_operator()):
        (body,) = subgraphs_of(node)
        if compat.is_selective(body):
            continue
        program = build(plan if plan.lean else plan._replace(ffn_cache="dense"), body)
        pieces.add(Pieces(program.pieces.counts, program.pieces.misses))
        name = node.all_input_nodes[0]
        node.target = _checkpointed(program)
        node.args = (options, *node.args[1:])
        node.kwargs = {}
        if not name.users:
            module.graph.erase_node(name)
    return pieces


def _checkpointed(program: Program) -> Callable[..., Any]:
    def run_checkpointed(options: Options, *inputs: Any) -> Any:
        # What it keeps lives only from its recomputation to its backward, so packing that would save nothing.
        keeping_all = replace(options, ffn_cache="dense", arena=None, recompute_attention=False)
        return checkpoint(functools.partial(program, keeping_all), *inputs, use_reentrant=False)

    return run_checkpointed


def _cache_mlps(plan: Plan, module: fx.GraphModule, options: fx.Node) -> Pieces:
    """Without lean, only the MLPs change: they become `bitsparse.ffn` or a checkpoint, compiled with all the rest."""
    graph = module.graph
    form = Form(graph)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        handle = graph.call_function(mlp.handle_of, (options,))

    def packed(arguments: dict[str, Any]) -> fx.Node:
        return graph.call_function(mlp.packed, (handle, plan.sign_packing), arguments)

    def checkpointed(arguments: dict[str, Any]) -> fx.Node:
        tensors = {name: node for name, node in arguments.items() if isinstance(node, fx.Node)}
        name = f"mlp_{len(list(module.children()))}"
        module.add_module(name, _plain_mlp(list(tensors), arguments["squared"]))
        run = compat.checkpoint_operator() if plan.inductor else checkpoint
        switches: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return graph.call_function(run, (graph.get_attr(name), *tensors.values()), switches)

    return rewriting.cache_mlps(graph, form, options, packed if plan.ffn_cache == "bitsparse" else checkpointed)


def _plain_mlp(names: list[str], squared: bool) -> fx.GraphModule:
    """A graph of these among x, w_up, b_up, w_down and b_down."""
    graph = fx.Graph()
    inputs = {name: graph.placeholder(name) for name in names}
    hidden = graph.call_function(F.linear, (inputs["x"], inputs["w_up"], inputs.get("b_up")))
    hidden = graph.call_function(torch.relu, (hidden,))
    if squared:
        hidden = graph.call_function(torch.square, (hidden,))
    graph.output((graph.call_function(F.linear, (hidden, inputs["w_down"], inputs.get("b_down"))),))
    return fx.GraphModule({}, graph)
