"""Finds the largest microbatch that fits, by running it beside as much memory as the optimizers will take."""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from bitsparse.blocks.options import HEAD_CHUNK
from speedrun import optimizing, ranks, replay
from speedrun.hardware import memory

_HEAD_CHUNKS = HEAD_CHUNK, HEAD_CHUNK // 2, HEAD_CHUNK // 4
_EFFICIENT_TOKENS = 16384  # a smaller pass loses more time than recomputing attention's tensors does
_MARGIN = 0.02  # of the card, for gaps between allocations


class Choice(NamedTuple):
    settings: Any  # with the microbatch, the attention cache and the replay decided
    head_chunk: int


def choices(settings: Any, world_size: int) -> Iterator[Choice]:
    """From the fastest to the smallest. A microbatch that the user named is the only one."""
    sizes = [settings.microbatch_rows(world_size)]
    while not settings.microbatch_seqs and sizes[-1] > 1:
        sizes.append(replace(settings, microbatch_seqs=sizes[-1] - 1).microbatch_rows(world_size))
    may_recompute = settings.lean and not settings.microbatch_seqs
    caches = dict.fromkeys([settings.attention_cache, "recompute"] if may_recompute else [settings.attention_cache])
    efficient = [rows for rows in sizes if rows == sizes[0] or rows * settings.seq_len >= _EFFICIENT_TOKENS]
    pairs = [(rows, cache) for cache in caches for rows in efficient]
    pairs += [(rows, cache) for rows in sizes[len(efficient) :] for cache in caches]
    # A replay's memory serves nothing else. Without lean that is much, and a named microbatch has no other way out.
    replays = dict.fromkeys([settings.replay, settings.replay and may_recompute])
    for (rows, cache), replayed in itertools.product(pairs, replays):
        chunks = dict.fromkeys(min(chunk, rows * settings.seq_len) for chunk in _HEAD_CHUNKS)
        for chunk in chunks if settings.lean else [HEAD_CHUNK]:
            yield Choice(replace(settings, microbatch_seqs=rows, attention_cache=cache, replay=replayed), chunk)


def least_bytes(choice: Choice) -> int:
    """What the recipe's pass is sure to hold when it reaches the loss. A choice above the room is not worth a trial."""
    settings, tokens = choice.settings, choice.settings.microbatch_seqs * choice.settings.seq_len
    dense = 2 if settings.fp8 else 4
    hidden = {"dense": dense, "bitsparse": dense * settings.arena_density + 1 / 4, "checkpoint": 0}[settings.ffn_cache]
    widths = hidden + (2 if settings.lean and settings.attention_cache == "recompute" else 6)
    logits = (choice.head_chunk + 3 * settings.model_dim if settings.lean else tokens) * settings.vocab_size
    return int(2 * (tokens * settings.num_layers * widths * settings.model_dim + logits))


def _optimizer_bytes(optimizers: Sequence[Optimizer]) -> tuple[int, int]:
    """The state that the first step will add, and the most that a step needs for a moment."""
    state = passing = 0
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            sharded = isinstance(optimizer, optimizing.Sharded)
            own = optimizing.Sharded.mine(group) if sharded else group["params"]
            state += (1 if sharded else 2) * sum(each.nbytes for each in own if not optimizer.state.get(each))
            if sharded:  # a stack of gradients, three of half its size for the iteration, and everyone's updates
                stack, everyones = (sum(each.nbytes for each in some) for some in (own, group["params"]))
                passing = max(passing, (5 * stack + everyones) // 2)
    return state, passing


def fit(
    model: Any,
    optimizers: Sequence[Optimizer],
    settings: Any,
    build_arena: Callable[[Any], Any],
    run_pass: Callable[[Any], object],
    validate: Callable[[Any], object],
) -> tuple[Any, int]:
    """Leaves the model with the first choice that fits on every rank. Returns its settings, and the bytes it needs."""
    device, runner = next(model.parameters()).device, model.runner
    *others, last = candidates = list(choices(settings, ranks.count()))
    (state, passing), replay_below = _optimizer_bytes(optimizers), runner.replay_below

    def adopt(choice: Choice) -> None:
        runner.replay_below = replay_below if choice.settings.replay else 0
        runner.options.head_chunk = choice.head_chunk
        runner.options.recompute_attention = choice.settings.attention_cache == "recompute"
        model.arena = build_arena(choice.settings)

    if device.type != "cuda":
        adopt(candidates[0])
        return candidates[0].settings, 0
    room = memory.capacity(settings.memory_cap_gb, device)

    def trial(choice: Choice, margin: int) -> int:
        ballast = torch.empty(state + margin, dtype=torch.uint8, device=device)
        adopt(choice)
        torch.cuda.reset_peak_memory_stats(device)
        for _ in range(replay.EAGER_PASSES + 1):
            run_pass(choice.settings)
        in_passes = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        torch.empty(passing, dtype=torch.uint8, device=device)
        model.zero_grad()
        validate(choice.settings)
        del ballast
        return max(in_passes, torch.cuda.max_memory_allocated(device) + replay.idle_bytes()) - margin

    def clear() -> None:
        model.zero_grad()
        model.arena = None
        runner.replay = replay.Replay(runner.options)
        gc.collect()
        torch.cuda.empty_cache()

    clear()
    fixed = torch.cuda.memory_allocated(device) + state + sum(each.nbytes for each in model.parameters())
    for choice in others:
        needed = 0
        if ranks.gather([fixed + least_bytes(choice) <= room], device).all():
            try:
                needed = trial(choice, int(_MARGIN * room))
            except RuntimeError as error:
                if not memory.is_out_of_memory(error):
                    raise
            if ranks.gather([needed], device).all():
                return choice.settings, needed
            clear()
    return last.settings, trial(last, 0)
