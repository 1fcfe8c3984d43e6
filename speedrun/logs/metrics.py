"""Read a run's metrics.jsonl. It needs no torch, so comparing runs starts at once."""

import json
from pathlib import Path
from typing import Any

from speedrun.errors import Refusal


def read_metrics(path: Path) -> list[dict[str, Any]]:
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
