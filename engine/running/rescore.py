"""Scoring a run's saved replies again, with no request."""

import logging
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import aclosing, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec
from msgspec.structs import replace

from engine import plugins
from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.records import Decision, Item, ItemHeader, Summary
from engine.calls.caps import Caps
from engine.calls.members import Member
from engine.datasets.rows import Data
from engine.digests import digest
from engine.errors import InputError
from engine.running import intake
from engine.running.evaluation import LocalEvaluator
from engine.running.ports import PortBuilder
from engine.running.replies import LEARNT_LATE
from engine.running.resources import Resources
from engine.running.resuming import as_first_run
from engine.running.summary import conclude
from engine.scheduling.task_pool import TaskPool
from engine.storage.folder import Folder, SavedRun
from engine.storage.inputs import INPUTS, KeptInput, Key, data_of, key_of, row_of
from engine.storage.journal import item_key
from engine.storage.log import Index, Log
from engine.storage.manifest import Manifest, read_manifest
from engine.threads import in_thread

log = logging.getLogger("engine")

_GIVEN_ROWS = "<rows>"

_Selected = tuple[Item[Any], ItemHeader]


class Rescoring:
    """An item whose replies are not all saved, or whose row has changed, keeps what it has.

    The items are read from the run's data or, if that is gone, from the inputs that it kept.
    """

    def __init__(self, path: Path, resources: Resources) -> None:
        self._resources = resources
        self._path = path
        self.changed = self.unavailable = 0

    async def run(self) -> Summary:
        manifest = read_manifest(self._path)
        benchmark = intake.reading_as(_rebuild(manifest, self._path), manifest)
        first = intake.reading_as(as_first_run(benchmark, manifest), manifest)
        for observed in manifest.observed.values():
            observed.notes.pop(LEARNT_LATE, None)
        with (
            closing(Folder(self._path, manifest, selection=None)) as self._folder,
            SavedRun(self._path) as saved,
        ):
            if is_readable := await self._has_data(first, manifest):
                items = self._from_data(first, manifest, saved)
            else:
                items = self._from_kept_inputs(first)
            await self._replay(first, manifest, items)
            if manifest.decision and self.changed:
                manifest.decision = _outdated(manifest.decision)
            kept = None if is_readable else partial(_only_items, first, self._path)
            return await in_thread(partial(conclude, benchmark, manifest, self._folder, items=kept))

    async def _has_data(self, benchmark: Benchmark, manifest: Manifest) -> bool:
        """Raises `InputError` if the data cannot be read and the run kept no inputs."""
        kept = self._path / INPUTS
        if (problem := await self._problem_with_data(benchmark, manifest)) is None:
            return True
        if not (kept.is_file() and kept.stat().st_size):
            advice = f"if the data has moved, repeat the run's command with --out {self._path}"
            is_given = _GIVEN_ROWS in manifest.options.values()
            raise InputError(f"{problem}; {'it kept no copy of them' if is_given else advice}")
        log.warning("Using the inputs that the run kept: %s", problem)
        return False

    async def _problem_with_data(self, benchmark: Benchmark, manifest: Manifest) -> str | None:
        if _GIVEN_ROWS in manifest.options.values():
            return f"{self._path} was given its rows in Python, so they cannot be read again"
        try:
            async with aclosing(intake.read_items(benchmark, Data())) as items:
                async for _ in items:
                    pass
        except InputError as error:
            return str(error)
        return None

    async def _from_data(
        self, benchmark: Benchmark, manifest: Manifest, saved: SavedRun
    ) -> AsyncGenerator[_Selected, None]:
        is_sample = bool(manifest.decision) or intake.is_shuffled(benchmark)
        source = intake.without_limit(benchmark) if is_sample else benchmark
        selection = saved.selection()
        async with aclosing(intake.read_items(source, Data())) as items:
            async for item in items:
                head = intake.header_of(item)
                if (selected := selection.get(item_key(head))) and selected.input == head.input:
                    yield item, selected
                else:
                    self.unavailable += bool(selected) or not is_sample

    async def _from_kept_inputs(self, benchmark: Benchmark) -> AsyncGenerator[_Selected, None]:
        with closing(_kept_items(benchmark, self._path)) as items:
            for selected in items:
                yield selected

    async def _replay(
        self, benchmark: Benchmark, manifest: Manifest, items: AsyncGenerator[_Selected, None]
    ) -> None:
        members = _members(benchmark, manifest)
        builder = PortBuilder(benchmark.needs(), members, self._resources, None)
        vars(benchmark)["_cheapest_first"] = manifest.cheapest_first
        async with builder.open(self._folder) as opened, aclosing(items):
            self._evaluator = LocalEvaluator(benchmark, opened)
            await TaskPool(opened.concurrency).map(items, self._rescore)

    async def _rescore(self, selected: _Selected) -> None:
        item, head = selected
        earlier = self._folder.earlier_result(head)
        if earlier and earlier.refused:  # it never had a reply, and no new run would give it one
            return
        result, _ = await self._evaluator.evaluate(item, head)
        if result.status == "error":
            self.unavailable += 1
            return
        result = replace(result, finished_at=(earlier or result).finished_at)
        if digest(result) != digest(earlier):
            self._folder.add_result(result)
            self.changed += 1


def _kept_items(benchmark: Benchmark, path: Path) -> Generator[_Selected, None, None]:
    """The run's items in order, with their data as the type that `items` declares for it."""
    kind = _type_of_data(benchmark)
    with (
        closing(Log.for_reading(path / "items.jsonl")) as selection,
        closing(Log.for_reading(path / INPUTS)) as inputs,
        closing(Index(inputs, KeptInput, Key, key_of)) as index,
    ):
        for head in selection.records(ItemHeader):
            if (line := index.get(key_of(head))) is None:
                raise InputError(f"{path} did not keep the input of {head.id}")
            orders = {frozenset(each): list(each) for each in _objects_in(row_of(line, inputs))}
            yield _restored(_reordered(data_of(line, inputs), orders), kind, head), head


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(each)


def _reordered(value: Any, orders: Mapping[frozenset[str], list[str]]) -> Any:
    """Kept data has sorted keys, but a template prints an object in the order of the row's."""
    if isinstance(value, list):
        return [_reordered(each, orders) for each in value]
    if not isinstance(value, dict):
        return value
    return {key: _reordered(value[key], orders) for key in orders.get(frozenset(value), value)}


def _only_items(benchmark: Benchmark, path: Path) -> Iterator[Item[Any]]:
    return (item for item, _ in _kept_items(benchmark, path))


def _type_of_data(benchmark: Benchmark) -> Any:
    """The `T` in `items(…) -> AsyncIterator[Item[T]]`, or `Any` if that is not declared."""
    with suppress(NameError, KeyError, ValueError):
        (item,) = get_args(get_type_hints(benchmark.items)["return"])[:1]
        (kind,) = get_args(item)
        return kind
    return Any


def _restored(kept: Any, kind: Any, head: ItemHeader) -> Item[Any]:
    """Raises `InputError` unless `kind` holds all of the data that was kept."""
    with suppress(msgspec.ValidationError, TypeError):
        data = msgspec.convert(kept, kind)
        if kind is not Any and msgspec.json.decode(msgspec.json.encode(data)) == kept:
            names = head.attempt, head.subset, head.group
            return Item(head.id, data, *names, origin=head.id, metadata=head.metadata)
    raise InputError(
        f"the kept input of {head.id} cannot be restored, as `items` does not declare "
        "the type of its data: AsyncIterator[Item[TYPE]]"
    )


def _outdated(decision: Decision) -> Decision:
    reason = (
        "Scores have changed since the rule stopped this run; repeat its command to decide again."
    )
    return replace(
        decision, outcome="unfinished", reason=reason, estimate=None, difference=None, by=None
    )


def _members(benchmark: Benchmark, manifest: Manifest) -> list[Member]:
    """Enough of each model to find its calls and read its replies."""
    members = [Member(name=name, endpoint="", caps=Caps(default=None)) for name in manifest.models]
    for member, wanted in zip(members, benchmark.needs().chat, strict=False):
        if isinstance(own := wanted if isinstance(wanted, Benchmark) else benchmark, ChatBenchmark):
            member.options, member.reasoning_end = own, own._reasoning_end
    for member, variant in zip(members, manifest.extra_bodies, strict=False):
        member.variant = variant
    return members


def _rebuild(manifest: Manifest, path: Path) -> Benchmark:
    kind = plugins.load("benchmarks", manifest.source or manifest.benchmark)
    written = {name: value for name, value in manifest.options.items() if value is not None}
    if "do_not_save" in options.fields(kind):  # the switch by which a benchmark uploads nothing
        written["do_not_save"] = True
    try:
        benchmark: Benchmark = options.build(kind, written)
        sandbox, identity = benchmark.needs().sandbox, as_first_run(benchmark, manifest).identity()
    except InputError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        advice = f"if it has moved, repeat the run's command with its new path and --out {path}"
        raise InputError(f"{error}; {advice}, and then rescore") from None
    if sandbox:
        raise InputError(f"{path} ran tests in containers, and has no replies to score again")
    replace(manifest, identity=identity, endpoints={}).resume_from(manifest, path)
    return benchmark
