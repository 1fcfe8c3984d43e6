"""Puts described state back into the objects of a new run: in place where they exist, and as new ones elsewhere."""

import heapq
import itertools
from typing import Any, NoReturn

import torch

from speedrun.errors import Refusal
from speedrun.state.atoms import Atom, Atoms, has_float, has_tag, look_up, spelled
from speedrun.state.describing import ROOT, Description, Node, path_to, target
from speedrun.state.kinds import CLASS, KINDS, STORAGE, Key, Parts

_CURE = "undo what changed it, or start a new run from the checkpoint's weights with --init_from"


class Restorer:
    """First it pairs saved nodes with live ones, place by place. Then each live object takes on its node's state.

    A number that was given follows the new run, so that settings can change. But it may also have been worked out from
    the initial weights, so if those differ, a float keeps its saved value, unless it is a group's or a global.
    """

    def __init__(self, saved: dict[str, Node], live: Description, atoms: Atoms, has_same_start: bool) -> None:
        self.notes: list[str] = []
        self._saved = saved
        self._live = live
        self._atoms = atoms
        self._has_same_start = has_same_start
        self._pairs: dict[str, str] = {}  # saved path: live path
        self._taken: set[str] = set()
        self._restored: dict[str, Any] = {}

    def run(self) -> None:
        self._pair_all()
        live_items = self._live.nodes[ROOT].items
        for key, item in self._saved[ROOT].items.items():
            path = target(item) or ROOT
            if path in self._pairs:
                self._restore(path)
            elif key in live_items:
                self._refuse(path)
            else:
                self._leave_out(path)

    def _pair_all(self) -> None:
        """The model's members go first, then the places that were given, as those are sure to mean the same."""
        counter = itertools.count()
        waiting = [(0, next(counter), ROOT, ROOT)]
        while waiting:
            _, _, saved_path, live_path = heapq.heappop(waiting)
            if not self._pair(saved_path, live_path):
                continue
            node, live_items = self._saved[saved_path], self._live.nodes[live_path].items
            given = set(node.given)
            for key, item in node.items.items():
                if (child := target(item)) and (live_child := target(live_items.get(key))):
                    order = 0 if key[0] == "member" else 1 if key in given or saved_path == ROOT else 2
                    heapq.heappush(waiting, (order, next(counter), child, live_child))

    def _pair(self, saved_path: str, live_path: str) -> bool:
        node, live = self._saved[saved_path], self._live.nodes[live_path]
        if saved_path in self._pairs or live_path in self._taken or node.form != live.form:
            return False
        if node.kind == "tensor" and not self._pair_storages(node, live, self._live.objects[live_path]):
            return False
        self._pairs[saved_path] = live_path
        self._taken.add(live_path)
        return True

    def _pair_storages(self, node: Node, live: Node, tensor: torch.Tensor) -> bool:
        storage, live_storage = target(node.items[STORAGE]), target(live.items[STORAGE])
        if storage is None or live_storage is None:
            return node.items[STORAGE] == live.items[STORAGE]
        if storage in self._pairs:
            return self._pairs[storage] == live_storage
        views_a_buffer = self._atoms.owner(tensor.untyped_storage()) and not self._atoms.member(tensor)
        return not views_a_buffer and self._pair(storage, live_storage)

    def _value(self, item: Atom, name: str) -> Any:
        if (path := target(item)) is not None:
            return self._restore(path)
        try:
            return self._atoms.decode(item)
        except LookupError:
            self._refuse(name)

    def _restore(self, path: str) -> Any:
        if path in self._restored:
            return self._restored[path]
        node = self._saved[path]
        kind = KINDS[node.kind]
        value, now = None, {}
        if is_paired := path in self._pairs:
            value = self._live.objects[self._pairs[path]]
            now = kind.parts(value, self._atoms)
        elif not kind.is_frozen:
            storage = {STORAGE: self._value(node.items[STORAGE], path)} if node.kind == "tensor" else {}
            value = self._make(path, storage)
        if not kind.is_frozen:
            self._restored[path] = value

        parts = self._merged(path, now) if is_paired else self._all_parts(path)
        is_same = is_paired and list(parts) == list(now) and all(parts[key] is now[key] for key in parts)
        if kind.is_frozen:
            return self._restored.setdefault(path, value if is_same else self._make(path, parts))
        if not is_same:
            try:
                kind.put(value, parts, self._atoms)
            except LookupError:
                self._refuse(path)
        follows_this_run = is_paired and node.is_constant and self._floats_follow(path)
        if node.content is not None and not follows_this_run:
            kind.fill(value, node.content)
        return value

    def _make(self, path: str, parts: Parts) -> Any:
        node = self._saved[path]
        kind = KINDS[node.kind]
        cls = look_up(node.module, node.class_name)
        if kind.needs_class and cls is None:
            self._refuse(path)
        try:
            return kind.make(cls, node.details, parts, torch.device("cpu") if node.is_on_host else self._atoms.device)
        except (LookupError, AttributeError):
            self._refuse(path)

    def _all_parts(self, path: str) -> Parts:
        items = self._saved[path].items.items()
        return {key: self._value(item, path_to(path, key)) for key, item in items if key[0] != "code"}

    def _merged(self, path: str, now: Parts) -> Parts:
        """The parts that a paired object should have."""
        node = self._saved[path]
        given, removed = set(node.given), set(node.removed)
        is_sequence = node.kind in ("list", "tuple")
        if is_sequence and not node.is_late and node.first_size != len(now):
            if self._holds_state(path, set()):
                self._refuse(path)
            self.notes.append(f"changed: the length of {path}")
            return now

        others = self._live.others_keys.get(self._pairs[path], set()) if node.is_in_share else set()
        parts: Parts = {}
        for key, item in node.items.items():
            if key in others and not now.get(key):
                continue
            if key not in given and key[0] != "code":
                parts[key] = self._value(item, path_to(path, key))
            elif key in now:
                parts[key] = self._given_part(path, key, now[key])
            elif node.is_in_share:
                parts[key] = self._value(item, path_to(path, key))
            elif child := target(item):
                self._leave_out(child)
        if not node.is_late or node.kind == "member":
            parts |= {key: part for key, part in now.items() if key not in parts and key not in removed}
        return parts

    def _given_part(self, path: str, key: Key, now: Any) -> Any:
        node = self._saved[path]
        item, live_item = node.items[key], self._live.nodes[self._pairs[path]].items.get(key)
        if child := target(item):
            live_child = target(live_item)
            is_alike = live_child is not None and self._live.nodes[live_child].form == self._saved[child].form
            holds_state = self._would_be_lost(child)
            if holds_state and not is_alike:
                self._refuse(child)
            return self._restore(child) if child in self._pairs or holds_state else now
        if repr(item) == repr(live_item) or node.is_constant or key[0] == "code" or has_tag(item, "fixed"):
            return now
        name = path_to(path, key)
        if has_float(item) and not self._floats_follow(path):
            self.notes.append(f"kept: {name} is {spelled(item)} as in the checkpoint, and not {spelled(live_item)}")
            return self._value(item, name)
        if not (self._has_same_start and _is_in_a_group(path) and has_float(item)):  # the settings' own notes say it
            self.notes.append(f"changed: {name} from {spelled(item)} to {spelled(live_item)}")
        return now

    def _floats_follow(self, path: str) -> bool:
        """Whether the floats that were given here follow the new run."""
        is_in_code = self._saved[path].kind in ("class", "variable")
        return self._has_same_start or is_in_code or _is_in_a_group(path)

    def _holds_state(self, path: str, seen: set[str]) -> bool:
        """In itself, or in any part that is not in `seen`."""
        seen.add(path)
        node = self._saved[path]
        children = (target(item) for key, item in node.items.items() if key != CLASS)
        return node.has_state() or any(
            self._holds_state(child, seen) for child in children if child and child not in seen
        )

    def _would_be_lost(self, path: str) -> bool:
        return path not in self._pairs and self._holds_state(path, set(self._pairs))

    def _leave_out(self, path: str) -> None:
        if self._would_be_lost(path):
            self.notes.append(f"warning: the checkpoint's {path} is left out, as this run has no place for it")

    def _refuse(self, name: str) -> NoReturn:
        raise Refusal(f"the checkpoint's {name} does not fit what this run makes in its place; {_CURE}")


def _is_in_a_group(path: str) -> bool:
    return ".param_groups[" in path or ".defaults" in path
