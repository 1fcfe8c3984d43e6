"""Another project's script, above all Modded-NanoGPT's, read from the user's clone.

Its text and its logs stay in a temporary folder.
"""

import ast
import hashlib
import io
import itertools
import os
import re
import runpy
import sys
from collections.abc import Collection, Mapping
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch.distributed as dist

from speedrun.errors import Refusal
from speedrun.paths import user_path
from speedrun.shards import find_shards

SCRIPT = Path("records/track_3_optimization/train_gpt_simple.py")
_DATA = Path("data/fineweb10B")


@dataclass(frozen=True)
class Script:
    path: Path
    text: str
    sha256: str  # of the clone's file, whatever has been changed since

    def assigning(self, values: Mapping[str, object]) -> "Script":
        """With other values on the right of these names, each of which it must assign on one line."""
        script = self
        for name, value in values.items():
            script = script._replacing(rf"^( *){name} = .*$", rf"\g<1>{name} = {value!r}", f"assigns {name}")
        return script

    def with_bitsparse(self) -> "Script":
        lines = "import bitsparse\nmodel = bitsparse.compile(model)"
        return self._replacing(r"^model\.compile\(.*$", lines, "calls model.compile")

    def _replacing(self, pattern: str, replacement: str, does: str) -> "Script":
        text, count = re.subn(pattern, replacement, self.text, flags=re.MULTILINE)
        if count != 1:
            raise Refusal(f"{self.path} {does} on {count} lines, not on one; check out commit 452cc392 in the clone")
        return replace(self, text=text)

    def constants(self) -> dict[str, Any]:
        """The names to which its top level assigns a literal."""
        found = {}
        for statement in ast.parse(self.text).body:
            if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
                with suppress(ValueError):
                    found[target.id] = ast.literal_eval(statement.value)
        return found

    def definitions(self, without: Collection[str] = ()) -> ModuleType:
        """Its constants, functions and classes, and its imports but for those from these modules. Nothing else runs."""
        kinds = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef
        statements: list[ast.stmt] = [
            each
            for each in ast.parse(self.text).body
            if isinstance(each, kinds) and not (isinstance(each, ast.ImportFrom) and each.module in without)
        ]
        module = sys.modules[self.path.stem] = ModuleType(self.path.stem)
        vars(module).update(self.constants(), __file__=str(self.path))
        exec(compile(ast.Module(statements, []), self.path, "exec"), vars(module))
        return module

    def install(self, folder: Path, train_files: str, val_files: str, steps: int) -> Path:
        """Writes it to a new folder, with the shards where it looks for them. They repeat, to last for `steps`."""
        (folder / _DATA).mkdir(parents=True)
        for split, pattern, count in (("train", train_files, steps), ("val", val_files, 1)):
            if not (shards := find_shards(pattern)):
                raise Refusal(f"{split}_files {pattern} matches no file; point it at shards")
            for number, shard in enumerate(itertools.islice(itertools.cycle(shards), count)):
                (folder / _DATA / f"fineweb_{split}_{number:06d}.bin").symlink_to(shard.path.absolute())
        (folder / SCRIPT.name).write_text(self.text, encoding="utf-8")
        return folder / SCRIPT.name


def read(clone: str) -> Script:
    return read_file(clone, SCRIPT, "clone", "KellerJordan/modded-nanogpt")


def read_file(clone: str, file: Path, flag: str, repository: str) -> Script:
    path = (user_path(clone) / file).absolute()
    if not clone or not path.is_file():
        raise Refusal(f"{flag} '{clone}' holds no {file}; pass --{flag} with a clone of {repository}")
    return Script(path, path.read_text(encoding="utf-8"), hashlib.sha256(path.read_bytes()).hexdigest())


class _Printed(io.StringIO):
    """It keeps all that is printed, and shows the validations as they come."""

    def write(self, text: str) -> int:
        if "val_loss" in text:
            print(f"{Path.cwd().name}: {text}", file=sys.stderr, flush=True)
        return super().write(text)


def run(installed: Path) -> tuple[str, dict[str, Any]]:
    """Runs it in this process, as the only rank. Returns what it printed, and its variables."""
    join_alone = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    with (
        chdir(installed.parent),
        mock.patch.dict(os.environ, LOCAL_RANK="0"),
        mock.patch.object(sys, "argv", [str(installed)]),
        mock.patch.object(dist, "init_process_group", join_alone),
        redirect_stdout(_Printed()) as printed,
    ):
        variables = runpy.run_path(str(installed), run_name="__main__")
    return printed.getvalue(), variables
