"""Measures a judge's biases, its consistency and its agreement with labels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from string import ascii_uppercase
from typing import Any

from checkers.judging.panel import decide
from engine.api.records import Estimate
from engine.api.stats import Sample, margin_of

Vote = Mapping[str, Any]
Rated = tuple[str | None, str, str | None]
"""The judge's category (`None` agrees with nothing), the label's, and the item's group."""


class Audit:
    """Collects the figures. Each is a mean over items, as one item's votes are not independent."""

    def __init__(self) -> None:
        self._figures: defaultdict[str, Sample] = defaultdict(Sample)
        self._longest_is_right = 0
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

    def add_ranking(self, detail: Mapping[str, Any]) -> None:
        """Votes that name a slot by its letter, with the `order` and `lengths` of the answers."""
        self.add_votes(votes := detail["votes"])
        picks = [
            (slot, vote.get("order", detail["order"])[slot])
            for vote in votes
            if vote["verdict"] and (slot := ascii_uppercase.index(vote["verdict"])) >= 0
        ]
        lengths = detail["lengths"]
        self.add(f"picks_A_of_{len(lengths)}", [slot == 0 for slot, _ in picks])
        for later in range(1, len(lengths)) if len(lengths) > 2 else ():
            name = f"picks_{ascii_uppercase[later]}_of_{len(lengths)}"
            self.add(name, [slot == later for slot, _ in picks])
        if lengths.count(longest := max(lengths)) == 1:
            self.add("picks_longest", [lengths[answer] == longest for _, answer in picks])
            self._longest_is_right += bool(picks) and lengths[0] == longest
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

    def fair(self) -> dict[str, float]:
        """What a judge that is always right would get, where that depends on the data."""
        counted = self._figures.get("picks_longest")
        return {"picks_longest": self._longest_is_right / len(counted)} if counted else {}

    def _add_consistency(self, votes: Sequence[Vote]) -> None:
        by_order: defaultdict[tuple[int, ...], list[str | None]] = defaultdict(list)
        for vote in votes:
            by_order[tuple(vote["order"])].append(vote["verdict"])
        winners = {
            order[ascii_uppercase.index(verdict)] if (verdict := decide(verdicts)) else None
            for order, verdicts in by_order.items()
        }
        self.add("consistency", [len(winners) == 1 and None not in winners])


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
