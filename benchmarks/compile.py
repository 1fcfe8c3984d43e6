"""Another project's unedited model under bitsparse.compile, beside torch.compile: one forward and backward pass."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import bitsparse
from benchmarks import compile_cases, footprint, gpt, plot, processes, timer, weights
from benchmarks.compile_cases import Case
from benchmarks.processes import Link
from benchmarks.record import Record, own_device
from bitsparse.compiler import graphs
from bitsparse.compiler.models import runner_of
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import memory

Arm = Literal["torch", "bitsparse", "lean_dense"]
Errors = list[tuple[str, float]]  # of each gradient

SETTLING_PASSES = 4  # bitsparse.compile has compiled and captured after three


@dataclass(frozen=True)
class Settings(compile_cases.Settings):
    arms: tuple[Arm, ...] = setting(("torch", "bitsparse"), "arms to measure")
    cases: tuple[compile_cases.Name, ...] = setting(("speedrun",), "models to measure; the record keeps the others")
    turn_passes: int = setting(4, "timed passes in a turn", least=1)
    repeats: int = setting(8, "timed rounds", least=1)
    losses_only: bool = setting(False, "only train nanochat and autoresearch, and report their losses")
    out_dir: str = setting("records/compile", "folder of the record")

    def __post_init__(self) -> None:
        for name, listed in (("arms", self.arms), ("cases", self.cases)):
            if not listed or len(set(listed)) < len(listed):
                raise Refusal(f"{name} is {list(listed)}; it must list something, and nothing twice")
        if self.losses_only and ("speedrun" in self.cases or not self.loss_seeds):
            raise Refusal(
                "losses_only needs runs to train; leave speedrun out of --cases, and keep --loss_seeds above 0"
            )


def compiled(settings: Settings, arm: Arm, model: nn.Module) -> Any:
    if arm == "torch":
        return torch.compile(model, dynamic=False, disable=not settings.compile)
    ffn_cache: Any = "dense" if arm == "lean_dense" else "bitsparse"
    return bitsparse.compile(model, ffn_cache=ffn_cache, inductor=settings.compile)


def peak_mib(run: Callable[[], object], case: Case, device: torch.device) -> float:
    """On a GPU all that the process holds, so that nothing which a compiler keeps to itself is left out."""
    if device.type != "cuda":
        return footprint.peak_mib(run, device, [*case.model.parameters(), *case.batch])
    torch.cuda.reset_peak_memory_stats(device)
    run()
    return (torch.cuda.max_memory_allocated(device) + graphs.idle_bytes()) / memory.MIB


def run_arm(settings: Settings, name: compile_cases.Name, arm: Arm, link: Link) -> None:
    device = own_device()
    case = compile_cases.build(settings, name, device)
    model = compiled(settings, arm, case.model)

    def passes(count: int) -> Tensor:
        for _ in range(count):
            loss = case.forward_backward(model, case.batch)
            model.zero_grad()
        return loss

    with link.tuning_on_a_quiet_card(device):
        passes(SETTLING_PASSES)
    link.wait_for_quiet_card()
    if settings.losses_only:
        losses = case.train(model)
        processes.free_cache()
        link.reply(losses)
        return
    is_spared = arm == "lean_dense" and settings.weights_of(name).exists()  # It has the mathematics of bitsparse.
    answer = {} if is_spared else case.train(model)
    weights.load(case.model, settings.weights_of(name))
    answer["loss"] = case.per_token(passes(SETTLING_PASSES))
    answer["rows"], answer["seq_len"] = case.batch[0].shape
    processes.free_cache()
    answer["peak_mib"] = peak_mib(partial(passes, 1), case, device)
    if arm != "torch":
        answer |= footprint.arena_use(runner_of(model).options.arena)
    while True:
        if link.reply(answer) == "time":
            passes(1)  # the card was another process's until now
            answer = {"ms": timer.time_ms(partial(passes, settings.turn_passes), device) / settings.turn_passes}
        else:
            answer = {} if arm == "torch" else gpt.pieces_of(model)
            answer["gradient_errors"] = case.gradient_errors(model)
            processes.free_cache()


def worst_ratio(errors: Errors, baseline: Errors) -> float:
    """An error below fp32's own rounding counts as that."""
    least = torch.finfo(torch.float32).eps
    theirs = dict(baseline)
    return max(max(error, least) / max(theirs[name], least) for name, error in errors)


def draw_losses(results: plot.Results) -> Figure:
    cases = plot.grouped(results["rows"], "case")
    figure, panels = plot.panels(results, "The last validation loss, by compiler", len(cases))
    for (name, rows), panel in zip(cases.items(), panels, strict=True):
        plot.bars(panel, rows, "val_loss", f"{name}: the mean of the seeds", 4)
    return figure


def draw(results: plot.Results) -> Figure:
    if results["settings"].get("losses_only"):
        return draw_losses(results)
    cases = plot.grouped(results["rows"], "case")
    figure, panels = plot.panels(results, "One forward and backward pass, by compiler", 2, len(cases))
    for (name, rows), time, peak in zip(cases.items(), panels[::2], panels[1::2], strict=True):
        rows = sorted(rows, key=lambda row: get_args(Arm).index(row["arm"]))
        plot.bars(time, rows, "ms", f"{name}: ms", 1, "torch")
        plot.bars(peak, rows, "peak_mib", f"{name}: peak MiB, arena and graphs counted", 0, "torch")
    return figure


def measure_case(settings: Settings, name: compile_cases.Name, source_sha256: str, record: Record) -> None:
    with processes.Arms(record, settings.arm_timeout, case=name, source_sha256=source_sha256) as arms:
        for arm in settings.arms:
            arms.start(arm, partial(run_arm, settings, name, arm))
        if name == "speedrun":
            weights.provide(settings)
        arms.ask_each()
        arms.ask_each("settle")
        arms.compare("val_loss", "torch", "loss_gap", operator.sub)
        if settings.losses_only:
            return
        arms.compare("peak_mib", "torch", "peak_ratio")
        arms.time_in_turns(settings.repeats, "torch")
        arms.ask_each("describe")
        arms.compare("gradient_errors", "torch", "worst_gradient_error_ratio", worst_ratio)


def main(argv: Sequence[str] | None = None) -> None:
    memory.configure_allocator()
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        sources = {name: compile_cases.check(settings, name) for name in settings.cases}
        compile_cases.fetch(settings, settings.cases)
        with Record("compile", settings, draw, argv) as record:
            record.keep(lambda row: row["case"] not in settings.cases)
            for name, source in sources.items():
                measure_case(settings, name, source.sha256, record)


if __name__ == "__main__":
    main()
