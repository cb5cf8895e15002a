"""One try of one run: check, evaluate what is not done yet, summarise."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from engine import intake, options, plugins
from engine.benchmark import Benchmark
from engine.calls.budget import Budget
from engine.cluster import Cluster, Evaluates, Job
from engine.contract import require_methods
from engine.control import Control
from engine.data import Data
from engine.errors import EngineError, InputError, RunStopped
from engine.evaluator import Evaluator
from engine.progress import Progress
from engine.records import Item, Result, Selected, Summary
from engine.shared import Shared
from engine.storage.folder import Folder
from engine.storage.journal import Journal, PassingJournal
from engine.storage.log import Log
from engine.storage.manifest import Manifest, versions
from engine.summary import conclude
from engine.tasks import Signal, task_group
from engine.wiring import Wiring

Emit = Callable[[Result], Awaitable[None]]
Entry = tuple[Item[Any], Selected]
Pending = AsyncGenerator[Entry, None]

log = logging.getLogger("engine")

_SYNC_EVERY = 1.0
_TO_SCORE_THE_LAST_REPLIES = 0.1


class Run:
    """Call `prepare`, then `execute`, and `close` in any case.

    With `emit`, each result is handed to it, and without a folder nothing at all is kept.
    """

    def __init__(
        self, benchmark: Benchmark, shared: Shared, out: Path | None, emit: Emit | None = None
    ) -> None:
        if not isinstance(benchmark, Benchmark):
            raise InputError(f"expected a benchmark with its options, not {benchmark!r}")
        self.benchmark = benchmark
        self.out = out
        self.control = Control()
        self.progress = Progress()
        self._shared = shared
        self._emit = emit
        self._resources = ExitStack()
        self._data = Data()
        self._unread = 0
        self._was_read = Signal()
        self._unreadable_row: Exception | None = None

    async def prepare(self, sweep_budget: Budget | None = None) -> None:
        """Find every fault that can be found without spending, and open the folder."""
        await anyio.to_thread.run_sync(self._resolve)
        cap = self._wiring.options.max_cost
        budgets = [budget for budget in (Budget(cap) if cap else None, sweep_budget) if budget]
        self._wiring.join(budgets)
        selection = None
        if self.out or not self._emit:  # there will be a summary
            require_methods(self.benchmark, "summarize")
            selection = self._resources.enter_context(closing(Log.nameless()))
        if intake.can_be_read_twice(self.benchmark):
            self.progress.planned = await intake.plan(self.benchmark, self._data, selection)
        await anyio.to_thread.run_sync(self._open_journal, selection)
        if budgets and isinstance(self._journal, Folder):
            prices = {member.name: member.price for member in self._wiring.members}
            spent = await anyio.to_thread.run_sync(self._journal.spent, prices)
            for budget in budgets:
                budget.spent += spent

    async def execute(self) -> Summary | None:
        """Raise whatever stopped the run early, once all that was finished is saved."""
        self.progress.start()
        async with task_group() as group:
            group.start_soon(self._cancel_when_stopped, group)
            group.start_soon(self._sync_regularly)
            try:
                await self._evaluate_pending()
            except EngineError as error:
                self.control.stop(error)
            group.cancel_scope.cancel()
        if self._unreadable_row:
            self.control.stop(self._unreadable_row)
        try:
            summary = await anyio.to_thread.run_sync(self._conclude)
        except RunStopped as error:
            summary = error.summary
            self.control.stop(error)
        if isinstance(self.control.cause, RunStopped):
            self.control.cause.summary = summary
        if self.control.cause:
            raise self.control.cause
        return summary

    def close(self) -> None:
        self.progress.end()
        self._resources.close()

    def _resolve(self) -> None:
        self.benchmark = benchmark = options.checked(self.benchmark)
        self._wiring = Wiring(benchmark, self._shared, self._resources)
        self._cluster = self._find_cluster()
        self._manifest = Manifest(
            benchmark=plugins.name_of("benchmarks", type(benchmark)),
            options=options.recorded(benchmark),
            identity=benchmark.identity(),
            models=[member.name for member in self._wiring.members],
            endpoints={member.name: [member.endpoint] for member in self._wiring.members},
        )

    def _find_cluster(self) -> Cluster | None:
        if self._shared.ray_address is None:
            return None
        if self._wiring.options.batch:
            log.info("Batches gain nothing from a cluster, so this run stays on this machine.")
            return None
        cluster: Cluster = plugins.load("clusters", "ray")(self._shared.ray_address)
        return cluster

    def _open_journal(self, selection: Log | None) -> None:
        self._note_data()
        if selection is None:
            journal = Journal()
        elif self.out is None:
            journal = PassingJournal(selection, Log.nameless())
            self._manifest.dropped = journal.dropped
        else:
            self._manifest.versions = versions()
            journal = Folder(self.out, self._manifest, selection)
        self._journal = self._resources.enter_context(closing(journal))

    def _note_data(self) -> None:
        self._manifest.revisions = self._data.revisions
        self._manifest.skipped = dict(self._data.skipped)

    async def _evaluate_pending(self) -> None:
        if isinstance(self._journal, Folder):
            await self._wiring.pick_up_batches(self._journal)
        async with aclosing(self._pending()) as pending:
            # A finished run loads no model and needs no daemon.
            if first := await anext(pending, None):
                async with self._open_evaluator() as evaluator:
                    entries = self._until_stopped(first, pending)
                    await self.control.window.work_through(
                        entries, partial(self._settle, evaluator)
                    )

    async def _until_stopped(self, first: Entry, rest: Pending) -> Pending:
        yield first
        try:
            while not self.control.cause and (entry := await anext(rest, None)):
                yield entry
        except Exception as error:  # noqa: BLE001 - raised once the rows before it are done
            self._unreadable_row = error

    @asynccontextmanager
    async def _open_evaluator(self) -> AsyncIterator[Evaluates]:
        state = (self._journal, self.control, self.progress.planned)
        if self._cluster:
            job = Job(self.benchmark, self._wiring, self._shared, *state)
            async with self._cluster.evaluator(job) as evaluator:
                yield evaluator
        else:
            async with self._wiring.open(*state) as outlets:
                yield Evaluator(self.benchmark, outlets)

    async def _pending(self) -> Pending:
        """The items that have no standing result. The others are passed on as they go by."""
        is_planned = self.progress.planned is not None
        roll = (
            intake.Roll() if not is_planned and isinstance(self._journal, PassingJournal) else None
        )
        async with aclosing(
            intake.read_items(self.benchmark, Data() if is_planned else self._data)
        ) as items:
            async for item in items:
                head = intake.selected(item)
                if roll is not None:
                    roll.add(item)
                    self._journal.select(head)
                if (earlier := intake.standing(item, head, self._journal)) is None:
                    yield item, head
                    continue
                self.progress.add_earlier(earlier)
                if self._emit:
                    await self._emit(earlier)
        if roll is not None:
            roll.refuse_if_empty(self._data)

    async def _settle(self, evaluator: Evaluates, entry: Entry) -> None:
        if self.control.cause:
            return
        try:
            result, artefacts = await evaluator.evaluate(*entry)
            if artefacts:
                await anyio.to_thread.run_sync(self._journal.add_artefacts, artefacts)
            self._journal.add_result(result)
            self.progress.add(result)
            if self._emit:
                await self._hand_over(self._emit, result)
        except EngineError as error:
            self.control.stop(error)

    async def _hand_over(self, emit: Emit, result: Result) -> None:
        """A stop waits for this, as a stream with no folder has no other copy of the result."""
        self._unread += 1
        try:
            await emit(result)
        finally:
            self._unread -= 1
            self._was_read.notify()

    async def _cancel_when_stopped(self, group: TaskGroup) -> None:
        await self.control.wait_until_stopped()
        await anyio.sleep(_TO_SCORE_THE_LAST_REPLIES)
        while self._unread:
            await self._was_read.wait()
        group.cancel_scope.cancel()

    async def _sync_regularly(self) -> None:
        try:
            while isinstance(self._journal, Folder):
                await anyio.sleep(_SYNC_EVERY)
                await anyio.to_thread.run_sync(self._journal.sync)
        except RunStopped as error:
            self.control.stop(error)

    def _conclude(self) -> Summary | None:
        if not isinstance(self._journal, PassingJournal):
            return None
        self._note_data()
        return conclude(self.benchmark, self._manifest, self._journal)
