"""The back end that torch.compile hands the model's graphs to.

The tracer reads the code that the user wrote, and guards every Python value that it depends on. This module then puts
stand-ins in for the pieces that they provably compute, and compiles the rest as it is.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from bitsparse.blocks import mlp, recompute
from speedrun import compat, lean, segments
from speedrun.lean import pieces
from speedrun.lean.matching import Match


class Plan(NamedTuple):
    """The settings that change a graph. Models with equal plans share their traces."""

    lean: bool
    compile: bool
    ffn_cache: str | None = None  # these two only without lean, whose stand-ins read them as they run
    sign_packing: bool = False


@dataclass(eq=False)
class Program:
    """A graph, ready to run."""

    run: Callable[..., Any]  # of `lean.Options`, then the graph's inputs
    pieces: Counter[str]
    allows_dropping: bool = False

    def __call__(self, options: lean.Options, *inputs: Any) -> Any:
        with recompute.dropping() if options.recompute_attention and self.allows_dropping else nullcontext():
            return self.run(options, *inputs)


def build(plan: Plan, module: fx.GraphModule, inputs: list[Any]) -> Program:
    if not plan.lean and (plan.ffn_cache == "dense" or not torch.is_grad_enabled()):
        whole = compat.inductor(module, inputs) if plan.compile else module
        return Program(lambda options, *inputs: whole(*inputs), Counter())

    allows_dropping = recompute.allows_dropping(module)
    graph = fx.Graph()  # the tracer still needs its own
    options = graph.placeholder("lean_options")
    graph.output(graph.graph_copy(module.graph, {}))
    module = fx.GraphModule(module, graph)
    counts = lean.stand_in(graph, options) if plan.lean else _cache_mlps(plan, module, options)
    if plan.compile:
        segments.compile_between(module, set(options.users))
    module.recompile()
    return Program(module.forward, counts, allows_dropping)


def _cache_mlps(plan: Plan, module: fx.GraphModule, options: fx.Node) -> Counter[str]:
    """Without lean, only the MLPs change: they become `bitsparse.ffn` or a checkpoint, compiled with all the rest."""
    graph, count = module.graph, 0
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        handle = graph.call_function(mlp.handle_of, (options,))
    for piece, match, place in pieces.found(graph, pieces.BARE_MLPS):
        if plan.ffn_cache == "bitsparse":
            with graph.inserting_before(place):
                call = graph.call_function(mlp.packed, (handle, plan.sign_packing), pieces.arguments_of(piece, match))
        else:
            call = _checkpoint(plan, module, match, f"mlp_{count}")
        pieces.replace(match, call)
        count += 1
    return Counter({"MLP": count})


def _checkpoint(plan: Plan, module: fx.GraphModule, match: Match, name: str) -> fx.Node:
    """The weights are cast outside, so that backward does not cast them again."""
    casts = {node for node in match.nodes if node.target in ("type_as", "to", "float")}
    for cast in casts:  # type_as would reach into the checkpoint for its type
        cast.target, cast.args = "to", (cast.args[0], compat.example(cast).dtype)
    graph, nodes = module.graph, sorted(match.nodes - casts)
    inner, inputs, _ = segments.outline(module, nodes)
    module.add_module(name, inner)
    with graph.inserting_before(nodes[-1]):
        run = compat.checkpoint_operator() if plan.compile else checkpoint
        switches: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return graph.call_function(run, (graph.get_attr(name), *inputs), switches)
