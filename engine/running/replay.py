"""A folder's run, made again from its manifest and evaluated against its saved replies alone."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_type_hints

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine import plugins
from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.records import Decision, Item, ItemHeader, Result, Summary
from engine.calls.control import RunControl
from engine.calls.members import Member
from engine.errors import InputError
from engine.running.backends import open_offline
from engine.running.context import Context
from engine.running.executor import evaluate_all
from engine.running.plan import Plan, chat_options, made_by
from engine.running.resources import Resources
from engine.running.sources import check_all, new_data, read
from engine.running.spool import Entries, Entry, Spool
from engine.running.summary import conclude
from engine.scheduling.gpus import GpuPool
from engine.storage.folder import Folder, SavedRun, read_manifest
from engine.storage.kept import INPUTS, REQUESTS, KeptInput, KeptReader, KeptWriter
from engine.storage.log import Log
from engine.storage.manifest import Manifest
from engine.storage.results import ITEMS, RESULTS, item_key
from engine.threads import in_thread

log = logging.getLogger("engine")


class Rescored(Struct):
    summary: Summary | None = None
    """`None` if the folder was left as it was, since other code made results that lack replies."""
    changed: int = 0
    unavailable: int = 0
    """How many items have no saved reply, or a row that has changed."""


async def rescore(path: Path, resources: Resources, code: Sequence[str] = ()) -> Rescored:
    """Score the saved replies again, by today's code. `code` names the user's own, if any."""
    plan = await in_thread(_plan_to_rescore, path, resources, code)
    with ExitStack() as stack:
        folder = stack.enter_context(await in_thread(Folder, path, plan.manifest))
        earlier = stack.enter_context(await in_thread(SavedRun, path))
        spool = stack.enter_context(closing(Spool(plan, is_read_in_order=True)))
        new = stack.enter_context(closing(_NewResults(earlier, plan)))
        await _read_items(plan, earlier, spool, new)
        await _replay(plan, earlier, spool.read(range(spool.finish())), new.take, quiet=False)
        if new.may_be_saved:
            await in_thread(new.save, folder)
            items = partial(_items_in, spool)
            new.rescored.summary = await in_thread(conclude, plan.benchmark, folder, items)
    return new.rescored


class _NewResults:
    """Holds back what a rescoring finds, until it is known that nothing would be lost by it."""

    def __init__(self, earlier: SavedRun, plan: Plan) -> None:
        self.rescored = Rescored()
        self.is_other_code = plan.manifest.made_by != earlier.manifest.made_by
        self.selection, self.inputs, self._results = (Log.temporary(earlier.path) for _ in range(3))
        """The items as they are read now, which other code may read in another shape."""
        self._earlier = earlier
        self._lost = 0

    @property
    def may_be_saved(self) -> bool:
        return not (self.is_other_code and self._lost)

    def lose(self, count: int) -> None:
        self._lost += count
        self.rescored.unavailable += count

    def take(self, result: Result) -> None:
        before = self._earlier.results.index.get(item_key(result))
        if result.status != "error":
            result = replace(result, finished_at=(before or result).finished_at)
            is_changed = not (before and _is_same(result, before))
            self.rescored.changed += is_changed
            if is_changed or self.is_other_code:
                self._results.append(result)
        elif before and before.status != "error":
            self.lose(1)
        else:
            # One that was refused never had a reply, and no new run would give it one.
            self.rescored.unavailable += not (before and before.refused)
            if before and self.is_other_code:
                self._results.append(replace(before, input=result.input))

    def save(self, folder: Folder) -> None:
        if (decision := folder.manifest.decision) and self.rescored.changed:
            folder.manifest.decision = _outdated(decision)
        if self.is_other_code:
            folder.begin(self.selection, self.inputs)
        for block in self._results.blocks():
            folder.results.log.write(block)

    def close(self) -> None:
        for each in (self.selection, self.inputs, self._results):
            each.close()


def recover_inputs(run: SavedRun, into: Log, wanted: Collection[str] | None) -> None:
    """Write the inputs that a run would have kept, or those whose `item_key` is `wanted`.

    Raises `InputError` if its data cannot be read again.
    """

    async def write(plan: Plan) -> None:
        writer = KeptWriter(into)
        data = new_data(plan, writer)
        async for entry in _among(read(plan, data, _limit(plan)), wanted):
            writer.add(KeptInput.of(entry.item, entry.head, data.row))
        writer.flush()

    _in_own_loop(run, write)


def recover_requests(run: SavedRun, into: Log, wanted: Collection[str] | None) -> None:
    """As `recover_inputs`, for requests. Only those whose keys have replies were sent."""

    async def write(plan: Plan) -> None:
        entries = _among(read(plan, new_data(plan, None), _limit(plan)), wanted)
        with suppress(InputError):  # it went on to a port that is not open
            await _replay(plan, run, entries, lambda _: None, {REQUESTS: into}, quiet=True)

    if run.manifest.models:
        _in_own_loop(run, write)


async def _replay(
    plan: Plan,
    run: SavedRun,
    entries: Entries,
    take: Callable[[Result], None],
    logs: dict[str, Log] | None = None,
    *,
    quiet: bool,
) -> None:
    control = RunControl()
    with SavedRun(run.path, {RESULTS: Log(), **(logs or {})}) as store:
        store.manifest = plan.manifest
        backend = partial(open_offline, quiet=quiet)
        await evaluate_all(Context(plan, control, store), backend, entries, take)
    if control.cause:
        raise control.cause


def _plan_of(manifest: Manifest, resources: Resources, code: Sequence[str]) -> Plan:
    """With enough of each model to find its calls and read its replies, so no key is needed."""
    benchmark = _rebuilt(manifest, code)
    needs, members = benchmark.needs(), []
    for number, name in enumerate(manifest.models):
        own = needs.responder if number == len(needs.chat) else needs.own_options.get(number)
        member = Member(
            name=name, endpoint="", options=own.options if own else chat_options(benchmark)
        )
        member.variant = manifest.variants[number] if manifest.variants else ""
        members.append(member)
    return Plan(
        benchmark=benchmark, needs=needs, manifest=manifest, resources=resources, members=members
    )


def _rebuilt(manifest: Manifest, code: Sequence[str]) -> Benchmark:
    source = None
    if manifest.source or manifest.benchmark not in plugins.names("benchmarks"):
        source = _named(manifest.source or f"FILE.py:{manifest.benchmark}", code)
    fields = options.fields(kind := plugins.load("benchmarks", source or manifest.benchmark))
    written = {
        name: _named(value, code) if fields[name].option.is_code else value
        for name, value in manifest.options.items()
        if value is not None and name in fields and not fields[name].option.has_effects
    }
    benchmark: Benchmark = options.build(kind, written)
    return benchmark


def _named(recorded: str, code: Sequence[str]) -> str:
    """A folder may come from anyone, so the code that it names runs only if the user names it."""
    for given in code:
        if given.rpartition(":")[2] == recorded.rpartition(":")[2]:
            return given
    raise InputError(f"it was made by the code {recorded}; to run that, add --code {recorded}")


def _plan_to_rescore(path: Path, resources: Resources, code: Sequence[str]) -> Plan:
    earlier, manifest = read_manifest(path), read_manifest(path)
    try:
        plan = _plan_of(manifest, resources, code)
        manifest.identity = plan.benchmark.identity()
    except InputError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise InputError(f"{path}: {error}") from None
        advice = f"if it has moved, repeat the run's command with its new path and --out {path}"
        raise InputError(f"{error}; {advice}, and then rescore") from None
    if plan.needs.sandbox:
        raise InputError(
            f"{path} was graded in containers, which rescoring does not start; "
            "repeat the run's command, which pays for no saved reply again"
        )
    manifest.made_by = made_by(plan.benchmark, manifest.weights)
    manifest.resume_from(earlier, path)
    return plan


async def _read_items(plan: Plan, run: SavedRun, spool: Spool, new: _NewResults) -> None:
    """Read the run's items, from its data or else from its copy."""
    selected = await in_thread(lambda: (run.results.index, run.results.selected)[1])
    try:
        _refuse_given_rows(run)
        async for _ in read(plan, new_data(plan, None), _limit(plan)):
            pass
    except InputError as error:
        if not run.log(INPUTS).size:
            advice = f"if the data has moved, repeat the run's command with --out {run.path}"
            is_given = options.ROWS in run.manifest.options.values()
            raise InputError(
                f"{error}; {'it kept no copy of them' if is_given else advice}"
            ) from None
        log.warning("Using the inputs that the run kept: %s", error)
        await in_thread(_read_kept_items, plan.benchmark, run, spool, new)
        return

    def take(entry: Entry) -> bool:
        now, then = entry.head, selected.get(item_key(entry.head))
        is_same = then and (then.task == now.task if new.is_other_code else then.input == now.input)
        return bool(is_same) and spool.add(entry)

    inputs = KeptWriter(new.inputs) if plan.benchmark.keep_inputs else None
    data = new_data(plan, inputs)
    await check_all(read(plan, data, _limit(plan)), data, take, new.selection, inputs)
    if inputs:
        inputs.flush()
    new.lose(len(selected) - len(spool))


def _refuse_given_rows(run: SavedRun) -> None:
    if options.ROWS in run.manifest.options.values():
        raise InputError(f"{run.path} was given its rows in Python, so they cannot be read again")


def _limit(plan: Plan) -> int | None:
    """A sample's items could be anywhere in the data."""
    return None if plan.manifest.decision or plan.is_shuffled else plan.benchmark.limit


def _read_kept_items(benchmark: Benchmark, run: SavedRun, spool: Spool, new: _NewResults) -> None:
    """The run's items in order, with their data as the type that `items` declares for it."""
    kind = _type_of_data(benchmark)
    for name, copy in ((ITEMS, new.selection), (INPUTS, new.inputs)):
        for block in run.log(name).blocks():
            copy.write(block)
    with closing(KeptReader(run.log(INPUTS), KeptInput)) as inputs:
        for head in run.log(ITEMS).records(ItemHeader):
            if (kept := inputs.get(head)) is None:
                raise InputError(f"{run.path} did not keep the input of {head.id}")
            spool.add(Entry(_restored(kept.data, kind, head), head, len(kept.data_json)))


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
            return Item(head.id, data, *names, origin=head.id, metadata=head.metadata, key=head.key)
    raise InputError(
        f"the kept input of {head.id} cannot be restored, as `items` does not declare "
        "the type of its data: AsyncIterator[Item[TYPE]]"
    )


def _items_in(spool: Spool) -> Iterator[Item[Any]]:
    return (entry.item for entry in spool.get(range(len(spool))))


def _is_same(one: Result, other: Result) -> bool:
    as_saved = msgspec.json.decode(msgspec.json.encode(one), type=Result)
    return as_saved == replace(other, input=one.input, metadata=as_saved.metadata)


def _outdated(decision: Decision) -> Decision:
    reason = (
        "Scores have changed since the rule stopped this run; repeat its command to decide again."
    )
    return replace(
        decision, outcome="unfinished", reason=reason, estimate=None, difference=None, by=None
    )


async def _among(entries: Entries, wanted: Collection[str] | None) -> Entries:
    """Reading ends once all that are wanted have been found."""
    left = -1 if wanted is None else len(wanted)
    async with aclosing(entries):
        while left and (entry := await anext(entries, None)):
            if wanted is None or item_key(entry.head) in wanted:
                left -= 1
                yield entry


def _in_own_loop(run: SavedRun, work: Callable[[Plan], Any]) -> None:
    """In a thread of its own, as the caller's may already have an event loop."""
    if options.ROWS in run.manifest.options.values():
        raise InputError("its rows were given in Python")
    resources = Resources(1, 1, GpuPool(()), providers={})

    async def with_resources() -> None:
        resources.open()
        try:
            await work(_plan_of(read_manifest(run.path), resources, ()))
        finally:
            await resources.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(anyio.run, with_resources).result()
