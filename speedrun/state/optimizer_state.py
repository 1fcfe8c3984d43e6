"""All the state that the optimizers can reach, and the user's own. Each piece is saved, or refused by name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from speedrun.errors import Refusal
from speedrun.optimizing import parameters_of
from speedrun.state import describing, dividing, format_1
from speedrun.state.atoms import Atoms, has_tag, spelled
from speedrun.state.describing import OWN, ROOT, Description, Node, target
from speedrun.state.kinds import KINDS, STORAGE, Parts
from speedrun.state.restoring import Restorer
from speedrun.state.tensors import digest, is_plain

_MOST_NOTES = 12
_SAMPLE = 64  # numbers from each parameter, enough to tell one set of initial weights from another


class OptimizerState:
    """Make it before the first step and before a checkpoint's weights are loaded.

    It then tells what an optimizer was given, which follows the settings of a resumed run, from what it has worked out
    since. `own` is the user's dict. It may be filled later, and all that is in it is state.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], own: dict[Any, Any] | None = None) -> None:
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._model = model
        self._optimizers = optimizers
        self._own = {} if own is None else own
        self._names = [[names[parameter] for parameter in parameters_of(optimizer)] for optimizer in optimizers]
        self._buffer_names = [name for name, _ in model.named_buffers()]
        self._start = digest([parameter.detach().flatten()[:_SAMPLE] for parameter in model.parameters()])
        self._first = describing.describe(self._roots() | {OWN: {}}, self._atoms())
        self._first.objects.clear()  # or a tensor that an optimizer replaces would never be freed

    def check(self) -> None:
        """Refuses state that could not be saved now. It copies none and waits for no other rank."""
        self._checked()

    def collect(self) -> dict[str, Any]:
        """A checkpoint's entries, on the CPU. Every rank must call it."""
        description = self._checked()
        describing.read_contents(description)
        state = dividing.join(description)
        state["optimizers"] = self._holders()
        state["start"] = self._start
        return {"state": state, "optimizer": _by_parameter(dividing.nodes_of(state, 0))}

    def load(self, saved: dict[str, Any]) -> list[str]:
        """Call it after the weights are loaded. It keeps no reference into `saved`, and returns lines for the log."""
        atoms = self._atoms()
        if "state" not in saved:
            self._places_of(saved.get("optimizer_rest", []), may_regroup=True)
            format_1.load(self._optimizers, self._names, saved, atoms.device)
            return [
                f"warning: the checkpoint is of format 1, which left out {name}" for name in self._beyond_format_1()
            ]
        places = self._places_of(saved["state"]["optimizers"], may_regroup=False)
        nodes = dividing.my_nodes(saved["state"])
        roots: Parts = {key: atoms.members[key[1]] for key in nodes[ROOT].items if key[1] in atoms.members}
        roots |= {("optimizer", place): self._optimizers[index] for place, index in places.items()}
        live = describing.describe(roots | {OWN: self._own}, atoms)
        restorer = Restorer(nodes, live, atoms, has_same_start=saved["state"]["start"] == self._start)
        restorer.run()
        more = len(restorer.notes) - _MOST_NOTES
        return restorer.notes[:_MOST_NOTES] + ([f"changed: {more} more values in the optimizers"] if more > 0 else [])

    def is_fed_by_passes(self) -> bool:
        """Whether a pass can change the state, through a hook or a buffer. A step is then not to be dropped halfway."""
        return bool(self._within_reach_of_passes(self._atoms()))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """For passes that are not training: whatever they do to the state is undone. The copy is kept on the CPU."""
        atoms = self._atoms()
        before = [
            (KINDS[kind], value, KINDS[kind].parts(value, atoms), KINDS[kind].content(value))
            for kind, value in self._within_reach_of_passes(atoms)
        ]
        yield
        for kind, value, parts, content in before:
            kind.put(value, parts, atoms)
            kind.fill(value, content)

    def _atoms(self) -> Atoms:
        return Atoms(self._model, self._buffer_names)

    def _roots(self) -> Parts:
        roots: Parts = {("optimizer", index): optimizer for index, optimizer in enumerate(self._optimizers)}
        return roots | {OWN: self._own}

    def _checked(self) -> Description:
        description = describing.describe(self._roots(), self._atoms(), self._first)
        if description.problems:
            raise Refusal(
                f"cannot save the run's state: {description.problems[0]}; keep tensors, numbers, text and containers "
                "of them there, or if a resumed run needs none of it, name the attribute in its class's not_saved"
            )
        return description

    def _within_reach_of_passes(self, atoms: Atoms) -> list[tuple[str, Any]]:
        """The objects that both sides reach and that can change, with their kinds."""
        description = describing.describe(self._roots(), atoms)
        reached = describing.reached_by_passes(atoms)
        found = []
        for path, value in description.objects.items():
            node = description.nodes[path]
            is_code = node.kind in ("class", "function", "variable") and not _holds_data(node, description)
            is_fixed = is_code or node.is_constant or KINDS[node.kind].is_frozen
            if description.identities[path] in reached and not is_fixed:
                found.append((node.kind, value))
        return found

    def _holders(self) -> list[dict[str, Any]]:
        pairs = zip(self._optimizers, self._names, strict=True)
        return [{"kind": type(optimizer).__name__, "names": names} for optimizer, names in pairs]

    def _places_of(self, saved: list[dict[str, Any]], may_regroup: bool) -> dict[int, int]:
        """For each saved optimizer, the one that has its parameters now."""
        places: dict[int, int] = {}
        for index, now in enumerate(self._holders()):
            for place, before in enumerate(saved):
                if shared := [name for name in now["names"] if name in before["names"]]:
                    is_regrouped = place in places or index in places.values()
                    if before["kind"] != now["kind"] or (is_regrouped and not may_regroup):
                        another = "another " if before["kind"] == now["kind"] else ""
                        raise Refusal(
                            f"{shared[0]} was trained by {before['kind']} and is now given to {another}{now['kind']}; "
                            "undo that edit, or start a new run from the checkpoint's weights with --init_from"
                        )
                    places[place] = index
        return places

    def _beyond_format_1(self) -> Iterator[str]:
        """The attributes that hold tensors or optimizers in a shape which that format passed over."""
        for optimizer in self._optimizers:
            for name, value in vars(optimizer).items():
                if name not in ("state", "param_groups", "defaults") and not is_plain(value):
                    reached = describing.describe({OWN: value}, self._atoms()).objects.values()
                    if any(isinstance(each, torch.UntypedStorage | Optimizer | torch.Generator) for each in reached):
                        yield f"{type(optimizer).__name__}.{name}"


def _holds_data(node: Node, description: Description) -> bool:
    """Whether a class, a function or a variable holds more than code."""
    items = [item for key, item in node.items.items() if key[0] == "." and not has_tag(item, "fixed", "named")]
    return any(
        not target(item) or description.nodes[target(item) or ROOT].kind not in ("class", "function") for item in items
    )


def _by_parameter(nodes: dict[str, Node]) -> dict[str, dict[str, Any]]:
    """The numbers and tensors in each `optimizer.state[parameter]`, for people to read. They take no further room."""

    def children(node: Node) -> dict[Any, Node]:
        return {key: nodes[path] for key, item in node.items.items() if (path := target(item))}

    def entries(node: Node) -> Iterator[tuple[str, Any]]:
        for (_, name), item in node.items.items():
            if isinstance(name, str) and not isinstance(item, tuple):
                yield name, item
        for (_, name), child in children(node).items():
            if isinstance(name, str) and child.kind == "tensor" and (storage := children(child).get(STORAGE)):
                dtype, offset, shape, stride, *_ = child.details
                if storage.content.dtype == dtype:
                    yield name, storage.content.as_strided(shape, stride, offset)

    optimizers = [node for key, node in children(nodes[ROOT]).items() if key[0] == "optimizer"]
    states = [state for optimizer in optimizers if (state := children(optimizer).get((".", "state")))]
    pairs = [(key[1], node) for state in states for key, node in children(state).items()]
    return {spelled(label): dict(entries(node)) for label, node in pairs if has_tag(label, "parameter")}
