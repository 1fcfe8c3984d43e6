"""Set runs side by side, group those that differ only in seed, and say whether a gap is more than noise.

python -m speedrun.compare runs/dense runs/bitsparse a_speedrun_log.txt --plot runs/comparison.png
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from speedrun import verdict
from speedrun.analysis.runs import Group, Run, changes, group_runs, read_runs, read_sets
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.paths import user_path

__all__ = ["compare", "read_runs", "report"]

VALIDATION = ("val_files", "val_tokens", "seq_len")


def aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def cell(value: float | None, first: float | None = None) -> str:
    return "-" if value is None else f"{value:,.1f}" + (f" ({value / first:.2f}x)" if first else "")


def run_table(runs: Sequence[Run]) -> str:
    """Ratios are to the first run."""
    lines = [["run", "step", "val loss", "train time s", "median step ms", "peak MiB"]]
    for run in runs:
        step = run.last_step
        lines.append([run.name, str(step), f"{run.val_loss[step]:.5f}", cell(run.seconds.get(step))])
        lines[-1] += [cell(run.step_ms, runs[0].step_ms), cell(run.peak_mib, runs[0].peak_mib)]
    return aligned(lines)


def target_step(group: Group, target: float) -> int | None:
    """The first step at which the track's target rule holds. The rule allows no choice among runs."""
    if group.diverged:
        return None
    return next((at for at in group.val_steps if verdict.reaches_target([*group.losses(at).values()], target)), None)


def target_cell(group: Group, target: float) -> str:
    if group.diverged:
        return "diverged"
    if group.by_last_loss:
        return "at the end" if verdict.reaches_target([*group.losses().values()], target) else "no"
    step = target_step(group, target)
    return "no" if step is None else f"at step {step}"


def last_steps(group: Group) -> str:
    first = min(run.last_step for run in group.counted)
    return str(first) if first == group.step else f"{first}-{group.step}"


def group_table(groups: Sequence[Group], target: float) -> str:
    lines = [["group", "n", "step", "mean loss", "deviation", f"reaches {target:g}"]]
    for group in groups:
        losses = [math.nan] if group.diverged else list(group.losses().values())
        mean = f"{statistics.mean(losses):.5f}"
        deviation = f"{verdict.deviation(losses):.5f}" if len(losses) > 1 else "-"
        lines.append([group.name, str(group.seeds), last_steps(group), mean, deviation, target_cell(group, target)])
    return aligned(lines)


def caveats(group: Group) -> Iterator[str]:
    for run in group.runs:
        if run.diverged:
            yield f"{run.name} diverged after step {max(run.seconds or run.val_loss)}."
    if group.diverged:
        return
    for run in group.left_out:
        yield f"{run.name} is left out of its group: it has no validation after step {run.last_step}."
    if group.left_out:
        yield "If these runs end on the clock, pass --last to count each by its last loss."
    if len(group.losses()) < len(group.counted):
        yield f"{group.name} repeats a seed. The repeats are averaged, and count as one run."
    if not group.finished:
        yield f"{group.name} has not finished: it is at step {group.step} of {group.counted[0].steps}."


def judge(base: Group, other: Group) -> Iterator[str]:
    """The sentences that compare two groups."""
    recipes = base.runs[0].recipe, other.runs[0].recipe
    if found := changes(*recipes):
        yield f"It has {'; '.join(found)}."
    if changes({name: value for name, value in recipes[0].items() if name in VALIDATION}, recipes[1]):
        yield "Its validation settings differ, so the gap may be the data's."
    if base.diverged or other.diverged:
        marked = [run.name for run in (*base.runs, *other.runs) if run.diverged]
        yield f"No verdict: {', '.join(marked)} diverged." if marked else "No verdict: a run's loss is not finite."
        return
    if other.step > 0 and base.curves == other.curves:
        yield "The curves are identical: each run has the same loss as one of the other group, at every validation."
        return
    if left_out := [run.name for run in (*base.left_out, *other.left_out)]:
        yield f"What follows does not count {', '.join(left_out)}, so it is not yet a verdict on every seed."

    if other.by_last_loss:
        before, after = base.losses(), other.losses()
        where = "at each run's last validation"
        steps_saved = 0  # the clock was the budget, so fewer steps earn no credit
    else:
        steps = base.step, other.step
        if not (base.finished and other.finished) and (shared := max({0} | {*base.val_steps} & {*other.val_steps})):
            steps = shared, shared
        before, after = base.losses(steps[0]), other.losses(steps[1])
        where = f"at step {steps[1]}" + (f" against step {steps[0]}" if steps[0] != steps[1] else "")
        steps_saved = steps[0] - steps[1]

    gap = verdict.difference(before, after)
    if math.isinf(gap.half_width):
        yield f"Its loss differs by {gap.mean:+.5f} {where}."
        yield "It takes two or more seeds on each side to tell that from noise."
    else:
        how = f"paired over {gap.pairs} seeds" if gap.pairs else "unpaired"
        yield f"Its loss differs by {gap.mean:+.5f} {where} (95% interval {gap.low:+.5f} to {gap.high:+.5f}, {how})."
        if gap.significant:
            yield f"It is {'better' if gap.mean < 0 else 'worse'}, by more than noise explains."
        else:
            yield "These runs cannot tell the two apart, as the interval includes 0."
    score = verdict.pairwise_score([*before.values()], [*after.values()], steps_saved)
    outcome = ("it wins" if score > 0 else "it loses") if verdict.meets_margin(abs(score)) else "neither wins"
    yield f"By the track's pairwise rule {outcome}: it scores {score:+.4f}, and a win takes {verdict.MARGIN}."


def report(groups: Sequence[Group], target: float = verdict.TARGET) -> str:
    """The runs, the groups, and each later group against the first."""
    parts = [run_table([run for group in groups for run in group.runs])]
    parts.append("\n".join([group_table(groups, target), *(line for group in groups for line in caveats(group))]))
    parts += [
        "\n  ".join([f"{other.name} against {groups[0].name}:", *judge(groups[0], other)]) for other in groups[1:]
    ]
    parts.append("The track's two rules are set for the full recipe on FineWeb, where runs deviate by about 0.0013.")
    return "\n\n".join(parts)


def compare(
    paths: Sequence[Path],
    plot: Path,
    target: float = verdict.TARGET,
    named: Mapping[str, Sequence[Path]] | None = None,
    last: bool = False,
) -> None:
    """`named` gives groups of the caller's own choice, which come first. For `last`, see Group.by_last_loss."""
    from speedrun.analysis.compare_figure import draw  # matplotlib is slow to import

    named = named or {}
    *chosen, rest = read_sets([*named.values(), paths])
    if not all(chosen):
        raise Refusal("a --group holds only runs of an earlier one; give each run to one group")
    groups = [Group(name, runs, last) for name, runs in zip(named, chosen, strict=True)] + group_runs(rest, last)
    print(report(groups, target))
    draw(groups, target, user_path(plot))
    print(f"plot: {plot}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="*", type=Path, help="run folders, folders of runs or text logs; the first is the baseline")
    add("--group", nargs="+", action="append", default=[], metavar=("NAME", "RUN"), help="make these runs one group")
    add("--target", type=float, default=verdict.TARGET, help="loss for the target rule (default: %(default)s)")
    add("--last", action="store_true", help="count each run by its last loss, for runs that end on the clock")
    add("--plot", type=Path, default=Path("runs/comparison.png"), help="default: %(default)s")
    arguments = parser.parse_intermixed_args(argv)
    named: dict[str, list[Path]] = {}
    for name, *paths in arguments.group:
        named.setdefault(name, []).extend(map(Path, paths))
    if not (arguments.runs or named) or not all(named.values()):
        parser.error("give one or more runs, and after --group a name and then its runs")
    with exit_on_refusal():
        compare(arguments.runs, arguments.plot, arguments.target, named, arguments.last)


if __name__ == "__main__":
    main()
