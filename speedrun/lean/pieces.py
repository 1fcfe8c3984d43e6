"""Puts a stand-in wherever a traced graph computes what it does, on tensors that it takes."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from bitsparse.blocks import attention, embedding, head, mlp
from speedrun import compat
from speedrun.compat import example
from speedrun.lean import plain
from speedrun.lean.matching import Match, Pattern

MAX_WIDTH = 8192  # a norm's kernel holds whole rows


class Piece(NamedTuple):
    name: str
    pattern: Pattern
    stand_in: Callable[..., tuple[Tensor | None, ...]]  # it takes `Options`, then the pattern's arguments by name
    fits: Callable[..., bool] = lambda **_: True


def _qkv_fits(x: Tensor, angular_freq: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor, **_: Any) -> bool:
    plain_angles = angular_freq.ndim == 1 and angular_freq.dtype == torch.float32 and not angular_freq.requires_grad
    return x.ndim == 3 and plain_angles and len(angular_freq).bit_count() == 1 and w_q.shape == w_k.shape == w_v.shape


def _loss_fits(x: Tensor, targets: Tensor, softcap: float, **_: Any) -> bool:
    by_class = targets.dtype == torch.int64 and targets.numel() == x.shape[:-1].numel()
    return x.ndim == 3 and by_class and 0 < softcap <= head.MAX_SOFTCAP


def _mlp(squared: bool, normed: bool, added: bool) -> Piece:
    pattern = Pattern(plain.mlp, squared=squared, normed=normed, added=added)
    return Piece("MLP" if normed and added else "part of an MLP", pattern, mlp.mlp)


BARE_MLPS = [_mlp(squared, False, False) for squared in (True, False)]
# The larger pieces come first, since an MLP ends in a projection and an addition.
PIECES = [
    Piece("head", Pattern(plain.loss), head.loss, _loss_fits),
    *(_mlp(squared, normed, added) for added, normed, squared in itertools.product((True, False), repeat=3)),
    Piece("qkv", Pattern(plain.qkv), attention.qkv, _qkv_fits),
    Piece("projection", Pattern(plain.project), attention.project),
    Piece("embedding", Pattern(plain.embed), embedding.embed),
]
STAND_INS = {piece.stand_in for piece in PIECES}

_NUMBERS = {"eps", "head_eps", "softcap"}
_ACTIVATIONS = {"x", "y", "stream"}
_INDICES = {"tokens", "targets"}


def _takes(values: dict[str, Any], result: Tensor) -> bool:
    """What all stand-ins ask of their arguments. Nothing may broadcast, or change the type of the result."""
    tensors = {name: value for name, value in values.items() if name not in _NUMBERS}
    if not all(type(values[name]) in (int, float) for name in values.keys() & _NUMBERS):
        return False
    if not all(isinstance(tensor, Tensor) and compat.is_plain(tensor) for tensor in tensors.values()):
        return False
    x = next(tensors[name] for name in ("x", "y", "table") if name in tensors)
    if x.dtype not in (torch.bfloat16, torch.float32) or x.ndim < 2 or ("eps" in values and x.size(-1) > MAX_WIDTH):
        return False

    def takes(name: str, tensor: Tensor) -> bool:
        if name == "stream":
            rows = tensors.get("w_down", tensors.get("weight", x)).size(0)
            return tensor.dtype == x.dtype and tensor.shape == (*x.shape[:-1], rows) and rows <= MAX_WIDTH
        if name in _ACTIVATIONS | _INDICES:
            return True
        if name == "gains":
            shaped = tensor.shape == x.shape[-1:]
        elif name.startswith("b"):
            shaped = tensor.shape == tensors["weight" if name == "bias" else f"w{name[1:]}"].shape[:1]
        else:
            shaped = name == "angular_freq" or tensor.ndim == 2
        return shaped and tensor.is_contiguous() and tensor.dtype in (torch.bfloat16, torch.float32)

    return all(t.device == result.device and t.numel() and takes(name, t) for name, t in tensors.items())


def _feeds_others(match: Match) -> bool:
    """Whether code outside uses a matmul's result from inside, which would then be computed twice."""

    @functools.cache
    def after_matmul(node: fx.Node) -> bool:
        return node.target is F.linear or any(after_matmul(n) for n in node.all_input_nodes if n in match.nodes)

    inside = match.nodes - set(match.outputs)
    return any(after_matmul(node) and not match.nodes.issuperset(node.users) for node in inside)


def _place(match: Match) -> fx.Node | None:
    """The earliest node before which all arguments exist, unless an output is used sooner."""
    place = min(match.nodes)
    for argument in match.arguments.values():
        if isinstance(argument, fx.Node) and not argument < place:
            place = argument.next
    while place.target is operator.getitem and place not in match.nodes:
        place = place.next
    return None if any(user < place for output in match.outputs for user in output.users) else place


def found(graph: fx.Graph, pieces: list[Piece]) -> Iterator[tuple[Piece, Match, fx.Node]]:
    """Each match that can be replaced, and where its replacement goes. The caller replaces it before the next."""
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return
    mutated, other_modes = compat.mutated_storages(graph), compat.nodes_in_other_modes(graph)
    returned = _storages(graph.output_node().all_input_nodes)

    def usable(piece: Piece, match: Match) -> bool:
        values = {name: example(argument) for name, argument in match.arguments.items()}
        return (
            _takes(values, example(match.outputs[0]))
            and piece.fits(**values)
            and not match.nodes & other_modes
            and not _storages([*match.nodes, *match.arguments.values()]) & mutated
            and not (len(match.outputs) > 1 and _storages(match.outputs) & returned)  # these share one buffer
            and not _feeds_others(match)
        )

    for piece in pieces:
        for node in graph.nodes:
            for match in piece.pattern.ending_at(node):
                if usable(piece, match) and (place := _place(match)) and place not in other_modes:
                    yield piece, match, place
                    break


def _storages(nodes: list[Any]) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in map(example, nodes) if isinstance(value, Tensor)}


def replace(match: Match, call: fx.Node) -> None:
    """Hands the outputs' users the call's results. Nodes that other code uses, as a gate may use a norm's, stay."""
    graph = call.graph
    for at, output in enumerate(match.outputs):
        output.replace_all_uses_with(_result(call, at, like=output))
    for node in sorted(match.nodes, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _result(call: fx.Node, at: int, like: fx.Node | None = None) -> fx.Node:
    with call.graph.inserting_after(call):
        result = call.graph.call_function(operator.getitem, (call, at))
    result.meta = {} if like is None else dict(like.meta)
    return result


def arguments_of(piece: Piece, match: Match) -> dict[str, Any]:
    return match.arguments | {name: value for name, value in piece.pattern.fixed.items() if name == "squared"}


def stand_in(graph: fx.Graph, options: fx.Node) -> Counter[str]:
    """Rewrites the graph, and returns how many of each piece it had."""
    counts: Counter[str] = Counter()
    for piece, match, place in found(graph, PIECES):
        with graph.inserting_before(place):
            replace(match, graph.call_function(piece.stand_in, (options,), arguments_of(piece, match)))
        counts[piece.name] += 1

    for call in [node for node in graph.nodes if node.target in (attention.qkv, mlp.mlp) and "eps" in node.kwargs]:
        x: Any = call.kwargs["x"]
        source = x.args[0] if x.target is operator.getitem else None
        if isinstance(source, fx.Node) and source.target in STAND_INS and "stream" in source.kwargs:
            call.update_kwarg("squares", _result(source, 1))
        if call.target is attention.qkv and example(x).requires_grad:
            passed = _result(call, 3, like=x)
            for user in [user for user in x.users if user > passed and user.op != "output"]:
                user.replace_input_with(x, passed)
    return counts
