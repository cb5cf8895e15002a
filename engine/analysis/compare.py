"""Compares runs item by item, and decides a gate."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine.analysis.items import UNFINISHED, kind_of, name_of
from engine.api.records import Estimate, Result, Summary, not_run
from engine.api.stats import Sample, spread
from engine.errors import InputError
from engine.storage.folder import SavedRun
from engine.storage.results import item_key

Gate = Literal["passed", "regression", "inconclusive"]

_MOST_ITEMS_ADVISED = 10**8


class Flips(Struct):
    count: int = 0
    ids: list[str] = []


class Comparison(Struct, kw_only=True):
    """Differences are this run's score less the baseline's, on the items that both finished."""

    baseline: str
    run: str
    items: int
    baseline_score: float
    score: float
    difference: Estimate
    subsets: dict[str, Estimate]
    gained: Flips
    lost: Flips
    unfinished_in_baseline: int
    unfinished: int
    gate: Gate | None = None
    items_to_decide: int | None = None
    """For an inconclusive gate, about how many items would decide it if the rates held."""
    notes: list[str] = []


def compare(
    baseline: str | PathLike[str],
    *runs: str | PathLike[str],
    max_drop: float | None = None,
    flips: int = 20,
) -> list[Comparison]:
    """Compare each run's folder with the baseline's. This blocks while it reads them.

    With `max_drop`, each comparison has a `gate`. `flips` is how many ids to list each way.
    Raises `InputError` if a folder is not a run's, or if the runs are not on the same data.
    """
    if not runs:
        raise InputError("give a baseline, and at least one run to compare with it")
    if max_drop is not None and not 0 <= max_drop < 1:
        raise InputError("`max_drop` is a fraction from 0 to 1: two points are 0.02")
    with ExitStack() as stack:
        first, *others = (
            stack.enter_context(SavedRun(Path(path).expanduser())) for path in (baseline, *runs)
        )
        return [_Pair(first, other, len(others), flips).compare(max_drop) for other in others]


class _Spread(Struct, frozen=True):
    """All that an interval needs to know of some paired differences."""

    mean: float
    variance: float
    clusters: float

    @classmethod
    def of(cls, differences: Sample) -> "_Spread":
        return cls(differences.mean, *spread([(differences, 1.0)]))

    def times(self, factor: float) -> "_Spread":
        return replace(self, variance=self.variance / factor, clusters=self.clusters * factor)

    def interval(self, comparisons: int) -> Estimate:
        from statistics import NormalDist  # slow to import, and `engine` imports this module

        z, mean = NormalDist().inv_cdf(1 - 0.025 / comparisons), self.mean
        pseudo = z * z * 2 / 3
        real = self.clusters / (self.clusters + pseudo)
        centre = mean * real
        added = pseudo * (1 + centre**2) / (self.clusters + pseudo) ** 2
        margin = z * math.sqrt(self.variance * real**2 + added)
        low, high = min(mean, centre - margin), max(mean, centre + margin)
        if abs(mean) > 1:  # a checklist's items can score below 0
            return Estimate(mean, low, high)
        return Estimate(mean, max(-1.0, low), min(1.0, high))


def paired_difference(differences: Sample, comparisons: int = 1) -> Estimate:
    """The mean difference, with an interval that holds at 95% for all `comparisons` at once.

    Pseudo-counts, after Bonett and Price, keep the interval from shrinking to nothing when two
    runs rarely differ.
    """
    return _Spread.of(differences).interval(comparisons)


def unfinished_in(summary: Summary | None) -> tuple[str, ...]:
    """The statuses that give an item no score. Any other that is not `scored` earns 0."""
    if summary and summary.detail.get("unscored") == "left out":
        return (*UNFINISHED, "unreadable", "truncated")
    return UNFINISHED


def summary_of(run: SavedRun) -> Summary | None:
    """The run's summary, or `None` while it is going or after it was killed."""
    try:
        return run.summary()
    except InputError:
        return None


class _Pair:
    def __init__(self, baseline: SavedRun, other: SavedRun, comparisons: int, flips: int) -> None:
        self._runs, self._comparisons, self._most_ids = (baseline, other), comparisons, flips
        self._kinds = [kind_of(run.manifest) for run in self._runs]
        self._differences = Sample()
        self._by_subset: defaultdict[str, Sample] = defaultdict(Sample)
        self._gained, self._lost = Flips(), Flips()
        self._baseline_total = 0.0
        self._unfinished = [0, 0]
        self._open_items = 0
        self._worst = self._best = 0.0
        """What the items that a run did not finish could add to the sum of the differences."""
        self._notes = [note for run in self._runs for note in _stopping_notes(run)]

    def compare(self, max_drop: float | None) -> Comparison:
        for before, after in self._matched():
            self._add(before, after)
        items, subsets = len(self._differences), sorted(self._by_subset.items())
        if not (items or self._open_items):
            raise InputError(f"{self._runs[1].path} has no item with a score of its own to compare")
        found = _Spread.of(self._differences) if items else _Spread(0.0, 0.0, 0)
        difference = found.interval(self._comparisons)
        gate = None if max_drop is None else self._gate(difference, max_drop)
        is_short_of_items = gate == "inconclusive" and not self._open_items
        tests = self._comparisons * len(subsets)
        return Comparison(
            baseline=str(self._runs[0].path),
            run=str(self._runs[1].path),
            items=items,
            baseline_score=self._baseline_total / max(items, 1),
            score=self._baseline_total / max(items, 1) + found.mean,
            difference=difference,
            subsets={name: paired_difference(sample, tests) for name, sample in subsets},
            gained=self._gained,
            lost=self._lost,
            unfinished_in_baseline=self._unfinished[0],
            unfinished=self._unfinished[1],
            gate=gate,
            items_to_decide=self._to_decide(found, max_drop or 0) if is_short_of_items else None,
            notes=self._notes,
        )

    def _matched(self) -> Iterator[tuple[Result, Result]]:
        """The two runs' results for each item. Only random samples may differ in their items."""
        baseline, other = self._runs
        refusal = f"{baseline.path} and {other.path} are not on the same data"
        is_sampled = any(map(_is_sample, self._runs))
        selection, results = other.results.selected, other.results
        shared = count = 0
        for before in baseline.results:
            count += 1
            if item := selection.get(item_key(before)):
                if item.task != before.task:
                    raise InputError(f"{refusal}: the item {before.id!r} differs")
                shared += 1
                yield before, results.get(item) or not_run(item)
            elif not is_sampled:
                raise InputError(f"{refusal}: only the first has the item {before.id!r}")
        sizes = f"they have {count:,} and {len(selection):,} items"
        if not shared or (count != len(selection) and not is_sampled):
            raise InputError(f"{refusal}: {sizes}{'' if shared else ', and none in common'}")
        if shared < max(count, len(selection)):
            self._notes.append(f"The runs are compared on the {shared:,} items in both; {sizes}.")

    def _add(self, before: Result, after: Result) -> None:
        if any(each.score is None and each.status == "scored" for each in (before, after)):
            return  # scored jointly, with no credit of its own
        if before.score is None or after.score is None:
            self._add_open(before, after)
            return
        change = self._score(1, after) - (score_before := self._score(0, before))
        self._differences.add(change, before.group)
        self._baseline_total += score_before
        now = self._kinds[1].subsets_of(after)
        for name, earlier in self._kinds[0].subsets_of(before).items():
            if earlier is not None and (later := now.get(name)) is not None:
                self._by_subset[name].add(later - earlier, before.group)
        if change:
            flips = self._gained if change > 0 else self._lost
            flips.count += 1
            if len(flips.ids) < self._most_ids:
                flips.ids.append(name_of(before))

    def _score(self, side: int, result: Result) -> float:
        return self._kinds[side].score_of(result) or 0.0

    def _add_open(self, *results: Result) -> None:
        bounds = []
        for side, result in enumerate(results):
            is_open = result.score is None
            self._unfinished[side] += is_open
            bounds.append((0.0, 1.0) if is_open else (self._score(side, result),) * 2)
        self._open_items += 1
        self._worst += bounds[1][0] - bounds[0][1]
        self._best += bounds[1][1] - bounds[0][0]

    def _gate(self, difference: Estimate, max_drop: float) -> Gate:
        """Decide the gate. An unfinished item could have scored anything, so it never helps."""
        items = len(self._differences)
        allowed = -max_drop * (items + self._open_items)
        if items and difference.low * items + self._worst >= allowed:
            return "passed"
        return "regression" if difference.high * items + self._best < allowed else "inconclusive"

    def _to_decide(self, found: _Spread, max_drop: float) -> int | None:
        items = len(self._differences)

        def decides(size: int) -> bool:
            difference = found.times(size / items).interval(self._comparisons)
            return not difference.low < -max_drop <= difference.high

        needed = bisect_left(range(_MOST_ITEMS_ADVISED), True, lo=items, key=decides)
        if needed >= _MOST_ITEMS_ADVISED:
            return None
        unit: int = 10 ** max(len(str(needed)) - 2, 0)
        return math.ceil(needed / unit) * unit


def _is_sample(run: SavedRun) -> bool:
    options = run.manifest.options
    return bool(run.manifest.decision or (options.get("shuffle") is True and options.get("limit")))


def _stopping_notes(run: SavedRun) -> Iterator[str]:
    if (decision := run.manifest.decision) and decision.items < decision.total:
        yield (
            f"{run.path} was stopped by a rule: {decision.reason} "
            "The intervals here do not allow for that stop."
        )
