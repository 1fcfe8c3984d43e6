"""What became of a graph's pieces: which got a kernel, and where and why the others did not."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import fx

PART_OF_AN_MLP = "part of an MLP"  # one without its norm or its addition
PART_OF_QKV = "part of qkv"  # the norm and the linear layers, with the user's own code after them
HEAD_IN_CHUNKS = "chunked head"  # the user's own code, on a chunk of tokens at a time
QKV_WITHOUT_NORM = "qkv without its norm"
HEAD_WITHOUT_NORM = "head without its norm"
MIX = "scalars"  # a·x + b·y on the residual stream
GATED_EMBEDDING = "gated embedding"
ATTENTION = "attention"  # with a backward that repeats exactly
# The piece that each stands behind.
BEHIND = {
    PART_OF_AN_MLP: "MLP",
    PART_OF_QKV: "qkv",
    QKV_WITHOUT_NORM: "qkv",
    HEAD_IN_CHUNKS: "head",
    HEAD_WITHOUT_NORM: "head",
}

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Miss(NamedTuple):
    """A place where a piece, or a part of it, runs as written."""

    piece: str
    reason: str  # with the user's file and line


@dataclass
class Pieces:
    """What became of a graph, or of all the graphs of a pass."""

    counts: Counter[str] = field(default_factory=Counter)
    misses: list[Miss] = field(default_factory=list)
    hidden_values: int = 0  # in the MLPs that keep their activation in the cache
    hidden_bytes: int = 0
    device: torch.device | None = None  # of those MLPs

    def add(self, other: "Pieces") -> None:
        self.counts.update(other.counts)
        self.misses += other.misses
        self.hidden_values += other.hidden_values
        self.hidden_bytes += other.hidden_bytes
        self.device = self.device or other.device


def location(node: fx.Node) -> str:
    """The innermost line of the user's code that made this node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    libraries = Path(torch.__file__).parent, Path(__file__).parent
    own = [(file, line) for file, line in frames if not any(map(Path(file).is_relative_to, libraries))]
    return ":".join(own[-1]) if own else "the model's inputs"
