"""Which runs can be ranked together, and on which items."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

from msgspec import Struct
from msgspec.structs import replace

from engine.analysis.grid import Column, Grid, Items
from engine.analysis.margins import Margin, are_rivals, margin

_NEARLY_ALL = 0.9
"""A run with a smaller share of the largest run's items is set apart."""
_SHARE_OF_SAMPLE = 0.25
_SMALLEST_SAMPLE = 20


class Basis(Struct):
    grid: Grid
    columns: Sequence[Column]
    ranked: Sequence[Column]
    """Those that are left out change no figure of these."""
    shared: Items | None = None
    """The items that all the ranked runs are scored on, unless each keeps its own headline."""
    is_sample: bool = False

    def comparisons(self, *pair: Column) -> int:
        """How many margins must hold at once, with that between these two runs."""
        if all(column in self.ranked for column in pair):
            return max(len(self.ranked) - 1, 1)
        return max(len(self.columns) - max(len(self.ranked), 1), 1)

    def margin(self, run: Column, other: Column) -> Margin:
        items = self.grid.scored(run) & self.grid.scored(other)
        are_ranked = run in self.ranked and other in self.ranked
        if are_ranked and self.is_sample:
            items &= self.shared or 0
        found = margin(self.grid, run, other, items, self.comparisons(run, other))
        is_fair = are_ranked or all(_is_through(self.grid, each) for each in (run, other))
        return found if is_fair or found.decision else replace(found, finding="unfinished")


def basis_of(grid: Grid, columns: Sequence[Column]) -> Basis:
    """Rank the runs that have nearly all the items, or else those that share a random sample."""
    if are_rivals(*columns):
        return Basis(grid, columns, [])
    entered = [column for column in columns if not has_gate(column)]
    entered = [column for column in entered if not is_baseline(column)] or entered
    peers = _peers(grid, [column for column in entered if _is_through(grid, column)])
    if len(peers) < 2 <= len(entered) and (sample := _on_a_sample(grid, columns, entered)):
        return sample
    selections = {column.selected for column in peers if not _is_precise(column)}
    if len(selections) <= 1 and all(map(is_complete, peers)):
        return Basis(grid, columns, peers)
    shared = reduce(and_, map(grid.scored, peers)) if grid.is_read else 0
    return Basis(grid, columns, peers if shared else [], shared or None)


def have_same_data(one: Column, other: Column) -> bool:
    """Whether most of the smaller run's items are in the other. Samples may share only a few."""
    shared = (one.selected & other.selected).bit_count()
    are_samples = all(c.decision or c.run.manifest.options.get("shuffle") for c in (one, other))
    smaller = min(one.selected.bit_count(), other.selected.bit_count())
    return shared > (0 if are_samples else smaller / 2)


def is_complete(column: Column) -> bool:
    return bool(column.summary and column.summary.complete and not column.summary.read_nothing)


def is_baseline(column: Column) -> bool:
    """Whether its model is only a point of reference, such as `baseline/length`."""
    return column.run.model.startswith("baseline/")


def has_gate(column: Column) -> bool:
    options = column.run.manifest.options
    return any(options.get(name) is not None for name in ("against", "min_score"))


def _is_through(grid: Grid, column: Column) -> bool:
    """Whether the run has tried all its items, and not all have failed."""
    if (summary := column.summary) is None or summary.complete:
        return is_complete(column)
    is_cut_short = summary.rows_left or (
        column.decision and column.decision.outcome == "unfinished"
    )
    counts = summary.counts
    return not (counts.not_run or is_cut_short) and counts.error < counts.planned


def _is_precise(column: Column) -> bool:
    """Its headline is an estimate for the whole data set, however few items that took."""
    return bool(column.decision and column.decision.outcome == "reached")


def _peers(grid: Grid, through: Sequence[Column]) -> list[Column]:
    done = {
        column: column.selected if is_complete(column) else grid.scored(column)
        for column in through
        if column.summary and column.summary.metrics and not _is_precise(column)
    }
    largest = max(done.values(), key=int.bit_count, default=0)
    totals = [column.decision.total for column in through if column.decision]
    needed = _NEARLY_ALL * max([largest.bit_count(), *totals])
    near = [column for column, items in done.items() if (items & largest).bit_count() >= needed]
    # Runs that are complete on the same items keep their figures, whoever else is near.
    alike = [c for c in near if is_complete(c) and c.selected == largest]
    near = [c for c in near if len(alike) < 2 or c.selected & largest == largest]
    return [column for column in through if column in near or _is_precise(column)]


def _on_a_sample(grid: Grid, columns: Sequence[Column], entered: Sequence[Column]) -> Basis | None:
    """A run in its file's order has a gap almost at the start of the shuffled order."""
    if not grid.is_read:
        return None
    whole = max(entered, key=lambda column: column.selected.bit_count())
    samples = {column: grid.sampled(column, whole) & grid.scored(column) for column in entered}
    longest = max(map(int.bit_count, samples.values()))
    needed = max(_SHARE_OF_SAMPLE * longest, _SMALLEST_SAMPLE)
    ranked = [column for column, items in samples.items() if items.bit_count() >= needed]
    shared = reduce(and_, (samples[column] for column in ranked)) if len(ranked) > 1 else 0
    return Basis(grid, columns, ranked, shared, is_sample=True) if shared else None
