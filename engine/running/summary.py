"""A summary, as a pure function of a run's manifest and results."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from engine.api import options
from engine.api.benchmark import Benchmark, FinishedRun
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.contract import checked_scores
from engine.api.records import FREE, Counts, Decision, Estimate, Item, Result, Summary
from engine.calls.caps import SMALLER_CAP
from engine.calls.faults import SYSTEM_ROLE
from engine.errors import RunStopped
from engine.running import intake
from engine.storage.folder import Folder
from engine.storage.journal import FreshResults, Results, TemporaryJournal
from engine.storage.log import cannot_write, replace_json
from engine.storage.manifest import Manifest

_KINDS_OF_ERROR_COUNTED = 1000
_KINDS_OF_ERROR_SHOWN = 3


class _Tallied:
    """Results that count themselves on the benchmark's first whole pass, which saves a pass."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = results
        self.counts: Counts | None = None
        self.usage = FREE
        self.errors: Counter[str] = Counter()
        self.refused = 0

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results) if self.counts else self._count()

    def _count(self) -> Iterator[Result]:
        statuses, usage, errors = Counter[str](), FREE, Counter[str]()
        refused = 0
        for result in self._results:
            refused += result.refused
            statuses[result.status] += 1
            usage += result.usage
            if result.error and (result.error in errors or len(errors) < _KINDS_OF_ERROR_COUNTED):
                errors[result.error] += 1
            yield result
        self.counts = Counts(**statuses, planned=statuses.total())
        self.usage, self.errors, self.refused = usage, errors, refused


def conclude(
    benchmark: Benchmark,
    manifest: Manifest,
    journal: TemporaryJournal,
    *,
    rows_left: bool = False,
    is_fresh: bool = False,
    items: Callable[[], Iterator[Item[Any]]] | None = None,
) -> Summary:
    """Summarise, save, and let the benchmark write its own files. Call it in a worker thread.

    `items` gives the run's items, if they are not to be read from its data.
    """
    journal.sync()
    folder = journal.path if isinstance(journal, Folder) else None
    kind = FreshResults if is_fresh else Results
    with closing(kind(journal.selection, journal.results)) as results:
        summary = replace(summarize(benchmark, manifest, results), rows_left=rows_left)
        if folder:
            replace_json(folder / "run.json", manifest)
            replace_json(folder / "summary.json", summary)
        if items is None and (manifest.decision or intake.is_shuffled(benchmark)):
            items = partial(intake.sampled_in_thread, benchmark, journal.selection)
        items = items or partial(intake.items_in_thread, benchmark)
        try:
            _write_own_files(benchmark, FinishedRun(folder, summary, results, items))
        except RunStopped as stopped:
            stopped.summary = summary
            raise
    return summary


def _write_own_files(benchmark: Benchmark, run: FinishedRun) -> None:
    try:
        benchmark.write_files(run)
    except OSError as error:
        raise cannot_write(error.filename or run.folder, error) from error


def summarize(benchmark: Benchmark, manifest: Manifest, results: Iterable[Result]) -> Summary:
    tallied = _Tallied(results)
    scores = asdict(checked_scores(benchmark.summarize(tallied)))
    if not tallied.counts:
        for _ in tallied:
            pass
    assert tallied.counts
    scores["notes"] = [*scores["notes"], *_look_alikes(scores["subsets"]), *_notes(manifest)]
    accepted = _accepts_refused(benchmark) and 0 < tallied.refused < tallied.counts.planned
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
        benchmark=manifest.benchmark,
        counts=tallied.counts,
        usage=tallied.usage,
        skipped=manifest.skipped,
        errors=dict(tallied.errors.most_common(_KINDS_OF_ERROR_SHOWN)),
        refused=tallied.refused,
        refusals_accepted=accepted,
        **scores,
    )


def _accepts_refused(benchmark: Benchmark) -> bool:
    is_chat = isinstance(benchmark, ChatBenchmark)
    return is_chat and bool(options.inherited(benchmark, ChatBenchmark, "accept_refused"))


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
    if manifest.unshown:
        yield (
            "This folder was begun by release 0.1, and keeps its reading of the rows, which does "
            f"not show the model {', '.join(manifest.unshown)}. A new --out would show everything."
        )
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
