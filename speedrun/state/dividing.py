"""Joins the ranks' descriptions for a checkpoint, and gives each rank its own again."""

from dataclasses import replace
from typing import Any

from speedrun import ranks
from speedrun.errors import Refusal
from speedrun.state.describing import ROOT, Description, Node
from speedrun.state.tensors import digest

Table = dict[str, dict[str, Any]]  # nodes by path, as plain dicts


def join(description: Description) -> dict[str, Any]:
    """Every rank must call it. A node that is the same on all is kept once, and is not sent."""
    nodes = description.nodes
    if ranks.count() == 1:
        return {"nodes": _table(nodes), "by_rank": [{}], "divided": []}
    shares = sorted(path for path in description.others_keys if nodes[path].is_in_share)
    if any(theirs != shares for theirs in ranks.gather_objects(shares)):
        nodes = {path: replace(node, is_in_share=False) for path, node in nodes.items()}

    digests = ranks.gather_objects({path: _digests(node) for path, node in nodes.items() if not node.is_in_share})
    different, divided = set(), []
    for path in dict.fromkeys(path for theirs in digests for path in theirs):
        wholes, states = zip(*(theirs.get(path, ("", "")) for theirs in digests), strict=True)
        if len(set(wholes)) > 1:
            different.add(path)
        if len(set(states)) > 1 and path != ROOT:
            divided.append(path)

    common = _table({path: node for path, node in nodes.items() if path not in different and not node.is_in_share})
    for share in ranks.gather_objects(_table({path: node for path, node in nodes.items() if node.is_in_share})):
        for path, node in share.items():
            if (joined := common.setdefault(path, node)) is not node:  # `state` itself, of which each rank has a part
                merged = {"items": joined["items"] | node["items"]}
                common[path] = joined | merged | {name: joined[name] + node[name] for name in ("given", "removed")}
    by_rank = ranks.gather_objects(_table({path: node for path, node in nodes.items() if path in different}))
    return {"nodes": common, "by_rank": by_rank, "divided": divided}


def my_nodes(joined: dict[str, Any]) -> dict[str, Node]:
    count = len(joined["by_rank"])
    if count != ranks.count() and joined["divided"]:
        name = joined["divided"][0].removesuffix(".storage")
        raise Refusal(
            f"the checkpoint's {name} differs among its {count} ranks; "
            f"resume on {count} ranks, or start a new run from its weights with --init_from"
        )
    return nodes_of(joined, ranks.rank() if count == ranks.count() else 0)


def nodes_of(joined: dict[str, Any], rank: int) -> dict[str, Node]:
    return {path: Node(**fields) for path, fields in (joined["nodes"] | joined["by_rank"][rank]).items()}


def _table(nodes: dict[str, Node]) -> Table:
    return {path: dict(vars(node)) for path, node in nodes.items()}


def _digests(node: Node) -> tuple[str, str]:
    """Of all of it, and of its state alone. What was given may differ, such as the rank's number."""
    content = digest(node.content)
    state = repr((node.form, node.changed_items(), node.removed, content)) if node.has_state() else ""
    return repr(replace(node, content=content, given=sorted(node.given, key=repr))), state
