"""`report`: did it help my model? What each patched block really did in the last pass."""

from collections.abc import Sequence

from torch import nn

from .ledger import BlockReport
from .patch import required_patches


def report(model: nn.Module) -> dict[str, BlockReport]:
    """Print what each block of a patched model did in the last pass with gradients, and return the same by name.

    Call it after backward, which is when checkpointing and offloading show. This waits for the device.
    """
    rows = {name: forward.arena.record.row(read=True) for name, forward in required_patches(model).items()}
    total = BlockReport("", "", *[sum(figures) for figures in zip(*(row[2:] for row in rows.values()), strict=True)])
    lines = [("block", "path", "dense MiB", "kept MiB", "recomputed tiles", "why")]
    for name, row in *rows.items(), ("all blocks", total):
        figures = mib(row.dense_bytes), mib(row.kept_bytes), f"{row.recomputed_tiles:,} of {row.tiles:,}"
        lines.append((name or "(the model)", row.path, *figures, row.reason))
    print(table(lines))
    return rows


def mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:.2f}"


def table(lines: Sequence[Sequence[str]]) -> str:
    """Two columns of names, then figures, then a remark."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = ["<", "<", *">" * (len(widths) - 3), "<"]
    cells = ([f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True)] for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in cells)
