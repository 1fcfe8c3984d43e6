"""Gives causal attention a backward that repeats exactly, and lets it do the work of the stand-in before it."""

import itertools
import operator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..blocks import attention, causal
from ..kernels import choice
from .compat import example
from .operations import Call
from .pieces import ATTENTION, Miss, location
from .rewriter import Rewriter

Deterministic = bool | Literal["auto"]

_TENSORS = "query", "key", "value"
_VIEWS = {"transpose", "permute", "view", "reshape", "flatten", "unflatten", "contiguous", torch.transpose}
_CASTS = {"to", "float", "bfloat16"}
_HANDOVER = 4  # among the results of `attention.qkv`


def replace(rewriter: Rewriter, is_required: bool) -> None:
    """The stand-in takes the place of one call, at that same place, so no other code can tell.

    Unless it is required, it does so only where that costs no time.
    """
    for node in rewriter.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        run = rewriter.form.operations.runs.get(node)
        reason = _why_not(run.calls[-1]) if run else "a tensor of a special kind"
        if reason and is_required:
            rewriter.pieces.misses.append(Miss(ATTENTION, f"{location(node)}: the kernel does not take {reason}"))
        if run is None or reason:
            continue
        arguments = run.calls[-1].arguments
        if not is_required and not choice.attention_keeps_pace(arguments["query"]):
            continue
        scale = arguments["query"].size(-1) ** -0.5 if arguments["scale"] is None else arguments["scale"]
        given: dict[str, Any] = dict(zip(_TENSORS, node.args, strict=False)) | node.kwargs
        node.target = causal.attend
        node.args = (rewriter.options, *(given[name] for name in _TENSORS), scale)
        node.kwargs = {}
        _hand_over(rewriter, node)
        rewriter.pieces.counts[ATTENTION] += 1


def _hand_over(rewriter: Rewriter, node: fx.Node) -> None:
    """If q and k come straight from one stand-in, attention takes them from its `Handover` instead."""
    graph = rewriter.graph
    options, *tensors, scale = node.args
    q_path, k_path, v_path = (_path_from_qkv(tensor, at) for at, tensor in enumerate(tensors))
    are_distinct = len(set(tensors)) == len(tensors)
    if not are_distinct or not q_path or not k_path or q_path[0] is not k_path[0]:
        return
    call = q_path[0]
    takes_v = v_path[:1] == [call]
    paths = [q_path, k_path, v_path] if takes_v else [q_path, k_path]
    if not rewriter.form.operations.other_grad_mode.isdisjoint(itertools.chain(*paths)):
        return
    call.update_kwarg("handed_over", len(paths))
    with graph.inserting_after(call):
        handover = graph.call_function(operator.getitem, (call, _HANDOVER))
    node.target = causal.attend_handed_over
    node.args = (options, handover, None if takes_v else tensors[2], scale)
    for path in paths:
        for unused in reversed(path[1:]):
            graph.erase_node(unused)


def _path_from_qkv(node: Any, index: int) -> list[fx.Node]:
    """The nodes from a call of `attention.qkv` to this one, if they only put the heads of that result first.

    The path is empty if they do anything else, or if other code reads one of them.
    """
    steps: list[fx.Node] = []
    while (node.target in _VIEWS or node.target in _CASTS) and node.all_input_nodes == list(node.args[:1]):
        steps.insert(0, node)
        node = node.all_input_nodes[0]
    if node.target is not operator.getitem or node.args[0].target is not attention.qkv or node.args[1] != index:
        return []
    call = node.args[0]
    if any(len(each.users) > 1 for each in (node, *steps)) or example(call.kwargs["x"]).dtype != torch.bfloat16:
        return []
    heads = call.kwargs["heads"]
    rows = len(example(call.kwargs["x"]))
    result = torch.empty(rows, heads.positions, heads.counts[index], heads.width, dtype=torch.bfloat16, device="meta")
    found = _follow(steps, result)
    wanted = result.transpose(1, 2)
    is_view = found is not None and found.untyped_storage() is result.untyped_storage()
    return [call, node, *steps] if is_view and _layout(found) == _layout(wanted) else []


def _follow(steps: list[fx.Node], tensor: Tensor) -> Tensor | None:
    """What the steps make of the tensor. A cast that changes no number and no stride is passed over."""
    for step in steps:
        if step.target in _CASTS:
            before = example(step.all_input_nodes[0])
            after = example(step)
            keeps_layout = (after.device, after.stride()) == (before.device, before.stride())
            if after.dtype not in (torch.bfloat16, torch.float32) or not keeps_layout:
                return None
            continue
        if any(isinstance(argument, torch.dtype) for argument in (*step.args, *step.kwargs.values())):
            return None  # a view of the bits, which no gradient passes
        function: Any = getattr(Tensor, step.target) if isinstance(step.target, str) else step.target
        tensor = function(tensor, *step.args[1:], **step.kwargs)
    return tensor


def _layout(tensor: Any) -> list[tuple[int, int]]:
    return [(size, stride if size > 1 else 0) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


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
    if q.size(3) not in causal.HEAD_WIDTHS or len(q) > causal.MAX_ROWS or not q.numel() or q.size(1) % k.size(1):
        return f"the shape {list(q.shape)}"
    return ""
