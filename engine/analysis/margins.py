"""How far one run is above another. Where a race or a gate has settled that, its word stands."""

import math
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine.analysis.grid import Column, Grid, Items
from engine.api.records import Decision, Estimate
from engine.api.stats import Sample, margin_of, spread

Finding = Literal[
    "better", "worse", "unclear", "unfinished", "gate passed", "gate failed", "gate undecided"
]


class Margin(Struct):
    """One run's score less another's, on the items that both have scored."""

    items: Items
    difference: Estimate
    finding: Finding
    decision: Decision | None = None
    """The rule that compared these two runs, and whose difference this is."""


class Spread(Struct, frozen=True):
    """All that an interval needs to know of some paired differences."""

    mean: float
    variance: float
    clusters: float
    reach: float
    """The largest difference, if that is over 1. A checklist or a function can give any score."""

    @classmethod
    def of(cls, differences: Sample) -> "Spread":
        reach = max(1.0, max(differences.values), -min(differences.values))
        return cls(differences.mean, *spread([(differences, 1.0)]), reach)

    def times(self, factor: float) -> "Spread":
        return replace(self, variance=self.variance / factor, clusters=self.clusters * factor)

    def interval(self, comparisons: int) -> Estimate:
        from statistics import NormalDist  # slow to import, and `engine` imports this module

        z, mean = NormalDist().inv_cdf(1 - 0.025 / comparisons), self.mean
        pseudo = z * z * 2 / 3
        real = self.clusters / (self.clusters + pseudo)
        centre = mean * real
        added = pseudo * (self.reach**2 + centre**2) / (self.clusters + pseudo) ** 2
        margin = z * math.sqrt(self.variance * real**2 + added)
        low, high = min(mean, centre - margin), max(mean, centre + margin)
        return Estimate(mean, max(-self.reach, low), min(self.reach, high))


def mean_of(scores: Sample) -> Estimate:
    if min(scores.values) >= 0 and max(scores.values) <= 1:
        return scores.estimate()
    return Estimate(scores.mean, scores.mean - margin_of(scores), scores.mean + margin_of(scores))


def paired_difference(differences: Sample, comparisons: int = 1) -> Estimate:
    """The mean difference, with an interval that holds at 95% for all `comparisons` at once.

    Pseudo-counts, after Bonett and Price, keep the interval from shrinking to nothing when two
    runs rarely differ.
    """
    return Spread.of(differences).interval(comparisons)


def finding_of(difference: Estimate) -> Finding:
    return "better" if difference.low > 0 else "worse" if difference.high < 0 else "unclear"


def margin(grid: Grid, run: Column, other: Column, items: Items, comparisons: int) -> Margin:
    """`items` are those that both have scored, or a part of them."""
    for first, second, sign in ((run, other, 1), (other, run, -1)):
        if (decision := first.decision) and decision.difference and _was_against(first, second):
            found = decision.difference
            difference = Estimate(
                sign * found.value, *sorted((sign * found.low, sign * found.high))
            )
            return Margin(items, difference, _ruling(decision, sign), decision)
    if not items:
        return Margin(items, Estimate(0.0, -1.0, 1.0), "unfinished")
    difference = paired_difference(grid.scores(run, items, less=other), comparisons)
    if are_rivals(run, other):  # an ordinary interval does not allow for the race's many looks
        outcomes = [each.decision and each.decision.outcome for each in (run, other)]
        if "won" not in outcomes:
            return Margin(items, difference, "unclear")
        return Margin(items, difference, "better" if outcomes[0] == "won" else "worse")
    return Margin(items, difference, finding_of(difference))


def are_rivals(*columns: Column) -> bool:
    """Whether the runs are cells of one race."""
    races = {(d.rule, d.race) if (d := column.decision) else None for column in columns}
    return len(races) == 1 and all(race and race[0] == "race" for race in races)


def _was_against(run: Column, other: Column) -> bool:
    if run.decision and other.decision and are_rivals(run, other):
        return run.decision.by is not None and run.decision.by == other.decision.cell
    if not (against := run.run.manifest.options.get("against")):
        return False
    if run.decision and run.decision.baseline not in (None, other.run.digest_of_figures()):
        return False
    # The folders may have been copied from the machine that ran the gate.
    named, given = Path(against), other.run.path.resolve()
    return named.resolve() == given if named.exists() else named.name == given.name


def _ruling(decision: Decision, sign: int) -> Finding:
    if decision.rule == "race":
        return "worse" if sign > 0 else "better"
    rulings: dict[str, Finding] = {"passed": "gate passed", "failed": "gate failed"}
    return rulings.get(decision.outcome, "gate undecided")
