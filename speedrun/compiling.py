"""The trainer's settings as arguments of `bitsparse.compile`, and a compiled model's arena."""

from typing import Any

from torch import nn

from bitsparse import Arena
from bitsparse.compiler import models
from bitsparse.compiler.pieces import Pieces
from bitsparse.compiler.runner import Choices
from speedrun import ranks
from speedrun.settings import RunSettings

WITHOUT_LEAN: dict[str, Any] = {"lean": False, "attention_cache": "keep", "fp8": False, "deterministic": "auto"}


def arguments(settings: RunSettings) -> dict[str, Any]:
    names = "ffn_cache", "lean", "attention_cache", "fp8", "replay", "arena_density", "sign_packing"
    chosen = {name: getattr(settings, name) for name in names}
    deterministic = getattr(settings, "deterministic", "auto")  # A user's copy of the recipe may not have it.
    return chosen | {"inductor": settings.compile, "deterministic": deterministic}


def reserve_arena(model: nn.Module, settings: RunSettings) -> None:
    """For one microbatch of the recipe's MLPs. The first pass grows it if the traced model needs more."""
    runner = models.runner_of(model)
    tokens = settings.microbatch_rows(ranks.count()) * settings.seq_len
    values = tokens * settings.num_layers * 4 * settings.model_dim
    runner.make_room(Pieces(hidden_values=values, hidden_bytes=2 * values, device=runner.device))


class ArenaAttribute:
    """`model.arena`: the arena that the compiled model packs into, or None.

    Setting it gives the model an arena of your own. A plain model is then compiled, as its `settings` say.
    """

    def __get__(self, model: nn.Module | None, _kind: type) -> Arena | None:
        runner = None if model is None else models.find_runner(model)
        return None if runner is None else runner.options.arena

    def __set__(self, model: Any, arena: Arena | None) -> None:
        runner = models.find_runner(model)
        if runner is None and arena is not None:
            runner = models.compile_in_place(model, Choices(**arguments(model.settings)))
        if runner is not None:
            runner.sizes_arena = False
            runner.options.arena = arena
