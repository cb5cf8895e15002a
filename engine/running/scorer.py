"""Scores lists of rows with a benchmark that is kept open."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, aclosing, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.contract import check_benchmark
from engine.api.records import Item, ItemHeader, Result, failed
from engine.calls.billing import Budget
from engine.datasets.rows import Data
from engine.errors import InputError, RunStopped
from engine.running import intake
from engine.running.evaluation import Evaluator
from engine.running.ports import open_evaluator
from engine.running.resources import Job, Resources
from engine.running.resuming import manifest_for
from engine.running.setup import RunContext, Setup
from engine.storage.journal import Journal
from engine.storage.manifest import Manifest
from engine.tasks import gather
from engine.threads import engine_limiter, in_thread

T = TypeVar("T")

Row = Mapping[str, Any]

_TO_SCORE_THE_LAST_REPLIES = 0.1

_current_row: ContextVar[Row] = ContextVar("the row that this task is turning into an item")


class _CurrentRow:
    """The data set of a scorer's benchmark: the one row that the calling task is reading."""

    def __iter__(self) -> Iterator[Row]:
        return iter([_current_row.get()])

    def __len__(self) -> int:
        return 1


class Scorer:
    """A benchmark with its models open, as `Engine.scorer` gives it."""

    def __init__(self, job: "ScorerJob") -> None:
        self._job = job

    async def score(self, rows: Iterable[Row]) -> list[Result]:
        """One result for each row, in order. Any number of tasks may call this at once.

        A row that fails has the status `error`. Raises `InputError` for a bad row before any
        call is made, and `RunStopped` if a key, quota or budget gives out. The scorer can be
        used again after either.
        """
        return await self._job.score(rows)


class ScorerJob(Job):
    """Its own task only holds the ports open. Rows are evaluated in their callers' tasks."""

    _evaluator: Evaluator
    _out: Path | None = None
    """The folder that a subclass's journal resumes."""

    def __init__(
        self, benchmark: Benchmark, resources: Resources, shared_budget: Budget | None = None
    ) -> None:
        super().__init__(resources)
        if not isinstance(benchmark, Benchmark):
            raise InputError(f"expected a benchmark with its options, not {benchmark!r}")
        check_benchmark(benchmark)
        if benchmark.dataset is not options.fields(type(benchmark))["dataset"].default:
            raise InputError("a scorer is given its rows by `score`, so leave out `dataset`")
        if intake.has_rule(benchmark):
            raise InputError("a scorer scores every row, so leave out `precision` and the gates")
        self._benchmark = replace(benchmark, dataset=_CurrentRow(), limit=None)
        self._columns = options.inherited(benchmark, Benchmark, "columns")
        self._shared_budget = shared_budget
        self._is_open = False
        self._calls: set[anyio.CancelScope] = set()

    async def work(self) -> None:
        setup = await in_thread(Setup, self._benchmark, self.resources)
        # This reads templates, and so finds the mistakes in them.
        manifest = await in_thread(manifest_for, setup, self._out)
        self._benchmark = setup.benchmark
        budgets = setup.budgets(self._shared_budget)
        async with self._open_journal(setup, manifest, budgets) as self._journal:
            with ExitStack() as stack:
                context = RunContext(
                    setup=setup,
                    control=self.control,
                    journal=self._journal,
                    budgets=budgets,
                    reusable=await in_thread(setup.open_reusable, stack),
                    share=setup.join_requests(stack),
                )
                async with open_evaluator(context) as self._evaluator:
                    await self._stay_open()

    def _open_journal(
        self, setup: Setup, manifest: Manifest, budgets: list[Budget]
    ) -> AbstractAsyncContextManager[Journal]:
        return nullcontext(Journal())

    async def _stay_open(self) -> None:
        self._places = anyio.Semaphore(self.control.tasks.size, fast_acquire=True)
        self._is_open = True
        self._ready()
        try:
            await self._recover_from_stops()
        finally:
            self._is_open = False
            await self._end_calls()

    async def score(self, rows: Iterable[Row]) -> list[Result]:
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
            raise InputError(f"`score` takes a list of rows, not {type(rows).__name__}")
        return await self._call(anyio.CancelScope(), self._score, rows)

    async def _call(
        self, scope: anyio.CancelScope, work: Callable[..., Awaitable[T]], *arguments: Any
    ) -> T:
        """Use the open ports. A stop or the scorer's closing cancels `scope`, and is raised."""
        while self.control.cause and self._is_open and not self.is_closed:
            await self._changed.wait()
        if self._is_open and not self.is_closed:
            self.resources.check_loop()
            limiter = engine_limiter.set(self.resources.short_threads)
            self._calls.add(scope)
            try:
                with scope:
                    return await work(*arguments)
            finally:
                engine_limiter.reset(limiter)
                self._calls.remove(scope)
                self._changed.notify()
        self.control.check()
        raise RunStopped("the scorer was closed")

    async def _score(self, rows: Iterable[Row]) -> list[Result]:
        entries = [await self._read(row, number) for number, row in enumerate(rows, 1)]
        results = [entry if isinstance(entry, Result) else None for entry in entries]
        items = {n: entry for n, entry in enumerate(entries) if not isinstance(entry, Result)}
        pending = iter([(n, item, intake.header_of(item)) for n, item in items.items()])

        async def evaluate_pending() -> None:
            for place, item, head in pending:
                # A model that answers without waiting would otherwise never let the loop turn.
                await anyio.lowlevel.checkpoint()
                results[place] = await self._evaluate(item, head)

        await gather(evaluate_pending() for _ in range(min(len(entries), self.control.tasks.size)))
        return [result for result in results if result]

    async def _evaluate(self, item: Item[Any], head: ItemHeader) -> Result:
        async with self._places:
            self.control.check()
            result, _ = await self._evaluator.evaluate(item, head)
        self.control.progress._add(result)
        return result

    async def _read(self, row: Row, number: int) -> Item[Any] | Result:
        """The row's item, or an error result if the benchmark leaves the row out."""
        data, token = Data(first_row=number), _current_row.set(row)
        data._rename(self._columns)
        try:
            async with aclosing(self._benchmark.items(data)) as read:  # type: ignore[type-var]
                items = [item async for item in read]
        finally:
            _current_row.reset(token)
        if len(items) > 1:
            raise InputError(
                f"row {number} makes {len(items)} items, and a scorer gives one result"
            )
        if not items:
            reason = next(iter(data.skipped), "the benchmark leaves it out")
            return failed(ItemHeader(str(number), 1, "", None, None), f"skipped: {reason}")
        return items[0]

    async def _recover_from_stops(self) -> None:
        """A stop ends the calls under way. Later ones try again, as the server may be back."""
        while True:
            await self.control.wait_until_stopped()
            if self._has_rows_in_hand():
                await anyio.sleep(_TO_SCORE_THE_LAST_REPLIES)
            if self.is_closed:
                return
            await self._end_calls()
            if self.is_closed:
                return
            self.control.resume()
            self._changed.notify()

    def _has_rows_in_hand(self) -> bool:
        return bool(self._calls)

    async def _end_calls(self) -> None:
        self._changed.notify()
        for scope in self._calls:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            while self._calls:
                await self._changed.wait()
