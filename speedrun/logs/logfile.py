"""Take a log.txt apart into the starts of its run, each with its record. It needs no torch.

A start's record is one JSON object. It stands in the log, so that a log handed over alone is complete, and a log
only grows, so each `facts:` line adds keys to it. The first two releases wrote no record, so theirs
comes from sentences.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_origin, get_type_hints

from speedrun.errors import Refusal

RULE = "=" * 20
FILE_HEADER = re.compile(rf"^{RULE} ([^\n]+\.py)\n", re.MULTILINE)
SETTINGS = re.compile(r"^settings: (\{[^\n]*\})[ \t]*$", re.MULTILINE)
# Logs that are kept together name a file beside them in place of their source.
SOURCE_FILE = re.compile(r"^source: (source_[0-9a-f]+\.txt)[ \t]*\n", re.MULTILINE)
FACTS = "facts: "
DIVERGED = "diverged: "  # opens the last line of a run whose loss was not finite
STEP_LINE = re.compile(r"step:(\d+)(?:/(\d+))? .*?\btrain_time:(\d+\.?\d*)(ms|s)\b")
LOSS = re.compile(r" (train_loss|val_loss):(-?(?:\d+\.?\d*|nan|inf))(?!\S)")


class StepLine(NamedTuple):
    """A line in the speedrun's format, which other trainers write too."""

    step: int
    steps: int  # as planned; 0 if the line does not say
    seconds: float
    train_loss: float | None
    val_loss: float | None


@dataclass(frozen=True)
class Start:
    """What one process wrote. A resumed run has several starts."""

    source: dict[str, str]  # by file name, the training script first; empty in a copy of the console
    settings: dict[str, Any]  # empty in the log of another trainer
    lines: list[str]
    source_digests: dict[str, str] = field(default_factory=dict)
    versions: str = ""
    torch_version: str = ""
    hardware: str = ""
    ranks: int = 1
    cpu_threads: int | None = None  # they decide the order of a CPU's sums; None on GPUs
    after_step: int = 0  # that of the checkpoint from which it resumed
    saved_step: int | None = None  # that of its last checkpoint
    stopped: bool = False  # by a signal
    diverged_after_step: int | None = None
    other_facts: dict[str, object] = field(default_factory=dict)  # whatever else RunLog.note was given

    @property
    def trained_to(self) -> int | None:
        """The last step that it made. Only the step lines can tell, since a start may be killed at any moment."""
        return max((line.step for line in _step_lines(self.lines) if line.train_loss is not None), default=None)

    @property
    def finished(self) -> bool:
        return any(line.step == line.steps and line.val_loss is not None for line in _step_lines(self.lines))


# What isinstance must say of each fact. A log may come from anyone, and rebuild puts its counts into a command.
FACT_TYPES = {
    name: dict if get_origin(hint) is dict else hint
    for name, hint in get_type_hints(Start).items()
    if name not in ("source", "settings", "lines", "other_facts")
}


def step_line(text: str) -> StepLine | None:
    if not (found := STEP_LINE.match(text.lstrip())):
        return None
    step, steps, time, unit = found.groups()
    seconds = float(time) / (1000 if unit == "ms" else 1)
    losses = {name: float(value) for name, value in LOSS.findall(text)}
    return StepLine(int(step), int(steps or 0), seconds, losses.get("train_loss"), losses.get("val_loss"))


def has_diverged(starts: Iterable[Start]) -> bool:
    """Whether one of a run's starts diverged, and no later one has got past that step or to the end."""
    mark = None
    for start in starts:
        if mark is not None and ((start.trained_to or 0) > mark or start.finished):
            mark = None
        if start.diverged_after_step is not None:
            mark = start.diverged_after_step
    return mark is not None


def read_starts(path: Path) -> list[Start]:
    def shared(line: re.Match[str]) -> str:
        file = path.with_name(line[1])
        return _read(file) if file.is_file() else ""

    parts = SETTINGS.split(SOURCE_FILE.sub(shared, _read(path)))
    outputs, listings = zip(*(_cut(part) for part in parts[:-1:2]), (parts[-1], ""), strict=True)
    starts = [Start({}, {}, outputs[0].split("\n"))] if outputs[0].strip() else []
    for listing, settings, output in zip(listings, parts[1::2], outputs[1:], strict=False):
        try:
            starts.append(_start(path, _files(listing), json.loads(settings), output.split("\n")))
        except json.JSONDecodeError:
            raise Refusal(f"{path} has a settings: line that is not JSON; use the log as it was written") from None
    return starts


def without_source(path: Path) -> tuple[str, dict[str, str]]:
    """The log with one line for each listing of the source, and the files that those lines name."""
    text, files = _read(path), {}
    for part in SETTINGS.split(text)[:-1:2]:
        if listing := _cut(part)[1]:
            name = f"source_{digest(listing)}.txt"
            text, files[name] = text.replace(listing, f"source: {name}\n"), listing
    return text, files


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def digests(source: dict[str, str]) -> dict[str, str]:
    return {name: digest(text) for name, text in source.items()}


def _step_lines(lines: list[str]) -> Iterable[StepLine]:
    return filter(None, map(step_line, lines))


def _start(path: Path, source: dict[str, str], settings: dict[str, Any], lines: list[str]) -> Start:
    record: dict[str, Any] = {}
    for line in lines:
        if line.startswith(FACTS):
            with suppress(TypeError, ValueError):  # a kill or a full disk may leave half a line
                record |= json.loads(line.removeprefix(FACTS))
    if record.pop("settings", None) is None:
        record = _record_from_sentences(source, lines) | record
    known = {name: record.pop(name) for name in FACT_TYPES if name in record}
    for name, value in known.items():
        if not isinstance(value, FACT_TYPES[name]):
            raise Refusal(f"{path} has a facts: line where {name} is {value!r}; use the log as it was written")
    return Start(source, settings, lines, **known, other_facts=record)


def _record_from_sentences(source: dict[str, str], lines: list[str]) -> dict[str, Any]:
    """For the logs of the first two releases, and for a copy of the console."""
    text = "\n".join(line.rstrip() for line in lines)
    record: dict[str, Any] = {"source_digests": digests(source), "stopped": "\nstopped after step " in text}
    for name, kind, pattern in [
        ("versions", str, r"^versions: (.*)"),
        ("torch_version", str, r"^versions: .*\btorch ([^\s,]+)"),
        ("hardware", str, r"^hardware: (.*)"),
        ("ranks", int, r"^hardware: ([0-9]+) x "),
        ("cpu_threads", int, r"^hardware: [0-9]+ x CPU \(.*?, ([0-9]+) of "),
        ("after_step", int, r"^resuming after step ([0-9]+)"),
        ("saved_step", int, r"^saved .*checkpoint_([0-9]+)\.pt$"),
    ]:
        if found := re.findall(pattern, text, re.MULTILINE):
            record[name] = kind(found[-1])
    if f"\n{DIVERGED}" in text:
        steps = [line.step for line in _step_lines(lines)]
        record["diverged_after_step"] = max(steps, default=record.get("after_step", 0))
    return record


def _read(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if script := FILE_HEADER.match(text):  # after a full disk, the next start's listing goes on from half a line
        text = re.sub(rf"^([^\n#]+)(?={re.escape(script[0])})", "\\1\n", text, flags=re.MULTILINE)
    return text


def _cut(text: str) -> tuple[str, str]:
    """What stands before a settings: line, as the output of the start before it and the listing of its own source."""
    headers = list(FILE_HEADER.finditer(text))
    if not headers:
        return text, ""
    # A start that was killed early may have left a listing and nothing else.
    begin = max(header.start() for header in headers if header[1] == headers[0][1])
    end = text.rfind(f"{RULE}\n", headers[-1].end())
    return text[: headers[0].start()], text[begin : end + len(RULE) + 1] if end >= 0 else ""


def _files(listing: str) -> dict[str, str]:
    _, *parts = FILE_HEADER.split(listing.removesuffix(f"{RULE}\n") + "\n")
    return {name: text[:-1] for name, text in zip(parts[::2], parts[1::2], strict=True)}
