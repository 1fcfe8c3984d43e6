"""One compiled model's share of the machinery: its options, its arena, its replay, and what it has to say."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import nn

from ..blocks.options import FP8, Options
from ..compat import in_forward_mode, in_func_transform
from ..storage.arena import Arena
from ..storage.format import MAX_BYTES, UNIT_BYTES
from . import compat
from .causal import Deterministic
from .operations import tensors_of
from .pieces import BEHIND, Pieces
from .programs import Plan
from .replay import Replay
from .tracing import Function, Trace, Tracing

FFNCache = Literal["bitsparse", "dense", "checkpoint"]
AttentionCache = Literal["keep", "recompute"]

_REPEATS = 3  # of one message, at most


@dataclass(frozen=True)
class Choices:
    """The arguments of `compile`."""

    ffn_cache: FFNCache
    lean: bool
    attention_cache: AttentionCache
    fp8: bool
    replay: bool
    arena_density: float
    sign_packing: bool
    inductor: bool
    deterministic: Deterministic = "auto"

    def __post_init__(self) -> None:
        for name, kind in ("ffn_cache", FFNCache), ("attention_cache", AttentionCache):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} is one of {', '.join(get_args(kind))}, not {getattr(self, name)!r}")
        if not 0 <= self.arena_density <= 1:
            raise ValueError(f"arena_density is from 0 to 1, not {self.arena_density}")
        if not self.lean and self.fp8:
            raise ValueError("fp8 needs lean=True")
        if not isinstance(self.deterministic, bool) and self.deterministic != "auto":
            raise ValueError(f'deterministic is True, False or "auto", not {self.deterministic!r}')
        if not self.lean and self.deterministic is True:
            raise ValueError("deterministic needs lean=True")
        if not self.lean and self.attention_cache == "recompute":
            raise ValueError('attention_cache="recompute" needs lean=True')

    @property
    def plan(self) -> Plan:
        if self.lean:
            return Plan(True, self.inductor, deterministic=self.deterministic)
        return Plan(False, self.inductor, self.ffn_cache, self.sign_packing)


def _warn(message: str) -> None:
    warnings.warn(f"bitsparse.compile: {message}", RuntimeWarning, stacklevel=2)


class Runner:
    """Nothing that it holds may refer back to it. In a cycle, its GPU memory would outlive the model."""

    def __init__(self, model: nn.Module, choices: Choices) -> None:
        self.model = model  # as plain PyTorch
        self.choices = choices
        self.options = Options(
            ffn_cache=choices.ffn_cache,
            sign_packing=choices.sign_packing,
            recompute_attention=choices.attention_cache == "recompute",
            fp8=FP8() if choices.fp8 else None,
            add_to_grad=True,
        )
        self.sizes_arena = choices.ffn_cache == "bitsparse"  # false for an arena of the user's own
        self.replays = choices.replay
        self.replay = Replay(model, self.options)
        self.pieces: Pieces | None = None  # of the model's last pass with gradients, or until then of its last pass
        self.why_not_whole = ""  # of that pass
        self.announce: Callable[[str], None] = _warn
        self._tracings: dict[Function, Tracing] = {}
        self._most_pieces: Counter[str] | None = None  # in any pass with gradients
        self._said: Counter[str] = Counter()

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    def call_model(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(type(self.model).__call__, *args, **kwargs)

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """function(model, *args, **kwargs), compiled."""
        if in_func_transform() or in_forward_mode() or compat.is_forced_eager():
            return function(self.model, *args, **kwargs)
        is_training = torch.is_grad_enabled()
        if is_training and self.options.arena is not None:
            self.options.arena.reset()
        wants_replay = self.replays and is_training and any(tensor.is_cuda for tensor in tensors_of((args, kwargs)))
        if self.choices.plan.is_eager and not wants_replay:
            self.pieces = Pieces()
            return function(self.model, *args, **kwargs)
        pieces = Pieces()

        def run(trace: Trace, inputs: tuple[Any, ...]) -> Any:
            pieces.add(trace.program.pieces)
            if is_training:
                self.make_room(pieces)
            if wants_replay:
                return self.replay(trace.program, inputs, trace.obstacle)
            return trace.program(self.options, *inputs)

        if function not in self._tracings:
            self._tracings[function] = Tracing(self.choices.plan, self.model, function)
        tracing = self._tracings[function]
        was_replayed = not self.replay.why_not
        result = tracing(run, self._say, args, kwargs)
        if wants_replay and was_replayed and self.replay.is_obstructed:
            self._say(f"passes are no longer replayed: {tracing.why_not_whole or self.replay.why_not}")
        if function is type(self.model).__call__:
            self._take_note(pieces, tracing.why_not_whole)
        return result

    def make_room(self, pieces: Pieces) -> None:
        """Grows the arena to its share of these MLPs' hidden tensors."""
        device = pieces.device
        if device is None or not self.sizes_arena:
            return
        dense_bytes = pieces.hidden_values if self.choices.fp8 else pieces.hidden_bytes
        nbytes = min(MAX_BYTES, int(self.choices.arena_density * dense_bytes)) // UNIT_BYTES * UNIT_BYTES
        arena = self.options.arena
        if arena is None or arena.nbytes < nbytes or arena.device != device:
            del arena
            self.options.arena = None  # so that the old and the new one are never both held
            self.options.arena = Arena(nbytes, device)

    def release(self) -> None:
        """Frees the memory that earlier passes have left for later ones."""
        self.replay = Replay(self.model, self.options)
        if self.sizes_arena:
            self.options.arena = None

    def _take_note(self, pieces: Pieces, why_not_whole: str) -> None:
        if torch.is_grad_enabled():
            if self._most_pieces is not None and self.pieces is not None and pieces.counts != self.pieces.counts:
                self._announce_change(self._most_pieces, self.pieces, pieces, why_not_whole)
            self._most_pieces = (self._most_pieces or Counter()) | pieces.counts
        elif self._most_pieces is not None:
            return
        self.pieces = pieces
        self.why_not_whole = why_not_whole

    def _announce_change(self, most: Counter[str], before: Pieces, now: Pieces, why_not_whole: str) -> None:
        gained = now.counts - before.counts
        superseded = Counter({wider: gained[piece] for wider, piece in BEHIND.items()})
        if lost := before.counts - now.counts - superseded:
            reasons = [miss.reason for miss in now.misses if miss not in before.misses]
            cause = why_not_whole or next(iter(reasons), "the model no longer runs them")
            self._say(f"these pieces have lost their kernels: {_listed(lost)}; {cause}")
        elif back := (now.counts & most) - before.counts:
            self._say(f"these pieces have their kernels back: {_listed(back)}")

    def _say(self, message: str) -> None:
        self._said[message] += 1
        if self._said[message] <= _REPEATS:
            self.announce(message)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} × {piece}" for piece, count in counts.items())
