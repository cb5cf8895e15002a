"""A summary, as a pure function of a run's manifest and results."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import asdict, replace

from engine.api.benchmark import Benchmark, FinishedRun
from engine.api.contract import checked_scores
from engine.api.records import FREE, Counts, Decision, Estimate, Item, Result, Scores, Stop, Summary
from engine.api.stats import EmptySample
from engine.calls.billing import BudgetReached
from engine.calls.caps import SMALLER_CAP
from engine.calls.control import Interrupted, ServerAway
from engine.calls.faults import SYSTEM_ROLE
from engine.errors import ItemError, RunStopped, describe
from engine.running.plan import chat_options
from engine.running.replies import RepliesUnusable
from engine.storage.folder import Store
from engine.storage.log import cannot_write
from engine.storage.manifest import Manifest
from engine.storage.results import Results
from engine.text import encodable

_KINDS_OF_ERROR_COUNTED = 1000
_KINDS_OF_ERROR_SHOWN = 3


class _Tallied:
    """Results that count themselves on the benchmark's first whole pass, which saves a pass."""

    def __init__(self, results: Iterable[Result], started_at: float) -> None:
        self._results = results
        self._started_at = started_at
        self.counts: Counts | None = None
        self.usage = FREE
        self.errors: Counter[str] = Counter()
        self.refused = self.reused = self.unscored = 0
        self.reused_since = started_at

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results) if self.counts else self._count()

    def _count(self) -> Iterator[Result]:
        statuses, usage, errors = Counter[str](), FREE, Counter[str]()
        refused = reused = unscored = 0
        for result in self._results:
            if (at := result.finished_at) and at < self._started_at and result.status != "error":
                reused, self.reused_since = reused + 1, min(at, self.reused_since)
            refused += result.refused
            unscored += result.score is None and result.status != "scored"
            statuses[result.status] += 1
            usage += result.usage
            if result.error and (result.error in errors or len(errors) < _KINDS_OF_ERROR_COUNTED):
                errors[result.error] += 1
            yield result
        self.counts = Counts(**statuses, planned=statuses.total())
        self.usage, self.errors, self.refused, self.reused = usage, errors, refused, reused
        self.unscored = unscored


class _InOrder:
    def __init__(self, results: Results) -> None:
        self._results = results

    def __iter__(self) -> Iterator[Result]:
        return self._results.in_order()


def conclude(
    benchmark: Benchmark,
    store: Store,
    items: Callable[[], Iterator[Item[Any]]],
    *,
    rows_left: bool = False,
) -> Summary:
    """Summarise, save, and let the benchmark write its own files. Call it in a worker thread."""
    store.sync()
    results = _InOrder(store.results)
    summary = replace(summarize(benchmark, store.manifest, results), rows_left=rows_left)
    store.save_manifest()
    store.save_summary(summary)
    try:
        _write_own_files(benchmark, FinishedRun(store.path, summary, results, items))
    except RunStopped as stopped:
        stopped.summary = summary
        raise
    return summary


def stop_of(cause: Exception | None) -> Stop | None:
    if cause is None:
        return None
    reason = encodable(describe(cause))
    match cause:
        case Interrupted():
            return Stop("interrupted", reason)
        case BudgetReached():
            return Stop("budget", reason)
        case ServerAway():
            return Stop("server", reason)
        case RepliesUnusable():
            return Stop("replies", reason)
    return Stop("other" if isinstance(cause, RunStopped | ItemError) else "mistake", reason)


def _write_own_files(benchmark: Benchmark, run: FinishedRun) -> None:
    try:
        benchmark.write_files(run)
    except OSError as error:
        raise cannot_write(error.filename or run.folder, error) from error


def scores_of(benchmark: Benchmark, results: Iterable[Result]) -> Scores:
    """There are no figures if failures have left the benchmark nothing to take a mean of."""
    try:
        return checked_scores(benchmark.summarize(results))
    except EmptySample:
        if any(result.score is None and result.status != "scored" for result in results):
            return Scores()
        raise


def summarize(benchmark: Benchmark, manifest: Manifest, results: Iterable[Result]) -> Summary:
    tallied = _Tallied(results, manifest.started_at)
    scores = asdict(scores_of(benchmark, tallied))
    if not tallied.counts:
        for _ in tallied:
            pass
    assert tallied.counts
    scores["notes"] = [*scores["notes"], *_look_alikes(scores["subsets"]), *_notes(manifest)]
    accepted = (
        chat_options(benchmark).accept_refused and 0 < tallied.refused < tallied.counts.planned
    )
    if accepted:
        scores["notes"].append(
            f"The server refused {tallied.refused:,} item(s), which were accepted as errors. "
            f"The commonest error: {tallied.errors.most_common(1)[0][0]}"
        )
    if decision := manifest.decision:
        scores["notes"].insert(0, decision.reason)
        scores["metrics"] = _with_headline(decision, scores["metrics"])
    return Summary(
        decision=decision,
        stopped=manifest.stopped,
        reused=tallied.reused,
        reused_since=tallied.reused_since if tallied.reused else None,
        benchmark=manifest.benchmark,
        counts=tallied.counts,
        usage=tallied.usage,
        skipped=manifest.skipped,
        errors=dict(tallied.errors.most_common(_KINDS_OF_ERROR_SHOWN)),
        unscored=tallied.unscored,
        refused=tallied.refused,
        refusals_accepted=accepted,
        **scores,
    )


def _with_headline(decision: Decision, metrics: dict[str, Estimate]) -> dict[str, Estimate]:
    """An ordinary interval is too narrow for a run that stopped because of what it saw."""
    if decision.estimate is None or not decision.metric:
        return metrics
    return {decision.metric: decision.estimate} | metrics | {decision.metric: decision.estimate}


def _look_alikes(subsets: Iterable[str]) -> Iterator[str]:
    """A slip in typing one makes another subset, which can move a weighted figure."""
    seen: dict[str, str] = {}
    for name in subsets:
        plain = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")
        if (other := seen.setdefault(plain, name)) != name:
            yield f"The subsets {other!r} and {name!r} are spelt differently, so are scored apart."


def _notes(manifest: Manifest) -> Iterator[str]:
    if manifest.layouts:
        yield f"The rows were read as {'; and as '.join(manifest.layouts)}."
    for model, parameters in manifest.dropped.items():
        if names := " and ".join(
            name for name in parameters if name not in (SYSTEM_ROLE, SMALLER_CAP)
        ):
            yield f"{model} was asked without the default {names}, which it refuses."
        if SMALLER_CAP in parameters:
            yield f"{model} has no room for the default max_tokens, so it got a limit that fits."
        if SYSTEM_ROLE in parameters:
            yield f"{model} refuses the system role, so the system prompt began the user's turn."
    for observed in manifest.observed.values():
        yield from observed.notes.values()
    for model, addresses in manifest.endpoints.items():
        if len(addresses) > 1:
            yield f"{model} has had several addresses in this folder: {', '.join(addresses)}."
