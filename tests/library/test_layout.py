"""The library's imports and its use of PyTorch's private parts."""

import ast
import graphlib
import importlib.util
import re
import sys
from pathlib import Path

import bitsparse

ROOT = Path(bitsparse.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "bitsparse").rglob("*.py")
}


def imports(name):
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{a.name}" if f"{source}.{a.name}" in MODULES else source for a in node.names)


def test_imports_run_one_way_and_need_only_torch_and_triton():
    graph = {name: set(imports(name)) for name in MODULES}
    outside = {name.partition(".")[0] for name in graphlib.TopologicalSorter(graph).static_order()}
    assert outside - sys.stdlib_module_names == {"bitsparse", "torch", "triton"}


def test_private_parts_of_torch_are_used_in_compat_alone():
    private = re.compile(r"\b(torch|nn)[\w.]*\._[a-zA-Z]|\._(modules|parameters|base|version|\w+_hooks)\b")
    assert [name for name, path in MODULES.items() if private.search(path.read_text())] == ["bitsparse.compat"]
