"""A run: check the input, evaluate the items that are not done yet, and summarise."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing, closing, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct, field
from msgspec.structs import replace

from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.contract import require_methods
from engine.api.records import Artefacts, Item, Progress, Result, Summary
from engine.calls.batches import collect_earlier_batch
from engine.calls.billing import Budget
from engine.calls.control import GRACE, Interrupted
from engine.datasets.rows import Data
from engine.errors import EngineError, ItemError, RunStopped
from engine.running import intake
from engine.running.answers import SharedAnswers
from engine.running.evaluation import Evaluator
from engine.running.intake import Entry, HeldItems
from engine.running.ports import open_evaluator
from engine.running.resources import Job, Resources
from engine.running.resuming import manifest_for
from engine.running.setup import RunContext, Setup
from engine.running.summary import conclude
from engine.storage.folder import Folder, check_folder
from engine.storage.journal import Journal, TemporaryJournal
from engine.storage.log import Log
from engine.storage.manifest import read_manifest, versions
from engine.tasks import task_group
from engine.threads import in_thread

Emit = Callable[[Result], Awaitable[None]]
Pending = AsyncGenerator[Entry, None]

_SYNC_EVERY = 1.0
_TO_SCORE_THE_LAST_REPLIES = 0.1

is_inside_run = ContextVar("whether a benchmark's own code is starting this run", default=False)


class Group(Struct):
    """Runs that share a budget and answers, and of which none begins until all are checked."""

    answers: SharedAnswers
    budget: Budget | None = None
    all_checked: anyio.Event = field(default_factory=anyio.Event)


class Run:
    """The handle of a run that `Engine.start` has started."""

    def __init__(self, job: "RunJob") -> None:
        self._job = job
        self._loop = asyncio.get_running_loop()

    @property
    def progress(self) -> Progress:
        """The run's counters, which change as it goes on."""
        return self._job.control.progress

    def stop(self) -> None:
        """Send nothing more, wait up to 5 s for the calls in flight, and then summarise.

        This returns at once, and may be called from any thread.
        """
        if not self._job.task.is_done:
            self._loop.call_soon_threadsafe(self._job.control.stop, Interrupted("stopped"), GRACE)

    async def wait(self) -> Summary:
        """The summary, which after `stop` may not be `complete`. It raises as `Engine.run` does.

        Cancelling this wait leaves the run going.
        """
        with suppress(Interrupted):
            await self._job.wait()
        if self._job.summary is None:
            raise RunStopped("the run was stopped before it began")
        return self._job.summary


class RunJob(Job):
    """With `emit`, each result is handed to it, and without a folder nothing at all is kept."""

    def __init__(
        self,
        benchmark: Benchmark,
        resources: Resources,
        out: Path | None,
        *,
        emit: Emit | None = None,
        group: Group | None = None,
    ) -> None:
        super().__init__(resources)
        self.summary: Summary | None = None
        self._benchmark = benchmark
        self._out = out
        self._emit = emit
        self._group = group
        self._answers = group.answers if group else None
        self._has_summary = bool(out or not emit)
        self._progress = self.control.progress
        self._has_ended = False
        self._has_read_all = False
        self._unsaved: list[Result] = []
        self._unread_results = 0
        self._held = HeldItems(resources.item_memory)
        self._row_failure: Exception | None = None

    async def wait(self) -> None:
        """Raise whatever ended the run early, once all that it finished is saved."""
        await self.task.wait()
        if failure := self.task.failure:
            raise failure
        if not self._has_ended:
            raise RunStopped("the run was cancelled")

    async def work(self) -> None:
        self._setup = await in_thread(Setup, self._benchmark, self.resources)
        self._benchmark = self._setup.benchmark
        self._manifest = await in_thread(manifest_for, self._setup, self._out)
        self._benchmark = intake.reading_as(self._benchmark, self._manifest)
        self._earlier_costs = self._setup.earlier_costs()
        self._budgets = self._setup.budgets(self._group.budget if self._group else None)
        if self._has_summary:
            require_methods(self._benchmark, "summarize")
        if self._answers and self._out:
            await self._answers.join(self._setup.members, self._manifest, self._out)
        await self._open_and_execute()
        self._has_ended = True

    async def _open_and_execute(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._progress._end)
            await self._admit(stack)
            context = await self._open(stack)
            self._ready()
            await self._wait_for_group()
            await self._execute(context)

    async def _admit(self, stack: ExitStack) -> None:
        """Wait until the engine has file descriptors to spare. The input is checked meanwhile.

        A stream with no folder opens no files of its own, and so does not wait. Nor does a run
        that another run starts, as that one already holds a place.
        """
        if not self._has_summary or is_inside_run.get():
            return
        is_inside_run.set(True)
        if self.resources.open_runs.value:
            await _hold(self.resources.open_runs, stack)
        else:
            async with self.resources.checks:
                await self._check_without_opening()
            self._ready()
            await self._wait_for_group()
            if not await self._unless_stopped(partial(_hold, self.resources.open_runs, stack)):
                if self._group or self.is_closed:
                    self.control.check()
                await _hold(self.resources.checks, stack)  # only to write the summary

    async def _wait_for_group(self) -> None:
        if self._group:
            await self._unless_stopped(self._group.all_checked.wait)

    async def _unless_stopped(self, wait: Callable[[], Awaitable[None]]) -> bool:
        """Whether the wait came to its end before the run was told to stop."""
        has_waited = False
        async with task_group() as group:
            group.start_soon(self._cancel_on_cause, group)
            await wait()
            has_waited = True
            group.cancel_scope.cancel()
        return has_waited

    async def _cancel_on_cause(self, group: TaskGroup) -> None:
        await self.control.wait_for_cause()
        group.cancel_scope.cancel()

    async def _check_without_opening(self) -> None:
        with ExitStack() as stack:
            await self._plan(stack, None, None)
        if reuse := self._setup.options.reuse:
            await in_thread(read_manifest, reuse)
        if self._out:
            self._add_spent(
                await in_thread(check_folder, self._out, self._manifest, self._spent_in)
            )

    async def _open(self, stack: ExitStack) -> RunContext:
        """Find every fault that can be found without spending, and open the journal."""
        reusable = (
            await in_thread(self._setup.open_reusable, stack) if self._setup.options.reuse else None
        )
        selection = stack.enter_context(closing(Log.temporary())) if self._has_summary else None
        with ExitStack() as until_copied:
            inputs = await in_thread(self._open_inputs, until_copied)
            await self._plan(stack, selection, inputs)
            self._journal = journal = await in_thread(self._open_journal, selection, inputs, stack)
        if isinstance(journal, Folder) and self._budgets and not self._is_ready:
            self._add_spent(await in_thread(self._spent_in, journal))
        if self._answers and isinstance(journal, Folder):
            await self._answers.expect_batches(journal, stack)
        return RunContext(
            setup=self._setup,
            control=self.control,
            journal=journal,
            share=self._setup.join_requests(stack),
            budgets=self._budgets,
            reusable=reusable,
            answers=self._answers,
            is_command=self._group is not None,
        )

    def _open_inputs(self, stack: ExitStack) -> Log | None:
        if self._out and options.inherited(self._benchmark, Benchmark, "keep_inputs"):
            return stack.enter_context(closing(Log.temporary(near=self._out)))
        return None

    async def _plan(self, stack: ExitStack, selection: Log | None, inputs: Log | None) -> None:
        self._data = Data()
        if intake.can_be_read_twice(self._benchmark):
            self._held = held = stack.enter_context(closing(HeldItems(self.resources.item_memory)))
            planned = await intake.plan(self._benchmark, self._data, selection, inputs, held)
            self._progress.planned = planned

    def _open_journal(self, selection: Log | None, inputs: Log | None, stack: ExitStack) -> Journal:
        self._note_data()
        if selection is None:
            journal = Journal()
        elif self._out is None:
            journal = TemporaryJournal(selection, Log.temporary())
            self._manifest.dropped, self._manifest.observed = journal.dropped, journal.observations
        else:
            self._manifest.versions = versions()
            journal = Folder(self._out, self._manifest, selection, inputs)
            selection.close()  # the folder has its own copy
        return stack.enter_context(closing(journal))

    def _spent_in(self, folder: Folder) -> float:
        return self._earlier_costs.spent_in(folder) if self._budgets else 0.0

    def _add_spent(self, dollars: float) -> None:
        self._earlier_costs.charge(self._budgets, dollars)

    def _note_data(self) -> None:
        self._manifest.revisions = self._data.revisions
        self._manifest.skipped = dict(self._data.skipped)
        self._manifest.layouts = list(self._data._layouts)
        self._manifest.unshown = sorted(self._data._unshown)

    async def _execute(self, context: RunContext) -> None:
        self._progress._start()
        async with task_group() as group:
            group.start_soon(self._cancel_when_stopped, group)
            group.start_soon(self._sync_regularly)
            try:
                await self._evaluate_pending(context)
            except EngineError as error:
                self.control.stop(error)
            finally:
                self._save_results()
            group.cancel_scope.cancel()
        await self._summarise()

    async def _summarise(self) -> None:
        """Then raise whatever ended the run early."""
        cause = self.control.cause or self._row_failure
        try:
            self.summary = await in_thread(self._conclude, limiter=self.resources.summary_threads)
        except RunStopped as error:
            self.summary = error.summary
            cause = cause if cause and not isinstance(cause, Interrupted) else error
        if isinstance(cause, RunStopped):
            cause.summary = self.summary
        if cause:
            raise cause

    async def _evaluate_pending(self, context: RunContext) -> None:
        self.control.check()
        if isinstance(self._journal, Folder):
            await self._collect_earlier_batches(self._journal, context)
        async with aclosing(self._pending()) as pending:
            # A finished run loads no model and needs no daemon.
            if first := await anext(pending, None):
                async with open_evaluator(context) as evaluator:
                    entries = self._until_stopped(first, pending)
                    await self.control.tasks.map(entries, partial(self._evaluate, evaluator))

    async def _collect_earlier_batches(self, folder: Folder, context: RunContext) -> None:
        """Batches that a provider still holds are paid for, whether or not this run uses any."""
        members = {member.name: member for member in self._setup.members}
        if entries := await in_thread(folder.open_batches):
            for entry in entries:
                member = members[entry.model]
                await collect_earlier_batch(member, entry, context.billing(member), folder)
            await in_thread(folder.index_calls)
            if self._answers:
                await self._answers.batches_collected(folder.path)

    async def _until_stopped(self, first: Entry, rest: Pending) -> Pending:
        yield first
        try:
            while not self.control.cause and (entry := await anext(rest, None)):
                yield entry
        except Exception as error:  # noqa: BLE001 - raised once the rows before it are done
            self._row_failure = error

    async def _pending(self) -> Pending:
        """The items that have no usable result. The others are counted and emitted on the way."""
        is_planned = self._progress.planned is not None
        seen = intake.SeenIds() if self._has_summary and not is_planned else None
        is_reusable = self._benchmark._is_reusable
        data = Data() if is_planned else self._data
        if seen is not None:
            data._on_skip = self._journal.keep_skipped
        held = self._held
        entries = held.read() if held.entries else intake.with_headers(self._items(data))
        async with aclosing(entries):
            async for item, head in entries:
                if seen is not None:
                    seen.add(item)
                    self._journal.select(head)
                    self._journal.keep_input(item, head, data._last_row)
                earlier = None if item.redo else self._journal.earlier_result(head)
                if not earlier or earlier.status == "error" or not is_reusable(earlier):
                    self.control.refused_before += bool(earlier and earlier.refused)
                    yield item, head
                    continue
                self._progress._add(earlier, is_resumed=True)
                if self._emit:
                    await self._emit(replace(earlier, resumed=True))
        self._has_read_all = True
        if seen is not None:
            seen.refuse_if_empty(self._data)

    def _items(self, data: Data) -> AsyncGenerator[Item[Any], None]:
        return intake.read_items(self._benchmark, data)

    async def _evaluate(self, evaluator: Evaluator, entry: Entry) -> None:
        if self.control.cause:
            return
        try:
            result, artefacts = await evaluator.evaluate(*entry)
            if artefacts:
                result = await self._save_artefacts(artefacts, result)
            self._journal.keep_requests(*entry)
            if not self._unsaved:
                asyncio.get_running_loop().call_soon(self._save_results)
            self._unsaved.append(result)
            self._progress._add(result)
            if self._emit:
                self._save_results()
                await self._deliver(self._emit, result)
        except EngineError as error:
            self.control.stop(error)

    def _save_results(self) -> None:
        """Write the results of one turn of the loop together. Their calls are saved already."""
        results, self._unsaved = self._unsaved, []
        try:
            if results:
                self._journal.add_results(results)
        except RunStopped as error:
            self.control.stop(error)

    async def _save_artefacts(self, artefacts: Artefacts, result: Result) -> Result:
        try:
            await in_thread(self._journal.add_artefacts, artefacts)
        except ItemError as error:
            return replace(result, status="error", score=0.0, error=str(error))
        return result

    async def _deliver(self, emit: Emit, result: Result) -> None:
        """A stop waits for this, as a stream with no folder has no other copy of the result."""
        self._unread_results += 1
        try:
            await emit(result)
        finally:
            self._unread_results -= 1
            self._changed.notify()

    async def _cancel_when_stopped(self, group: TaskGroup) -> None:
        await self.control.wait_until_stopped()
        await anyio.sleep(_TO_SCORE_THE_LAST_REPLIES)
        while self._unread_results and not self.is_closed:
            await self._changed.wait()
        group.cancel_scope.cancel()

    async def _sync_regularly(self) -> None:
        try:
            while isinstance(self._journal, Folder):
                await anyio.sleep(_SYNC_EVERY)
                await in_thread(self._journal.sync)
        except RunStopped as error:
            self.control.stop(error)

    def _conclude(self) -> Summary | None:
        if not isinstance(self._journal, TemporaryJournal):
            return None
        self._note_data()
        rows_left = self._progress.planned is None and not self._has_read_all
        are_as_read = self._held.entries and self._benchmark._leaves_items_unchanged
        return conclude(
            self._benchmark,
            self._manifest,
            self._journal,
            rows_left=rows_left,
            is_fresh=self._journal.began_empty,
            items=self._held.items if are_as_read else None,
        )


async def _hold(semaphore: anyio.Semaphore, stack: ExitStack) -> None:
    await semaphore.acquire()
    stack.callback(semaphore.release)
