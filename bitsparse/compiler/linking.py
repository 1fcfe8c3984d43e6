"""Lets neighbouring stand-ins save each other work."""

import operator
from collections import defaultdict
from typing import Any

from torch import fx

from ..blocks import attention, embedding, mix, mlp
from .compat import example

NORMING = attention.qkv, attention.normed_layers, mlp.mlp  # they start with a norm if they are given its `eps`


def link_residual_stream(graph: fx.Graph) -> None:
    """A stand-in that adds to the stream hands its sums of squares to the next norm.

    A tensor that later code reads again passes through the stand-in, which adds the later gradient on its way back.
    """
    for call in list(graph.nodes):
        if call.target is mix.mix:
            _pass_through(call, "y")
        if call.target not in NORMING or "eps" not in call.kwargs:
            continue
        x: Any = call.kwargs["x"]
        if _comes_with_squares(x) and call.target is not attention.normed_layers:
            call.update_kwarg("squares", _result(x.args[0], 1))
        if call.target is not mlp.mlp:
            _pass_through(call, "x")


def _comes_with_squares(x: Any) -> bool:
    if x.target is not operator.getitem or x.args[1] != 0:
        return False
    source = x.args[0]
    return source.target is mix.mix or (source.target in (attention.project, mlp.mlp) and "stream" in source.kwargs)


def _result(call: fx.Node, index: int) -> fx.Node:
    with call.graph.inserting_after(call):
        return call.graph.call_function(operator.getitem, (call, index))


def _pass_through(call: fx.Node, name: str) -> None:
    """The call returns this argument as its last result."""
    tensor: Any = call.kwargs[name]
    if example(tensor).requires_grad:
        passed = _result(call, -1)
        passed.meta = dict(tensor.meta)
        for user in [user for user in tensor.users if user > passed and user.op != "output"]:
            user.replace_input_with(tensor, passed)


def share_sorted_tokens(graph: fx.Graph, options: fx.Node) -> None:
    """An embedding's gradient needs its tokens sorted, which is done once for all tables."""
    by_tokens: defaultdict[Any, list[fx.Node]] = defaultdict(list)
    for call in graph.nodes:
        if call.target in (embedding.embed, embedding.add_gated):
            by_tokens[call.kwargs["tokens"]].append(call)
    for tokens, calls in by_tokens.items():
        with graph.inserting_before(calls[0]):
            order = graph.call_function(embedding.sort, (options, tokens))
        for call in calls:
            call.update_kwarg("order", order)
