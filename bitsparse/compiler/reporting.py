"""What runs each piece of a compiled model, and why a piece that nearly matched runs as written."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ..blocks.fp8.steps import has_kernels
from ..kernels.choice import is_hopper
from .pieces import (
    ATTENTION,
    BEHIND,
    GATED_EMBEDDING,
    HEAD_IN_CHUNKS,
    HEAD_WITHOUT_NORM,
    MIX,
    PART_OF_AN_MLP,
    PART_OF_QKV,
    QKV_WITHOUT_NORM,
    Pieces,
)
from .runner import Runner

_TITLES = {
    "embedding": "embedding and norm",
    "qkv": "norm, q, k, v and rotary",
    "projection": "projection and addition",
    "MLP": "MLP",
    "head": "norm, head and loss",
}
# What the report says of the stand-ins behind a piece's kernel: in the piece's own line, and of each miss.
_IN_TITLE = {PART_OF_QKV: "lean for the norm and the layers", HEAD_IN_CHUNKS: "in chunks"}
_WITHOUT = {  # These count as their piece's kernel.
    PART_OF_AN_MLP: "without the norm or the addition",
    QKV_WITHOUT_NORM: "without the norm",
    HEAD_WITHOUT_NORM: "without the norm",
}
_OUTCOMES = _WITHOUT | {HEAD_IN_CHUNKS: "as written, a chunk of tokens at a time"}
# These are listed only where a model has them.
_OPTIONAL = {MIX: "scalars on the stream", GATED_EMBEDDING: "gated embedding", ATTENTION: "deterministic attention"}
_CACHES = {"dense": "a dense cache", "bitsparse": "BitSparse", "checkpoint": "checkpointing"}


class PieceReport(NamedTuple):
    """One kind of piece, in the last pass."""

    count: int  # type: ignore[assignment]  # of the places where a kernel ran it, with or without its norm
    missed: tuple[str, ...]  # for each place where it nearly matched: the file, the line, and what differed


def by_piece(runner: Runner) -> dict[str, PieceReport]:
    pieces = _last_pieces(runner)
    counts = pieces.counts + Counter({BEHIND[part]: pieces.counts[part] for part in _WITHOUT})
    missed: dict[str, list[str]] = defaultdict(list)
    for piece, reason in pieces.misses:
        missed[BEHIND.get(piece, piece)].append(reason)
    return {piece: PieceReport(counts[piece], tuple(missed[piece])) for piece in _TITLES}


def describe(runner: Runner) -> list[str]:
    choices = runner.choices
    pieces = _last_pieces(runner)
    as_written = "as written, compiled" if choices.inductor else "as written"
    lines = [f"what runs each piece, on {_kernels(runner)} kernels:"]
    for piece, row in by_piece(runner).items():
        stand_in = "lean"
        if piece == "MLP":
            stand_in = f"lean, with {_CACHES[choices.ffn_cache]}" if choices.lean else _CACHES[choices.ffn_cache]
        runs = f"{row.count} × {stand_in}" if row.count else as_written
        for wider, words in _IN_TITLE.items():
            if BEHIND[wider] == piece and pieces.counts[wider]:
                runs += f"; {pieces.counts[wider]} × {words}"
        lines.append(f"  {_TITLES[piece] + ':':26}{runs}")
        misses = Counter(miss for miss in pieces.misses if BEHIND.get(miss.piece, miss.piece) == piece)
        for miss, count in misses.items():
            lines.append(f"    {count} × {_OUTCOMES.get(miss.piece, 'as written')}: {miss.reason}")
    for piece, title in _OPTIONAL.items():
        if pieces.counts[piece]:
            lines.append(f"  {title + ':':26}{pieces.counts[piece]} × lean")
    rest = "all else:" if pieces.counts[ATTENTION] else "attention, and all else:"
    lines.append(f"  {rest:26}{as_written}")
    for reason in dict.fromkeys(reason for piece, reason in pieces.misses if piece == ATTENTION):
        lines.append(f"warning: this attention may not repeat exactly: {reason}")
    if runner.why_not_whole:
        lines.append(f"the model is not traced as one graph: {runner.why_not_whole}")
    if choices.ffn_cache != "dense" and not by_piece(runner)["MLP"].count:
        lines.append(
            f"warning: ffn_cache = {choices.ffn_cache} applies to no MLP. "
            "It needs a linear layer, ReLU or its square, and a linear layer."
        )
    return lines + _fp8(runner) + _replay(runner)


def _last_pieces(runner: Runner) -> Pieces:
    if runner.pieces is None:
        raise ValueError("this model has not run yet: call it once, and then ask for the report")
    return runner.pieces


def _kernels(runner: Runner) -> str:
    if runner.device.type != "cuda":
        return "reference"
    return "Hopper" if is_hopper(runner.device) else "portable"


def _fp8(runner: Runner) -> list[str]:
    if runner.options.fp8 is None:
        return []
    pieces = _last_pieces(runner)
    left_out = sorted(runner.options.fp8.left_out)
    if any(miss.piece == "MLP" for miss in pieces.misses):
        left_out.append("an MLP that runs as written")
    if not by_piece(runner)["head"].count:
        left_out.append("a head that runs as written")
    lines = ["fp8: the MLPs' and the head's matmuls run in FP8, except in passes without gradients"]
    if runner.device.type == "cuda" and not has_kernels(runner.device):
        lines.append("warning: FP8 has kernels only on Hopper GPUs. Here it runs as plain PyTorch, and saves no time.")
    return lines + [f"warning: fp8 does not apply to {piece}" for piece in left_out]


def _replay(runner: Runner) -> list[str]:
    if not runner.replays or runner.device.type != "cuda":
        return []
    why_not = runner.replay.why_not
    return [f"passes are not replayed, because {why_not}" if why_not else "passes are replayed as CUDA graphs"]
