"""What `bitsparse.patch` costs and saves on a few layers of transformers' Nemotron-H, at the 8B model's widths.

The arms share their weights and run forward and backward eagerly, in turns: `dense` is unpatched, `bitsparse` is
patched, and `hook_path` is patched but made to take the saved-tensor hooks, as a block with LoRA or dropout would.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks import footprint, nemotron_model, plot, timer
from benchmarks.record import Record, own_device
from speedrun.config import read_settings, setting
from speedrun.errors import exit_on_refusal
from speedrun.memory import MIB

ARMS = "dense", "bitsparse", "hook_path"


@dataclass
class Settings(nemotron_model.Shape):
    pattern: str = setting("*-*-*-*-", "the layers: * is attention, - an MLP and M Mamba")
    vocab_size: int = setting(8192, "small, since a full head would outweigh a few layers and hide their cost", least=3)
    lengths: list[int] = field(default_factory=lambda: [8192, 1024], metadata={"help": "tokens of the one sequence"})
    repeats: int = setting(9, "timed rounds", least=1)
    out_dir: str = setting("records/patch", "where the record goes")

    def __post_init__(self) -> None:
        super().__post_init__()
        nemotron_model.check_lengths(self.lengths)


def step(model: Any, ids: torch.Tensor) -> None:
    try:
        nemotron_model.loss_of(model, ids).backward()
    finally:
        model.zero_grad()


def memory(model: Any, ids: torch.Tensor) -> dict[str, float]:
    nemotron_model.settle(lambda: step(model, ids), ids.device)
    figures = {"peak_mib": footprint.peak_mib(lambda: step(model, ids), ids.device, model.parameters())}
    if ids.is_cuda:
        before = torch.cuda.memory_allocated(ids.device)
        loss = nemotron_model.loss_of(model, ids)
        figures["kept_mib"] = (torch.cuda.memory_allocated(ids.device) - before) / MIB
    else:
        loss = nemotron_model.loss_of(model, ids)
    return figures | {"loss": loss.item()}


def measure(record: Record, model: Any, tokens: int, repeats: int) -> None:
    ids = nemotron_model.random_tokens(model, 1, tokens)
    share = footprint.unless_out_of_memory(lambda: nemotron_model.nonzero_share(model, ids))
    rows, models = {}, {}
    for arm in ARMS:
        own = nemotron_model.arm_of(model, arm)
        figures = footprint.unless_out_of_memory(functools.partial(memory, own, ids))
        row: dict[str, Any] = {"arm": arm, "tokens": tokens, "nonzero_share": share}
        rows[arm] = record.add(row | (figures or {"out_of_memory": True}))
        if figures:
            models[arm] = own

    missed = []  # of each pass, read off the clock

    def note_misses(arm: str) -> None:
        if arm == "bitsparse":
            missed.append(nemotron_model.arena_use(models[arm])["arena_miss_share"])

    steps = {arm: functools.partial(step, own, ids) for arm, own in models.items()}
    times = footprint.unless_out_of_memory(lambda: timer.in_turns(steps, ids.device, repeats, before=note_misses)) or {}
    for arm, time in times.items():
        if "dense" in times:
            time["time_ratio"] = time["ms"] / times["dense"]["ms"]
        record.amend(rows[arm], time)
    if "bitsparse" in times:
        note_misses("bitsparse")
        use = nemotron_model.arena_use(models["bitsparse"]) | {"arena_miss_share": max(missed)}
        record.amend(rows["bitsparse"], use | {"kernels": nemotron_model.kernels(model, tokens)})


def draw(results: plot.Results) -> Figure:
    settings, lengths = results["settings"], plot.grouped(results["rows"], "tokens")
    title = (
        f"bitsparse.patch on Nemotron-H layers {settings['pattern']}, {settings['width']:,} × "
        f"{settings['mlp_width']:,}, random weights made {settings['density']:.0%} nonzero"
    )
    figure, axes = plot.panels(results, title, columns=3, rows=len(lengths))
    for index, (tokens, rows) in enumerate(lengths.items()):
        time, kept, peak = axes[3 * index : 3 * index + 3]
        plot.bars(time, rows, "ms", f"{tokens:,} tokens: forward and backward, ms", 1, baseline="dense")
        plot.bars(kept, rows, "kept_mib", "Kept for backward, arena included, MiB", baseline="dense")
        plot.bars(peak, rows, "peak_mib", "Peak, with weights and gradients, MiB", baseline="dense")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        with Record("patch", settings, draw, argv) as record:
            model = nemotron_model.build(settings, own_device())
            record.note(f"Random weights, made about {settings.density:.0%} nonzero, and random tokens; bf16, eager.")
            record.note("A step is forward and backward. An optimizer would add the same time to every arm.")
            record.note("arena_miss_share is that of the worst timed pass. kept_mib is measured on a GPU only.")
            for tokens in settings.lengths:
                measure(record, model, tokens, settings.repeats)


if __name__ == "__main__":
    main()
