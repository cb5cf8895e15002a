"""The table of a race: who was dropped, when and by whom, and what that saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from engine.analysis.figures import dollars, headline, interval, percent
from engine.analysis.standings import conclusions_of
from engine.api.records import Progress, Summary
from engine.cli.terminal import plain, print_table


class Cell(NamedTuple):
    title: str
    out: Path
    summary: Summary | None
    progress: Progress
    """It also counts the few items that were under way when the cell ended."""


def print_race(cells: Sequence[Cell]) -> None:
    """Those that lasted longest come first, and only a winner has a place."""
    raced = [cell for cell in cells if cell.summary and cell.summary.decision]
    found = conclusions_of([cell.out for cell in raced], [cell.title for cell in raced])
    rows = [_row(s.place, raced[s.run]) for each in found for s in each.standings]
    rows += [_row(None, cell) for cell in cells if cell not in raced]
    header = ["#", "run", "result", "folder", "items", found[0].metric if found else "score"]
    print_table([*header, "95% interval", "behind by", "cost"], rows, left=4)
    print()
    for answer in (answer for each in found for answer in each.answers):
        print(plain(answer))
    print(f"Each score is on the items that its run reached. {_savings(cells)}")


def _row(place: int | None, cell: Cell) -> list[str]:
    cost = dollars(cell.progress.cost)
    if not (cell.summary and (decision := cell.summary.decision)):
        return ["-", cell.title, "stopped", str(cell.out), "0", "", "", "", cost]
    result = f"dropped by {decision.by}" if decision.by else decision.outcome
    counts = cell.summary.counts
    lost = {"failed": counts.error, "unreadable": counts.unreadable, "truncated": counts.truncated}
    result += "".join(f", {count:,} {status}" for status, count in lost.items() if count)
    best = headline(cell.summary)
    figures = [percent(best[1].value), interval(best[1])] if best else ["", ""]
    gap = percent(-decision.difference.value) if decision.difference else ""
    items = f"{decision.items:,}/{decision.total:,}"
    return [str(place or "-"), cell.title, result, str(cell.out), items, *figures, gap, cost]


def _savings(cells: Sequence[Cell]) -> str:
    decisions = [cell.summary and cell.summary.decision for cell in cells]
    costs = [cell.progress.cost for cell in cells]
    spent = None if None in costs else sum(filter(None, costs))
    if not all(each and each.outcome in ("won", "tied", "dropped") for each in decisions):
        return f"The race is not decided. Total cost: {dollars(spent)}."
    total = max(each.total for each in decisions if each)
    done, whole = sum(cell.progress.done for cell in cells), total * len(cells)
    line = f"The race took {done:,} of {whole:,} items and saved {1 - done / whole:.0%}."
    if not spent:
        return line
    in_full = sum((cell.progress.cost or 0.0) * total / cell.progress.done for cell in cells)
    return f"{line} It cost {dollars(spent)}, where all would have cost about {dollars(in_full)}."
