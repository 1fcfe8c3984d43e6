"""The source of a run, read once, so that the code in its log is the code that ran.

Importing torch takes seconds and kernels are imported later still, while people go on editing. This module imports
nothing slow, so a script can call `freeze` first of all.
"""

import ast
import hashlib
import linecache
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import CodeType, ModuleType

PACKAGES = ("speedrun", "bitsparse")
Source = dict[str, str]  # the text of each file, by its path in the project


def read(script: str | Path) -> Source:
    """The script, both packages and the script's own modules, as they were when this process first asked."""
    return {name: text for name, (_, text) in _read(Path(script).resolve()).items()}


def freeze(script: str | Path) -> None:
    """Read the source now, and from here on import what was read, whatever is saved over it."""
    files = _read(Path(script).resolve())
    roots = tuple({name.partition("/")[0].removesuffix(".py") for name in files})
    sys.meta_path.insert(0, _Finder(roots, dict(files.values())))


def digests(source: Source) -> dict[str, str]:
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in source.items()}


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """Names the files whose digests differ, or is empty."""
    names = [name for name in now | before if before.get(name) != now.get(name)]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more files" if len(names) > 5 else "")


@cache
def _read(script: Path) -> dict[str, tuple[Path, str]]:
    paths = {script.name: script}
    for spec in map(find_spec, PACKAGES):
        assert spec and spec.origin
        package = Path(spec.origin).parent
        modules = sorted(package.rglob("[!.]*.py"))  # editors keep locks and copies under hidden names
        paths |= {str(path.relative_to(package.parent)): path.resolve() for path in modules}
    files = {name: (path, decode_source(path.read_bytes())) for name, path in paths.items()}
    for importer in (own := [script.name]):  # which grows
        for path in _imported(files[importer][1], importer, script.parent):
            if (name := str(path.relative_to(script.parent))) not in files:
                files[name] = path.resolve(), decode_source(path.read_bytes())
                own.append(name)
    return files


def _imported(text: str, name: str, root: Path) -> Iterator[Path]:
    """The files below root that the import statements of one of them name, such as the user's own optimizer."""
    for node in ast.walk(ast.parse(text, root / name)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                parts = [*(Path(name).parts[:-level] if level else ()), *module.split("."), *alias.name.split(".")]
                place = root
                for part in filter(None, parts):
                    place /= part
                    yield from (file for file in (place / "__init__.py", place.with_suffix(".py")) if file.is_file())


class _Finder:
    def __init__(self, roots: tuple[str, ...], texts: dict[Path, str]) -> None:
        self._roots, self._texts = roots, texts

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self._roots else None
        if not (spec and spec.origin and (file := Path(spec.origin).resolve()) in self._texts):
            return None
        spec.loader = _Loader(name, spec.origin, self._texts[file])
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, name: str) -> CodeType:
        # Triton compiles a kernel from the lines that `inspect` finds here. An entry with no time is never read again.
        lines = [f"{line}\n" for line in self._text.split("\n")]
        linecache.cache[self.path] = (len(self._text), None, lines, self.path)
        return compile(self._text, self.path, "exec", dont_inherit=True)
