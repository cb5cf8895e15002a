"""Turns an arena's results into win rates, ranks and the judge's audit."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from checkers.arena.bradley_terry import Floats, Integers, Matches, Standing, fit, standings
from checkers.arena.style import Style
from checkers.judging.audit import Audit
from engine.api.records import Estimate, Result, Scores

_TOO_WIDE = 0.8
"""The width of an interval from which a figure is better called unknown."""
_NEARLY_ALWAYS = 0.95


def style_features(a: Floats, b: Floats) -> Floats:
    """Arena-Hard's measures of how two answers differ. Each argument has a row for each count."""
    length = (a[0] - b[0]) / np.maximum(a[0] + b[0], 1)
    density_a, density_b = a[1:] / (a[0] + 1), b[1:] / (b[0] + 1)
    return np.vstack([length, (density_a - density_b) / (density_a + density_b + 1)])


class Table:
    """The win rates and ranks of the models that games connect, plain and controlled for style."""

    def __init__(
        self, names: Sequence[str], matches: Matches, style: Floats, baseline: str | None, seed: int
    ) -> None:
        anchor = names.index(baseline) if baseline in names else None
        members = _connected(matches, anchor)
        kept = np.isin(matches.a, members)
        a, b = (np.searchsorted(members, side[kept]) for side in (matches.a, matches.b))
        matches = Matches(a, b, matches.prompt[kept], matches.share[kept], matches.weight[kept])
        names = [names[member] for member in members]
        anchor = None if anchor is None else names.index(str(baseline))
        controlled = fit(matches, style[:, kept])
        self.effects = dict(zip(Style._fields, controlled.effects.tolist(), strict=True))
        self.prompts = dict(zip(names, controlled.prompts.tolist(), strict=True))
        self.one_sided = [names[n] for n in _one_sided(matches, style[0, kept]) if n != anchor]
        self.plain = _best_first(names, standings(fit(matches), anchor, seed))
        self.controlled = _best_first(names, standings(controlled, anchor, seed))


def _connected(matches: Matches, anchor: int | None) -> Integers:
    """The models that a chain of games links to the anchor, or else the largest such set."""
    linked = np.eye(matches.models)
    linked[matches.a, matches.b] = linked[matches.b, matches.a] = 1
    for _ in range(matches.models.bit_length()):
        linked = np.sign(linked @ linked)
    return np.flatnonzero(linked[linked.sum(axis=1).argmax() if anchor is None else anchor])


def _one_sided(matches: Matches, length: Floats) -> Integers:
    """The models whose answer is nearly always the longer of a pair, or the shorter."""
    models, signs = np.concatenate([matches.a, matches.b]), np.sign(np.append(length, -length))
    most = np.maximum(np.bincount(models, signs > 0), np.bincount(models, signs < 0))
    return np.flatnonzero(most >= _NEARLY_ALWAYS * np.bincount(models))


def _best_first(names: Sequence[str], found: Sequence[Standing]) -> dict[str, Standing]:
    pairs = zip(names, found, strict=True)
    return dict(sorted(pairs, key=lambda pair: (-round(pair[1].win_rate.value, 9), pair[0])))


class Tally:
    """Collects results in arrays, at about a hundred bytes each."""

    def __init__(self, names: Iterable[str], baseline: str | None, seed: int) -> None:
        self._baseline, self._seed = baseline, seed
        self._models = {name: number for number, name in enumerate(sorted(names))}
        self._prompts: dict[str | None, int] = {}
        self._categories: dict[str | None, int] = {}
        self._turns: set[int] = set()
        self._numbers, self._values = array("q"), array("d")
        self._audit = Audit()
        self._counts = Counter[str]()
        self._unreadable = Counter[str]()

    def add(self, result: Result) -> None:
        detail, counts = result.detail, self._counts
        counts["pairs"] += 1
        counts["other systems"] += "other_systems" in result.metadata
        if not detail:
            return
        self._add_to_audit(detail, result.group)
        counts["cut off"] += "cut_off" in detail
        if result.score is None or result.status != "scored":
            counts["undecided"] += 1
            return
        a, b = (self._models.setdefault(name, len(self._models)) for name in detail["models"])
        prompt = self._prompts.setdefault(result.group, len(self._prompts))
        category = result.metadata.get("category")
        kind = self._categories.setdefault(category, len(self._categories))
        self._turns.add(turn := result.metadata.get("turn", 1))
        self._numbers.extend((a, b, prompt, kind, turn))
        self._values.extend(
            (result.score, detail["battles"], *detail["styles"][0], *detail["styles"][1])
        )

    def scores(self) -> Scores:
        audit = self._audit.estimates()
        detail: dict[str, Any] = {"baseline": self._baseline}
        detail |= {name: self._counts[name] for name in ("games", "unreadable_games")}
        notes = [*self._notes_on_missing(), *self._audit.notes()]
        if not self._numbers:
            return Scores(audit=audit, notes=notes, detail=detail)
        table = self._table()
        return Scores(
            metrics=_figures("win_rate", table.plain)
            | _figures("style_controlled", table.controlled),
            subsets=self._by_turn() | self._by_category(),
            audit=audit,
            notes=[*notes, *self._notes_on_ranks(table)],
            detail=detail | {"ranking": self._ranking(table), "style_effects": table.effects},
        )

    def _table(self, *, category: int | None = None, turn: int | None = None) -> Table:
        numbers = np.frombuffer(self._numbers, np.int64).reshape(-1, 5)
        values = np.frombuffer(self._values).reshape(len(numbers), -1)
        kept = slice(None) if category is None else numbers[:, 3] == category
        kept = kept if turn is None else numbers[:, 4] == turn
        (a, b, prompt, _, _), (share, battles, *counts) = numbers[kept].T, values[kept].T
        style = style_features(*np.split(np.array(counts), 2))
        matches = Matches(a, b, prompt, share, battles)
        return Table(list(self._models), matches, style, self._baseline, self._seed)

    def _by_turn(self) -> dict[str, Estimate]:
        figures: dict[str, Estimate] = {}
        for turn in sorted(self._turns) if len(self._turns) > 1 else ():
            figures |= _figures(f"turn_{turn}", self._table(turn=turn).plain)
        return figures

    def _by_category(self) -> dict[str, Estimate]:
        figures: dict[str, Estimate] = {}
        for name, number in self._categories.items() if len(self._categories) > 1 else ():
            figures |= _figures(name, self._table(category=number).plain) if name else {}
        return figures

    def _add_to_audit(self, detail: Mapping[str, Any], group: str | None) -> None:
        """Each figure of the audit is a mean over pairs, and clustered by prompt."""
        votes, games = detail["votes"], detail["games"]
        firsts = [game["share"] for game in games if game["share"] is not None]
        self._audit.add_conflicts(votes, "verdict")
        self._counts["games"] += len(games)
        self._counts["unweighted"] += sum("unweighted" in vote for vote in votes)
        if lost := len(games) - len(firsts):
            self._counts["unreadable_games"] += lost
            self._unreadable.update(dict.fromkeys(detail["models"], lost))
        seen = {
            "unreadable_votes": [vote["verdict"] is None for vote in votes],
            "ties": [share == 0.5 for share in firsts],
            "picks_A_of_2": [share > 0.5 for share in firsts if share != 0.5],
            "picks_longest": _picks_longest(detail),
            "consistency": [_side(firsts[0]) == -_side(firsts[1])] if len(firsts) == 2 else [],
            "agreement_among_votes": _agreements(votes) if len(votes) > len(games) else [],
        }
        for name, values in seen.items():
            self._audit.add(name, values, group)

    def _ranking(self, table: Table) -> list[dict[str, Any]]:
        return [
            {
                "model": name,
                "prompts": table.prompts[name],
                "unreadable_games": self._unreadable[name],
                "win_rate": plain.win_rate,
                "rank": plain.ranks,
                "style_controlled": table.controlled[name].win_rate,
                "style_controlled_rank": table.controlled[name].ranks,
            }
            for name, plain in table.plain.items()
        ]

    def _notes_on_missing(self) -> Iterator[str]:
        counts = self._counts
        if lost := counts["unreadable_games"]:
            yield (
                f"Games with no readable verdict: {lost:,} of {counts['games']:,}. "
                f"That leaves out {counts['undecided']:,} of {counts['pairs']:,} pairs."
            )
        if cut := counts["cut off"]:
            yield f"Pairs with an answer that was cut off, and was judged as it is: {cut:,}."
        if votes := counts["unweighted"]:
            yield f"Votes that came without log-probabilities, and count in full: {votes:,}."
        if pairs := counts["other systems"]:
            yield f"Pairs whose system messages differ, so that the judge saw neither: {pairs:,}."

    def _notes_on_ranks(self, table: Table) -> Iterator[str]:
        if unranked := [name for name in self._models if name not in table.plain]:
            yield f"Not ranked, as no verdict links them to the others: {', '.join(unranked)}."
        vague = [
            name
            for name, each in table.controlled.items()
            if _width(each) > _TOO_WIDE > _width(table.plain[name])
        ]
        if vague:
            yield f"These games cannot tell style from substance for {', '.join(vague)}."
        if far := [name for name in table.one_sided if name not in vague]:
            yield (
                "Style control is an extrapolation for models whose answer is nearly always the "
                f"longer, or the shorter: {', '.join(far)}."
            )
        opponent = self._baseline or "another of the models"
        yield f"A win rate is the chance of beating {opponent}."
        yield f"Possible ranks by win rate: {_ranks(table.plain)}."
        yield f"Possible ranks with style controlled: {_ranks(table.controlled)}."


def _figures(prefix: str, found: Mapping[str, Standing]) -> dict[str, Estimate]:
    return {f"{prefix}/{name}": each.win_rate for name, each in found.items()}


def _ranks(found: Mapping[str, Standing]) -> str:
    spans = {name: " to ".join(map(str, dict.fromkeys(each.ranks))) for name, each in found.items()}
    return ", ".join(f"{name} ({span})" for name, span in spans.items())


def _width(standing: Standing) -> float:
    return standing.win_rate.high - standing.win_rate.low


def _side(share: float) -> int:
    return (share > 0.5) - (share < 0.5)


def _picks_longest(detail: Mapping[str, Any]) -> list[bool]:
    lengths = [style[0] for style in detail["styles"]]
    return [
        lengths[game["order"][game["share"] < 0.5]] == max(lengths)
        for game in detail["games"]
        if game["share"] not in (None, 0.5) and lengths[0] != lengths[1]
    ]


def _agreements(votes: Sequence[Mapping[str, Any]]) -> list[bool]:
    """Whether two votes on one game favour the same answer, however strongly."""
    pairs = combinations([vote for vote in votes if vote["verdict"] is not None], 2)
    return [_side(a["share"]) == _side(b["share"]) for a, b in pairs if a["order"] == b["order"]]
