"""Another project's unedited model under bitsparse.compile, beside torch.compile: one forward and backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import bitsparse
from benchmarks import compiling, footprint, gpt, plot, processes, timer, upstream, weights
from benchmarks.processes import Link
from benchmarks.record import Record, own_device
from bitsparse.compiler import graphs
from speedrun.config import read_settings, setting
from speedrun.data import fineweb
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import memory

Arm = Literal["torch", "bitsparse", "lean_dense"]
CaseName = Literal["speedrun"]

SETTLING_PASSES = 4  # bitsparse.compile has compiled and captured after three


@dataclass(frozen=True)
class Settings(weights.Settings):
    arms: tuple[Arm, ...] = setting(("torch", "bitsparse"), "arms to measure")
    cases: tuple[CaseName, ...] = setting(("speedrun",), "models to measure")
    rows: int = setting(64, "rows of a pass", least=1)
    turn_passes: int = setting(4, "timed passes in a turn", least=1)
    repeats: int = setting(8, "timed rounds", least=1)
    out_dir: str = setting("records/compile", "folder of the record")

    def __post_init__(self) -> None:
        for name, listed in (("arms", self.arms), ("cases", self.cases)):
            if not listed or len(set(listed)) < len(listed):
                raise Refusal(f"{name} is {list(listed)}; it must list something, and nothing twice")


class Case(NamedTuple):
    model: nn.Module  # returns its loss, summed over tokens
    batch: tuple[Tensor, Tensor]


def speedrun(settings: Settings, device: torch.device) -> Case:
    model_class = upstream.read(settings.clone).definitions().GPT
    model = model_class(settings.vocab_size, settings.num_layers, settings.model_dim).to(device)
    stream = gpt.text(settings, settings.rows * settings.seq_len, device)
    inputs, targets = gpt.as_rows(stream, settings.rows, settings.seq_len)
    return Case(model, (inputs.int(), targets.clone()))


CASES: dict[CaseName, Callable[[Settings, torch.device], Case]] = {"speedrun": speedrun}


def compiled(settings: Settings, arm: Arm, model: nn.Module) -> Any:
    if arm == "torch":
        return torch.compile(model, dynamic=False, disable=not settings.compile)
    return bitsparse.compile(model, ffn_cache="dense") if arm == "lean_dense" else bitsparse.compile(model)


def peak_mib(run: Callable[[], object], case: Case, device: torch.device) -> float:
    """On a GPU all that the process holds, so that nothing which a compiler keeps to itself is left out."""
    if device.type != "cuda":
        return footprint.peak_mib(run, device, [*case.model.parameters(), *case.batch])
    torch.cuda.reset_peak_memory_stats(device)
    run()
    return (torch.cuda.max_memory_allocated(device) + graphs.idle_bytes()) / memory.MIB


def run_arm(settings: Settings, name: CaseName, arm: Arm, link: Link) -> None:
    device = own_device()
    case = CASES[name](settings, device)
    model = compiled(settings, arm, case.model)

    def passes(count: int) -> Tensor:
        for _ in range(count):
            loss = model(*case.batch)
            loss.backward()
            model.zero_grad()
        return loss.detach()

    with link.tuning_on_a_quiet_card(device) if arm == "torch" else compiling.forgetting_tuning():
        passes(SETTLING_PASSES)
    link.wait_for_quiet_card()  # by then the weights have been trained
    weights.load(case.model, settings.weights)
    loss = passes(SETTLING_PASSES).item() / case.batch[1].numel()
    processes.free_cache()
    answer: plot.Row = {"loss": loss, "peak_mib": peak_mib(partial(passes, 1), case, device)}
    while True:
        if link.reply(answer) == "time":
            passes(1)  # the card was another process's until now
            answer = {"ms": timer.time_ms(partial(passes, settings.turn_passes), device) / settings.turn_passes}
        else:
            answer = {} if arm == "torch" else gpt.pieces_of(model)


def draw(results: plot.Results) -> Figure:
    settings = results["settings"]
    cases = plot.grouped(results["rows"], "case")
    title = f"Forward and backward of {settings['rows']} × {settings['seq_len']:,} tokens, by compiler"
    figure, panels = plot.panels(results, title, 2, len(cases))
    for (name, rows), time, peak in zip(cases.items(), panels[::2], panels[1::2], strict=True):
        rows = sorted(rows, key=lambda row: settings["arms"].index(row["arm"]))
        plot.bars(time, rows, "ms", f"{name}: ms", 1, "torch")
        plot.bars(peak, rows, "peak_mib", f"{name}: peak MiB, arena and graphs counted", 0, "torch")
    return figure


def measure_case(settings: Settings, name: CaseName, record: Record) -> None:
    with processes.Arms(record, settings.arm_timeout, case=name) as arms:
        for arm in settings.arms:
            arms.start(arm, partial(run_arm, settings, name, arm))
        weights.provide(settings)
        arms.ask_each()
        arms.ask_each("settle")
        arms.compare("peak_mib", "torch", "peak_ratio")
        arms.time_in_turns(settings.repeats, "torch")
        arms.ask_each("describe")


def main(argv: Sequence[str] | None = None) -> None:
    memory.configure_allocator()
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        script = upstream.read(settings.clone)
        fineweb.fetch_needed("", settings.val_files, 0, 1)  # here, or every arm would download it
        with Record("compile", settings, draw, argv) as record:
            record.results["script_sha256"] = script.sha256
            for name in settings.cases:
                measure_case(settings, name, record)


if __name__ == "__main__":
    main()
