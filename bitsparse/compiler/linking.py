"""Lets neighbouring stand-ins save each other a pass over the residual stream."""

import operator
from typing import Any

from torch import fx

from ..blocks import attention, mlp
from .compat import example


def link_residual_stream(graph: fx.Graph) -> None:
    """A stand-in that adds to the stream hands its sums of squares to the next norm.

    The stream also passes through the stand-in before attention, which adds its gradient from later layers on the way.
    """

    def result(call: fx.Node, index: int) -> fx.Node:
        with graph.inserting_after(call):
            return graph.call_function(operator.getitem, (call, index))

    before_attention = attention.qkv, attention.normed_layers
    normed = [node for node in graph.nodes if node.target in (*before_attention, mlp.mlp) and "eps" in node.kwargs]
    for call in normed:
        x: Any = call.kwargs["x"]
        source = x.args[0] if x.target is operator.getitem else None
        is_added = source is not None and source.target in (attention.project, mlp.mlp) and "stream" in source.kwargs
        if is_added and call.target is not attention.normed_layers:
            call.update_kwarg("squares", result(x.args[0], 1))
        if call.target in before_attention and example(x).requires_grad:
            passed = result(call, -1)
            passed.meta = dict(x.meta)
            for user in [user for user in x.users if user > passed and user.op != "output"]:
                user.replace_input_with(x, passed)
