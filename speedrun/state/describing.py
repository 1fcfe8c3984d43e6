"""Walks through all that some objects can reach, and describes it as a table of nodes that a checkpoint can hold.

A walk is compared with an earlier one, made before the first step. What is the same in both was *given*: a resumed run
makes it again, perhaps from other settings. What only the later walk finds is *late*: a resumed run has to make it from
the description alone, so whatever cannot be made is a problem.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from speedrun.optimizing import Sharded
from speedrun.state.atoms import Atom, Atoms, NotAnAtom, by_name, has_tag, is_users, look_up, spelled
from speedrun.state.kinds import CLASS, KINDS, STORAGE, Global, Key, Parts, hooks_of, identity, kind_of

ROOT = ""
OWN: Key = ("own", "run.state")
# The order of visits. An object that has several paths is known by the first, so that should be its most lasting one.
_SAME_OBJECT, _SAME_PLACE, _LATE, _IN_A_SHARE = range(4)


@dataclass
class Node:
    """One object. An item is an atom, or ("node", the path of another)."""

    kind: str
    module: str = ""
    class_name: str = ""
    details: tuple[Any, ...] = ()
    items: dict[Key, Atom] = field(default_factory=dict)
    content: Any = None
    given: list[Key] = field(default_factory=list)
    removed: list[Key] = field(default_factory=list)  # since the first walk
    first_size: int = 0  # of a list or a tuple, in the first walk
    is_late: bool = False
    is_constant: bool = False  # a frozen dataclass, or the storage of a lone number that is as it was given
    is_on_host: bool = False  # in a run on a GPU
    is_in_share: bool = False  # a Sharded optimizer's `state`, or what only that refers to

    @property
    def form(self) -> tuple[Any, ...]:
        """One object can take on the state of another of the same form."""
        return self.kind, self.class_name, self.details

    def changed_items(self) -> dict[Key, Atom]:
        given = set(self.given)
        return {key: item for key, item in self.items.items() if key not in given}

    def has_state(self) -> bool:
        """In itself, whatever its parts have."""
        has_content = self.content is not None and not self.is_constant
        return has_content or bool(self.removed) or bool(self.changed_items())


@dataclass
class Description:
    nodes: dict[str, Node] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    identities: dict[str, Hashable] = field(default_factory=dict)
    numbers: dict[str, bytes] = field(default_factory=dict)  # in the storages of tensors without dimensions
    others_keys: dict[str, set[Key]] = field(default_factory=dict)  # of each Sharded optimizer's `state`
    problems: list[str] = field(default_factory=list)


def target(item: Atom) -> str | None:
    """The path of the node that an item refers to."""
    return item[1] if isinstance(item, tuple) and item[0] == "node" else None


def path_to(parent: str, key: Key) -> str:
    role, label = key
    if role == "[]":
        return f"{parent}[{spelled(label)}]"
    if role in ("key", "item"):
        return f"{parent}[{role} {label}]"
    return f"{parent}.{label}"


class _Visit(NamedTuple):
    order: int
    arrival: int
    parent: str
    key: Key
    value: Any
    before: Atom  # the item in this place in the first walk
    had_place: bool


class _Walk:
    def __init__(self, atoms: Atoms, first: Description | None, through_passes: bool) -> None:
        self.found = Description()
        self._atoms = atoms
        self._first = first
        self._through_passes = through_passes
        self._paths: dict[Hashable, str] = {}
        self._earlier: dict[str, str] = {ROOT: ROOT}  # a node's path in the first walk
        self._others_keys: dict[int, set[Key]] = {}  # by the id of a Sharded optimizer's `state`
        self._waiting: list[_Visit] = []
        self._counter = itertools.count()

    def run(self, roots: Parts) -> Description:
        self.found.nodes[ROOT] = Node("root")
        self._atoms.mentioned.clear()
        self._queue(ROOT, roots)
        while self._waiting:
            self._visit(heapq.heappop(self._waiting))
            while self._atoms.mentioned:
                self._queue_member(self._atoms.mentioned.pop())
        self._check_arrays()
        return self.found

    def _queue_member(self, member: Atom) -> None:
        value = self._atoms.members[member]
        is_bare = isinstance(value, nn.Parameter) and not self._parts("member", value)
        if not is_bare and ("member", member) not in self.found.nodes[ROOT].items:
            self._queue(ROOT, {("member", member): value})

    def _queue(self, path: str, parts: Parts) -> None:
        node = self.found.nodes[path]
        earlier = self._first.nodes[self._earlier[path]].items if self._first and path in self._earlier else {}
        for key, value in parts.items():
            node.items[key] = None
            if node.is_in_share:
                order = _IN_A_SHARE
            elif self._first and key not in earlier:
                order = _LATE
            elif self._first and self._first.identities.get(target(earlier[key]) or ROOT) != identity(value):
                order = _SAME_PLACE
            else:
                order = _SAME_OBJECT
            visit = _Visit(order, next(self._counter), path, key, value, earlier.get(key), key in earlier)
            heapq.heappush(self._waiting, visit)
        if node.kind in ("list", "tuple"):
            node.first_size = len(earlier)
        if path != ROOT:
            node.removed = [key for key in earlier if key not in parts]

    def _visit(self, visit: _Visit) -> None:
        item = self._item(visit)
        parent = self.found.nodes[visit.parent]
        parent.items[visit.key] = item
        if (path := target(item)) is not None:
            is_given = path in self._earlier and self._earlier[path] == target(visit.before)
        else:
            is_given = visit.had_place and repr(item) == repr(visit.before)
        if is_given:
            parent.given.append(visit.key)
        elif self._first and visit.key != CLASS and (has_tag(item, "fixed") or visit.key[0] in ("hook", "code")):
            self._cannot_make(self._name(visit), visit.value)

    def _item(self, visit: _Visit) -> Atom:
        value = visit.value
        if visit.key[0] != "member":
            try:
                return self._atoms.encode(value)
            except NotAnAtom:
                pass
        if identity(value) in self._paths:
            return ("node", self._paths[identity(value)])
        is_member = visit.key[0] == "member" and not has_tag(visit.key[1], "buffer")
        kind = "member" if is_member else kind_of(value)
        if kind is None:
            self.found.problems.append(f"{self._name(visit)} is a {type(value).__name__}, whose state cannot be read")
        is_late_code = kind in ("class", "function") and self._first and target(visit.before) is None
        if kind is None or kind == "stateless" or is_late_code:
            return by_name(value)
        return ("node", self._add(kind, visit))

    def _name(self, visit: _Visit) -> str:
        role, label = visit.key
        if isinstance(visit.value, Global):
            return visit.value.name
        if role == "member":
            return f"model.{spelled(label)}".rstrip(".")
        if visit.parent == ROOT:
            return str(label) if visit.key == OWN else type(visit.value).__name__
        if self.found.nodes[visit.parent].kind == "variable":
            return f"the variable {visit.parent}"
        return path_to(visit.parent, visit.key)

    def _add(self, kind: str, visit: _Visit) -> str:
        value = visit.value
        name = self._name(visit)
        candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        path = next(candidate for candidate in candidates if candidate not in self.found.nodes)
        node = Node(kind, details=KINDS[kind].details(value), is_in_share=visit.order == _IN_A_SHARE)
        if kind in ("object", "dict", "list", "tuple"):
            node.module = type(value).__module__
            node.class_name = type(value).__qualname__
        node.is_constant = kind == "object" and getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
        self._paths[identity(value)] = path
        self.found.nodes[path] = node
        self.found.objects[path] = value
        self.found.identities[path] = identity(value)

        earlier = target(visit.before)
        if self._first and earlier is not None and self._first.nodes[earlier].form == node.form:
            self._earlier[path] = earlier
        elif self._first:
            node.is_late = True
            if visit.parent != ROOT and not _can_make(node, value):
                self._cannot_make(path, value)
        if visit.key == STORAGE and kind == "storage":
            self._note_storage(path, self.found.objects[visit.parent])
        try:
            parts = self._parts(kind, value)
        except NotAnAtom:
            self.found.problems.append(f"{path} is a set of objects, which have no order to be saved in")
            return path
        self._note_shares(path, parts)
        self._queue(path, parts)
        return path

    def _parts(self, kind: str, value: Any) -> Parts:
        parts = KINDS[kind].parts(value, self._atoms)
        if self._through_passes and kind == "member":
            parts |= hooks_of(value)
            parts |= {("code", index): base for index, base in enumerate(type(value).__mro__) if is_users(base)}
        return parts

    def _note_storage(self, path: str, tensor: Tensor) -> None:
        node, storage = self.found.nodes[path], self.found.objects[path]
        node.is_on_host = storage.device.type == "cpu" and self._atoms.device.type != "cpu"
        if buffer := self._atoms.owner(storage):
            self._atoms.mentioned.append(buffer)
        elif tensor.ndim == 0 and storage.nbytes() == tensor.element_size() and not node.is_late:
            self.found.numbers[path] = KINDS["storage"].content(storage).numpy().tobytes()
            if self._first:
                node.is_constant = self._first.numbers.get(self._earlier[path]) == self.found.numbers[path]

    def _note_shares(self, path: str, parts: Parts) -> None:
        """A Sharded optimizer's `state` can be dealt out anew if it holds nothing for other ranks' matrices."""
        value = self.found.objects[path]
        if isinstance(value, Sharded):
            others = [matrix for group in value.param_groups for matrix in {*group["params"]} - {*value.mine(group)}]
            self._others_keys[id(value.state)] = {("[]", self._atoms.member(matrix)) for matrix in others}
        if (keys := self._others_keys.get(id(value))) is not None:
            self.found.others_keys[path] = keys
            for key in keys & parts.keys():
                if isinstance(parts[key], dict) and not parts[key]:  # looking into a defaultdict leaves these
                    del parts[key]
            is_by_matrix = all(role == "factory" or has_tag(label, "parameter") for role, label in parts)
            self.found.nodes[path].is_in_share = is_by_matrix and not keys & parts.keys()

    def _check_arrays(self) -> None:
        """A late array comes back with memory of its own."""
        memories = {path: _memory_of(value) for path, value in self.found.objects.items() if _has_memory(value)}
        users = Counter(map(id, memories.values()))
        for path, memory in memories.items():
            node = self.found.nodes[path]
            if node.kind == "array" and node.is_late and (users[id(memory)] > 1 or self._atoms.owner(memory)):
                self.found.problems.append(f"{path} is a NumPy array that shares its memory")

    def _cannot_make(self, path: str, value: object) -> None:
        self.found.problems.append(f"{path} has become a {type(value).__name__}, which a resumed run cannot make again")


def _has_memory(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.UntypedStorage)


def _memory_of(value: Any) -> object:
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    return value.untyped_storage() if isinstance(value, Tensor) else value


def _can_make(node: Node, value: Any) -> bool:
    if node.kind == "binding" and hasattr(value, "__self__"):
        return getattr(value.__self__, value.__name__, None) == value
    return not KINDS[node.kind].needs_class or look_up(node.module, node.class_name) is type(value)


def describe(roots: Parts, atoms: Atoms, first: Description | None = None) -> Description:
    """It copies no tensor and talks to no other rank."""
    return _Walk(atoms, first, through_passes=False).run(roots)


def reached_by_passes(atoms: Atoms) -> set[Hashable]:
    """The identities of all that the model's code and hooks can reach."""
    model = atoms.members["module", ""]
    return set(_Walk(atoms, None, through_passes=True).run({("member", ("module", "")): model}).identities.values())


def read_contents(description: Description) -> None:
    """Copies them to the nodes, on the CPU. A storage gets the type of a tensor that views it, for those who look."""
    nodes = description.nodes
    for path, value in description.objects.items():
        nodes[path].content = KINDS[nodes[path].kind].content(value)
    for node in nodes.values():
        if node.kind == "tensor" and (path := target(node.items[STORAGE]) or ""):
            dtype, content = node.details[0], nodes[path].content
            if content.dtype == torch.uint8 and len(content) and len(content) % dtype.itemsize == 0:
                nodes[path].content = content.view(dtype)
