"""Measures a judge's biases, its consistency and its agreement with labels."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from string import ascii_uppercase
from typing import Any

import msgspec

from checkers.judging.panel import decide
from engine.analysis.audit import widening
from engine.api.records import Estimate
from engine.api.stats import Sample, margin_of, spread, wilson

Vote = Mapping[str, Any]
Rated = tuple[str | None, str, str | None]
"""The judge's category (`None` agrees with nothing), the label's, and the item's group."""

_RIGHT = 0
"""The number of the right answer."""


class _Sway:
    """Whether an answer draws a judge's mistakes to it by a feature, such as being the longest.

    A judge that ignores the feature spreads its mistakes evenly over the wrong answers. If there
    is only one, it errs as often when that has the feature as when the right answer has. Both hold
    however often it errs, or loses a vote.
    """

    def __init__(self) -> None:
        self._drawn, self._strayed = Sample(), Sample()
        self._wrong_answers = 1
        self._is_testable = False

    def add(self, picks: Sequence[tuple[int, int]], answers: int, group: str | None) -> None:
        """For each readable vote, the answer that it picked and the one with the feature."""
        self._wrong_answers = answers - 1
        at_risk = [(pick, marked) for pick, marked in picks if marked != _RIGHT]
        self._is_testable |= bool(at_risk)
        drawn = [pick == marked for pick, marked in at_risk if answers == 2 or pick != _RIGHT]
        strayed = [pick != marked for pick, marked in picks if marked == _RIGHT]
        for sample, votes in ((self._drawn, drawn), (self._strayed, strayed)):
            if votes:
                sample.add(sum(votes) / len(votes), group)

    def estimate(self, widened: float) -> Estimate | None:
        """How far the feature's share of the mistakes is above a fair one, by Newcombe's method."""
        if not (self._is_testable and (self._strayed or self._wrong_answers > 1)):
            return None
        drawn, fair = _share(self._drawn, widened), Estimate(*[1 / self._wrong_answers] * 3)
        if self._wrong_answers == 1:
            fair = _share(self._strayed, widened)
        value = drawn.value - fair.value
        below = math.hypot(drawn.value - drawn.low, fair.high - fair.value)
        above = math.hypot(drawn.high - drawn.value, fair.value - fair.low)
        return Estimate(value, value - below, value + above)


def _share(sample: Sample, widened: float) -> Estimate:
    """Wilson's interval is too bold for a handful of items, so it is given one fewer."""
    size = spread([(sample, 1.0)])[1] - 1 if sample else 0
    return wilson(sample.mean, size / widened**2) if size else Estimate(0.5, 0.0, 1.0)


class Audit:
    """Collects the figures. Each is a mean over items, as one item's votes are not independent."""

    def __init__(self) -> None:
        self._figures: defaultdict[str, Sample] = defaultdict(Sample)
        self._longest_is_right = 0
        self._sways: defaultdict[str, _Sway] = defaultdict(_Sway)
        self._mixed: Counter[bool] = Counter()

    def add(self, name: str, observations: Sequence[bool], group: str | None = None) -> None:
        """Add one item's share of true observations to a figure, if it has any."""
        if observations:
            self._figures[name].add(sum(observations) / len(observations), group)

    def add_votes(self, votes: Sequence[Vote]) -> None:
        """Votes on one question, shown one way. Each has a `model` and a `verdict`."""
        self.add("unreadable_votes", [vote["verdict"] is None for vote in votes])
        self.add_conflicts(votes, "verdict")
        if len(votes) > 1:
            pairs = combinations([vote for vote in votes if vote["verdict"] is not None], 2)
            agreed = [
                a["verdict"] == b["verdict"] for a, b in pairs if a.get("order") == b.get("order")
            ]
            self.add("agreement_among_votes", agreed)

    def add_conflicts(self, votes: Iterable[Vote], field: str) -> None:
        """Count the replies that name several verdicts, by whether `field` was left open."""
        for vote in votes:
            if vote.get("conflicting"):
                self._mixed[vote[field] is None] += 1

    def add_ranking(self, detail: Mapping[str, Any], group: str | None = None) -> None:
        """Votes that name a slot by its letter, with the `order` and `lengths` of the answers."""
        self.add_votes(votes := detail["votes"])
        lengths = detail["lengths"]
        picks = [
            (order[ascii_uppercase.index(vote["verdict"])], order)
            for vote in votes
            if vote["verdict"] and (order := vote.get("order", detail["order"]))
        ]
        features = {
            f"picks_{ascii_uppercase[slot]}_of_{len(lengths)}": [(p, o[slot]) for p, o in picks]
            for slot in range(len(lengths) if len(lengths) > 2 else 1)
        }
        if lengths.count(longest := max(lengths)) == 1:
            features["picks_longest"] = [(pick, lengths.index(longest)) for pick, _ in picks]
            self._longest_is_right += bool(picks) and lengths[_RIGHT] == longest
        for name, marked in features.items():
            self.add(name, [pick == answer for pick, answer in marked])
            self._sways[name].add(marked, len(lengths), group)
        if "order" in votes[0]:
            self._add_consistency(votes)

    def estimates(self) -> dict[str, Estimate]:
        return {name: sample.estimate() for name, sample in sorted(self._figures.items())}

    def notes(self) -> list[str]:
        if not (total := self._mixed.total()):
            return []
        return [
            f"Replies that name more than one verdict: {total:,}. Of those, {self._mixed[False]:,} "
            f"settle on one, and {self._mixed[True]:,} with conflicting verdicts are unreadable."
        ]

    def detail(self) -> dict[str, Any]:
        """For a summary: what a judge that is always right would get, and what sways this one."""
        counted, widened = self._figures.get("picks_longest"), widening(len(self._sways))
        fair = {"picks_longest": self._longest_is_right / len(counted)} if counted else {}
        sways = {name: sway.estimate(widened) for name, sway in sorted(self._sways.items())}
        return {"fair_audit": fair, "sways": msgspec.to_builtins(sways)}

    def _add_consistency(self, votes: Sequence[Vote]) -> None:
        """An order whose verdict was lost says nothing of it."""
        by_order: defaultdict[tuple[int, ...], list[str | None]] = defaultdict(list)
        for vote in votes:
            by_order[tuple(vote["order"])].append(vote["verdict"])
        winners = [
            order[ascii_uppercase.index(verdict)]
            for order, verdicts in by_order.items()
            if (verdict := decide(verdicts))
        ]
        self.add("consistency", [len(set(winners)) == 1] if len(winners) > 1 else [])


def kappa(rated: Callable[[], Iterable[Rated]]) -> Estimate | None:
    """Cohen's kappa, or `None` if it is undefined: both raters only ever give one category."""
    cells = Counter((verdict, label) for verdict, label, _ in rated())
    total = cells.total()
    judged, labelled = Counter[str | None](), Counter[str | None]()
    for (verdict, label), count in cells.items():
        judged[verdict] += count
        labelled[label] += count
    by_chance = sum(judged[name] * labelled[name] for name in labelled)
    if by_chance == total**2:
        return None
    expected = by_chance / total**2
    observed = sum(count for (verdict, label), count in cells.items() if verdict == label) / total
    value = (observed - expected) / (1 - expected)
    # The delta method: each item's first-order effect on kappa, which clusters like a mean.
    effects = Sample()
    for verdict, label, group in rated():
        habits = (labelled[verdict] + judged[label]) / total
        effects.add(((verdict == label) - (1 - value) * habits) / (1 - expected), group)
    margin = margin_of(effects)
    # That margin is nil if the raters always agree, or if one never varies. Allow then for three
    # items of a kind that was not seen.
    if margin < 1e-9:
        margin = 3 / total / (1 - expected)
    return Estimate(value, max(-1.0, value - margin), min(1.0, value + margin))
