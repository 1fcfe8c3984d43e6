"""Any optimizer's state, as a checkpoint holds it: by the names of the model's parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from speedrun import ranks
from speedrun.errors import Refusal
from speedrun.optimizing import parameters_of
from speedrun.state.tensors import digest, is_plain, map_tensors, on_cpu


class OptimizerState:
    """Make it before the first step, to tell what an optimizer was given from what it has worked out since.

    The first follows the settings of a resumed run. The second is state, wherever the optimizer keeps it: with a
    parameter, in a group, in an attribute, or under a key of its own in its state dict.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._optimizers, self._device = optimizers, next(model.parameters()).device
        self._names = [[names[parameter] for parameter in parameters_of(one)] for one in optimizers]
        self._given = [[{k: digest(v) for k, v in _loose(place).items()} for place in _places(o)] for o in optimizers]

    def collect(self) -> dict[str, Any]:
        """A checkpoint's entries, on the CPU. Every rank must call it."""
        by_name: dict[str, Any] = {}
        rest = []
        for optimizer, names, given in zip(self._optimizers, self._names, self._given, strict=True):
            keys = on_cpu(optimizer.state_dict())
            state, _ = keys.pop("state"), keys.pop("param_groups")
            if not is_plain([state, keys]):
                raise Refusal(
                    f"the state of {type(optimizer).__name__} cannot be saved; "
                    "keep only tensors, numbers and text in it, or lists and dicts of them"
                )
            by_name |= {name: state.pop(index) for index, name in enumerate(names) if index in state}
            changed = [
                on_cpu({key: value for key, value in _loose(place).items() if digest(value) != digests.get(key)})
                for place, digests in zip(_places(optimizer), given, strict=False)
            ]
            kind = type(optimizer).__name__
            rest.append({"kind": kind, "names": names, "state": state, "keys": keys, "changed": changed})
        entries = {"optimizer": by_name, "optimizer_rest": rest}
        if ranks.count() > 1 and len(set(ranks.gather_objects(digest(entries)))) > 1:
            # An optimizer has divided its state among the ranks in a way of its own.
            return entries | {"optimizer_by_rank": ranks.gather_objects(entries)}
        return entries

    def load(self, saved: dict[str, Any]) -> None:
        if by_rank := saved.get("optimizer_by_rank"):
            if len(by_rank) != ranks.count():
                raise Refusal(
                    f"the checkpoint's optimizers hold other state on each of {len(by_rank)} ranks; "
                    f"resume on {len(by_rank)} ranks, or start a new run from its weights with --init_from"
                )
            saved = by_rank[ranks.rank()]
        for optimizer, names in zip(self._optimizers, self._names, strict=True):
            state = {index: saved["optimizer"][name] for index, name in enumerate(names) if name in saved["optimizer"]}
            state = map_tensors(Tensor.clone, state)  # not views of the mapped file
            rest = map_tensors(lambda tensor: tensor.to(self._device, copy=True), _rest_of(optimizer, names, saved))
            groups = Optimizer.state_dict(optimizer)["param_groups"]
            optimizer.load_state_dict({"state": rest["state"] | state, "param_groups": groups, **rest["keys"]})
            for index, parameter in enumerate(parameters_of(optimizer)):
                _undo_casts(optimizer.state.get(parameter, {}), state.get(index, {}), parameter.device)
            for place, changed in zip(_places(optimizer), rest["changed"], strict=False):
                _put_back(place, changed)


def _places(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [vars(optimizer), *optimizer.param_groups]


def _loose(place: dict[str, Any]) -> dict[str, Any]:
    """What could be state in an optimizer's attributes or in a group."""
    torchs = ("state", "defaults", "params", "param_groups")
    return {key: value for key, value in place.items() if key not in torchs and is_plain(value)}


def _rest_of(optimizer: Optimizer, names: list[str], saved: dict[str, Any]) -> dict[str, Any]:
    """What the optimizer of these parameters kept apart from them. The first release saved none of it."""
    found: dict[str, Any] = {"state": {}, "keys": {}, "changed": []}
    for rest in saved.get("optimizer_rest", []):
        shared = [name for name in names if name in rest["names"]]
        if shared and rest["kind"] != (kind := type(optimizer).__name__):
            raise Refusal(
                f"{shared[0]} was trained by {rest['kind']} and is now given to {kind}; "
                "undo that edit, or start a new run from the checkpoint's weights with --init_from"
            )
        if rest["names"] == names:
            found = rest
    return found


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any], device: torch.device) -> None:
    """load_state_dict gives every tensor its parameter's type, and takes text for a list."""
    for key in loaded.keys() & saved.keys() - {"step"}:
        loaded[key] = map_tensors(lambda tensor: tensor.to(device), saved[key])


@torch.no_grad()
def _put_back(place: dict[str, Any], changed: dict[str, Any]) -> None:
    for key, value in changed.items():
        if isinstance(now := place.get(key), Tensor) and isinstance(value, Tensor) and now.shape == value.shape:
            now.copy_(value)  # others may refer to it
        else:
            place[key] = value
