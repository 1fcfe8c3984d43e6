"""What the start of a run says about the model: its size, its microbatch, and who trains which parameter."""

import re
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from bitsparse.blocks.options import HEAD_CHUNK
from bitsparse.compiler import models
from speedrun.hardware.memory import GIB
from speedrun.optimizing import parameters_of
from speedrun.settings import RunSettings


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def size(model: nn.Module, settings: RunSettings, fitted: RunSettings, needed_bytes: int) -> list[str]:
    head_chunk = models.runner_of(model).options.head_chunk
    needs = f"; a step needs about {needed_bytes / GIB:.1f} GiB on each GPU" if needed_bytes else ""
    choice = [f"microbatch: {fitted.microbatch_seqs} rows of {fitted.seq_len} tokens"]
    if fitted.attention_cache != settings.attention_cache:
        choice.append("attention's tensors are recomputed to fit")
    if fitted.replay != settings.replay:
        choice.append("passes are not replayed, because the graphs would not fit")
    if head_chunk < min(HEAD_CHUNK, fitted.microbatch_seqs * fitted.seq_len):
        choice.append(f"the head takes {head_chunk} tokens at a time")
    return [f"parameters: {count_parameters(model):,}{needs}", "; ".join(choice)]


def holders(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[str]:
    """A line for each optimizer. A star stands for the numbers of a list, if it holds that parameter of every item."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    lines = []
    for optimizer in optimizers:
        held = [names[parameter] for parameter in parameters_of(optimizer)]
        elsewhere = {_starred(name) for name in set(names.values()) - set(held)}
        listed = dict.fromkeys(name if _starred(name) in elsewhere else _starred(name) for name in held)
        lines.append(f"{type(optimizer).__name__} holds {', '.join(listed)}")
    return lines


def _starred(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)
