"""`engine export --scores`: a row for each run, with a suite's in the order of its grid."""

from collections import Counter
from collections.abc import Iterator, Sequence

from engine.analysis.export import Export, Row
from engine.analysis.figures import headline
from engine.analysis.items import summary_of
from engine.analysis.suites import layouts_of
from engine.storage.folder import SavedRun
from engine.storage.suite import Place

_COLUMNS = {
    **dict.fromkeys(("model", "name", "metric"), "string"),
    **dict.fromkeys(("value", "low", "high", "cost"), "double"),
}


def of_scores(runs: Sequence[SavedRun]) -> Export:
    rows = list(_rows(runs))
    return Export(list(_COLUMNS), lambda: iter(rows), _COLUMNS)


def _rows(runs: Sequence[SavedRun]) -> Iterator[Row]:
    others, taken = {run.path: run for run in runs}, Counter[Place]()
    for layout, folders in layouts_of(list(others)):
        failures = dict(layout.failures)
        for place in (Place(model, name) for model in layout.models for name in layout.names):
            if place in folders or place in failures:
                run = others.pop(folders[place]) if place in folders else None
                taken[place] += 1
                yield _row(place, run, has_score=place not in (*failures, *layout.baselines))
    places = {run: Place(run.model, run.manifest.benchmark) for run in others.values()}
    taken.update(places.values())
    for run, place in places.items():
        yield _row(Place(place.model, str(run.path)) if taken[place] > 1 else place, run)


def _row(place: Place, run: SavedRun | None, *, has_score: bool = True) -> Row:
    """A run that is not complete has no figure, as a part of its items may be the easier part."""
    row: Row = dict.fromkeys(_COLUMNS) | {"model": place.model, "name": place.name}
    if not (summary := run and summary_of(run)):
        return row
    is_whole = has_score and summary.complete and not summary.read_nothing
    if is_whole and (best := headline(summary)):
        metric, figure = best[0].removesuffix(f"/{place.model}"), best[1]
        row |= {"metric": metric, "value": figure.value, "low": figure.low, "high": figure.high}
    return row | {"cost": summary.usage.cost}
