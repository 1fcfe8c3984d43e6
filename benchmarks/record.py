"""Write a record: results.json, log.txt and a figure, in one folder.

An experiment is a module benchmarks/NAME.py with a dataclass of settings that has `out_dir`, a function
`draw(results) -> Figure`, and a `main(argv=None)` such as:

    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        with Record("NAME", settings, draw, argv) as record:
            record.add({"arm": "dense", "ms": ..., "peak_mib": ...})
"""

import json
import os
import shlex
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from matplotlib.figure import Figure

from benchmarks import footprint, plot
from speedrun.errors import Refusal
from speedrun.logs import provenance
from speedrun.state import checkpoints

T = TypeVar("T")


def own_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Record:
    """Saves after every row, so a crash loses nothing. The folder's old record stays until the first new row."""

    def __init__(
        self, name: str, settings: Any, draw: Callable[[plot.Results], Figure], argv: Sequence[str] | None = None
    ) -> None:
        self._folder, self._draw, self._began = Path(settings.out_dir), draw, time.monotonic()
        self._log: list[str] = []
        self._errors = 0
        self._old = plot.read_results(self._folder) if (self._folder / "results.json").exists() else {}
        self._old_files: list[str] = self._old.get("files", [])
        self._kept_rows: list[plot.Row] = []
        self.results: plot.Results = {
            "experiment": name,
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none (CPU)",
            "torch": str(torch.__version__),
            "triton": provenance.triton_version(),
            "commit": os.environ.get("BITSPARSE_COMMIT") or _git_commit(),
            "command": shlex.join(["python", "-m", f"benchmarks.{name}", *(sys.argv[1:] if argv is None else argv)]),
            "settings": asdict(settings),
            "notes": [],
            "complete": False,
            "files": [],
            "rows": [],
        }
        self.claim("log.txt", f"{name}.png")
        self._folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        self.say(", ".join(f"{key} {self.results[key]}" for key in ("gpu", "torch", "triton", "commit")))
        self.say(self.results["command"])
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self.rows:
            self.results["complete"] = error is None and not self._errors
            self.say("done" if error is None else f"stopped by {error.__name__}")
            self._save()
            print(f"figure: {plot.save(self._folder, self._draw)}", flush=True)
        if self._errors and error is None:
            raise Refusal(f"{self._errors} measurement(s) failed, with the tracebacks above; the rest are recorded")

    @property
    def rows(self) -> list[dict[str, Any]]:
        return self.results["rows"]

    def say(self, text: str) -> None:
        """Progress, for the console and the log."""
        self._log.append(f"[{time.monotonic() - self._began:6.1f} s] {text}")
        print(self._log[-1], flush=True)

    def note(self, text: str) -> None:
        """What a reader of the rows must know about how they were measured."""
        self.results["notes"].append(text)
        self.say(f"note: {text}")

    def keep(self, wanted: Callable[[plot.Row], bool]) -> None:
        """Carry these rows of the old record over, with their `files`. Call it before the first new row."""
        origin = {"measured_by": {key: self._old.get(key) for key in ("gpu", "torch", "triton", "commit", "command")}}
        self._kept_rows = [origin | row for row in self._old.get("rows", ()) if wanted(row)]
        names = dict.fromkeys(name for row in self._kept_rows for name in row.get("files", ()))
        self.claim(*names)
        self._old_files = [name for name in self._old_files if name not in names]
        if self._kept_rows:
            self.note("Rows with measured_by come from an earlier command, which that field names.")

    def add(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the stored row, for `amend`."""
        self.rows.extend([{}] if self.rows else [*self._kept_rows, {}])
        self.amend(self.rows[-1], row)
        return self.rows[-1]

    def amend(self, row: dict[str, Any], values: Mapping[str, Any]) -> None:
        row.update(values)
        shown = {"arm": row["arm"], **values}
        self.say(" ".join(f"{key}:{_short(value)}" for key, value in shown.items() if not isinstance(value, list)))
        self._save()

    def attempt(self, measure: Callable[[], T]) -> T | dict[str, Any]:
        """The result, or else the fields of a row that say why there is none.

        Running out of memory is a result. Any other error lets the other arms finish, and then fails the command.
        """
        try:
            found = footprint.unless_out_of_memory(lambda: [measure()])
        except Exception as error:
            traceback.print_exc()
            self._errors += 1
            return {"error": type(error).__name__}
        return {"out_of_memory": True} if found is None else found[0]

    def claim(self, *names: str) -> None:
        """Make more files part of the record. Refuses if one is there and belongs to something else."""
        for name in names:
            if (self._folder / name).exists() and name not in self._old_files:
                raise Refusal(f"{self._folder / name} is not part of a record; move it, or pass another --out_dir")
            self.results["files"].append(name)

    def write(self, name: str, content: bytes) -> None:
        """Write a claimed file, after the first row."""
        with checkpoints.replacing(self._folder / name) as file:
            file.write(content)

    def _save(self) -> None:
        while self._old_files:
            (self._folder / Path(self._old_files.pop()).name).unlink(missing_ok=True)
        self.write("results.json", f"{json.dumps(self.results, indent=1)}\n".encode())
        self.write("log.txt", "".join(f"{line}\n" for line in self._log).encode())


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    return str(value)


def _git_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True).stdout[
            :-1
        ]
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
