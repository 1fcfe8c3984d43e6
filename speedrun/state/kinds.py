"""Every kind of object that can hold state: how to read its parts and content, put them back, and make another."""

import dis
import functools
import inspect
import random
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from speedrun.state.atoms import OUR_PACKAGES, Atom, Atoms, NotAnAtom, is_stateless, is_users, package_of

Key = tuple[str, Atom]  # (".", an attribute), ("[]", an index or a dict's key), and the like
Parts = dict[Key, Any]
CLASS: Key = ("code", "__class__")
STORAGE: Key = (".", "storage")
VALUE: Key = (".", "value")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_PASS_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
)
_IMMUTABLE_TYPE = 1 << 8  # in __flags__; a class statement never sets it


@dataclass(frozen=True, eq=False)
class Global:
    """A variable at the top of a file."""

    namespace: dict[str, Any]
    name: str


def identity(value: object) -> Hashable:
    return (id(value.namespace), value.name) if isinstance(value, Global) else id(value)


def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _not_saved(*namespaces: types.MappingProxyType[str, Any] | dict[str, Any]) -> set[str]:
    """The names that these classes or files have exempted."""
    listed = (namespace.get("not_saved", ()) for namespace in namespaces)
    return {name for names in listed for name in ([names] if isinstance(names, str) else names)}


def hooks_of(value: Optimizer | nn.Module | Tensor) -> Parts:
    """By their place, since the keys of these tables count the hooks of the whole process."""
    tables = {name: getattr(value, name, None) or {} for name in (*_STEP_HOOKS, *_PASS_HOOKS)}
    return {("hook", f"{name}[{at}]"): hook for name in tables for at, hook in enumerate(tables[name].values())}


class Kind:
    """An object that is all in its attributes. Other kinds add to that."""

    is_frozen = False  # other parts make it another object
    needs_class = True  # to make another, its class must be found by name

    def details(self, value: Any) -> tuple[Any, ...]:
        """What cannot be changed in place, apart from its class."""
        return ()

    def parts(self, value: Any, atoms: Atoms) -> Parts:
        parts = self.attributes(value)
        if isinstance(value, Optimizer):
            parts |= hooks_of(value)
        return parts | ({CLASS: type(value)} if is_users(type(value)) else {})

    def attributes(self, value: Any) -> Parts:
        found = dict(getattr(value, "__dict__", {}))
        found |= {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
        left_out = {
            *_not_saved(*map(vars, type(value).__mro__)),
            *(_STEP_HOOKS if isinstance(value, Optimizer) else ()),
        }
        return {(".", name): part for name, part in found.items() if name not in left_out}

    def put(self, value: Any, parts: Parts, atoms: Atoms) -> None:
        now = self.attributes(value)
        for key in now.keys() - parts.keys():
            self.delete(value, str(key[1]))
        for key, part in parts.items():
            if key[0] == "." and (key not in now or now[key] is not part):
                self.assign(value, str(key[1]), part)

    def assign(self, value: Any, name: str, part: object) -> None:
        if name in _slots(type(value)):
            object.__setattr__(value, name, part)
        else:
            vars(value)[name] = part

    def delete(self, value: Any, name: str) -> None:
        object.__delattr__(value, name)

    def content(self, value: Any) -> Any:
        """A copy on the CPU of what is not in its parts, or None."""

    def fill(self, value: Any, content: Any) -> None:
        """The reverse of `content`."""

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        """Only a frozen kind is given its parts. The others start empty, so that a part may refer back to them."""
        made = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        if isinstance(made, Optimizer):
            vars(made).update({name: OrderedDict() for name in _STEP_HOOKS})
        return made


class Mapping(Kind):
    """An entry whose key is no atom, such as a copy of a parameter, is two parts, which go by their place."""

    def parts(self, value: dict[Any, Any], atoms: Atoms) -> Parts:
        parts: Parts = {}
        for place, (key, item) in enumerate(value.items()):
            try:
                parts["[]", atoms.encode(key)] = item
            except NotAnAtom:
                parts |= {("key", place): key, ("item", place): item}
        if hasattr(value, "default_factory"):
            parts["factory", "default_factory"] = value.default_factory
        return parts | super().parts(value, atoms)

    def put(self, value: Any, parts: Parts, atoms: Atoms) -> None:
        value.clear()
        for (role, label), part in parts.items():
            if role == "[]":
                value[atoms.decode(label)] = part
            elif role == "key":
                value[part] = parts["item", label]
            elif role == "factory":
                value.default_factory = part
        super().put(value, parts, atoms)

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        return cls.__new__(cls)


def _elements(parts: Parts) -> list[Any]:
    return [part for (role, _), part in parts.items() if role == "[]"]


class Sequence(Kind):
    def details(self, value: Any) -> tuple[Any, ...]:
        return (value.maxlen,) if isinstance(value, deque) else ()

    def parts(self, value: Any, atoms: Atoms) -> Parts:
        elements: Parts = {("[]", index): item for index, item in enumerate(value)}
        return elements | super().parts(value, atoms)

    def put(self, value: Any, parts: Parts, atoms: Atoms) -> None:
        value.clear()
        value.extend(_elements(parts))
        super().put(value, parts, atoms)

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        made = cls.__new__(cls)
        if isinstance(made, deque):
            deque.__init__(made, (), *details)
        return made


class Tuple(Sequence):
    is_frozen = True

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        return tuple.__new__(cls, _elements(parts))


class Set(Kind):
    """Its members must be atoms, as nothing else has the same order in another process."""

    needs_class = False

    def parts(self, value: Any, atoms: Atoms) -> Parts:
        return {("[]", member): True for member in sorted(map(atoms.encode, value), key=repr)}

    def put(self, value: set[Any], parts: Parts, atoms: Atoms) -> None:
        value.clear()
        value.update(atoms.decode(member) for _, member in parts)

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        return set()


class View(Kind):
    """A tensor is a view of a storage, so that tensors which share memory go on sharing it."""

    needs_class = False

    def details(self, value: Tensor) -> tuple[Any, ...]:
        is_trained = value.requires_grad and value.is_leaf
        geometry = value.storage_offset(), tuple(value.shape), value.stride()
        return (value.dtype, *geometry, isinstance(value, nn.Parameter), is_trained)

    def parts(self, value: Tensor, atoms: Atoms) -> Parts:
        gradient: Parts = {("gradient", "grad"): value.grad} if value.is_leaf and value.grad is not None else {}
        return {STORAGE: value.untyped_storage()} | gradient | self.attributes(value)

    def attributes(self, value: Any) -> Parts:
        found = super().attributes(value).items()
        return {key: part for key, part in found if not str(key[1]).startswith(("_dynamo", "_has_dynamo"))}

    def put(self, value: Tensor, parts: Parts, atoms: Atoms) -> None:
        if value.is_leaf:
            value.grad = parts.get(("gradient", "grad"))
        super().put(value, {key: part for key, part in parts.items() if key != STORAGE}, atoms)

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        dtype, offset, shape, stride, is_parameter, is_trained = details
        storage = parts[STORAGE]
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
        return nn.Parameter(tensor, is_trained) if is_parameter else tensor.requires_grad_(is_trained)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Storage(Kind):
    needs_class = False

    def details(self, value: torch.UntypedStorage) -> tuple[Any, ...]:
        return (value.nbytes(),)

    def attributes(self, value: Any) -> Parts:
        return {}

    def content(self, value: torch.UntypedStorage) -> Tensor:
        return _as_bytes(value).to("cpu", copy=True)

    def fill(self, value: torch.UntypedStorage, content: Tensor) -> None:
        if value.nbytes():
            _as_bytes(value).copy_(content.view(torch.uint8))

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        return torch.empty(details, dtype=torch.uint8, device=device).untyped_storage()


class Array(Kind):
    needs_class = False

    def details(self, value: np.ndarray) -> tuple[Any, ...]:
        return value.shape, value.dtype.str

    def content(self, value: np.ndarray) -> Tensor:
        return torch.from_numpy(value.flatten().view(np.uint8))

    def fill(self, value: np.ndarray, content: Tensor) -> None:
        if value.flags.writeable and value.size:
            value[...] = content.numpy().view(value.dtype).reshape(value.shape)

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        return np.empty(*details)


class TorchGenerator(Kind):
    needs_class = False

    def details(self, value: torch.Generator) -> tuple[Any, ...]:
        return (value.device.type,)

    def content(self, value: torch.Generator) -> Tensor:
        return value.get_state()

    def fill(self, value: torch.Generator, content: Tensor) -> None:
        value.set_state(content.clone())

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        if details[0] not in ("cpu", device.type):
            raise LookupError(details)
        return torch.Generator("cpu" if details[0] == "cpu" else device)


class PythonGenerator(Kind):
    needs_class = False

    def content(self, value: random.Random) -> tuple[Any, ...]:
        return value.getstate()

    def fill(self, value: random.Random, content: tuple[Any, ...]) -> None:
        value.setstate(content)

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        return random.Random()


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


class NumpyGenerator(Kind):
    needs_class = False

    def details(self, value: Any) -> tuple[Any, ...]:
        return type(value).__name__, self.content(value)["bit_generator"]

    def content(self, value: Any) -> dict[str, Any]:
        is_legacy = isinstance(value, np.random.RandomState)
        return _without_arrays(value.get_state(legacy=False) if is_legacy else value.bit_generator.state)

    def fill(self, value: Any, content: dict[str, Any]) -> None:
        if isinstance(value, np.random.RandomState):
            value.set_state(content)
        else:
            value.bit_generator.state = content

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        algorithms = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        wrapper = np.random.RandomState if details[0] == "RandomState" else np.random.Generator
        return wrapper(algorithms[details[1]]())


class Member(Kind):
    """A parameter or a module of the model, for what has been hung on it. The weights are saved with the model."""

    def attributes(self, value: Tensor | nn.Module) -> Parts:
        if isinstance(value, Tensor):
            found = View().attributes(value)
        else:
            found = {key: part for key, part in super().attributes(value).items() if key[1] not in _MODULE_INTERNALS}
            found = {key: part for key, part in found.items() if not inspect.isroutine(part) and part is not None}
            members = value.named_children(), value.named_parameters(recurse=False), value.named_buffers(recurse=False)
            found |= {(".", name): part for named in members for name, part in named}
        return {key: part for key, part in found.items() if package_of(type(part)) not in OUR_PACKAGES}

    def parts(self, value: Any, atoms: Atoms) -> Parts:
        return self.attributes(value)

    def assign(self, value: Any, name: str, part: object) -> None:
        setattr(value, name, part)

    def delete(self, value: Any, name: str) -> None:
        setattr(value, name, None)  # a buffer stays registered


class Class(Kind):
    """One of the user's, for its variables and for what its methods refer to."""

    def attributes(self, value: type) -> Parts:
        left_out = (*_not_saved(*map(vars, value.__mro__)), "not_saved", "_abc_impl", "_field_defaults")
        found: Parts = {}
        for name, part in vars(value).items():
            is_special = name.startswith("__") and name != "__call__"
            is_descriptor = hasattr(type(part), "__get__")
            if not is_special and not is_descriptor and name not in left_out:
                found[".", name] = part
        return found

    def parts(self, value: type, atoms: Atoms) -> Parts:
        code: Parts = {("code", f"__bases__[{at}]"): base for at, base in enumerate(value.__bases__) if is_users(base)}
        for name, part in vars(value).items():
            function = part.fget if isinstance(part, property) else getattr(part, "__func__", part)
            if isinstance(function, types.FunctionType) and (name == "__call__" or not name.startswith("__")):
                code["code", name] = function
        return self.attributes(value) | code

    def assign(self, value: Any, name: str, part: object) -> None:
        setattr(value, name, part)

    def delete(self, value: Any, name: str) -> None:
        delattr(value, name)


@functools.cache
def _global_names(code: types.CodeType) -> dict[str, bool]:
    """Those that the code uses, and whether it assigns to them."""
    names: dict[str, bool] = {}
    for instruction in _instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            names[instruction.argval] = names.get(instruction.argval, False) or instruction.opname == "STORE_GLOBAL"
    return names


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


class Function(Kind):
    """One of the user's, for its closure, defaults and globals, or a library's wrapper of a function."""

    def attributes(self, value: Any) -> Parts:
        return {} if hasattr(value, "__wrapped__") else super().attributes(value)

    def parts(self, value: Any, atoms: Atoms) -> Parts:
        code: Parts = {("code", "__wrapped__"): value.__wrapped__} if hasattr(value, "__wrapped__") else {}
        namespace = getattr(value, "__globals__", {})
        if not namespace or not is_users(types.SimpleNamespace(__module__=namespace.get("__name__"))):
            return code
        code |= {("code", "__defaults__"): value.__defaults__, ("code", "__kwdefaults__"): value.__kwdefaults__}
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        code |= {("code", name): cell for name, cell in cells}
        for name, is_assigned in _global_names(value.__code__).items():
            is_variable = is_assigned or (name in namespace and not inspect.ismodule(namespace[name]))
            if is_variable and name not in _not_saved(namespace):
                code["code", name] = Global(namespace, name)
        return self.attributes(value) | code


class Variable(Kind):
    """A global, or a cell of a closure."""

    def attributes(self, value: Global | types.CellType) -> Parts:
        try:
            return {VALUE: value.namespace[value.name] if isinstance(value, Global) else value.cell_contents}
        except (KeyError, ValueError):
            return {}

    def assign(self, value: Global | types.CellType, name: str, part: object) -> None:
        if isinstance(value, Global):
            value.namespace[value.name] = part
        else:
            value.cell_contents = part

    def delete(self, value: Global | types.CellType, name: str) -> None:
        if isinstance(value, Global):
            del value.namespace[value.name]
        else:
            del value.cell_contents


class Binding(Kind):
    """A bound method, a partial, a weak reference or a frozenset: each is made whole from its arguments."""

    is_frozen = True
    needs_class = False

    def details(self, value: Any) -> tuple[Any, ...]:
        return (type(value).__name__,)

    def parts(self, value: Any, atoms: Atoms) -> Parts:
        if isinstance(value, functools.partial):
            return {(".", "func"): value.func, (".", "args"): value.args, (".", "keywords"): value.keywords}
        if isinstance(value, weakref.ref):
            return {(".", "target"): value()}
        if isinstance(value, frozenset):
            return {(".", "members"): set(value)}
        return {(".", "__self__"): value.__self__, (".", "__name__"): value.__name__}

    def make(self, cls: Any, details: tuple[Any, ...], parts: Parts, device: torch.device) -> Any:
        match {name: part for (_, name), part in parts.items()}:
            case {"func": function, "args": arguments, "keywords": keywords}:
                return functools.partial(function, *arguments, **keywords)
            case {"target": target}:
                return weakref.ref(set() if target is None else target)  # the new set dies at once
            case {"members": members}:
                return frozenset(members)
        return getattr(parts[".", "__self__"], parts[".", "__name__"])


KINDS: dict[str, Kind] = {
    "object": Kind(),
    "dict": Mapping(),
    "list": Sequence(),
    "tuple": Tuple(),
    "set": Set(),
    "tensor": View(),
    "storage": Storage(),
    "array": Array(),
    "torch generator": TorchGenerator(),
    "python generator": PythonGenerator(),
    "numpy generator": NumpyGenerator(),
    "member": Member(),
    "class": Class(),
    "function": Function(),
    "variable": Variable(),
    "binding": Binding(),
}
_BY_CLASS: dict[str, tuple[type, ...]] = {
    "dict": (dict,),
    "list": (list, deque),
    "tuple": (tuple,),
    "set": (set,),
    "storage": (torch.UntypedStorage,),
    "torch generator": (torch.Generator,),
    "numpy generator": (np.random.Generator, np.random.RandomState),
    "variable": (Global, types.CellType),
    "binding": (types.MethodType, functools.partial, weakref.ref, frozenset),
    "object": (Optimizer, types.SimpleNamespace),
}


def kind_of(value: Any) -> str | None:
    """A key of KINDS, or "stateless", or None if its state cannot be read."""
    for kind, classes in _BY_CLASS.items():
        if isinstance(value, classes):
            return kind
    if isinstance(value, Tensor):
        is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
        is_special = value.is_quantized or value.is_meta or value.is_conj() or value.is_neg()
        return "tensor" if is_dense and not is_special else None
    if isinstance(value, np.ndarray):
        return "array" if type(value) is np.ndarray and value.dtype.kind in "biufc" else None
    if type(value) is random.Random:
        return "python generator"
    if isinstance(value, type):
        return "class" if is_users(value) and not hasattr(value, "__members__") else "stateless"
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        is_bound = value.__self__ is not None and not isinstance(value.__self__, types.ModuleType | type)
        return "binding" if is_bound else "stateless"
    if inspect.isroutine(value):
        return "function" if is_users(value) or is_users(getattr(value, "__wrapped__", None)) else "stateless"
    if is_stateless(value):
        return "stateless"
    return None if any(map(_is_written_in_c, type(value).__mro__[:-1])) else "object"


def _is_written_in_c(cls: type) -> bool:
    """Such a class keeps its state out of sight."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or inspect.isbuiltin(vars(cls).get("__new__"))
