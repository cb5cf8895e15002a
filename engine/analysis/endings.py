"""How a run ended, and what to do about it."""

from msgspec import Struct

from engine.analysis.grid import Column, Grid
from engine.api.records import Summary

_REPEAT = "Repeat its command to go on."
_STOPS = {
    "interrupted": ("interrupted", "It was interrupted", _REPEAT),
    "budget": ("out of budget", "It stopped at its budget", ""),
    "server": ("server away", "It lost its server", _REPEAT),
    "replies": ("replies unusable", "Its replies could not be used, so it stopped", ""),
    "mistake": ("stopped", "A mistake stopped it", "Correct that, and repeat its command."),
    "other": ("stopped", "It stopped", "Once that is put right, repeat its command."),
}
"""For each kind of stop: a state, what happened, and advice unless the cause gives its own."""


class Ending(Struct):
    state: str
    """A few words, or none for a run that has been through all its items."""
    reason: str
    """Whole sentences, or none."""
    is_final: bool = False
    """There is nothing left to do."""


def ending_of(grid: Grid, column: Column) -> Ending:
    if (summary := column.summary) is None:
        outcomes = grid.outcomes(column)
        done = outcomes.total() - outcomes["not_run"] - outcomes["error"]
        progress = f", with {done:,} of {outcomes.total():,} items finished" * grid.is_read
        return Ending("not ended", f"It is still going, or was killed{progress}.")
    decision = summary.decision
    if summary.complete and summary.read_nothing:
        return Ending("nothing read", "None of its replies could be read, so it has no score.")
    if summary.complete:
        is_early = decision and decision.items < decision.total
        return Ending(
            "stopped by a rule" if is_early else "", decision.reason if decision else "", True
        )
    if stop := summary.stopped:
        state, happened, advice = _STOPS[stop.kind]
        cause = "" if stop.kind == "interrupted" else f": {stop.reason.rstrip('.')}"
        return Ending(state, f"{happened} {_progress(summary)}{cause}. {advice}".strip())
    if decision and decision.outcome == "unfinished":
        return Ending("incomplete", f"{decision.reason} {_REPEAT}")
    if summary.counts.not_run or summary.rows_left:
        return Ending("incomplete", f"It stopped {_progress(summary)}. {_REPEAT}")
    failed = f"{summary.counts.error:,} of its {summary.counts.planned:,} items failed."
    advice = "Repeat its command to try them again."
    if summary.refused == summary.counts.error:
        advice = "The server will always refuse them. To finish without them, add --accept-refused."
    return Ending("has errors", f"{decision.reason if decision else ''} {failed} {advice}".strip())


def _progress(summary: Summary) -> str:
    """A rule leaves in the folder only the items that it counted."""
    counts = summary.counts
    done = counts.planned - counts.not_run - counts.error
    if summary.rows_left:
        return f"after {done:,} items"
    total = summary.decision.total if summary.decision else counts.planned
    return f"after {done:,} of {total:,} items"
