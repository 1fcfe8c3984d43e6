"""Notices a change to an attribute or a method of a class that a trace has read.

The tracer guards globals and the attributes of instances, but in torch 2.11 not those of classes. So this watches every
name that the traced code mentions, on every class of the user's that the code can reach.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import Tensor, nn

_ABSENT = object()
_ALWAYS_READ = {"forward", "__call__"}
_LIBRARIES = {"torch", "triton", "bitsparse", *sys.stdlib_module_names}


class Watch:
    def __init__(self) -> None:
        self._values: dict[type, dict[str, object]] = {}

    def add(self, starts: Iterable[object], codes: Iterable[CodeType]) -> None:
        """For a trace that read these functions' code, and that was handed these objects."""
        codes = set(codes)
        names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
        names |= _ALWAYS_READ | {code.co_name for code in codes}
        waiting = list(starts)
        seen: dict[int, object] = {}
        while waiting:
            item = waiting.pop()
            if id(item) in seen:
                continue
            seen[id(item)] = item
            waiting += _reached_from(item, names, codes)
            if isinstance(item, type) and not _is_from_a_library(item):
                self._values.setdefault(item, {}).update({name: vars(item).get(name, _ABSENT) for name in names})

    def has_changed(self) -> bool:
        for owner, values in self._values.items():
            present = vars(owner)
            for name, before in values.items():
                now = present.get(name, _ABSENT)
                if now is not before and not _is_equal_constant(now, before):
                    return True
        return False


def _is_equal_constant(now: object, before: object) -> bool:
    return type(now) is type(before) and isinstance(now, int | float | str) and now == before


def _is_from_a_library(item: type | ModuleType) -> bool:
    module = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return module != "__main__" and module.split(".")[0] in _LIBRARIES


def _reached_from(item: object, names: set[str], codes: set[CodeType]) -> list[object]:
    """What code that knows only these names can get to from here, in one step."""
    if isinstance(item, FunctionType):
        return _used_by(item) if item.__code__ in codes else []
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, Tensor) or (isinstance(item, type | ModuleType) and _is_from_a_library(item)):
        return []
    attributes = getattr(item, "__dict__", {})
    reached = [attributes[name] for name in names if name in attributes]
    reached += item.__bases__ if isinstance(item, type) else [type(item)]
    if isinstance(item, nn.Module):  # with its children and its hooks
        reached += [value for value in attributes.values() if isinstance(value, dict)]
    return reached


def _used_by(function: FunctionType) -> list[object]:
    used = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    used += [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            used.append(cell.cell_contents)
    return used


def _global_names(code: CodeType) -> list[str]:
    """With those of the comprehensions and functions inside it."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _global_names(constant)]
    return [*code.co_names, *inner]
