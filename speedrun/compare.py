"""Set runs side by side: a table, and a figure of loss, memory and time.

python -m speedrun.compare runs/dense runs/bitsparse a_speedrun_log.txt --plot runs/comparison.png
"""

import argparse
import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speedrun.errors import Refusal, exit_on_refusal
from speedrun.metrics import read_metrics

STEP_LINE = re.compile(r"step:(\d+)/\d+ (?:val_loss:(\S+) )?(?:train_loss:\S+ )?train_time:([\d.]+)(ms|s)\b")
PEAK = re.compile(r"^peak memory (?:allocated|consumption): (\d+) MiB|^step:\d.* peak_mib:([\d.]+)")


@dataclass
class Run:
    name: str
    val_loss: dict[int, float] = field(default_factory=dict)  # by step
    seconds: dict[int, float] = field(default_factory=dict)
    peak_mib: float | None = None

    def add(self, row: dict[str, Any]) -> None:
        if "val_loss" in row:
            self.val_loss[row["step"]] = row["val_loss"]
        if "train_time_s" in row:
            self.seconds[row["step"]] = row["train_time_s"]
        if "peak_mib" in row:
            self.add_peak(row["peak_mib"])

    def add_peak(self, mib: float) -> None:
        self.peak_mib = max(self.peak_mib or 0, mib)

    @property
    def step_ms(self) -> float | None:
        """The median, which a few slow steps do not move."""
        points = sorted(self.seconds.items())
        each = [1000 * (t - t0) / (step - step0) for (step0, t0), (step, t) in zip(points, points[1:], strict=False)]
        return statistics.median(each) if each else None


def read_run(path: Path, name: str) -> Run:
    """From a run's folder, a metrics.jsonl, or a text log: ours or the speedrun's."""
    run, file = Run(name), path / "metrics.jsonl" if path.is_dir() else path
    if not file.is_file():
        raise Refusal(f"{file} does not exist; give a run's out_dir or a text log")
    if file.suffix == ".jsonl":
        for row in read_metrics(file):
            run.add(row)
    else:
        for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            if match := STEP_LINE.match(line.strip()):
                step, loss, time, unit = match.groups()
                row = {"step": int(step), "train_time_s": float(time) / (1000 if unit == "ms" else 1)}
                run.add(row | ({"val_loss": float(loss)} if loss else {}))
            if match := PEAK.match(line.strip()):
                run.add_peak(float(match[1] or match[2]))
    if not run.val_loss:
        raise Refusal(f"{file} holds no validation loss; give a run's out_dir or a UTF-8 log with step: lines")
    return run


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is named by the part of its path that the others do not share."""
    whole = [path.absolute() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return [read_run(path, str(full.relative_to(shared))) for path, full in zip(paths, whole, strict=True)]


def table(runs: Sequence[Run]) -> str:
    """Ratios are to the first run."""

    def cell(value: float | None, first: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:,.{digits}f}" + (f" ({value / first:.2f}x)" if first else "")

    lines = [["run", "step", "val loss", "train time s", "median step ms", "peak MiB"]]
    for run in runs:
        step = max(run.val_loss)
        lines.append([run.name, str(step), f"{run.val_loss[step]:.5f}", cell(run.seconds.get(step), None, 1)])
        lines[-1] += [cell(run.step_ms, runs[0].step_ms, 1), cell(run.peak_mib, runs[0].peak_mib, 1)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def draw(runs: Sequence[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    loss, memory, time = figure.subplots(1, 3, width_ratios=[1.6, 1, 1])
    names = [run.name.replace("$", r"\$") for run in runs]  # or matplotlib reads them as formulas
    colors = [f"C{index}" for index in range(len(runs))]
    curves = []
    for index, run in enumerate(runs):
        # Step 0 would flatten the rest, and curves that coincide need different dashes.
        points = sorted(run.val_loss.items())[1 if len(run.val_loss) > 3 else 0 :]
        curves += loss.plot(
            *zip(*points, strict=True), ["-", "--", ":", "-."][index % 4], marker=".", color=colors[index]
        )
    loss.set(xlabel="step", title="Validation loss")
    loss.legend(curves, names)
    loss.grid(alpha=0.3)
    bars = (
        (memory, "Peak memory, MiB", [run.peak_mib for run in runs]),
        (time, "Median step, ms", [run.step_ms for run in runs]),
    )
    for axes, title, values in bars:
        drawn = axes.barh(range(len(runs)), [value or 0 for value in values], color=colors)
        axes.bar_label(drawn, ["not logged" if value is None else f"{value:,.1f}" for value in values], padding=3)
        axes.set_yticks(range(len(runs)), names if axes is memory else [""] * len(runs))
        axes.set(title=title, xlim=(0, 1.3 * max(value or 1e-3 for value in values)))
        axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        figure.savefig(path, dpi=120, format=path.suffix[1:] or "png")
    except ValueError:
        raise Refusal(f"cannot draw a {path.suffix} file; end --plot in .png, .svg or .pdf") from None


def compare(paths: Sequence[Path], plot: Path) -> None:
    runs = read_runs(paths)
    print(table(runs))
    draw(runs, plot)
    print(f"plot: {plot}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders or text logs; the first is the baseline")
    parser.add_argument("--plot", type=Path, default=Path("runs/comparison.png"), help="default: %(default)s")
    arguments = parser.parse_args()
    with exit_on_refusal():
        compare(arguments.runs, arguments.plot)


if __name__ == "__main__":
    main()
