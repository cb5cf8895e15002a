"""The report's answers about whole runs: which is best, at what price, and where each is weak."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from msgspec import Struct

from engine.analysis.audit import Audited, audit_of
from engine.analysis.compare import paired_difference
from engine.analysis.figures import headline
from engine.analysis.grid import Column, Grid
from engine.analysis.standings import Ranking, by_headline, is_whole, rank, state_of
from engine.api.descriptions import as_text
from engine.api.records import Estimate
from engine.storage.folder import SavedRun

_NAMED_BY_THE_ENGINE = re.compile(r".+-[0-9a-f]{8}")
_LONGEST_SETTING = 32


class RunOverview(Struct, kw_only=True):
    name: str
    folder: str
    benchmark: str
    state: str
    outcomes: dict[str, int]
    cost: float | None
    tokens: int | None
    notes: list[str]
    metrics: dict[str, Estimate]
    reference_metrics: dict[str, Estimate]
    audit: list[Audited]
    models: list[dict[str, Any]]


class Entry(Struct, kw_only=True):
    run: int
    place: int | None
    figure: Estimate | None
    gap: str = ""
    """How it stands to the leader, in words."""
    unit_cost: float | None
    """Dollars for 1,000 finished items, so that runs of any length can be compared."""
    is_on_frontier: bool = False
    subsets: dict[str, Estimate]


class Group(Struct):
    """Runs that have items in common, and so can be ranked."""

    metric: str
    answer: str
    basis: list[str]
    entries: list[Entry]


class Overview(Struct):
    runs: list[RunOverview]
    groups: list[Group]


def overview_of(grid: Grid, *, is_read: bool) -> Overview:
    """Describe and rank the runs. Until `is_read`, only what their summaries say is given."""
    names = _names(grid.columns)
    runs = [_run(grid, c, name, is_read) for c, name in zip(grid.columns, names, strict=True)]
    groups = [_Comparable(grid, runs, members, is_read).group() for members in _groups(grid)]
    return Overview(runs, groups)


def _names(columns: Sequence[Column]) -> list[str]:
    """A unique name for each run: its model, that with its settings or folder, or its path."""
    runs = [column.run for column in columns]
    names = [run.model for run in runs]
    settings = [_with_settings(run, [r for r in runs if r.model == run.model]) for run in runs]
    for longer in (settings, [run.title for run in runs], [str(run.path) for run in runs]):
        counts = Counter(names)
        names = [name if counts[name] == 1 else longer[n] for n, name in enumerate(names)]
    return names


def _with_settings(run: SavedRun, alike: Sequence[SavedRun]) -> str:
    """A matrix's cell as its model and the options that set it apart, or else the run's title."""
    differing = [
        f"{name}={_shortened(as_text(value))}"
        for name, value in run.manifest.options.items()
        if any(other.manifest.options.get(name) != value for other in alike)
    ]
    is_cell = 0 < len(differing) <= 3 and _NAMED_BY_THE_ENGINE.fullmatch(run.path.name)
    return f"{run.model} ({', '.join(differing)})" if is_cell else run.title


def _shortened(value: str) -> str:
    if PurePath(value).is_absolute():
        return PurePath(value).name
    return textwrap.shorten(value, _LONGEST_SETTING, placeholder="…")


def _run(grid: Grid, column: Column, name: str, is_read: bool) -> RunOverview:
    summary, outcomes = column.summary, grid.outcomes(column)
    whole = summary if is_whole(summary) else None
    return RunOverview(
        name=name,
        folder=str(column.run.path),
        benchmark=column.run.manifest.benchmark,
        state=state_of(summary),
        outcomes=dict(outcomes) if is_read else {},
        cost=summary.usage.cost if summary else _known(math.fsum(column.costs)),
        tokens=summary.usage.input_tokens + summary.usage.output_tokens if summary else None,
        notes=list(_notes(column, outcomes if is_read else Counter())),
        metrics=whole.metrics if whole else {},
        reference_metrics=whole.reference_metrics if whole else {},
        audit=audit_of(summary).figures if summary else [],
        models=summary.detail.get("ranking", []) if summary and column.kind.ranks_models else [],
    )


def _known(cost: float) -> float | None:
    return None if math.isnan(cost) else cost


def _notes(column: Column, outcomes: Counter[str]) -> Iterator[str]:
    summary, total = column.summary, outcomes.total()
    done = total - outcomes["not_run"] - outcomes["error"]
    progress = f", with {done:,} of {total:,} items finished" if total else ""
    if summary is None:
        yield f"The run is still going, or was killed{progress}."
        return
    if not summary.complete:
        how = "has errors" if not summary.counts.not_run and summary.counts.error else "stopped"
        yield f"The run {how}{progress}. Repeating its command goes on from there."
    if (
        lost := outcomes["unreadable"] + outcomes["truncated"]
    ) and "truncated" not in column.no_score:
        yield f"{lost:,} item(s) have no verdict that can be read, and earn 0."
    yield from (f"{count:,} item(s) failed: {error}" for error, count in summary.errors.items())
    yield from (f"Skipped {count:,}: {reason}." for reason, count in summary.skipped.items())
    yield from summary.notes


def _groups(grid: Grid) -> list[list[int]]:
    groups: list[list[int]] = []
    for number, column in enumerate(grid.columns):
        group = next((each for each in groups if _are_alike(grid.columns[each[0]], column)), None)
        if group is None:
            groups.append(group := [])
        group.append(number)
    return groups


def _are_alike(*columns: Column) -> bool:
    headlines = (headline(c.summary) for c in columns if c.summary and is_whole(c.summary))
    is_same_measure = len({best[0] for best in headlines if best}) <= 1
    return is_same_measure and any(map(min, columns[0].cells, columns[1].cells))


class _Comparable:
    def __init__(
        self, grid: Grid, runs: Sequence[RunOverview], members: list[int], is_read: bool
    ) -> None:
        self._grid, self._runs, self._members, self._is_read = grid, runs, members, is_read
        self._columns = columns = [grid.columns[number] for number in members]
        summaries = [column.summary for column in columns]
        self._ranking: Ranking = rank(grid, columns) if is_read else by_headline(summaries)

    def group(self) -> Group:
        entries = [
            Entry(
                run=self._members[each.run],
                place=each.place,
                figure=each.figure,
                unit_cost=self._unit_cost(self._members[each.run]),
                subsets=self._subsets(self._columns[each.run]),
            )
            for each in self._ranking.standings
        ]
        ranked = [entry for entry in entries if entry.figure]
        _mark_frontier(ranked)
        gaps = [self._gap(ranked[0], entry, len(ranked) - 1) for entry in ranked[1:]]
        for entry, gap in zip(ranked[1:], gaps, strict=True):
            entry.gap = _in_words(gap) if gap else ""
        return Group(self._ranking.metric, self._answer(ranked, gaps), self._basis(gaps), entries)

    def _unit_cost(self, number: int) -> float | None:
        run = self._runs[number]
        done = sum(n for outcome, n in run.outcomes.items() if outcome not in ("not_run", "error"))
        return 1000 * run.cost / done if run.cost is not None and done else None

    def _subsets(self, column: Column) -> dict[str, Estimate]:
        """Each subset's figure. An incomplete run's summary would count unrun items as 0."""
        if not self._ranking.shared and column.summary and is_whole(column.summary):
            return column.summary.subsets
        if not self._is_read:
            return {}
        own = self._grid.scored_by_all([column])
        return self._grid.subsets(column, own and (self._ranking.shared or own))

    def _gap(self, leader: Entry, other: Entry, comparisons: int) -> Estimate | None:
        first, second = (self._grid.columns[entry.run] for entry in (leader, other))
        if not self._is_read or self._runs[leader.run].models:
            return None
        if not (places := self._ranking.shared or self._grid.scored_by_all([first, second])):
            return None
        return paired_difference(self._grid.scores(first, places, less=second), comparisons)

    def _answer(self, ranked: Sequence[Entry], gaps: Sequence[Estimate | None]) -> str:
        if not ranked:
            return "There is no score to rank by yet."
        if models := self._runs[ranked[0].run].models:
            return _models_answer(models)
        leader, *others = (self._runs[entry.run].name for entry in ranked)
        assert ranked[0].figure
        opening = (
            f"{leader} {'leads with' if others else 'scores'} {100 * ranked[0].figure.value:.1f}"
        )
        if not others or None in gaps:
            return f"{opening}."
        close = [name for name, gap in zip(others, gaps, strict=True) if gap and gap.low <= 0]
        if not close:
            return f"{opening}, and its lead is real."
        return f"{opening}, but its lead over {_listed(close)} could be chance."

    def _basis(self, gaps: Sequence[Estimate | None]) -> list[str]:
        sentences = []
        if shared := self._ranking.shared:
            who = "the ranked runs all" if len(self._columns) > 1 else "it has"
            sentences.append(
                f"{'Not every run has' if len(self._columns) > 1 else 'The run has not'} been "
                f"through all the items. Scores are plain means of the {len(shared):,} that {who} "
                "finished."
            )
        for column, number in zip(self._columns, self._members, strict=True):
            if column.summary and (decision := column.summary.decision):
                sentences.append(
                    f"{self._runs[number].name} had a stopping rule. {decision.reason}"
                )
            if corrected := self._runs[number].metrics.get("corrected_score"):
                sentences.append(
                    f"Corrected by your labels, the score of {self._runs[number].name} is "
                    f"{100 * corrected.value:.1f} ({100 * corrected.low:.1f} to "
                    f"{100 * corrected.high:.1f})."
                )
        if any(gaps):
            sentences.append(
                "Leads are paired differences of the items' plain mean, with 95% intervals, as "
                "engine compare gives them with the leader first."
            )
            if any(column.run.manifest.decision for column in self._columns):
                sentences.append("Those intervals do not allow for the stopping rule.")
        return sentences


def _in_words(gap: Estimate) -> str:
    numbers = f"{100 * gap.value:+.1f} points ({100 * gap.low:.1f} to {100 * gap.high:.1f})"
    if gap.high < 0:
        return f"The leader's margin is {numbers}: item by item, this run is the better."
    return f"The leader's margin is {numbers}: {'real' if gap.low > 0 else 'it could be chance'}."


def _models_answer(ranking: Sequence[dict[str, Any]]) -> str:
    leader, *others = ranking
    close = [each["model"] for each in others if each["rank"][0] == 1]
    lead = (
        f"but its lead over {_listed(close)} could be chance" if close else "and its lead is real"
    )
    rivals = [each["model"] for each in others if each["style_controlled_rank"][0] == 1]
    if not rivals:
        controlled = "it is clearly first"
    elif leader["style_controlled_rank"][0] > 1:
        controlled = f"it is not first, and {_listed(rivals)} may be"
    else:
        controlled = f"it has no clear lead over {_listed(rivals)}"
    return f"{leader['model']} wins most, {lead}. With style controlled, {controlled}."


def _listed(names: Sequence[str]) -> str:
    if len(names) > 3:
        return f"{names[0]} and {len(names) - 1} others"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _mark_frontier(entries: Sequence[Entry]) -> None:
    """Mark the runs that no other beats on score at no more cost, or on cost at no less score."""
    points = [
        (entry, entry.unit_cost, entry.figure.value)
        for entry in entries
        if entry.unit_cost is not None and entry.figure
    ]
    for entry, cost, score in points:
        entry.is_on_frontier = not any(
            c <= cost and s >= score and (c, s) != (cost, score) for _, c, s in points
        )
