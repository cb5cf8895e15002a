"""A benchmark's headline as a mean of its items' scores, with weights that are known beforehand."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from engine.api.benchmark import Benchmark
from engine.api.records import Result
from engine.errors import InputError
from engine.running.summary import scores_of

_TOLERANCE = 1e-6


class Headline:
    """Raises `InputError` if no stopping rule can be valid for the benchmark."""

    def __init__(self, benchmark: Benchmark, sizes: Mapping[str | None, int], groups: int) -> None:
        """`sizes` has the number of items in each subset."""
        self.name = ""
        self.items = sum(sizes.values())
        self._benchmark, self._sizes = benchmark, sizes
        try:
            weighting = benchmark.headline_weights(sizes.keys())
        except InputError as error:
            raise self.refusal(str(error)) from None
        self._groups = groups if weighting.by_group else None
        self.shares: dict[str | None, float] | None = None
        """Each subset's part of the headline."""
        if (weights := weighting.subsets) is not None:
            total = math.fsum(weights.get(name, 0.0) for name in sizes)
            self.shares = {name: weights.get(name, 0.0) / (total or 1.0) for name in sizes}

    def weight_of(self, subset: str | None, group_size: int) -> float:
        if self.shares:
            return self.shares[subset] / self._sizes[subset]
        return 1 / (self._groups * group_size if self._groups else self.items)

    def check(self, results: Iterable[Result], expected: float | None) -> None:
        """Hold the declared weights to what `summarize` makes of real results."""
        metrics = scores_of(self._benchmark, results).metrics
        self.name = self.name or next(iter(metrics), "")
        found = metrics[self.name].value if self.name in metrics else math.inf
        if expected is not None and abs(found - expected) > _TOLERANCE:
            advice = "is not the one that the benchmark's `headline_weights` declares"
            raise self.refusal(f"`{self.name}` {advice}" if self.name else "this run has none")

    def refusal(self, reason: str) -> InputError:
        return InputError(
            "a stopping rule needs a headline that is a mean of the items' scores, plain or "
            f"weighted by subset, and {reason}; for a random sample, use --shuffle --limit N"
        )


class Mean:
    """The headline of the items added so far. Subsets that have not come up yet are left out."""

    def __init__(self, headline: Headline) -> None:
        self._headline = headline
        self._shares = headline.shares or {None: 1.0}
        self._earned: defaultdict[str | None, float] = defaultdict(float)
        self._weight: defaultdict[str | None, float] = defaultdict(float)

    def add(self, subset: str | None, group_size: int, score: float) -> None:
        if weight := self._headline.weight_of(subset, group_size):
            stratum = subset if self._headline.shares else None
            self._earned[stratum] += weight * score
            self._weight[stratum] += weight

    @property
    def has_every_subset(self) -> bool:
        return self._share_seen > 1 - _TOLERANCE

    @property
    def value(self) -> float:
        parts = (self._shares[name] * self._earned[name] / w for name, w in self._weight.items())
        return sum(parts) / (self._share_seen or 1.0)

    @property
    def _share_seen(self) -> float:
        return sum(self._shares[name] for name in self._weight)
