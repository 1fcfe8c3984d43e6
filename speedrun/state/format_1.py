"""Loads the optimizers from a checkpoint of format 1, which held their state dicts and their plain attributes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from speedrun import ranks
from speedrun.errors import Refusal
from speedrun.optimizing import parameters_of
from speedrun.state.tensors import map_tensors


def load(optimizers: Sequence[Optimizer], names: list[list[str]], saved: dict[str, Any], device: torch.device) -> None:
    """`names` are those of each optimizer's parameters."""
    if by_rank := saved.get("optimizer_by_rank"):
        if len(by_rank) != ranks.count():
            raise Refusal(
                f"the checkpoint's optimizers hold other state on each of {len(by_rank)} ranks; "
                f"resume on {len(by_rank)} ranks, or start a new run from its weights with --init_from"
            )
        saved = by_rank[ranks.rank()]
    for optimizer, its_names in zip(optimizers, names, strict=True):
        by_name = saved["optimizer"]
        state = {index: by_name[name] for index, name in enumerate(its_names) if name in by_name}
        state = map_tensors(Tensor.clone, state)  # not views of the mapped file
        nothing: dict[str, Any] = {"state": {}, "keys": {}, "changed": []}  # as the first release saved
        rest = next((each for each in saved.get("optimizer_rest", []) if each["names"] == its_names), nothing)
        rest = map_tensors(lambda tensor: tensor.to(device, copy=True), rest)
        before = dict(optimizer.state)
        groups = Optimizer.state_dict(optimizer)["param_groups"]
        optimizer.load_state_dict({"state": rest["state"] | state, "param_groups": groups, **rest["keys"]})
        for index, parameter in enumerate(parameters_of(optimizer)):
            if parameter in optimizer.state:
                loaded = _without_casts(optimizer.state[parameter], state.get(index, {}), parameter.device)
                optimizer.state[parameter] = _put_back(before.get(parameter, {}), loaded)
        for place, changed in zip([vars(optimizer), *optimizer.param_groups], rest["changed"], strict=False):
            _put_back(place, changed)


def _without_casts(loaded: dict[str, Any], saved: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """load_state_dict gives every tensor its parameter's type, and takes text for a list."""
    keys = loaded.keys() & saved.keys() - {"step"}
    return loaded | {key: map_tensors(lambda tensor: tensor.to(device), saved[key]) for key in keys}


@torch.no_grad()
def _put_back(place: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """In place, as others may refer to what is there."""
    for key, value in saved.items():
        now = place.get(key)
        if (
            isinstance(now, Tensor)
            and isinstance(value, Tensor)
            and (now.shape, now.dtype) == (value.shape, value.dtype)
        ):
            now.copy_(value)
        elif isinstance(now, dict) and isinstance(value, dict):
            _put_back(now, value)
        else:
            place[key] = value
    return place
