"""Tell a gap from noise: differences with Student's intervals, and the two rules of the optimization track."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mpmath

CONFIDENCE = 0.95
TARGET = 3.28
MARGIN = 0.004  # what both of the track's rules ask for
LOSS_PER_STEP = 0.0045 / 100  # what the track credits for a step saved


@dataclass(frozen=True)
class Difference:
    """Other minus base, with its 95% interval."""

    mean: float
    half_width: float  # infinite if the runs are too few to show their noise
    pairs: int = 0  # 0 if the runs were not paired

    @property
    def low(self) -> float:
        return self.mean - self.half_width

    @property
    def high(self) -> float:
        return self.mean + self.half_width

    @property
    def significant(self) -> bool:
        return abs(self.mean) > self.half_width


def deviation(values: Sequence[float]) -> float:
    """The sample's standard deviation: NaN for one value, or if a value is not finite."""
    return statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else math.nan


def critical_t(freedom: float) -> float:
    """The multiple of a standard error that a two-sided interval spans, by Student's distribution."""

    def excess(t: float) -> float:
        return mpmath.betainc(0.5, freedom / 2, 0, t**2 / (freedom + t**2), regularized=True) - CONFIDENCE

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect"))  # from the normal's 1.96 to one degree's 12.7


def paired_difference(base: Sequence[float], other: Sequence[float]) -> Difference:
    """For runs that share a seed, place by place."""
    gaps = [after - before for before, after in zip(base, other, strict=True)]
    error = deviation(gaps) / math.sqrt(len(gaps))
    half_width = math.inf if math.isnan(error) else critical_t(len(gaps) - 1) * error
    return Difference(statistics.mean(gaps), half_width, len(gaps))


def unpaired_difference(base: Sequence[float], other: Sequence[float]) -> Difference:
    """Welch's interval, which lets the two sides differ in size and in noise."""
    mean = statistics.mean(other) - statistics.mean(base)
    a, b = (deviation(side) ** 2 / len(side) for side in (base, other))
    if math.isnan(a + b) or a + b == 0:
        return Difference(mean, 0.0 if a + b == 0 else math.inf)
    freedom = (a + b) ** 2 / (a**2 / (len(base) - 1) + b**2 / (len(other) - 1))
    return Difference(mean, critical_t(freedom) * math.sqrt(a + b))


def difference(base: Mapping[int | str, float], other: Mapping[int | str, float]) -> Difference:
    """Of values by seed. Paired if two or more seeds are shared, and they are most of the smaller side's."""
    shared = [seed for seed in base if seed in other]
    if len(shared) >= 2 and 2 * len(shared) > min(len(base), len(other)):
        return paired_difference([base[seed] for seed in shared], [other[seed] for seed in shared])
    return unpaired_difference(list(base.values()), list(other.values()))


def reaches_target(losses: Sequence[float], target: float = TARGET) -> bool:
    """The track's target rule, for the losses of all runs at one step."""
    return meets_margin((target - statistics.mean(losses)) * math.sqrt(len(losses)))


def pairwise_score(base: Sequence[float], other: Sequence[float], steps_saved: int = 0) -> float:
    """By the track's pairwise rule, other beats base if this meets the margin, and base wins if its negative does."""
    lead = statistics.mean(base) - statistics.mean(other) + LOSS_PER_STEP * steps_saved
    return lead / math.sqrt(1 / len(base) + 1 / len(other))


def meets_margin(score: float) -> bool:
    return round(score, 10) >= MARGIN  # a score that is 0.004 in decimals may be just less in binary
