"""Take a log.txt apart into the starts of its run. It needs no torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speedrun.errors import Refusal

RULE = "=" * 20
FILE_HEADER = re.compile(rf"(?:\A|\n){RULE} ([^\n]+\.py)\n")
# A copy of the console has the settings without the source.
START = re.compile(rf"(?:({RULE} [^\n]+\.py\n.*?){RULE}\n)?^settings: (\{{[^\n]*\}})$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Start:
    """What one process wrote. A resumed run has several starts."""

    source: dict[str, str]  # by file name, the training script first
    settings: dict[str, Any]  # empty in the log of another trainer
    lines: list[str]


def read_starts(path: Path) -> list[Start]:
    before, *parts = START.split(path.read_text(encoding="utf-8-sig", errors="replace"))
    starts = [Start({}, {}, before.split("\n"))] if before.strip() else []
    for source, settings, rest in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        try:
            starts.append(Start(_files(source or ""), json.loads(settings), rest.split("\n")))
        except json.JSONDecodeError:
            raise Refusal(f"{path} has a settings: line that is not JSON; use the log as it was written") from None
    return starts


def _files(source: str) -> dict[str, str]:
    _, *parts = FILE_HEADER.split(source)
    return dict(zip(parts[::2], parts[1::2], strict=True))
