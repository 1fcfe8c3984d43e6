"""Draw the figure of a record again, from its results.json alone.

python -m benchmarks.plot records/step records/memory
"""

import argparse
import importlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from speedrun.errors import Refusal, exit_on_refusal

Results = dict[str, Any]
Row = dict[str, Any]

# By a word in the arm's name, so that a way of keeping activations has one colour in every figure.
_STYLES = {
    "signpacked": ("#56b4e9", "v"),
    "empty": ("#8c6bb1", "X"),
    "bitsparse": ("#0072b2", "o"),
    "checkpoint": ("#009e73", "^"),
    "one_tensor": ("#e69f00", "D"),
    "projection": ("#cc79a7", "P"),
    "dense": ("#d55e00", "s"),
    "original": ("#d55e00", "s"),
}


def read_results(folder: Path) -> Results:
    path = folder / "results.json"
    try:
        results = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError:
        results = None
    if not isinstance(results, dict) or not {"experiment", "files", "rows"} <= results.keys():
        raise Refusal(f"{path} is not the record of an experiment; use another folder")
    return results


def save(folder: Path, draw: Callable[[Results], Figure]) -> Path:
    results = read_results(folder)
    path = folder / f"{results['experiment']}.png"
    draw(results).savefig(path, dpi=110)
    return path


def panels(results: Results, title: str, columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """A figure whose title names the hardware, and its panels in reading order."""
    figure = Figure(figsize=(max(7, 5 * columns), 0.4 + 3.9 * rows), layout="constrained")
    unfinished = "" if results["complete"] else ", unfinished"
    figure.suptitle(f"{title}\n{results['gpu']}, torch {results['torch']}{unfinished}", fontsize=11)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
    return figure, axes


def select(rows: Iterable[Row], /, **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def grouped(rows: Iterable[Row], key: str = "arm") -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def style(arm: str) -> dict[str, Any]:
    color, marker = next((found for word, found in _STYLES.items() if word in arm), ("#666666", "*"))
    return {"color": color, "marker": marker, "markersize": 4.5}


def lines(
    axes: Axes, rows: Iterable[Row], x: str, y: str, looks: Callable[[str], Mapping[str, Any]] = style, **labels: Any
) -> None:
    """One line for each arm, through the rows that have `y`. `labels` go to Axes.set."""
    for arm, own in grouped(row for row in rows if row.get(y) is not None).items():
        axes.plot(*zip(*sorted((row[x], row[y]) for row in own), strict=True), **{"label": arm, **looks(arm)})
    axes.set(**labels)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8)


def bars(axes: Axes, rows: Sequence[Row], key: str, title: str, digits: int = 0, baseline: str = "") -> None:
    """One bar for each row, with its value, and its ratio to the arm `baseline` if that was measured."""
    values = [row.get(key) for row in rows]
    base = next((row.get(key) for row in select(rows, arm=baseline)), None)
    texts = []
    for row, value in zip(rows, values, strict=True):
        if value is None:
            texts.append("out of memory" if row.get("out_of_memory") else "not measured")
        else:
            texts.append(f"{value:,.{digits}f}" + (f" ({value / base:.2f}×)" if base else ""))
    colors = [style(row["arm"])["color"] for row in rows]
    drawn = axes.barh(range(len(rows)), [value or 0 for value in values], color=colors)
    axes.bar_label(drawn, texts, padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [row["arm"] for row in rows])
    axes.set(title=title, xlim=(0, 1.5 * (max(filter(None, values), default=1))))
    axes.locator_params("x", nbins=5)
    axes.invert_yaxis()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="each holds a results.json")
    with exit_on_refusal():
        for folder in parser.parse_args(argv).folders:
            experiment = importlib.import_module(f"benchmarks.{read_results(folder)['experiment']}")
            print(f"figure: {save(folder, experiment.draw)}")


if __name__ == "__main__":
    main()
