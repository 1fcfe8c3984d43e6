"""The model compiled piece by piece with one dynamic dimension, for experiments that run it at many sizes.

The trainer compiles the whole model for its one shape, which takes about a minute each time. Here a piece is compiled
once, for all layers and sizes. It keeps the same tensors for backward, but nothing is fused across its borders.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import bitsparse
from benchmarks import compiling, gpt
from benchmarks.record import own_device
from train_gpt import GPT, MLP, Block

# What is compiled in a block that is not lean: its attention, for any length, or all of it, for any number of rows.
Cut = Literal["attention", "block"]


def _entry(tokens: Tensor, model: GPT) -> Tensor:
    return model.norm1(model.embed(tokens))


def _attention(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    x = x + block.attn(block.norm1(x))
    return x, block.norm2(x)


def _mlp(x: Tensor, mlp: MLP, arm: gpt.Arm, arena: bitsparse.Arena | None) -> Tensor:
    if arena is None:
        return checkpoint(mlp, x, use_reentrant=False, preserve_rng_state=False) if arm == "checkpoint" else mlp(x)
    w_up, w_down, b_up, b_down = (p.type_as(x) for p in (mlp.fc.weight, mlp.proj.weight, mlp.fc.bias, mlp.proj.bias))
    return bitsparse.ffn(x, w_up, w_down, b_up, b_down, "relu2", arena, arm.endswith("signpacked"))


def _block(x: Tensor, block: Block, arm: gpt.Arm, arena: bitsparse.Arena | None) -> Tensor:
    x, normed = _attention(x, block)
    return x + _mlp(normed, block.mlp, arm, arena)


def _head(x: Tensor, targets: Tensor, model: GPT) -> Tensor:
    return F.cross_entropy(model.logits(x), targets, reduction="sum")


def _compiled(piece: str) -> Callable[..., Any]:
    if piece == "attention":
        return compiling.dynamic(_attention, dim=1)
    if piece == "head":
        return compiling.dynamic(_head, tensors=2)
    return compiling.dynamic(_entry) if piece == "entry" else compiling.dynamic(_block)


def build(settings: gpt.Settings, arm: gpt.Arm, weights: gpt.Weights, device: torch.device, cut: Cut) -> GPT:
    """Like `gpt.build`. A lean model is the trainer's own, which is traced for each size and compiles nothing."""
    if arm.startswith("lean_") or not settings.compile:
        return gpt.build(settings, arm, weights, device)
    model = gpt.build(replace(settings, compile=False), "dense", weights, device)
    model.arena = bitsparse.Arena(0, device) if "bitsparse" in arm else None
    entry, middle, head = _compiled("entry"), _compiled(cut), _compiled("head")

    def forward(tokens: Tensor, targets: Tensor) -> Tensor:
        x = entry(tokens.flatten(), model).view(*tokens.shape, -1)
        for block in cast(Iterable[Block], model.blocks):
            if cut == "block":
                x = middle(x, block, arm, model.arena)
            else:
                x, normed = middle(x, block)
                x = x + _mlp(normed, block.mlp, arm, model.arena)
                del normed
        return head(x.flatten(0, 1), targets.flatten().clone(), model)  # a view would compile to another graph

    model.forward = forward  # type: ignore[method-assign]
    return model


def build_trained(
    settings: gpt.Settings,
    arms: tuple[gpt.Arm, ...],
    cut: Cut,
    jobs: dict[str, Callable[[], None]],
    device: torch.device,
) -> tuple[gpt.Weights, dict[gpt.Arm, GPT]]:
    """Trained weights, and every arm on them. The compile jobs run meanwhile."""
    with compiling.started(jobs, settings.workers) as futures, gpt.trained(settings) as source:
        weights = gpt.load_weights(settings, source, device)
        models = {arm: build(settings, arm, weights, device, cut) for arm in arms}
        compiling.results(futures)
    return weights, models


def compile_jobs(
    settings: gpt.Settings, arms: tuple[gpt.Arm, ...], cut: Cut, rows: int, length: int
) -> dict[str, Callable[[], None]]:
    """One job for each piece, which is then tuned for `rows` of `length` tokens."""
    needed: dict[str, tuple[str, gpt.Arm]] = {}
    for arm in arms if settings.compile else ():
        if not arm.startswith("lean_"):
            needed[f"block, {arm}" if cut == "block" else cut] = cut, arm
            needed |= {"head": ("head", arm), "entry": ("entry", arm)}
    jobs = {name: partial(_compile, settings, arm, piece, rows, length) for name, (piece, arm) in needed.items()}
    return {**jobs, **gpt.kernel_jobs(settings, arms)}


def _compile(settings: gpt.Settings, arm: gpt.Arm, piece: str, rows: int, length: int) -> None:
    device, settings = own_device(), replace(settings, num_layers=1)
    model = build(settings, arm, gpt.load_weights(settings, "", device), device, "block")
    tokens = torch.zeros(rows * length, dtype=torch.int64, device=device)
    x = torch.zeros(rows, length, settings.model_dim, dtype=torch.bfloat16, device=device, requires_grad=True)
    arguments = {
        "entry": (tokens, model),
        "attention": (x, model.blocks[0]),
        "block": (x, model.blocks[0], arm, model.arena),
        "head": (x.flatten(0, 1), tokens, model),
    }
    compiling.without_running(partial(_compiled(piece), *arguments[piece]))
