"""What some runs concluded. The terminal and the report only show it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from engine.analysis import answers
from engine.analysis.endings import Ending, ending_of
from engine.analysis.fairness import (
    Basis,
    basis_of,
    has_gate,
    have_same_data,
    is_baseline,
    is_complete,
)
from engine.analysis.figures import headline, listed
from engine.analysis.grid import Column, Grid
from engine.analysis.margins import Margin, are_rivals, mean_of
from engine.api.records import Estimate

Names = Mapping[Column, str]


class Standing(Struct, kw_only=True):
    run: int
    """Its number in the grid."""
    ending: Ending
    figure: Estimate | None
    items: int
    """How many items the figure is of."""
    place: int | None = None
    """Only runs that have a place can be compared by their figures."""
    is_baseline: bool = False
    remark: str = ""
    """How it stands to the leader, or why it has no place."""


class Conclusion(Struct):
    """Of runs that measure one thing on the same data."""

    metric: str
    answers: list[str]
    standings: list[Standing]
    """Best first, and then those that have no place."""
    basis: list[str] = []
    """How the figures were reached."""
    shared: int = 0
    """The number of items that the ranked runs are scored on, unless each has its headline."""


def conclude(grid: Grid, names: Sequence[str]) -> list[tuple[Conclusion, Basis]]:
    """Until the grid `is_read`, there are no margins."""
    named = dict(zip(grid.columns, names, strict=True))
    return [
        (_race(basis, named) if are_rivals(*basis.columns) else _ranking(basis, named), basis)
        for group in _groups(grid.columns)
        for basis in _bases(grid, group)
    ]


def conclusions_of(folders: Sequence[Path], names: Sequence[str]) -> list[Conclusion]:
    """This blocks while it reads the runs."""
    with Grid(folders) as grid:
        grid.read_once()
        return [conclusion for conclusion, _ in conclude(grid, names)]


def _groups(columns: Sequence[Column]) -> list[list[Column]]:
    groups: list[list[Column]] = []
    for column in sorted(columns, key=lambda c: (not is_complete(c), -c.selected.bit_count())):
        group = next((each for each in groups if _are_alike(each[0], column)), None)
        if group is None:
            groups.append(group := [])
        group.append(column)
    in_order = [sorted(group, key=columns.index) for group in groups]
    return sorted(in_order, key=lambda group: columns.index(group[0]))


def _are_alike(first: Column, other: Column) -> bool:
    if any(each.said.answer or each.kind.ranks_models for each in (first, other)):
        return False
    if are_rivals(first) or are_rivals(other):
        return are_rivals(first, other) and have_same_data(first, other)
    if not have_same_data(first, other):
        return False
    if not (is_complete(first) and is_complete(other)) or _metric([first]) == _metric([other]):
        return True
    # A part of the data can have another headline than the whole, as RewardBench's does.
    return first.kind is other.kind and first.selected != other.selected


def _bases(grid: Grid, columns: Sequence[Column]) -> Iterator[Basis]:
    """Complete runs that are set apart get a ranking of their own, if they can share one."""
    basis = basis_of(grid, columns)
    rest = [c for c in columns if is_complete(c) and not (c in basis.ranked or is_baseline(c))]
    if basis.ranked and len(rest) > 1 and len(others := basis_of(grid, rest).ranked) > 1:
        yield from _bases(grid, [column for column in columns if column not in others])
        yield from _bases(grid, others)
    else:
        yield basis


def _metric(columns: Sequence[Column]) -> str:
    found = (headline(c.summary) for c in columns if c.summary)
    return next((each[0] for each in found if each), "score")


def _standing(basis: Basis, column: Column) -> Standing:
    grid, summary = basis.grid, column.summary
    items, figure = basis.shared if column in basis.ranked else None, None
    if summary and summary.read_nothing:
        count = 0
    elif not items and summary and (summary.complete or column.decision):
        best = headline(summary)
        figure, count = best[1] if best else None, summary.counts.planned - summary.unscored
    else:
        items = items or (grid.scored(column) if grid.is_read else 0)
        figure, count = mean_of(grid.scores(column, items)) if items else None, items.bit_count()
    return Standing(
        run=grid.columns.index(column),
        ending=ending_of(grid, column),
        figure=figure,
        items=count,
        is_baseline=is_baseline(column),
    )


def _race(basis: Basis, names: Names) -> Conclusion:
    """A race finds the best run, and does not rank the others."""
    decisions = {column: column.decision for column in basis.columns if column.decision}
    standings = {column: _standing(basis, column) for column in decisions}
    known_as = {decision.cell: names[column] for column, decision in decisions.items()}
    for column, decision in decisions.items():
        standings[column].place = 1 if decision.outcome in ("won", "tied") else None
        reason = decision.reason
        if decision.by in known_as and decision.by:
            reason = reason.replace(f": {decision.by} is", f": {known_as[decision.by]} is", 1)
        standings[column].remark = reason

    def order(column: Column) -> tuple[bool, int, float]:
        decision, figure = decisions[column], standings[column].figure
        return decision.outcome == "dropped", -decision.items, -figure.value if figure else 0

    in_order = sorted(decisions, key=order)
    said = answers.of_race({names[column]: decisions[column] for column in in_order})
    reasons = dict.fromkeys(s.ending.reason for s in standings.values() if not s.ending.is_final)
    return Conclusion(
        _metric(in_order),
        [said, *list(reasons)[:1]],
        [standings[column] for column in in_order],
        ["Each score is on the items that its run reached, so the scores are not a ranking."],
    )


def _ranking(basis: Basis, names: Names) -> Conclusion:
    standings = {column: _standing(basis, column) for column in basis.columns}
    # Sums in another order differ in their last digits.
    scores = {c: round(f.value, 9) for c in basis.ranked if (f := standings[c].figure)}
    ranked = sorted(scores, key=lambda column: -scores[column])
    margins = {}
    for column, standing in standings.items():
        if column in scores:
            standing.place = 1 + sum(score > scores[column] for score in scores.values())
        if ranked and column is not ranked[0] and basis.grid.is_read:
            margins[column] = basis.margin(column, ranked[0])
        standing.remark = _remark(column, standing, margins.get(column))
    apart = [column for column in basis.columns if column not in scores]
    said = list(_answers(ranked, standings, margins, names))
    if len(ranked) == 1 and not all(standings[column].ending.is_final for column in apart):
        standings[ranked[0]].place = None  # it is not first for having finished first
    for standing in standings.values():
        standing.remark = "" if any(standing.remark in each for each in said) else standing.remark
    return Conclusion(
        "mean" if basis.shared else _metric([*ranked, *apart]),
        said,
        [standings[column] for column in (*ranked, *apart)],
        list(_basis(basis, ranked, names)),
        (basis.shared or 0).bit_count(),
    )


def _remark(column: Column, standing: Standing, margin: Margin | None) -> str:
    if standing.place:
        unfinished = "" if standing.ending.is_final else standing.ending.reason
        return f"{answers.of_margin(margin) if margin else ''} {unfinished}".strip()
    if has_gate(column) or not standing.ending.is_final:
        return standing.ending.reason
    why = (
        "A baseline, for reference."
        if standing.is_baseline
        else "Set apart, as it has other items."
    )
    if not standing.figure:
        return "It has no score."
    if margin and margin.items:
        return f"{why} {answers.of_margin(margin, with_items=not standing.is_baseline)}"
    return why


def _answers(
    ranked: Sequence[Column],
    standings: Mapping[Column, Standing],
    margins: Mapping[Column, Margin],
    names: Names,
) -> Iterator[str]:
    """What a gate decided comes first."""
    gated = [column for column in standings if has_gate(column)]
    yield from answers.of_gates({names[c]: (c.decision, standings[c].ending) for c in gated})
    first = next(iter(standings))
    if first.said.answer:
        yield first.said.answer
    elif ranked and (len(ranked) > 1 or not gated) and (figure := standings[ranked[0]].figure):
        tied = [names[column] for column in ranked if standings[column].place == 1]
        behind = {names[c]: margins.get(c) for c in ranked if standings[c].place != 1}
        yield answers.of_ranking(tied, figure, behind)
    unfinished = [c for c, s in standings.items() if not (s.ending.is_final or c in gated)]
    if len(standings) == 1 and unfinished:
        yield standings[first].ending.reason
    elif unfinished:
        states = {names[column]: standings[column].ending.state for column in unfinished}
        yield answers.of_unfinished(states, [names[c] for c in unfinished if c not in ranked])
    elif not (ranked or gated or first.said.answer):
        yield "There is no score to rank by."


def _basis(basis: Basis, ranked: Sequence[Column], names: Names) -> Iterator[str]:
    if shared := (basis.shared or 0).bit_count():
        which = "a random sample of" if basis.is_sample else "the"
        yield f"Scores are plain means of {which} {shared:,} items that every ranked run finished."
    if early := [names[c] for c in ranked if c.decision and c.decision.items < c.decision.total]:
        yield f"The score of {listed(early)} is an estimate from a random sample."
    for column in basis.columns:
        owner = f"{names[column]}: " if len(basis.columns) > 1 else ""
        yield from (owner + remark for remark in column.said.remarks)
