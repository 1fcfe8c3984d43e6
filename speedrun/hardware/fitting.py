"""Finds the largest microbatch that fits, by running it beside as much memory as the optimizers will take."""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from bitsparse.blocks.options import HEAD_CHUNK
from bitsparse.compiler import graphs, models
from bitsparse.compiler.replay import EAGER_PASSES
from bitsparse.compiler.runner import Runner
from speedrun import optimizing, ranks
from speedrun.distributed import gradients
from speedrun.hardware import memory
from speedrun.settings import RunSettings

_HEAD_CHUNKS = HEAD_CHUNK, HEAD_CHUNK // 2, HEAD_CHUNK // 4
_EFFICIENT_TOKENS = 16384  # a smaller pass loses more time than recomputing attention's tensors does
_MARGIN = 0.02  # of the card, for gaps between allocations


class Choice(NamedTuple):
    settings: RunSettings  # with the microbatch, the attention cache and the replay decided
    head_chunk: int


def choices(settings: RunSettings, world_size: int) -> Iterator[Choice]:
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
    plans = list(itertools.product(pairs, replays))
    last_resort = pairs[-1], False
    for (rows, cache), replayed in dict.fromkeys([*plans, last_resort]):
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


def adopt(runner: Runner, choice: Choice) -> None:
    runner.replays = choice.settings.replay
    runner.options.head_chunk = choice.head_chunk
    runner.options.recompute_attention = choice.settings.attention_cache == "recompute"


def first_fit(candidates: Sequence[Choice], room: int, trial: Callable[[Choice, bool], int]) -> tuple[Choice, int]:
    """The first choice that fits on every rank, and the bytes that it needs.

    `room` is what the passes can have. `trial` runs a choice, with a margin or without, and returns what it needed or
    runs out of memory. The last choice gets no margin, and its failure is the run's.
    """
    *others, last = candidates
    for choice in others:
        if not ranks.gather([least_bytes(choice) <= room]).all():
            continue
        try:
            needed = trial(choice, True)
        except RuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            needed = 0
        if ranks.gather([needed]).all():
            return choice, needed
    return last, trial(last, False)


def fit(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    settings: RunSettings,
    run_pass: Callable[[int], object],
    validate: Callable[[int], object],
) -> tuple[RunSettings, int]:
    """Leaves the model with the first choice that fits. Returns its settings, and the bytes that it needs on a GPU.

    `run_pass` and `validate` each run a microbatch of so many rows.
    """
    runner = models.runner_of(model)
    device = runner.device
    candidates = list(choices(settings, ranks.count()))
    if device.type != "cuda":
        adopt(runner, candidates[0])
        return candidates[0].settings, 0
    state_bytes, passing_bytes = _optimizer_bytes(optimizers)

    def clear() -> None:
        model.zero_grad()
        runner.release()
        gc.collect()
        torch.cuda.empty_cache()

    def trial(choice: Choice, with_margin: bool) -> int:
        clear()
        rows = choice.settings.microbatch_seqs
        margin = int(_MARGIN * capacity) if with_margin else 0
        ballast = torch.empty(state_bytes + margin, dtype=torch.uint8, device=device)
        adopt(runner, choice)
        torch.cuda.reset_peak_memory_stats(device)
        for _ in range(EAGER_PASSES):
            run_pass(rows)
        gradients.side_by_side(model)
        model.zero_grad()
        run_pass(rows)  # which is captured, and has gradients of its own
        if runner.replay.ran_out_of_memory and with_margin:
            raise torch.OutOfMemoryError("the graphs do not fit")
        in_passes = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        torch.empty(passing_bytes, dtype=torch.uint8, device=device)
        model.zero_grad()
        validate(rows)
        between_passes = torch.cuda.max_memory_allocated(device) + graphs.idle_bytes()
        del ballast
        return max(in_passes, between_passes) - margin

    clear()
    capacity = memory.capacity(settings.memory_cap_gb, device)
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    room = capacity - torch.cuda.memory_allocated(device) - state_bytes - gradient_bytes
    choice, needed = first_fit(candidates, room, trial)
    return choice.settings, needed
