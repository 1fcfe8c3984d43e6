"""The figure of a comparison. Names stand in one legend below it, so their length takes no room from the panels."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from speedrun import verdict
from speedrun.analysis.runs import Group
from speedrun.errors import Refusal

NAME_CHARS = 72
TARGET_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": (0, (8, 4))}


def style(index: int) -> dict[str, Any]:
    """Curves that coincide need different dashes."""
    return {"color": f"C{index % 10}", "linestyle": ["-", "--", ":", "-."][index % 4], "marker": "."}


def label(number: int, group: Group) -> str:
    name = group.name if len(group.name) <= NAME_CHARS else f"{group.name[:24]}…{group.name[25 - NAME_CHARS :]}"
    remark = ", diverged" if group.diverged else ""
    return f"{number}: {name} (n = {group.seeds}{remark})".replace("$", r"\$")  # or matplotlib reads a formula


def curve(axes: Axes, group: Group, steps: list[int], along: Sequence[Any], looks: dict[str, Any]) -> None:
    losses = [list(group.losses(step).values()) for step in steps]
    mean, spread = np.array([(statistics.mean(each), verdict.deviation(each)) for each in losses]).T
    x = np.array(along, float)
    axes.plot(x, mean, **looks)
    axes.fill_between(x, mean - spread, mean + spread, color=looks["color"], alpha=0.2, linewidth=0)


def mark_target(axes: Axes, target: float) -> None:
    """Unless it is so far off that it would flatten the curves."""
    low, high = axes.get_ylim()
    if low - (high - low) <= target <= high + (high - low):
        axes.axhline(target, **TARGET_STYLE)


def bars(axes: Axes, title: str, values: list[float | None]) -> None:
    colors = [style(index)["color"] for index in range(len(values))]
    drawn = axes.barh(range(1, len(values) + 1), [value or 0 for value in values], color=colors)
    axes.bar_label(drawn, ["not logged" if value is None else f"{value:,.1f}" for value in values], padding=3)
    axes.set(title=title, xlim=(0, 1.3 * max(value or 1e-3 for value in values)))


def draw(groups: Sequence[Group], target: float, path: Path) -> None:
    lower = max(2.5, 0.22 * len(groups))
    figure = Figure(figsize=(14, 4.8 + lower + 0.22 * math.ceil((len(groups) + 1) / 2)), layout="constrained")
    (whole, zoom, timed), (final, memory, speed) = figure.subplots(2, 3, height_ratios=[4, lower])
    for index, group in enumerate(groups):
        looks = style(index)
        # Runs that end on the clock need not share any step, so each gets a curve of its own.
        parts = [Group(run.name, [run]) for run in group.runs] if group.by_last_loss else [group]
        for part in parts:
            steps = part.val_steps
            steps = steps[1:] if len(steps) > 3 and steps[0] == 0 else steps  # step 0 would flatten the rest
            last = [step for step in steps if step >= min(0.9 * part.step, steps[-2:][0])]
            curve(whole, part, steps, steps, looks)
            curve(zoom, part, last, last, looks)
            curve(timed, part, steps, [part.seconds(step) for step in steps], looks)
        losses = list(group.losses().values())
        final.plot(losses, [index + 1] * len(losses), "o", color=looks["color"], alpha=0.5)
        if not group.diverged:
            final.plot(statistics.mean(losses), index + 1, "|", color="black", markersize=14)
    whole.set(title="Validation loss: mean ± one deviation", xlabel="step")
    zoom.set(title="The last steps", xlabel="step")
    timed.set(title="Against time", xlabel="training time, s")
    final.set(title="Last loss of each seed, and the mean")
    for axes in (whole, zoom, timed, final):
        axes.grid(alpha=0.3)
        axes.ticklabel_format(useOffset=False)
        axes.locator_params(axis="x", nbins=5)
    for axes in (whole, zoom, timed):
        mark_target(axes, target)
    bars(memory, "Peak memory, MiB", [group.peak_mib for group in groups])
    bars(speed, "Median step, ms", [group.step_ms for group in groups])
    for axes in (final, memory, speed):
        axes.set(yticks=range(1, len(groups) + 1), ylim=(len(groups) + 0.6, 0.4))
    keys = [Line2D([], [], label=label(index + 1, group), **style(index)) for index, group in enumerate(groups)]
    keys.append(Line2D([], [], label=f"target {target:g}, where it is near", **TARGET_STYLE))
    figure.legend(handles=keys, loc="outside lower center", ncols=2, fontsize=9, frameon=False)

    kind = path.suffix[1:].lower() or "png"
    if kind not in figure.canvas.get_supported_filetypes():
        raise Refusal(f"cannot draw a {path.suffix} file; end --plot in .png, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120, format=kind)
