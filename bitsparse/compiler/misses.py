"""After the rewriting: what looks like a piece but still runs as written, and why."""

from torch import fx

from .patterns import Mismatch
from .pieces import HEAD_IN_CHUNKS, Miss, location
from .rewriter import Rewriter
from .terms import Term, unrounded


def add_misses(rewriter: Rewriter, wanted: list[str]) -> None:
    """For these kinds of piece."""
    if switch := rewriter.form.operations.unknown_switch:
        reason = f"{location(switch)}: the kernels cannot run under {switch.name}"
        rewriter.pieces.misses += [Miss(piece, reason) for piece in wanted]
        return
    terms = list(rewriter.form.terms.all.values())
    layer_sizes = {term.operands[2:] for term in terms if term.kind == "linear"}
    for term in terms:
        if (piece := _looks_like(term, layer_sizes)) in wanted and (mismatch := _why_not(rewriter, piece, term)):
            rewriter.miss(HEAD_IN_CHUNKS if term in rewriter.in_chunks else piece, mismatch)


def _looks_like(term: Term, layer_sizes: set[tuple[int, ...]]) -> str | None:
    """The piece that a user would take this term to be a part of. The sizes are each linear layer's fan in and out."""
    if term.kind == "linear":
        x, _, hidden, width = term.operands
        has_up_layer = width < hidden and layer_sizes & {(width, hidden), (width, 2 * hidden)}  # twice, for a gate
        return "MLP" if has_up_layer or x.kind == "relu" else None
    return {"cross_entropy": "head", "attention": "qkv", "embedding": "embedding"}.get(term.kind)


def _why_not(rewriter: Rewriter, piece: str, term: Term) -> Mismatch | None:
    if term in rewriter.done:
        return None
    if piece == "qkv":
        return _why_not_qkv(rewriter, term.operands[0])
    if piece == "head" and term not in rewriter.in_chunks:  # Whole logits cost more than a lost kernel.
        for node in _since_matmuls(rewriter, term.origin.node):
            if node in rewriter.needed_whole:
                return rewriter.needed_whole[node]
    if piece == "embedding":
        alone = Mismatch(term, "an embedding and its norm", found="an embedding alone")
        return None if rewriter.pieces.counts[piece] else alone
    result = rewriter.form.term_of.get(term.origin.node, term) if piece == "MLP" else term  # with the bias
    return rewriter.reasons.get((piece, result)) or Mismatch(term, f"the end of its {piece}")


def _why_not_qkv(rewriter: Rewriter, q: Term) -> Mismatch | None:
    """Code between the kernel and attention is no miss."""
    if q in rewriter.done:
        return None
    if any(rewriter.form.term_of.get(node) in rewriter.done for node in _since_matmuls(rewriter, q.origin.node)):
        return None
    while unrounded(q).kind == "scale":
        q = unrounded(q).operands[0]
    return rewriter.reasons.get(("qkv", q)) or Mismatch(q, "the end of its qkv")


def _since_matmuls(rewriter: Rewriter, last: fx.Node) -> list[fx.Node]:
    """This node and those that lead to it, back to the nearest linear layers and stand-ins."""
    form = rewriter.form
    matmuls = {term.origin.node for term in form.terms.all.values() if term.kind == "linear"}
    nodes = [last]
    for node in nodes:
        if node in form.operations.runs and node not in matmuls:
            nodes += [source for source in node.all_input_nodes if source not in nodes]
    return nodes
