"""The imports of both packages, and the library's use of PyTorch's private parts."""

import ast
import graphlib
import importlib.util
import re
import sys
from pathlib import Path

import pytest

import bitsparse

ROOT = Path(bitsparse.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("bitsparse", "speedrun")
    for path in (ROOT / package).rglob("*.py")
}
# From the bottom up. A part imports only itself and the layers before its own.
LIBRARY_LAYERS = [
    {"compat", "needs"},
    {"storage"},
    {"reference"},
    {"kernels"},
    {"ops", "packed"},
    {"fp8"},
    {"blocks"},
    {"patching"},
    {"compiler"},
    {"pickles", "reports"},
    {"__init__"},
    {"__main__"},
]
KERNEL_LAYERS = [{"choice", "common", "interface"}, {"matmul", "portable"}, {"hopper"}, {"__init__"}]


def imports(name):
    """Including those inside functions."""
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{a.name}" if f"{source}.{a.name}" in MODULES else source for a in node.names)


def is_in(package, name):
    return f"{name}.".startswith(f"{package}.")


def part_of(package, name):
    return name.removeprefix(package).lstrip(".").partition(".")[0] or "__init__"


GRAPH = {name: set(imports(name)) for name in MODULES}


def test_no_module_of_either_package_is_in_an_import_circle():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())  # which raises a CycleError that names one
    assert {"bitsparse.ops", "speedrun.config"} <= set(order)


@pytest.mark.parametrize(("package", "layers"), [("bitsparse", LIBRARY_LAYERS), ("bitsparse.kernels", KERNEL_LAYERS)])
def test_imports_run_down_the_layers(package, layers):
    heights = {part: height for height, parts in enumerate(layers) for part in parts}
    upward = []
    for name in [name for name in MODULES if is_in(package, name)]:
        own = part_of(package, name)
        assert own in heights, f"give {name} a layer"
        others = {part_of(package, imported) for imported in GRAPH[name] if is_in(package, imported)} - {own}
        upward += [(name, other) for other in others if heights[other] >= heights[own]]
    assert upward == []


def test_the_library_needs_only_torch_and_triton():
    roots = {imported.partition(".")[0] for name in MODULES if is_in("bitsparse", name) for imported in GRAPH[name]}
    assert roots - sys.stdlib_module_names == {"bitsparse", "torch", "triton"}


def test_private_parts_of_torch_are_used_in_compat_alone():
    private = re.compile(r"\b(torch|nn)[\w.]*\._[a-zA-Z]|\._(modules|parameters|base|version|\w+_hooks)\b")
    users = [name for name, path in MODULES.items() if is_in("bitsparse", name) and private.search(path.read_text())]
    assert "bitsparse.compat" in users
    assert [name for name in users if not name.endswith(".compat")] == []
