"""Values that never change, and references to the model, in a form that means the same in another process.

An atom is a number, text, None, or a tuple that starts with a tag. It can be a dict's key, and weights_only loads it.
"""

import enum
import functools
import io
import logging
import re
import sys
import threading
import types
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Atom: TypeAlias = bool | int | float | str | None | tuple[Any, ...]

OUR_PACKAGES = ("speedrun", "bitsparse")
_RECIPE_MODULES = ("__main__", "train_gpt")  # one file, as a script and as a sweep imports it
_CONTAINERS = {"dict", "list", "tuple", "set", "int", "float", "OrderedDict", "defaultdict", "Counter", "deque"}
_TORCH_BASES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_STATELESS = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.Enum, re.Pattern, np.dtype, np.ufunc),
    *(torch.Stream, torch.Event, torch.memory_format, torch.layout, torch.finfo, dist.ProcessGroup, RemovableHandle),
    *(logging.Logger, type(threading.Lock()), type(threading.RLock()), types.EllipsisType, types.GenericAlias),
)


class NotAnAtom(Exception):
    """The value has parts or content that may change."""


def package_of(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def is_users(definition: object) -> bool:
    """Whether a class or a function comes from the recipe or a file beside it, and not from a library."""
    package = package_of(definition)
    if package in _RECIPE_MODULES:
        return True
    if package in sys.stdlib_module_names or package in (*OUR_PACKAGES, "None", ""):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


def look_up(module: str, name: str) -> Any:
    """A class or function that a checkpoint may name, or None. Nothing is imported for it."""
    for candidate in (module, *_RECIPE_MODULES) if module in _RECIPE_MODULES else (module,):
        try:
            found = functools.reduce(getattr, name.split("."), sys.modules[candidate])
        except (KeyError, AttributeError):
            continue
        is_container = module in ("builtins", "collections") and name in _CONTAINERS
        is_torchs = isinstance(found, type) and issubclass(found, _TORCH_BASES)
        if is_users(found) or is_container or is_torchs or found is types.SimpleNamespace:
            return found
    return None


def by_name(value: object) -> Atom:
    """For what has no state: ("named", ...) if a resumed run can look it up, and else ("fixed", what it is)."""
    module = str(getattr(value, "__module__", ""))
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, enum.Enum):
        name = f"{name}.{value.name}"
    if look_up(module, name) is value:
        return ("named", _RECIPE_MODULES[-1] if module in _RECIPE_MODULES else module, name)
    return ("fixed", name)


def is_stateless(value: object) -> bool:
    """The trainer's own objects count, as the trainer saves what it needs of them. So does a file that is written."""
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return isinstance(value, _STATELESS) or package_of(type(value)) in ("speedrun", "typing", "wandb")


def has_tag(atom: Atom, *tags: str) -> bool:
    """Also inside a tuple."""
    if not isinstance(atom, tuple):
        return False
    return atom[0] in tags or (atom[0] == "tuple" and any(has_tag(part, *tags) for part in atom[1:]))


def has_float(atom: Atom) -> bool:
    return any(map(has_float, atom)) if isinstance(atom, tuple) else isinstance(atom, float)


def spelled(atom: Atom) -> str:
    """For a message."""
    if not isinstance(atom, tuple):
        return repr(atom)
    return f"({', '.join(map(spelled, atom[1:]))})" if atom[0] == "tuple" else str(atom[-1])


class Atoms:
    """Translates for one model, whose parameters, buffers and modules go by their names."""

    def __init__(self, model: nn.Module, buffer_names: list[str]) -> None:
        self.device = next(model.parameters()).device
        self.members: dict[Atom, Any] = {("module", name): module for name, module in model.named_modules()}
        self.members |= {("parameter", name): parameter for name, parameter in model.named_parameters()}
        self.members |= {("buffer", name): buffer for name, buffer in model.named_buffers() if name in buffer_names}
        self.mentioned: list[Atom] = []  # the members that `encode` has met, for the caller to take out
        self._by_id = {id(member): atom for atom, member in self.members.items()}
        self._addresses: dict[int, Atom] = {key: ("id", *atom) for key, atom in self._by_id.items()}  # type: ignore[misc]
        self._storages: dict[int, tuple[Atom, torch.UntypedStorage]] = {}
        for atom, member in self.members.items():
            if isinstance(member, Tensor) and member.layout == torch.strided and member.numel():
                self._addresses[member.data_ptr()] = ("address", *atom)  # type: ignore[misc]
                self._storages.setdefault(id(member.untyped_storage()), (atom, member.untyped_storage()))

    def member(self, value: object) -> Atom:
        """None if it is not part of the model."""
        return self._by_id.get(id(value))

    def owner(self, storage: object) -> Atom:
        """The parameter or buffer whose memory this is, or None."""
        return self._storages.get(id(storage), (None,))[0]

    def encode(self, value: object) -> Atom:
        if type(value) is int:
            return self._addresses.get(value, value)
        if value is None or type(value) in (bool, float, str):
            return value  # type: ignore[return-value]
        if member := self.member(value):
            self.mentioned.append(member)
            return member
        if type(value) is tuple:
            return ("tuple", *map(self.encode, value))
        match value:
            case torch.UntypedStorage() if has_tag(self.owner(value), "parameter"):
                return ("weights", spelled(self.owner(value)))
            case np.generic() if value.dtype.kind in "biufU" and not isinstance(value, np.longdouble):
                return ("numpy", value.dtype.str, value.item())
            case torch.Size():
                return ("size", tuple(value))
            case torch.dtype():
                return ("dtype", str(value).removeprefix("torch."))
            case torch.device():
                return ("device", "cpu" if value.type == "cpu" else "this rank's")
            case range() | slice():
                return (type(value).__name__, self.encode((value.start, value.stop, value.step)))
            case complex():
                return ("complex", repr(complex(value)))
            case bytes():
                return ("bytes", value.hex())
            case PurePath():
                return ("path", str(value))
            case enum.Enum():
                return by_name(value)
        raise NotAnAtom

    def decode(self, atom: Atom) -> Any:
        """Raises a LookupError if this process has no such thing."""
        match atom:
            case ("module" | "parameter" | "buffer", _):
                return self.members[atom]
            case ("id", *member):
                return id(self.members[tuple(member)])
            case ("address", *member):
                return self.members[tuple(member)].data_ptr()
            case ("weights", name):
                return self.members["parameter", name].untyped_storage()
            case ("tuple", *parts):
                return tuple(map(self.decode, parts))
            case ("numpy", dtype, number):
                return np.dtype(dtype).type(number)
            case ("size", sizes):
                return torch.Size(sizes)
            case ("dtype", name) if isinstance(getattr(torch, name, None), torch.dtype):
                return getattr(torch, name)
            case ("device", kind):
                return torch.device("cpu") if kind == "cpu" else self.device
            case ("range", bounds):
                return range(*self.decode(bounds))
            case ("slice", bounds):
                return slice(*self.decode(bounds))
            case ("complex", text):
                return complex(text)
            case ("bytes", digits):
                return bytes.fromhex(digits)
            case ("path", text):
                return Path(text)
            case ("named", module, name) if (found := look_up(module, name)) is not None:
                return found
            case tuple():
                raise LookupError(atom)
        return atom
