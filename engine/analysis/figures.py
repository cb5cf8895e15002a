"""How figures are written, in the terminal and in reports alike."""

from collections.abc import Sequence

from engine.api.records import Estimate, Summary


def percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"


def interval(figure: Estimate) -> str:
    return f"{100 * figure.low:.1f} to {100 * figure.high:.1f}"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:.4f}" if 0 < cost < 1 else f"${cost:,.2f}"


def headline(summary: Summary) -> tuple[str, Estimate] | None:
    return next(iter(summary.metrics.items()), None)


def share_counted_as_zero(summary: Summary) -> float:
    """The share of items that count as 0 only because they were not scored."""
    counts = summary.counts
    missing = counts.planned - counts.scored - summary.unscored
    return missing / counts.planned if missing else 0.0


def points(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def listed(names: Sequence[str], most: int = 3) -> str:
    if len(names) > most:
        return f"{names[0]} and {len(names) - 1} others"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
