"""How judges behave, apart from being right: what sways them, and how steady they are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from string import ascii_uppercase
from typing import Any

from checkers.panel import decide
from engine.records import Estimate
from engine.stats import Sample

Vote = Mapping[str, Any]


class Audit:
    """Each figure is a mean over items, so that one item's votes do not count as independent."""

    def __init__(self) -> None:
        self._figures: defaultdict[str, Sample] = defaultdict(Sample)

    def add_votes(self, votes: Sequence[Vote]) -> None:
        """Votes on one question, shown one way. Each has a `model` and a `verdict`."""
        self._add("unreadable_votes", [vote["verdict"] is None for vote in votes])
        if len(votes) > 1:
            pairs = combinations([vote for vote in votes if vote["verdict"] is not None], 2)
            agreed = [
                a["verdict"] == b["verdict"] for a, b in pairs if a.get("order") == b.get("order")
            ]
            self._add("agreement_among_votes", agreed)

    def add_ranking(self, detail: Mapping[str, Any]) -> None:
        """Votes that name a slot by its letter, with the `order` and `lengths` of the answers."""
        self.add_votes(votes := detail["votes"])
        picks = [
            (slot, vote.get("order", detail["order"])[slot])
            for vote in votes
            if vote["verdict"] and (slot := ascii_uppercase.index(vote["verdict"])) >= 0
        ]
        lengths = detail["lengths"]
        self._add(f"picks_A_of_{len(lengths)}", [slot == 0 for slot, _ in picks])
        for later in range(1, len(lengths)) if len(lengths) > 2 else ():
            name = f"picks_{ascii_uppercase[later]}_of_{len(lengths)}"
            self._add(name, [slot == later for slot, _ in picks])
        if lengths.count(longest := max(lengths)) == 1:
            self._add("picks_longest", [lengths[answer] == longest for _, answer in picks])
        if "order" in votes[0]:
            self._add_consistency(votes)

    def estimates(self) -> dict[str, Estimate]:
        return {name: sample.estimate() for name, sample in sorted(self._figures.items())}

    def _add_consistency(self, votes: Sequence[Vote]) -> None:
        by_order: defaultdict[tuple[int, ...], list[str | None]] = defaultdict(list)
        for vote in votes:
            by_order[tuple(vote["order"])].append(vote["verdict"])
        winners = {
            order[ascii_uppercase.index(verdict)] if (verdict := decide(verdicts)) else None
            for order, verdicts in by_order.items()
        }
        self._add("consistency", [len(winners) == 1 and None not in winners])

    def _add(self, name: str, observations: Sequence[bool]) -> None:
        if observations:
            self._figures[name].add(sum(observations) / len(observations))
