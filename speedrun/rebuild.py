"""Rebuild a run's source tree and its command from log.txt. Nothing in the log is run until you run that command.

python -m speedrun.rebuild runs/short/log.txt rebuilt
bash rebuilt/command.sh
"""

import argparse
import ast
import importlib.metadata
import importlib.util
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from speedrun.config import as_flags
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.logs.logfile import Start, read_starts
from speedrun.paths import user_path
from speedrun.shards import find_shards

__all__ = ["rebuild"]

COMMAND = "command.sh"
# A resumed run goes on the same whatever these are.
UNFELT = re.compile(r"out_dir|resume|save_every|keep_checkpoints|wandb.*|.*timeout.*|seed|init_from")
HEADER = """#!/usr/bin/env bash
# Trains the logged run again, into the folder run beside this file. Any arguments go to the trainer.
# Relative paths start from where you run it.
set -euo pipefail
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
python=${{PYTHON:-{python}}}
"""
UNTIL_SAVED = """
# The run was resumed with changes, so each part trains until it has saved the checkpoint that the next part took.
until_saved() {
    "${@:2}" &
    trap "kill $!" EXIT
    while [ ! -e "$1" ] && kill -0 $! 2>/dev/null; do sleep 1; done
    kill $! 2>/dev/null || true
    wait $! || true
    trap - EXIT
    [ -e "$1" ]
}
"""


def _recipe(start: Start) -> tuple[object, ...]:
    felt = {name: value for name, value in start.settings.items() if not UNFELT.fullmatch(name)}
    return start.source, felt, start.ranks, start.cpu_threads


def parts_of(starts: Sequence[Start]) -> list[Start]:
    """The first start of each stretch with one source, one set of settings and one kind of machine.

    Only what led to the run's last step counts: not the starts whose steps were done again, nor those that made none.
    """
    trained = [start for start in starts if start.trained_to is not None]
    parts: list[Start] = []
    for start in trained or starts[-1:]:
        parts = [earlier for earlier in parts if earlier.after_step < start.after_step]
        if not parts or _recipe(parts[-1]) != _recipe(start):
            parts.append(start)
    return parts


def _folders(parts: Sequence[Start]) -> list[str]:
    return [f"until_step_{following.after_step}/" for following in parts[1:]] + [""]


def _below_here(path: str) -> str:
    return f'"$here"/{shlex.quote(path)}'


def _training(part: Start, folder: str, changes: dict[str, Any]) -> str:
    words = [f"env CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS={part.cpu_threads}"] if part.cpu_threads else []
    words.append('"$python"')
    if part.ranks > 1:
        meeting = "--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0 --local_addr=127.0.0.1"
        words.append(f"-m torch.distributed.run --nproc_per_node={part.ranks} {meeting} --")
    words.append(_below_here(folder + next(iter(part.source))))
    settings = part.settings | {"resume": part.after_step > 0, "wandb": False} | changes
    flags = as_flags({name: value for name, value in settings.items() if name != "out_dir"})
    lines = [" ".join(words), *map(shlex.quote, flags), f'--out_dir={_below_here(folder + "run")} "$@"']
    return " \\\n    ".join(lines)


def command_of(parts: Sequence[Start]) -> str:
    folders, text = _folders(parts), HEADER.format(python=shlex.quote(sys.executable)) + UNTIL_SAVED * (len(parts) > 1)
    for part, following, folder, next_folder in zip(parts, parts[1:], folders, folders[1:], strict=False):
        run, next_run = _below_here(f"{folder}run"), _below_here(f"{next_folder}run")
        checkpoint = f"checkpoint_{following.after_step:06d}.pt"
        saving = {"save_every": following.after_step, "keep_checkpoints": part.settings.get("steps", 1)}
        text += f"\nif [ ! -e {next_run} ]; then\nuntil_saved {run}/{checkpoint} {_training(part, folder, saving)}\n"
        text += f"mkdir {next_run}\ncp {run}/{{{checkpoint},metrics.jsonl,log.txt}} {next_run}\nfi\n"
    return f"{text}\nexec {_training(parts[-1], '', {})}\n"


def _require_plain(names: Sequence[str], log: Path) -> None:
    """A log may come from anyone, so its names must lead to files of their own below the folder."""
    folders = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    for name in names:
        odd = any(part in ("", ".", "..") or len(part.encode()) > 255 for part in name.split("/"))
        if odd or name in folders or "\\" in name or not name.isprintable():
            raise Refusal(f"{log} names the file {name!r}, which is not a plain path in a source tree; use another log")


def _imports(text: str) -> Iterator[str]:
    """The top-level names that a file imports, anywhere in it."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # such as the syntax of a newer Python, which the command will name
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _missing_modules(parts: Sequence[Start]) -> list[str]:
    """An earlier release, or an edit, may need a library that this version does not install."""
    needed: set[str] = set()
    for part in parts:
        own = {name.partition("/")[0].removesuffix(".py") for name in part.source}
        imported = {module for text in part.source.values() for module in _imports(text)}
        needed |= imported - own
    return sorted(module for module in needed if module not in sys.modules and not importlib.util.find_spec(module))


def _remarks(parts: Sequence[Start]) -> Iterator[str]:
    last = parts[-1]
    yield f"it ran on {last.hardware}\nwith {last.versions}"
    if len(parts) > 1:
        steps = ", ".join(str(part.after_step) for part in parts[1:])
        yield f"it was resumed with changes after step {steps}, so the command has {len(parts)} parts"
    if step := parts[0].after_step:
        yield f"warning: the log begins after step {step}; put that checkpoint in the folder {_folders(parts)[0]}run"
    torch = importlib.metadata.version("torch").partition("+")[0]
    if last.torch_version.partition("+")[0] != torch:
        yield f"warning: this is torch {torch}, so the losses may differ"
    if missing := _missing_modules(parts):
        yield f"warning: the source imports {', '.join(missing)}, which this Python lacks; install that with pip first"
    for name in ("train_files", "val_files"):
        for pattern in dict.fromkeys(str(part.settings.get(name)) for part in parts):
            try:
                problem = None if find_shards(pattern) else f"{name} {pattern} matches no file from here"
            except (Refusal, OSError, ValueError) as error:
                problem = str(error)
            if problem:
                yield f"warning: {problem}; the command takes --{name}"
    weights = parts[0].settings.get("init_from")
    if weights and not parts[0].after_step and not user_path(str(weights)).exists():
        yield f"warning: init_from {weights} is not here; the command takes --init_from"


def rebuild(log: str | Path, folder: str | Path) -> Path:
    """Write the source and command.sh into a new or empty folder, and nowhere else. Returns the path of command.sh."""
    log, folder = user_path(log), user_path(folder)
    log = log / "log.txt" if log.is_dir() else log
    if not log.is_file():
        raise Refusal(f"{log} does not exist; give a run's log.txt, or its out_dir")
    parts = parts_of([start for start in read_starts(log) if start.settings])
    if not parts or not all(part.source for part in parts):
        raise Refusal(
            f"{log} does not hold this trainer's source and settings; give the log.txt that a run wrote, in UTF-8, "
            "or a record's log with its source_ file beside it"
        )
    files = {COMMAND: command_of(parts)}
    for part, prefix in zip(parts, _folders(parts), strict=True):
        _require_plain(list(part.source), log)
        files |= {prefix + name: text for name, text in part.source.items()}
    _require_plain(list(files), log)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):  # so no link in it can lead outside
        raise Refusal(f"{folder} is in use; give a new or empty folder")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("x", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
    (folder / COMMAND).chmod(0o755)
    print(f"wrote {len(files) - 1} source files to {folder}", *_remarks(parts), sep="\n")
    print(f"train with: {shlex.join(['bash', str(folder / COMMAND)])}")
    return folder / COMMAND


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", help="a run's log.txt or its out_dir, or a log in a record")
    parser.add_argument("folder", help="a new or empty folder, outside which nothing is written")
    arguments = parser.parse_args(argv)
    with exit_on_refusal():
        rebuild(arguments.log, arguments.folder)


if __name__ == "__main__":
    main()
