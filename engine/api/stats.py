"""Means with 95% intervals that allow for clusters and for weighted subsets."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence

from engine.api.records import Estimate
from engine.errors import InputError

Z95 = 1.959963984540054
_ALONE = -1  # never a hash


class EmptySample(InputError):
    pass


def cluster_of(group: str | None) -> int:
    return _ALONE if group is None else hash(group)


class Sample:
    """Observations, kept at 16 bytes each. Those that share a group are one cluster."""

    def __init__(self) -> None:
        self.values = array("d")
        self.clusters = array("q")

    def __len__(self) -> int:
        return len(self.values)

    def add(self, value: float | None, group: str | None = None) -> None:
        """`None`, the score of an item that has none, is left out."""
        if value is not None:
            self.values.append(value)
            self.clusters.append(cluster_of(group))

    @property
    def _is_independent(self) -> bool:
        alone = self.clusters.count(_ALONE)
        return len(set(self.clusters)) - bool(alone) + alone == len(self)

    @property
    def mean(self) -> float:
        if not self.values:
            raise EmptySample("a Sample with no values has no mean: test it with `if sample`")
        return math.fsum(self.values) / len(self.values)

    def estimate(self) -> Estimate:
        """For scores between 0 and 1. Independent passes and failures give Wilson's interval."""
        return weighted([(self, 1.0)])


def margin_of(sample: Sample) -> float:
    """Half the interval of a mean of values on any scale, by the normal approximation."""
    variance, clusters = spread([(sample, 1.0)])
    return Z95 * math.sqrt(variance * clusters / max(clusters - 1, 1))


def clipped(sample: Sample) -> Estimate:
    """As `Sample.estimate`, for scores that may be below 0. Only their mean is clipped."""
    if sample.mean > 0 or not any(sample.values):
        return sample.estimate()
    high = max(sample.mean + margin_of(sample), wilson(0.0, len(sample)).high)
    return Estimate(0.0, 0.0, min(high, 1.0))


def pooled(samples: Sequence[Sample]) -> Estimate:
    """The plain mean of all the samples' scores."""
    return weighted([(sample, len(sample)) for sample in samples])


def weighted(parts: Sequence[tuple[Sample, float]]) -> Estimate:
    """The weighted mean of the samples' means, for scores between 0 and 1."""
    total = math.fsum(weight for _, weight in parts)
    value = math.fsum(sample.mean * weight for sample, weight in parts) / total
    if not 0 <= value <= 1 + 1e-9:
        raise InputError(f"`estimate` is for values from 0 to 1, and their mean is {value:g}")
    shares = [(sample, weight / total) for sample, weight in parts]
    variance, clusters = spread(shares)
    # The size of an independent sample that would be as precise.
    size = 1 / math.fsum(share**2 / len(sample) for sample, share in shares)
    equivalent = value * (1 - value) / variance if variance > 1e-18 else clusters
    widest = wilson(value, min(size, equivalent))
    if equivalent <= size or all({0.0, 1.0}.issuperset(sample.values) for sample, _ in shares):
        return widest
    # Graded scores vary less than passes and failures do. Each end leaves room for two more
    # clusters at the worst score, which a small sample may have missed.
    margin, missed = Z95 * math.sqrt(variance * clusters / max(clusters - 1, 1)), 2 / (clusters + 2)
    low, high = value - max(margin, missed * value), value + max(margin, missed * (1 - value))
    return Estimate(value, max(widest.low, low), min(widest.high, high))


def spread(shares: Sequence[tuple[Sample, float]]) -> tuple[float, int]:
    """The cluster-robust variance of a weighted mean, and the number of clusters."""
    residuals: defaultdict[int, float] = defaultdict(float)
    variance, loners = 0.0, 0
    for sample, share in shares:
        mean, weight = sample.mean, share / len(sample)
        if len(shares) == 1 and sample._is_independent:
            return (weight * math.dist(sample.values, [mean] * len(sample))) ** 2, len(sample)
        for cluster, value in zip(sample.clusters, sample.values, strict=True):
            if cluster == _ALONE:
                variance += (weight * (value - mean)) ** 2
                loners += 1
            else:
                residuals[cluster] += weight * (value - mean)
    variance += math.fsum(residual * residual for residual in residuals.values())
    return variance, loners + len(residuals)


def wilson(value: float, size: float) -> Estimate:
    pull = Z95**2 / size
    centre = (value + pull / 2) / (1 + pull)
    margin = Z95 * math.sqrt((value * (1 - value) + pull / 4) / size) / (1 + pull)
    low = 0.0 if value == 0 else max(0.0, centre - margin)
    return Estimate(value, low, 1.0 if value == 1 else min(1.0, centre + margin))
