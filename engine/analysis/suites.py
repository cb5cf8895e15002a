"""A suite's grid: each model's score in each column, and whether it differs from the last one's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from engine.analysis.endings import ending_of
from engine.analysis.fairness import basis_of, is_complete
from engine.analysis.figures import headline, listed
from engine.analysis.grid import Column, Grid, places_of
from engine.analysis.margins import Finding, finding_of
from engine.api.records import Estimate, Summary
from engine.storage.suite import Layout, Place, membership_of

_EVEN = 0.5


class Change(Struct):
    since: str
    """The nearest model above that has a score."""
    difference: Estimate
    finding: Finding
    run: int | None = None
    """That model's number in the grid, if it has a run."""
    places: list[int] = []
    """The items whose score has changed."""


class Cell(Struct, kw_only=True):
    run: int | None = None
    """Its number in the grid."""
    figure: Estimate | None = None
    """Only a run that is complete has one."""
    state: str = ""
    """Otherwise, a word or two in its place."""
    reason: str = ""
    change: Change | None = None


class Trend(Struct):
    name: str
    metric: str
    cells: list[Cell]


class Suite(Struct):
    title: str
    models: list[str]
    trends: list[Trend]
    answers: list[str]


def suites_in(grid: Grid) -> list[Suite]:
    columns = {column.run.path: column for column in grid.columns}
    suites = []
    for layout, folders in layouts_of(columns):
        runs = {place: columns[folder] for place, folder in folders.items()}
        suites.append(suite_of(layout, [trend_of(grid, layout, n, runs) for n in layout.names]))
    return suites


def names_in(suites: Iterable[Suite]) -> dict[int, str]:
    """A name for each of their runs, by its number in the grid."""
    return {
        cell.run: f"{model} on {trend.name}"
        for suite in suites
        for trend in suite.trends
        for model, cell in zip(suite.models, trend.cells, strict=True)
        if cell.run is not None
    }


def read_suite(layout: Layout, folders: Mapping[Place, Path]) -> Suite:
    """As `suites_in`, with one column in memory at a time. This blocks."""
    trends = []
    for name in layout.names:
        own = {place: folder for place, folder in folders.items() if place.name == name}
        with Grid(list(own.values())) as grid:
            grid.read()
            trends.append(trend_of(grid, layout, name, dict(zip(own, grid.columns, strict=True))))
    return suite_of(layout, trends)


def layouts_of(folders: Iterable[Path]) -> list[tuple[Layout, dict[Place, Path]]]:
    """Each suite as it was last started, with those of the folders that it used."""
    members = {folder: found for folder in folders if (found := membership_of(folder))}
    in_order = sorted((each.layout for each in members.values()), key=lambda each: each.started_at)
    return [
        (layout, {each.place: folder for folder, each in members.items() if each.layout == layout})
        for layout in {layout.file: layout for layout in in_order}.values()
    ]


def suite_of(layout: Layout, trends: Sequence[Trend]) -> Suite:
    return Suite(Path(layout.file).name, layout.models, [*trends], [*_answers(layout, trends)])


def trend_of(grid: Grid, layout: Layout, name: str, runs: Mapping[Place, Column]) -> Trend:
    trend, failures = Trend(name, "", []), dict(layout.failures)
    previous: tuple[str, Column | None] | None = None
    for model in layout.models:
        column = runs.get(place := Place(model, name))
        trend.cells.append(cell := _cell(grid, column, failures.get(place)))
        if place in layout.baselines and (cell.figure or not (column or cell.reason)):
            trend.cells[-1], previous = Cell(run=cell.run, state="baseline"), (model, None)
        elif column and column.summary and cell.figure:
            trend.metric = next(iter(column.summary.metrics)).removesuffix(f"/{model}")
            if previous and grid.is_read:
                cell.change = _change(grid, column, cell.figure, *previous)
            previous = model, column
    return trend


def _cell(grid: Grid, column: Column | None, failure: str | None) -> Cell:
    if column is None:
        return Cell(state="failed" if failure else "no run", reason=failure or "")
    run, ending = grid.columns.index(column), ending_of(grid, column)
    if failure and (ending.is_final or not column.summary):  # the folder is as it was before
        return Cell(run=run, state="failed", reason=failure)
    if not (is_complete(column) and column.summary and (best := headline(column.summary))):
        return Cell(run=run, state=ending.state or "no score", reason=ending.reason)
    return Cell(run=run, figure=best[1], reason="; ".join(_caveats(column.summary)))


def _caveats(summary: Summary) -> Iterator[str]:
    planned = summary.counts.planned
    if cut := summary.counts.truncated:
        yield f"{cut:,} of {planned:,} items were cut off at the token limit"
    if summary.unscored:
        yield f"{summary.unscored:,} of {planned:,} items have no score"
    if summary.decision and summary.decision.rule == "gate":
        yield summary.decision.reason


def _change(grid: Grid, run: Column, figure: Estimate, since: str, other: Column | None) -> Change:
    """The test is that of `engine compare` on the two runs, so later models change no mark."""
    if other is None:  # the baseline, which this model has played
        lead = Estimate(figure.value - _EVEN, figure.low - _EVEN, figure.high - _EVEN)
        return Change(since, lead, finding_of(lead))
    margin = basis_of(grid, [other, run]).margin(run, other)
    differences = grid.scores(run, margin.items, less=other).values
    changed = [p for p, gap in zip(places_of(margin.items), differences, strict=True) if gap]
    return Change(since, margin.difference, margin.finding, grid.columns.index(other), changed)


def _answers(layout: Layout, trends: Sequence[Trend]) -> Iterator[str]:
    """What the last model has changed."""
    model, cells = layout.models[-1], {trend.name: trend.cells[-1] for trend in trends}
    changes = {name: cell.change for name, cell in cells.items() if cell.change}
    for other in reversed(layout.models):
        if findings := {name: c.finding for name, c in changes.items() if c.since == other}:
            against = "the model before it" if other == layout.models[-2] else other
            yield f"Against {against}, {model} {_in_words(findings)}."
    if lacking := [n for n, cell in cells.items() if cell.state not in ("", "baseline")]:
        yield f"{model} has no score on {listed(lacking, len(lacking))}."


def _in_words(findings: Mapping[str, Finding]) -> str:
    parts = [
        f"{finding} on {listed(names, len(names))}"
        for finding in ("better", "worse")
        if (names := [name for name in findings if findings[name] == finding])
    ]
    if parts:
        return f"is {', and '.join(parts)}"
    return f"shows no real change on {listed([*findings], len(findings))}"
