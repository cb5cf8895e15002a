"""Ranks runs: by their headline figures, or on the items that all of them finished."""

from collections.abc import Sequence

from msgspec import Struct

from engine.analysis.figures import headline
from engine.analysis.grid import Column, Grid
from engine.api.records import Estimate, Summary
from engine.api.stats import clipped

_RACE_ORDER = ("won", "tied", "undecided", "unfinished", "dropped")


class Standing(Struct):
    run: int
    """Its number among those that were given."""
    figure: Estimate | None
    place: int | None = None


class Ranking(Struct):
    standings: list[Standing]
    """Best first, and then those that have no place."""
    metric: str
    shared: Sequence[int] | None = None
    """The places in the grid of the items that the figures are of, unless they are headlines."""


def is_whole(summary: Summary | None) -> bool:
    """Whether the run can be ranked: it is complete, or it advanced with the rest of a race."""
    return bool(summary and (summary.complete or _is_raced(summary)))


def state_of(summary: Summary | None) -> str:
    """A few words for a run that has not been through all of its data."""
    if summary is None:
        return "not ended"
    if not summary.complete:
        return "incomplete"
    decision = summary.decision
    return "stopped by a rule" if decision and decision.items < decision.total else ""


def by_headline(summaries: Sequence[Summary | None]) -> Ranking:
    """Rank by each summary's first metric. A run that is not whole gets no place."""
    headlines = [summary and headline(summary) for summary in summaries]
    standings = [
        Standing(run, best[1] if best and is_whole(summaries[run]) else None)
        for run, best in enumerate(headlines)
    ]
    metric = next((best[0] for best in headlines if best), "score")
    return Ranking(_placed(standings, [_race_key(summary) for summary in summaries]), metric)


def on_shared_items(grid: Grid, columns: Sequence[Column]) -> Ranking:
    """Rank on the items that all the runs scored, leaving out any run that has scored none."""
    summaries = [column.summary for column in columns]
    started = [column for column in columns if grid.scored_by_all([column])]
    whole = [column for column in columns if is_whole(column.summary)]
    ranks_models = any(column.kind.ranks_models for column in columns)
    is_needless = len(whole) < len(columns) and started == whole and have_same_items(whole)
    if ranks_models or is_needless or not started or not (shared := grid.scored_by_all(started)):
        return by_headline(summaries)
    standings = [
        Standing(run, clipped(grid.scores(column, shared)) if column in started else None)
        for run, column in enumerate(columns)
    ]
    return Ranking(_placed(standings, [(0, 0)] * len(columns)), "mean", shared)


def rank(grid: Grid, columns: Sequence[Column]) -> Ranking:
    summaries = [column.summary for column in columns]
    is_race = all(map(_is_raced, summaries))
    if is_race or (all(map(is_whole, summaries)) and have_same_items(columns)):
        return by_headline(summaries)
    return on_shared_items(grid, columns)


def have_same_items(columns: Sequence[Column]) -> bool:
    return len({bytes(map(bool, column.cells)) for column in columns}) <= 1


def _is_raced(summary: Summary | None) -> bool:
    return bool(summary and summary.decision and summary.decision.rule == "race")


def _race_key(summary: Summary | None) -> tuple[int, int]:
    """Sorts a race's cells by outcome, and those that were dropped by how long they lasted."""
    if not (summary and summary.decision and summary.decision.outcome in _RACE_ORDER):
        return 0, 0
    outcome = summary.decision.outcome
    order = _RACE_ORDER.index(outcome) if _is_raced(summary) else 0
    return order, -summary.decision.items if outcome == "dropped" else 0


def _placed(standings: list[Standing], first_keys: Sequence[tuple[int, int]]) -> list[Standing]:
    """The standings, best first, with their places. Runs with the same figure share one."""
    keys = {s.run: (first_keys[s.run], -s.figure.value) for s in standings if s.figure}
    for standing in standings:
        if standing.figure:
            standing.place = 1 + sum(key < keys[standing.run] for key in keys.values())
    return sorted(standings, key=lambda standing: standing.place or len(standings) + 1)
