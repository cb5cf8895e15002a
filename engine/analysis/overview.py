"""The report's answers about whole runs: which is best, at what price, and where each is weak."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from msgspec import Struct

from engine.analysis.audit import Audit, audit_of
from engine.analysis.cells import WORDS
from engine.analysis.fairness import Basis, is_complete
from engine.analysis.figures import listed, points
from engine.analysis.grid import Column, Grid
from engine.analysis.margins import mean_of
from engine.analysis.names import names_of, shortened
from engine.analysis.standings import Conclusion, Standing, conclude
from engine.analysis.suites import Suite, names_in, suites_in
from engine.api.descriptions import Table
from engine.api.records import Estimate


class RunOverview(Struct, kw_only=True):
    name: str
    folder: str
    benchmark: str
    state: str = ""
    outcomes: dict[str, int]
    cost: float | None
    tokens: int | None
    notes: list[str]
    metrics: dict[str, Estimate]
    reference_metrics: dict[str, Estimate]
    audit: Audit | None
    table: Table | None


class Buy(Struct):
    run: int
    place: int
    figure: Estimate
    cost: float
    """Dollars for 1,000 finished items, so that runs of any length can be compared."""
    beaten_by: int | None = None
    """The cheapest run that is no worse and no dearer, and is better in one of the two."""


class Money(Struct):
    answer: str
    buys: list[Buy]
    """Cheapest first."""
    note: str


class Weakness(Struct):
    answer: str
    subsets: list[tuple[str, list[Estimate | None]]]
    """Weakest first, with a figure for each of the standings."""
    unscored: list[str]


class Group(Struct):
    """Runs that measure one thing on the same data."""

    title: str
    conclusion: Conclusion
    money: Money | None
    weakness: Weakness | None
    bias: str


class Overview(Struct):
    runs: list[RunOverview]
    groups: list[Group]
    suites: list[Suite]


def overview_of(grid: Grid) -> Overview:
    """Until the grid `is_read`, this gives only what the summaries say."""
    suites = suites_in(grid)
    named = names_in(suites)
    names = [named.get(n, name) for n, name in enumerate(names_of([c.run for c in grid.columns]))]
    runs = [_run(grid, column, name) for column, name in zip(grid.columns, names, strict=True)]
    groups = []
    for conclusion, basis in conclude(grid, names):
        standings = conclusion.standings
        for each in standings:
            runs[each.run].state = "baseline" if each.is_baseline else each.ending.state
            if (reason := each.ending.reason) and reason not in runs[each.run].notes:
                runs[each.run].notes.insert(0, reason)
        answers = _money(standings, runs), _weakness(standings, basis), _bias(standings, runs)
        groups.append(Group(_title(basis.columns, runs[standings[0].run]), conclusion, *answers))
    return Overview(runs, groups, suites)


def _title(columns: Sequence[Column], first: RunOverview) -> str:
    data = columns[0].run.manifest.options.get("dataset")
    title = f"{first.benchmark} on {shortened(data)}" if isinstance(data, str) else first.benchmark
    return f"{title}: {first.name}" if len(columns) == 1 else f"{title}: {len(columns)} runs"


def _run(grid: Grid, column: Column, name: str) -> RunOverview:
    summary, outcomes = column.summary, grid.outcomes(column) if grid.is_read else Counter()
    whole = summary if is_complete(column) or column.decision else None
    cost = summary.usage.cost if summary else math.fsum(column.costs)
    return RunOverview(
        name=name,
        folder=str(column.run.path),
        benchmark=column.run.manifest.benchmark,
        outcomes={WORDS[outcome]: outcomes[outcome] for outcome in WORDS if outcomes[outcome]},
        cost=None if cost is None or math.isnan(cost) else cost,
        tokens=summary.usage.input_tokens + summary.usage.output_tokens if summary else None,
        notes=list(_notes(grid, column)),
        metrics=whole.metrics if whole else {},
        reference_metrics=whole.reference_metrics if whole else {},
        audit=audit_of(summary) if summary and summary.audit else None,
        table=column.said.table,
    )


def _notes(grid: Grid, column: Column) -> Iterator[str]:
    if not (summary := column.summary):
        return
    unusable = grid.where(column, lambda cell: cell.outcome in ("unreadable", "truncated"))
    if zeros := (unusable & grid.scored(column)).bit_count():
        yield f"{zeros:,} item(s) are unreadable or cut off, and count as 0."
    yield from (f"{count:,} item(s) failed: {error}" for error, count in summary.errors.items())
    yield from (f"Skipped {count:,}: {reason}." for reason, count in summary.skipped.items())
    yield from summary.notes


def _contenders(standings: Sequence[Standing]) -> list[Standing]:
    return [each for each in standings if each.place and not each.is_baseline]


def _money(standings: Sequence[Standing], runs: Sequence[RunOverview]) -> Money | None:
    ranked = _contenders(standings)
    costs = {each.run: _unit_cost(runs[each.run]) for each in ranked}
    if len(ranked) < 2 or set(costs.values()) == {0}:
        return None
    buys = [
        Buy(each.run, each.place, each.figure, cost)
        for each in ranked
        if each.place and each.figure and (cost := costs[each.run]) is not None
    ]
    buys.sort(key=lambda buy: (buy.cost, buy.place))
    for buy in buys:
        buy.beaten_by = next((other.run for other in buys if _beats(other, buy)), None)
    unpriced = [runs[run].name for run, cost in costs.items() if cost is None]
    note = f"No price is known for {listed(unpriced)}. Give one with --price." if unpriced else ""
    if len(buys) < 2:
        return Money("", [], note) if any(run.outcomes for run in runs) else None
    best = ", ".join(runs[buy.run].name for buy in buys if buy.beaten_by is None)
    return Money(f"The best buys, cheapest first: {best}.", buys, note)


def _beats(one: Buy, other: Buy) -> bool:
    is_no_worse = one.cost <= other.cost and one.place <= other.place
    return is_no_worse and (one.cost, one.place) != (other.cost, other.place)


def _unit_cost(run: RunOverview) -> float | None:
    unfinished = (WORDS["not_run"], WORDS["error"])
    done = sum(count for words, count in run.outcomes.items() if words not in unfinished)
    return round(1000 * run.cost / done, 9) if run.cost is not None and done else None


def _weakness(standings: Sequence[Standing], basis: Basis) -> Weakness | None:
    """Only the ranked runs enter the averages, as the others have other items."""
    grid = basis.grid
    figures = {each.run: _subsets(basis, grid.columns[each.run]) for each in standings}
    counted = _contenders(standings) or [each for each in standings if each.place]
    means = _means([figures[each.run] for each in counted])
    anyones = _means(list(figures.values()))
    names = sorted(anyones, key=lambda name: (name not in means, means.get(name, anyones[name])))
    unfinished = [column for column in basis.columns if not is_complete(column) and grid.is_read]
    cells = {number for column in unfinished for number in set(column.cells)}
    unscored = sorted({name for n in cells for name, _ in grid.cells[n].subsets} - {*names})
    if len(names) + len(unscored) < 2:
        return None
    answer = ""
    if len(means) > 1 and not basis.columns[0].kind.ranks_models:
        answer = _weakest(means, is_average=len(counted) > 1)
    rows = [(name, [own.get(name) for own in figures.values()]) for name in names]
    return Weakness(answer, rows, unscored)


def _weakest(means: Mapping[str, float], *, is_average: bool) -> str:
    lowest = min(means.values())
    weakest = [name for name, mean in means.items() if mean == lowest]
    figure = points(lowest) + " on average" * is_average
    if len(weakest) == len(means):
        return f"No subset is weaker than another: all are at {figure}."
    return f"The weakest {'is' if len(weakest) == 1 else 'are'} {listed(weakest)}, at {figure}."


def _means(figures: Sequence[Mapping[str, Estimate]]) -> dict[str, float]:
    names = dict.fromkeys(name for own in figures for name in own)
    return {n: round(fmean(own[n].value for own in figures if n in own), 9) for n in names}


def _subsets(basis: Basis, column: Column) -> dict[str, Estimate]:
    """On the same items as the run's standing."""
    grid, shared = basis.grid, basis.shared if column in basis.ranked else None
    if column.summary and is_complete(column) and not shared:
        return column.summary.subsets
    samples = grid.subsets(column, shared or grid.scored(column)) if grid.is_read else {}
    return {name: mean_of(sample) for name, sample in samples.items()}


def _bias(standings: Sequence[Standing], runs: Sequence[RunOverview]) -> str:
    audits = {runs[s.run].name: audit for s in standings if (audit := runs[s.run].audit)}
    if len(audits) < 2:
        return "".join(audit.answer for audit in audits.values())
    if biased := [name for name, audit in audits.items() if audit.biases]:
        return f"Of {len(audits)} judges, there are signs of bias in {listed(biased)}."
    tested = sum(audit.is_tested for audit in audits.values())
    return (
        f"No sign of bias in the {tested} judge(s) tested."
        if tested
        else "No test of bias applies."
    )
