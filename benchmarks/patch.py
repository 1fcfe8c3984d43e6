"""What `bitsparse.patch` costs and saves on a few layers of transformers' Nemotron-H and Nemotron 3.

In each case the arms share their weights and run forward and backward in turns. `dense` is unpatched, `bitsparse` is
patched, and `checkpoint` has transformers' gradient checkpointing. `hook_path` is patched but made to take the
saved-tensor hooks, as a gated block would.
"""

import dataclasses
import functools
import gc
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

import bitsparse
from benchmarks import footprint, nemotron_model, plot, saved, timer
from benchmarks.record import Record, own_device
from examples import finetune_lora
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware.memory import MIB

ARMS = "dense", "bitsparse", "checkpoint"
NEEDS = {"plain": None, "experts": None, "liger": "liger_kernel", "lora": "peft", "lora_compiled": "peft"}


@dataclass
class Settings(nemotron_model.Shape):
    pattern: str = setting("*-*-*-*-", "the layers: * is attention, - an MLP and M Mamba")
    vocab_size: int = setting(8192, "small, since a full head would outweigh a few layers and hide their cost", least=3)
    cases: list[str] = field(default_factory=lambda: ["plain"], metadata={"help": f"any of {', '.join(NEEDS)}"})
    lengths: list[int] = field(
        default_factory=lambda: [8192, 1024], metadata={"help": "tokens of the one sequence; only plain runs them all"}
    )
    lora_rank: int = setting(16, "of the adapters on attention and the MLPs", least=1)
    lora_dropout: float = setting(0.0, "of the adapters", least=0, most=0.99)
    compiler: str = setting("inductor", "the back end with which lora_compiled compiles each layer")
    liger_vocab_size: int = setting(131072, "the liger case has this head, and the pattern twice over", least=3)
    experts: int = setting(128, "the experts case has these in place of each MLP; Nemotron 3 Nano's sizes", least=2)
    active_experts: int = setting(6, "for each token", least=1)
    experts_width: int = setting(2688, "the width of that model", least=64)
    expert_mlp_width: int = setting(1856, "hidden width of an expert; the shared one has twice that", least=8)
    expert_densities: list[float] = field(default_factory=lambda: [0.5, 0.1], metadata={"help": "nonzero shares"})
    repeats: int = setting(9, "timed rounds at the first length; a shorter one gets up to 8 times as many", least=1)
    out_dir: str = setting("records/patch", "where the record goes")

    def __post_init__(self) -> None:
        super().__post_init__()
        nemotron_model.check_lengths(self.lengths)
        if not self.cases or set(self.cases) - NEEDS.keys():
            raise Refusal(f"cases is {self.cases}; it must list some of {', '.join(NEEDS)}")
        for case in self.cases:
            if (package := NEEDS[case]) and importlib.util.find_spec(package) is None:
                raise Refusal(f"the case {case} needs {package}; pip install {package}")
        if self.active_experts > self.experts or not all(0 < share < 1 for share in self.expert_densities):
            raise Refusal("active_experts must be at most experts, and expert_densities between 0 and 1")


class Case(NamedTuple):
    name: str
    model: Any
    tokens: int
    density: float
    arms: Sequence[str] = ARMS
    loss_of: Callable[[Any, Tensor], Tensor] = nemotron_model.loss_of


def cases_of(name: str, settings: Settings, device: torch.device) -> Iterator[Case]:
    tokens = settings.lengths[0]
    if name == "plain":
        model = nemotron_model.build(settings, device)
        for tokens in settings.lengths:
            yield Case(name, model, tokens, settings.density, (*ARMS, "hook_path"))
    elif name == "experts":
        shape = dataclasses.replace(settings, width=settings.experts_width, mlp_width=settings.expert_mlp_width)
        model = nemotron_model.build(shape, device, (settings.experts, settings.active_experts))
        for density in settings.expert_densities:
            nemotron_model.sparsify(model, density)
            yield Case(name, model, tokens, density)
    elif name == "liger":
        shape = dataclasses.replace(settings, pattern=2 * settings.pattern, vocab_size=settings.liger_vocab_size)
        model = nemotron_model.build(shape, device)
        finetune_lora.use_liger_norms(model)
        yield Case(name, model, tokens, settings.density, loss_of=finetune_lora.liger_loss)
    else:
        model = nemotron_model.build(settings, device)
        finetune_lora.with_lora(model, settings.lora_rank, settings.lora_dropout)  # in place
        model.enable_input_require_grads()  # as checkpointing does, so that the arms differentiate the same
        yield Case(name, model, tokens, settings.density)


def arm_of(case: Case, arm: str, compiler: str) -> Any:
    model = nemotron_model.arm_of(case.model, "dense" if arm == "checkpoint" else arm)
    if arm == "checkpoint":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.name == "lora_compiled":
        for layer in model.model.layers:
            layer.compile(backend=compiler, fullgraph=True, dynamic=False)
    return model


def step(case: Case, model: Any, ids: Tensor) -> None:
    try:
        case.loss_of(model, ids).backward()
    finally:
        model.zero_grad()


def memory(case: Case, arm: str, model: Any, ids: Tensor) -> dict[str, float]:
    run, forward = functools.partial(step, case, model, ids), functools.partial(case.loss_of, model, ids)
    nemotron_model.settle(run, ids.device)
    figures = {"peak_mib": footprint.peak_mib(run, ids.device, model.parameters())}
    before = torch.cuda.memory_allocated(ids.device) if ids.is_cuda else 0
    loss = forward()
    if ids.is_cuda:
        figures["kept_mib"] = (torch.cuda.memory_allocated(ids.device) - before) / MIB
    loss.backward()  # The next pass then finds the gradients there, as in accumulation.
    figures["peak_above_gradients_mib"] = footprint.peak_mib(run, ids.device, [])
    if arm in ("dense", "bitsparse") and case.name == "experts":
        mixers = [layer.mixer for layer in model.model.layers if layer.block_type == "moe"]
        figures["expert_layers_mib"] = saved.within(mixers, model, forward) / MIB
    elif arm in ("dense", "bitsparse"):
        figures["hidden_mib"] = saved.hidden(ids.numel() * model.config.intermediate_size, model, forward) / MIB
    return figures | {"loss": loss.item()}


def measure(record: Record, case: Case, settings: Settings) -> None:
    ids = nemotron_model.random_tokens(case.model, 1, case.tokens)
    share = footprint.unless_out_of_memory(lambda: nemotron_model.nonzero_share(case.model, ids))
    rows, models = {}, {}
    for arm in case.arms:
        model = arm_of(case, arm, settings.compiler)
        figures = record.attempt(functools.partial(memory, case, arm, model, ids))
        labels = {"arm": arm, "case": case.name, "tokens": case.tokens, "density": case.density, "nonzero_share": share}
        rows[arm] = record.add(labels | figures)
        if "loss" in figures:
            models[arm] = model

    missed = []  # of each pass, read off the clock

    def note_misses(arm: str) -> None:
        if arm == "bitsparse":
            missed.append(nemotron_model.arena_use(models[arm])["arena_miss_share"])

    steps = {arm: functools.partial(step, case, model, ids) for arm, model in models.items()}
    repeats = settings.repeats * max(1, min(8, settings.lengths[0] // case.tokens))  # the host's time is noisy
    times = footprint.unless_out_of_memory(
        lambda: timer.in_turns(steps, ids.device, repeats, warm_up=0, before=note_misses)
    )
    for arm, time in (times or {}).items():
        record.amend(rows[arm], time)
    for arm in models:
        record.amend(rows[arm], ratios(rows[arm], rows))
    if "bitsparse" in models:
        note_misses("bitsparse")
        use = nemotron_model.arena_use(models["bitsparse"]) | {"arena_miss_share": max(missed)}
        paths = "+".join(sorted({row.path for row in bitsparse.report(models["bitsparse"]).values()}))
        kernels = "grouped" if case.name == "experts" else nemotron_model.kernels(case.model, case.tokens)
        record.amend(rows["bitsparse"], use | {"paths": paths, "kernels": kernels})


def ratios(row: plot.Row, rows: dict[str, plot.Row]) -> dict[str, float]:
    wanted = {
        "time_ratio": ("dense", "ms"),
        "hidden_ratio": ("dense", "hidden_mib"),
        "expert_layers_ratio": ("dense", "expert_layers_mib"),
        "time_ratio_to_checkpoint": ("checkpoint", "ms"),
        "peak_ratio_to_checkpoint": ("checkpoint", "peak_above_gradients_mib"),
    }
    return {name: row[key] / rows[arm][key] for name, (arm, key) in wanted.items() if key in row and key in rows[arm]}


def draw(results: plot.Results) -> Figure:
    settings, groups = results["settings"], dict[str, list[plot.Row]]()
    for row in results["rows"]:
        density = row.get("density", settings["density"])
        groups.setdefault(f"{row.get('case', 'plain')}, {row['tokens']:,} tokens, {density:.0%} nonzero", []).append(
            row
        )
    title = f"bitsparse.patch on a few Nemotron layers ({settings['pattern']}) with random weights"
    figure, axes = plot.panels(results, title, columns=3, rows=len(groups))
    for index, (label, rows) in enumerate(groups.items()):
        time, kept, peak = axes[3 * index : 3 * index + 3]
        plot.bars(time, rows, "ms", f"{label}: ms", 1, baseline="dense")
        plot.bars(kept, rows, "kept_mib", "Kept for backward, arena included, MiB", baseline="dense")
        plot.bars(peak, rows, "peak_above_gradients_mib", "Peak above weights and gradients, MiB", baseline="dense")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        with Record("patch", settings, draw, argv) as record:
            record.note("Random weights, aimed at the nonzero share in `density`, and random tokens; bf16.")
            record.note("A step is forward and backward. An optimizer would add the same time to every arm.")
            record.note("arena_miss_share is that of the worst timed pass. kept_mib is measured on a GPU only.")
            record.note("expert_layers_mib is what the routers, the experts and the shared experts keep.")
            for name in settings.cases:
                for case in cases_of(name, settings, own_device()):
                    measure(record, case, settings)
                del case
                gc.collect()


if __name__ == "__main__":
    main()
