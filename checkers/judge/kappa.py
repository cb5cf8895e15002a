"""Cohen's kappa: agreement beyond what two raters' habits would give by chance."""

from collections import Counter
from collections.abc import Callable, Iterable

from engine.records import Estimate
from engine.stats import Sample, margin_of

Rated = tuple[str | None, str, str | None]
"""The judge's category (`None` agrees with nothing), the label's, and the item's group."""


def kappa(rated: Callable[[], Iterable[Rated]]) -> Estimate | None:
    """`None` when both raters only ever say one and the same thing, which leaves it undefined."""
    cells = Counter((verdict, label) for verdict, label, _ in rated())
    total = cells.total()
    judged, labelled = Counter[str | None](), Counter[str | None]()
    for (verdict, label), count in cells.items():
        judged[verdict] += count
        labelled[label] += count
    by_chance = sum(judged[name] * labelled[name] for name in labelled)
    if by_chance == total**2:
        return None
    expected = by_chance / total**2
    observed = sum(count for (verdict, label), count in cells.items() if verdict == label) / total
    value = (observed - expected) / (1 - expected)
    # The delta method: each item's first-order effect on kappa, which clusters like a mean.
    effects = Sample()
    for verdict, label, group in rated():
        habits = (labelled[verdict] + judged[label]) / total
        effects.add(((verdict == label) - (1 - value) * habits) / (1 - expected), group)
    margin = margin_of(effects)
    # With no disagreement in sight that margin is nil, so allow for three that were missed.
    unseen = 3 / total / (1 - expected) if observed == 1 else 0.0
    return Estimate(value, max(-1.0, value - margin - unseen), min(1.0, value + margin))
