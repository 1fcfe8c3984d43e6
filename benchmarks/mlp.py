"""The paper's sweep of residual MLP blocks over rows, and time against memory as the arena grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from matplotlib.figure import Figure
from torch import Tensor

import bitsparse
from benchmarks import blocks, compiling, footprint, plot, timer
from benchmarks.projection import projected_ffn, random_projection
from benchmarks.record import Record, own_device
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware.memory import MIB

Arm = Literal[
    "dense",
    "one_tensor",
    "checkpoint",
    "bitsparse",
    "bitsparse_signpacked",
    "projection",
    "fp8_dense",
    "fp8_bitsparse",
    "fp8_bitsparse_signpacked",
]


@dataclass(frozen=True)
class Settings(compiling.Settings):
    arms: tuple[Arm, ...] = setting(("dense", "checkpoint", "bitsparse"), "arms to measure")
    blocks: int = setting(8, "residual blocks", least=1)
    width: int = setting(4096, "width of the stream", least=16)
    hidden: int = setting(21504, "hidden width", least=16)
    nonzero: float = setting(0.18, "nonzero share, set by the up bias", least=0.001, most=0.999)
    relu2_rows: tuple[int, ...] = setting((512, 8192), "rows to measure with squared ReLU")
    relu_rows: tuple[int, ...] = setting((), "rows to measure with ReLU")
    dial_rows: int = setting(8192, "rows at which the arena's size is varied", least=16)
    dial_shares: tuple[float, ...] = setting((0, 0.5, 1), "arena sizes, as shares of what the pass needs")
    repeats: int = setting(3, "timed rounds", least=1)
    out_dir: str = setting("records/mlp", "folder of the record")

    def __post_init__(self) -> None:
        for size in (self.width, self.hidden, self.dial_rows, *self.relu2_rows, *self.relu_rows):
            if size < 16 or size % 16:
                raise Refusal(f"widths and rows must be multiples of 16, as FP8 matmuls need, but one is {size}")
        if any(share < 0 for share in self.dial_shares):
            raise Refusal(f"dial_shares is {list(self.dial_shares)}; none may be negative")

    @property
    def sweeps(self) -> dict[str, list[int]]:
        """The most rows first: kernels are tuned for them."""
        both = {"relu2": self.relu2_rows, "relu": self.relu_rows}
        return {activation: sorted(set(rows), reverse=True) for activation, rows in both.items() if rows}


@dataclass
class Stack:
    """One arm's pass through the blocks. The weights are shared with the other arms."""

    block: blocks.Block
    weights: list[blocks.Weights]
    activation: str
    own: bitsparse.Arena | Tensor | None  # its arena, or its projection

    @property
    def arena(self) -> bitsparse.Arena | None:
        return self.own if isinstance(self.own, bitsparse.Arena) else None

    @property
    def matrices(self) -> list[Tensor]:
        return [matrix for weights in self.weights for matrix in weights[:2]]

    def forward(self, x: Tensor) -> Tensor:
        if self.arena:
            self.arena.reset()
        for weights in self.weights:
            x = x + self.block(x, *weights, self.activation, *([] if self.own is None else [self.own]))
        return x

    def gradients(self, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.forward(x), [x, *self.matrices], dy)

    def run(self, x: Tensor, dy: Tensor) -> None:
        self.forward(x).backward(dy)

    def with_arena(self, share: float = 1) -> "Stack":
        """With that share of the arena that its last pass needed."""
        if self.arena is None:
            return self
        return replace(self, own=bitsparse.Arena(int(share * self.arena.stats().demand_bytes), self.arena.device))

    def memory(self, x: Tensor, dy: Tensor) -> dict[str, float]:
        peak = footprint.peak_mib(partial(self.run, x, dy), x.device, [*self.matrices, x, dy, self.own])
        weights = sum(matrix.nbytes for matrix in self.matrices) / MIB
        return {"peak_mib": peak, "above_weights_mib": peak - weights, **footprint.arena_use(self.arena)}


def dropping_gradient(leaf: Tensor) -> Tensor:
    leaf.requires_grad_().register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
    return leaf


def random_blocks(settings: Settings, device: torch.device) -> list[blocks.Weights]:
    stack = [
        blocks.random_weights(settings.width, settings.hidden, settings.nonzero, device) for _ in range(settings.blocks)
    ]
    for weights in stack:
        dropping_gradient(weights.w_up), dropping_gradient(weights.w_down), weights.b_up.requires_grad_(False)
    return stack


def random_rows(settings: Settings, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    x, dy = (blocks.normal(rows, settings.width, device=device) for _ in range(2))
    return dropping_gradient(x), dy


def build(settings: Settings, arm: Arm, activation: str, weights: list[blocks.Weights]) -> Stack:
    """With an empty arena, if it has one."""
    device, block = weights[0].w_up.device, projected_ffn if arm == "projection" else blocks.BLOCKS[arm]
    own: bitsparse.Arena | Tensor | None = bitsparse.Arena(0, device) if "bitsparse" in arm else None
    if arm == "projection":  # it keeps as many values as BitSparse does
        own = random_projection(settings.hidden, settings.nonzero, device)
    compiled = settings.compile and blocks.needs_compiler(arm)
    return Stack(compiling.dynamic(block) if compiled else block, weights, activation, own)


def record_times(
    stacks: dict[Any, Stack], rows: dict[Any, plot.Row], x: Tensor, dy: Tensor, settings: Settings, record: Record
) -> None:
    runs = {name: partial(stack.run, x, dy) for name, stack in stacks.items()}
    # The passes before have warmed every arm up, and the first round's allocations fall outside the median.
    times = footprint.unless_out_of_memory(lambda: timer.in_turns(runs, x.device, settings.repeats, warm_up=0))
    if times is None:
        record.note(f"At {len(x)} rows the arms did not fit beside all their arenas, so none was timed.")
    for name, time in (times or {}).items():
        record.amend(rows[name], time)


def measure_rows(settings: Settings, empty: dict[Arm, Stack], x: Tensor, dy: Tensor, record: Record) -> None:
    stacks: dict[Arm, Stack] = {}
    gradients: dict[str, tuple[Tensor, ...]] = {}

    def measure(arm: Arm) -> dict[str, Any]:
        if len(x) == settings.sweeps[empty[arm].activation][0]:
            compiling.make_room_to_tune(x.device)
        found, got = {}, empty[arm].gradients(x, dy)  # which also counts what is asked of the arena
        stack = empty[arm].with_arena()
        if stack.arena:
            got = stack.gradients(x, dy)
        if arm in ("dense", "fp8_dense"):
            gradients[arm] = got
        if "dense" in gradients:
            found["gradient_error"] = blocks.gradient_error(got, gradients["dense"])
        if arm.startswith("fp8_") and "fp8_dense" in gradients:
            found["gradient_error_to_fp8_dense"] = blocks.gradient_error(got, gradients["fp8_dense"])
        del got
        found |= stack.memory(x, dy)
        stacks[arm] = stack
        return found

    rows = {}
    for arm in sorted(empty, key=lambda arm: (arm != "dense", arm != "fp8_dense")):
        row = {"arm": arm, "kind": "sweep", "activation": empty[arm].activation, "rows": len(x)}
        rows[arm] = record.add(row | record.attempt(partial(measure, arm)))
        if "error" in rows[arm]:  # it would only fail again
            del empty[arm]
    gradients.clear()
    record_times(stacks, rows, x, dy, settings, record)


def measure_dial(settings: Settings, weights: list[blocks.Weights], record: Record) -> None:
    x, dy = random_rows(settings, settings.dial_rows, weights[0].w_up.device)
    stacks: dict[tuple[Arm, float | None], Stack] = {}

    def measure(arm: Arm, share: float | None) -> dict[str, float]:
        stack = build(settings, arm, "relu2", weights)
        stack.run(x, dy)
        stack = stack if share is None else stack.with_arena(share)
        found = stack.memory(x, dy)
        stacks[arm, share] = stack
        return found

    points: list[tuple[Arm, float | None]] = [("dense", None), ("one_tensor", None), ("checkpoint", None)]
    points += [("bitsparse", share) for share in settings.dial_shares]
    rows = {}
    for arm, share in points:
        found = record.attempt(partial(measure, arm, share))
        rows[arm, share] = record.add({"arm": arm, "kind": "dial", "rows": len(x), "arena_share": share} | found)
    record_times(stacks, rows, x, dy, settings, record)


def compile_arm(settings: Settings, arm: Arm, activation: str, rows: int) -> None:
    device = own_device()
    weights = random_blocks(replace(settings, blocks=1), device)
    if settings.compile and blocks.needs_compiler(arm):
        stack = build(settings, arm, activation, weights)
        compiling.without_running(partial(stack.run, *random_rows(settings, rows, device)))
    if "bitsparse" in arm or arm == "one_tensor":  # hand-written kernels, and few rows take others than many
        for few in (16, min(rows, 2048)):
            build(replace(settings, compile=False), arm, activation, weights).run(*random_rows(settings, few, device))


def compile_jobs(settings: Settings) -> dict[str, Callable[[], None]]:
    most = max((settings.dial_rows, *settings.relu2_rows, *settings.relu_rows))
    return {
        f"{arm}, {activation}": partial(compile_arm, settings, arm, activation, most)
        for arm in sorted(settings.arms, key=lambda arm: not arm.startswith("fp8_"))  # the slowest first
        for activation in settings.sweeps
    }


def looks(arm: str) -> dict[str, Any]:
    return plot.style(arm) | {"linestyle": "--" if arm.startswith("fp8_") else "-", "linewidth": 1.2}


def draw(results: plot.Results) -> Figure:
    settings, sweeps = results["settings"], plot.grouped(plot.select(results["rows"], kind="sweep"), "activation")
    title = "{blocks} residual blocks of {width:,} to {hidden:,}, {nonzero:.0%} nonzero".format(**settings)
    figure, panels = plot.panels(results, f"{title}, forward and backward", 3, max(1, len(sweeps)))
    for at, (activation, rows) in enumerate(sweeps.items()):
        dense = {row["rows"]: row.get("ms") for row in plot.select(rows, arm="dense")}
        ratios = [
            row | {"ratio": row["ms"] / dense[row["rows"]]} for row in rows if dense.get(row["rows"]) and "ms" in row
        ]
        name = "Squared ReLU" if activation == "relu2" else "ReLU"
        labels = {"xlabel": "rows", "title": f"{name}: peak MiB above the weights"}
        plot.lines(panels[3 * at], rows, "rows", "above_weights_mib", looks, **labels)
        labels = {"xlabel": "rows", "title": f"{name}: time over that of dense", "xscale": "log"}
        plot.lines(panels[3 * at + 1], ratios, "rows", "ratio", lambda arm: looks(arm) | {"label": None}, **labels)
        panels[3 * at + 1].set_xticks(list(dense), [f"{count:,}" for count in dense])
        panels[3 * at + 1].set_xticks([], minor=True)
    dial = plot.select(results["rows"], kind="dial")
    plot.lines(panels[2], dial, "above_weights_mib", "ms", xlabel="peak MiB above the weights", ylabel="ms")
    panels[2].set_title(f"Arena from empty to full size, {settings['dial_rows']:,} rows")
    if len(sweeps) > 1:
        most = max(row["rows"] for row in sweeps["relu2"])
        errors = plot.select(sweeps["relu2"], rows=most)
        plot.bars(panels[5], errors, "gradient_error", f"Gradient error against dense, {most:,} rows", 4)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal(), compiling.configured():
        settings, device = read_settings(Settings, argv), own_device()
        if settings.compile_only:
            compiling.ahead(compile_jobs(settings), settings)
            return
        with Record("mlp", settings, draw, argv) as record:
            compiling.ahead(compile_jobs(settings), settings)
            torch.manual_seed(0)
            weights = random_blocks(settings, device)
            record.results["nonzero"] = blocks.nonzero_share(random_rows(settings, 1024, device)[0], weights[0])
            if settings.compile:
                record.note("dense, checkpoint, projection and the FP8 arms are compiled once for any number of rows.")
            record.note("Each weight gradient is dropped as it arrives. In the sweep, arenas are just large enough.")
            for activation, counts in settings.sweeps.items():
                empty = {arm: build(settings, arm, activation, weights) for arm in settings.arms}
                for rows in counts:
                    measure_rows(settings, empty, *random_rows(settings, rows, device), record)
                if settings.dial_shares and activation == next(iter(settings.sweeps)):
                    measure_dial(settings, weights, record)


if __name__ == "__main__":
    main()
