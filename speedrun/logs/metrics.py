"""The rows of a run's metrics.jsonl. It needs no torch, so comparing runs starts at once."""

import json
import math
import numbers
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speedrun.errors import Refusal

Row = dict[str, Any]
FIGURE_NAME = re.compile(r"[^\W_][\w./@+-]*")  # wandb keeps the names that start with _
# What the trainer writes to the rows, to a step's line and to wandb.
TRAINERS_NAMES = re.compile(
    r"step|step_avg|step_ms|train_time|train_time_s|tokens_per_s|train_loss|val_loss|lr|grad_norm"
    r"|peak_mib|peak_flops_share|arena_mib|arena_used_mib|arena_demand_mib|arena_miss_share|fp8_saturated"
    r"|nonzero|nonzero_by_layer|nonzero/layer_\d+|best_val_loss|final_val_loss|median_step_ms|max_peak_mib"
)


def own_figures(figures: Mapping[str, object]) -> dict[str, float]:
    """A user's figures as floats. An array or a tensor of one element counts as a number."""
    checked = {}
    for name, value in figures.items():
        if not isinstance(name, str) or not FIGURE_NAME.fullmatch(name):
            raise Refusal(f"cannot log a figure named {name!r}; start with a letter, then use letters, digits and _./-")
        if TRAINERS_NAMES.fullmatch(name):
            raise Refusal(f"the trainer logs {name} itself; give your figure another name, such as my_{name}")
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise Refusal(f"the figure {name} is of type {type(value).__name__}; it must be a single number")
        checked[name] = float(value)
    return checked


def as_line(row: Row) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None))


def read_metrics(path: Path) -> list[Row]:
    """The rows of a metrics.jsonl, without the half line that a kill or a full disk may have left at its end."""
    lines = [line for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if line.strip()]
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except json.JSONDecodeError:
            if number < len(lines):
                raise Refusal(f"{path} line {number} is not JSON; mend or delete that line") from None
    if not all(isinstance(row, dict) and "step" in row for row in rows):
        raise Refusal(f"{path} has a row without a step, so it is not this trainer's; use another file or folder")
    return rows
