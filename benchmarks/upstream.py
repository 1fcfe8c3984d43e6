"""Modded-NanoGPT's script, read from the user's clone. Its text and its logs stay in a temporary folder."""

import ast
import hashlib
import io
import itertools
import os
import re
import runpy
import sys
from collections.abc import Mapping
from contextlib import chdir, redirect_stdout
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

    def definitions(self) -> ModuleType:
        """Its imports, functions and classes, without running the rest."""
        kinds = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef
        statements: list[ast.stmt] = [each for each in ast.parse(self.text).body if isinstance(each, kinds)]
        module = sys.modules[self.path.stem] = ModuleType(self.path.stem)
        module.__file__ = str(self.path)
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
    path = (user_path(clone) / SCRIPT).absolute()
    if not clone or not path.is_file():
        raise Refusal(f"clone '{clone}' holds no {SCRIPT}; pass --clone with a clone of KellerJordan/modded-nanogpt")
    return Script(path, path.read_text(encoding="utf-8"), hashlib.sha256(path.read_bytes()).hexdigest())


def run(installed: Path) -> tuple[str, dict[str, Any]]:
    """Runs it in this process, as the only rank. Returns what it printed, and its variables."""
    join_alone = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    with (
        chdir(installed.parent),
        mock.patch.dict(os.environ, LOCAL_RANK="0"),
        mock.patch.object(sys, "argv", [str(installed)]),
        mock.patch.object(dist, "init_process_group", join_alone),
        redirect_stdout(io.StringIO()) as printed,
    ):
        variables = runpy.run_path(str(installed), run_name="__main__")
    return printed.getvalue(), variables
