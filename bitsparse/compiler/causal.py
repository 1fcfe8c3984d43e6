"""With `deterministic`: gives each causal attention a backward that repeats exactly."""

import torch
import torch.nn.functional as F

from ..blocks import causal
from .operations import Call
from .pieces import ATTENTION, Miss, location
from .rewriter import Rewriter

_TENSORS = "query", "key", "value"


def replace(rewriter: Rewriter) -> None:
    """The stand-in takes the place of one call, at that same place, so no other code can tell."""
    for node in rewriter.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        run = rewriter.form.operations.runs.get(node)
        reason = _why_not(run.calls[-1]) if run else "a tensor of a special kind"
        if run is None or reason:
            rewriter.pieces.misses.append(Miss(ATTENTION, f"{location(node)}: the kernel does not take {reason}"))
            continue
        arguments = run.calls[-1].arguments
        scale = arguments["query"].size(-1) ** -0.5 if arguments["scale"] is None else arguments["scale"]
        given = dict(zip(_TENSORS, node.args, strict=False)) | node.kwargs
        node.target = causal.attend
        node.args = (rewriter.options, *(given[name] for name in _TENSORS), scale)
        node.kwargs = {}
        rewriter.pieces.counts[ATTENTION] += 1


def _why_not(call: Call) -> str:
    q, k, v = (call.arguments[name] for name in _TENSORS)
    if not call.arguments["is_causal"] or call.arguments["attn_mask"] is not None:
        return "another mask than is_causal"
    if call.arguments["dropout_p"]:
        return "dropout"
    if q.dtype != torch.bfloat16:
        return "another type than bf16"
    if q.ndim != 4 or k.shape != v.shape or k.shape[:1] + k.shape[2:] != q.shape[:1] + q.shape[2:]:
        return "q, k and v that differ in more than their number of heads"
    if q.size(3) not in causal.HEAD_WIDTHS or len(q) > causal.MAX_ROWS or q.size(1) % k.size(1):
        return f"the shape {list(q.shape)}"
    return ""
