"""Compares runs item by item, and decides a gate."""

import math
from bisect import bisect_left
from os import PathLike
from pathlib import Path
from typing import Literal

from msgspec import Struct

from engine.analysis.cells import Cell
from engine.analysis.endings import ending_of
from engine.analysis.fairness import Basis, basis_of, have_same_data
from engine.analysis.grid import Column, Grid, Items, places_of
from engine.analysis.items import name_of
from engine.analysis.margins import Finding, Spread, are_rivals, paired_difference
from engine.api.records import Estimate
from engine.errors import InputError

Gate = Literal["passed", "regression", "inconclusive"]

_MOST_ITEMS_ADVISED = 10**8


class Flips(Struct):
    count: int = 0
    ids: list[str] = []


class Comparison(Struct, kw_only=True):
    """Differences are this run's score less the baseline's, on the items that both finished."""

    baseline: str
    run: str
    items: int
    baseline_score: float
    score: float
    difference: Estimate
    finding: Finding
    decided: str | None = None
    """What a race or a gate found. If it compared these two runs, `difference` is its own."""
    subsets: dict[str, Estimate]
    gained: Flips
    lost: Flips
    unfinished_in_baseline: int
    unfinished: int
    unproven: int = 0
    """The items that a run has not scored, or lacks, and that could change a gate."""
    gate: Gate | None = None
    items_to_decide: int | None = None
    """For an inconclusive gate, about how many items would decide it if the rates held."""
    notes: list[str] = []


def compare(
    baseline: str | PathLike[str],
    *runs: str | PathLike[str],
    max_drop: float | None = None,
    flips: int = 20,
) -> list[Comparison]:
    """Compare each run's folder with the baseline's. This blocks while it reads them.

    With `max_drop`, each comparison has a `gate`. `flips` is how many ids to list each way.
    Raises `InputError` if a folder is not a run's, or if the runs are not on the same data.
    """
    if not runs:
        raise InputError("give a baseline, and at least one run to compare with it")
    if max_drop is not None and not 0 <= max_drop < 1:
        raise InputError("`max_drop` is a fraction from 0 to 1: two points are 0.02")
    with Grid([Path(path).expanduser() for path in (baseline, *runs)]) as grid:
        first, *others = grid.columns
        for other in others:
            _check_data(first, other)
        grid.read_once()
        basis = basis_of(grid, grid.columns)
        return [_Pair(basis, first, other).compare(max_drop, flips) for other in others]


def _check_data(baseline: Column, other: Column) -> None:
    if not have_same_data(baseline, other):
        raise InputError(
            f"{baseline.run.path} and {other.run.path} are not on the same data: "
            f"{_sizes(baseline, other)}"
        )


def _sizes(baseline: Column, other: Column) -> str:
    sizes = f"{baseline.selected.bit_count():,} and {other.selected.bit_count():,}"
    shared = (baseline.selected & other.selected).bit_count()
    return f"they have {sizes} items, of which {shared:,} are the same"


class _Pair:
    def __init__(self, basis: Basis, baseline: Column, other: Column) -> None:
        self._grid, self._baseline, self._other = basis.grid, baseline, other
        self._margin = basis.margin(other, baseline)
        self._comparisons = basis.comparisons(other, baseline)
        self._differences = self._grid.scores(other, self._margin.items, less=baseline)
        self._unfinished = [self._unfinished_in(column) for column in (baseline, other)]
        self._open = self._open_items()
        numbers = {*baseline.cells, *other.cells}
        scores = [0.0, 1.0, *(self._grid.cells[number].score or 0.0 for number in numbers)]
        self._range = min(scores), max(scores)
        """What an item might have scored. A checklist or a function can give any score."""

    def compare(self, max_drop: float | None, most_ids: int) -> Comparison:
        found, count = self._margin, len(self._differences)
        if not (count or self._open):
            raise InputError(
                f"{self._other.run.path} has no item with a score of its own to compare"
            )
        before = self._grid.scores(self._baseline, found.items).mean if count else 0.0
        subsets = self._grid.subsets(self._other, found.items, less=self._baseline)
        tests = self._comparisons * len(subsets)
        gate = None if max_drop is None else self._gate(max_drop)
        is_short_of_items = gate == "inconclusive" and not (self._open or found.decision)
        return Comparison(
            baseline=str(self._baseline.run.path),
            run=str(self._other.run.path),
            items=count,
            baseline_score=before,
            score=before + (self._differences.mean if count else 0.0),
            difference=found.difference,
            finding=found.finding,
            decided=self._decided(),
            subsets={name: paired_difference(sample, tests) for name, sample in subsets.items()},
            gained=self._flips(1, most_ids),
            lost=self._flips(-1, most_ids),
            unfinished_in_baseline=self._unfinished[0].bit_count(),
            unfinished=self._unfinished[1].bit_count(),
            unproven=self._open.bit_count(),
            gate=gate,
            items_to_decide=self._to_decide(max_drop or 0) if is_short_of_items else None,
            notes=self._notes(),
        )

    def _unfinished_in(self, column: Column) -> Items:
        """An item that is scored jointly with others has no credit of its own, but is finished."""

        def is_unfinished(cell: Cell) -> bool:
            return cell.score is None and cell.outcome != "scored"

        return (
            self._grid.where(column, is_unfinished) & self._baseline.selected & self._other.selected
        )

    def _open_items(self) -> Items:
        """Those that could change a gate. A random sample speaks for the items that it lacks."""
        before, after = self._baseline, self._other
        items = self._unfinished[0] | self._unfinished[1]
        if not _is_sample(after):
            items |= before.selected & ~after.selected
        if before.run.manifest.options.get("limit") and not _is_sample(before):
            items |= after.selected & ~before.selected
        return items

    def _flips(self, sign: int, most_ids: int) -> Flips:
        changes = zip(places_of(self._margin.items), self._differences.values, strict=True)
        places = [place for place, change in changes if sign * change > 0]
        return Flips(len(places), [name_of(self._baseline.header(p)) for p in places[:most_ids]])

    def _decided(self) -> str | None:
        if decision := self._margin.decision:
            return f"{decision.cell}: {decision.reason}" if decision.cell else decision.reason
        if not are_rivals(self._baseline, self._other):
            return None
        decisions = filter(None, (self._other.decision, self._baseline.decision))
        return " ".join(f"{each.cell}: {each.reason}" for each in decisions)

    def _notes(self) -> list[str]:
        notes = []
        for column in (self._baseline, self._other):
            ending = ending_of(self._grid, column)
            if not ending.is_final:
                notes.append(f"{column.run.path}: {ending.reason}")
            elif ending.state and not self._decided():
                notes.append(
                    f"{column.run.path} was stopped by a rule: {ending.reason} "
                    "Only the rule's own interval allows for that stop."
                )
        if self._baseline.selected != self._other.selected:
            notes.append(
                f"Only the items in both are compared: {_sizes(self._baseline, self._other)}."
            )
        return notes

    def _gate(self, max_drop: float) -> Gate:
        """Decide the gate. An unfinished item could have scored anything, so it never helps."""
        difference, items = self._margin.difference, len(self._differences)
        if self._margin.decision:  # its interval allows for those items, and may end at the drop
            if difference.low >= -max_drop:
                return "passed"
            return "regression" if difference.high <= -max_drop else "inconclusive"
        worst = best = 0.0
        for place in places_of(self._open):
            before, after = self._bounds(self._baseline, place), self._bounds(self._other, place)
            worst, best = worst + after[0] - before[1], best + after[1] - before[0]
        allowed = -max_drop * (items + self._open.bit_count())
        if items and difference.low * items + worst >= allowed:
            return "passed"
        return "regression" if difference.high * items + best < allowed else "inconclusive"

    def _bounds(self, column: Column, place: int) -> tuple[float, float]:
        score = self._grid.cells[column.cells[place]].score
        return self._range if score is None else (score, score)

    def _to_decide(self, max_drop: float) -> int | None:
        items, found = len(self._differences), Spread.of(self._differences)

        def decides(size: int) -> bool:
            difference = found.times(size / items).interval(self._comparisons)
            return not difference.low < -max_drop <= difference.high

        needed = bisect_left(range(_MOST_ITEMS_ADVISED), True, lo=items, key=decides)
        if needed >= _MOST_ITEMS_ADVISED:
            return None
        unit: int = 10 ** max(len(str(needed)) - 2, 0)
        return math.ceil(needed / unit) * unit


def _is_sample(column: Column) -> bool:
    options = column.run.manifest.options
    return bool(column.decision or (options.get("shuffle") is True and options.get("limit")))
