"""A run: check the input, evaluate the items that are not done yet, and summarise."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, closing, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from engine.api.benchmark import Benchmark
from engine.api.contract import check_benchmark
from engine.api.records import ItemHeader, Progress, Result, Summary
from engine.calls.billing import Budget
from engine.calls.control import GRACE, Interrupted, RunControl
from engine.errors import InputError, RunStopped
from engine.running.answers import SharedAnswers
from engine.running.backends import open_live, open_offline, open_on_this_machine
from engine.running.checkpoints import Answering, Checkpoints
from engine.running.context import Backend, Context
from engine.running.executor import collect_earlier_batches, evaluate_all, unfinished
from engine.running.plan import Plan, make_plan
from engine.running.resources import Job, Resources
from engine.running.sources import Source, source_for
from engine.running.spool import Entries
from engine.running.summary import conclude, stop_of
from engine.running.weights import change_of_weights
from engine.storage.calls import Calls
from engine.storage.folder import Folder, SavedRun, Store, check_folder, is_run, read_manifest
from engine.storage.kept import KeptWriter
from engine.storage.log import Log
from engine.storage.results import ITEMS, RESULTS
from engine.tasks import Notifier
from engine.threads import in_thread

if TYPE_CHECKING:
    from engine.running.stopping.stopper import Cell, Stopper

_is_inside_run = ContextVar("whether a benchmark's own code is starting this run", default=False)


class Group:
    """Runs that share a budget and answers, and of which none begins until all are checked."""

    def __init__(
        self,
        folders: Sequence[Path],
        budget: Budget | None = None,
        *,
        is_fresh: bool = False,
        is_suite: bool = False,
    ) -> None:
        self.answers = SharedAnswers(folders, is_fresh=is_fresh)
        self.budget = budget
        self.checkpoints = Checkpoints() if is_suite else None
        self.all_checked = anyio.Event()
        self._folders = folders

    @cached_property
    def draws_by_id(self) -> bool:
        """All draw alike, so that their items can be compared. This blocks."""
        with suppress(InputError):  # the run whose folder it is will say so
            return any(read_manifest(f).draws_by_id for f in self._folders if is_run(f))
        return False


class Unread:
    """A stream's results on their way to its reader. While many wait, no more items are begun."""

    def __init__(self) -> None:
        self._results: deque[Result] = deque()
        self._changed = Notifier()

    def add(self, result: Result) -> None:
        self._results.append(result)
        self._changed.notify()

    async def paced(self, entries: Entries, job: "RunJob") -> Entries:
        async with aclosing(entries):
            async for entry in entries:
                yield entry
                while len(self._results) >= job.control.tasks.size:
                    await self._changed.wait()

    async def read(self, job: "RunJob") -> AsyncIterator[Result]:
        job.task.when_done(self._changed.notify)
        while self._results or not job.task.is_done:
            if self._results:
                self._changed.notify()
                yield self._results.popleft()
            else:
                await self._changed.wait()
        await job.wait()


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
    """Evaluates a benchmark's items. Results go to `unread` and to the folder `out`, if given."""

    _plan: Plan

    def __init__(
        self,
        benchmark: Benchmark,
        resources: Resources,
        out: Path | None,
        *,
        unread: Unread | None = None,
        group: Group | None = None,
        cell: "Cell | None" = None,
    ) -> None:
        super().__init__(resources)
        self.summary: Summary | None = None
        self._benchmark, self._out = benchmark, out
        self._unread, self._group, self._cell = unread, group, cell
        self._has_summary = bool(out or not unread)
        self._stopper: Stopper | None = None
        self._has_ended = self._is_charged = self._has_begun = self._has_retracted = False
        self._objection: RunStopped | None = None
        """Why a stopping rule may decide nothing from the results that it has counted."""
        self.control.on_retraction.append(self._note_retraction)

    async def wait(self) -> None:
        """Raise whatever ended the run early, once all that it finished is saved."""
        await self.task.wait()
        if failure := self.task.failure:
            raise failure
        if not self._has_ended:
            raise RunStopped("the run was cancelled")

    async def work(self) -> None:
        self._plan = plan = await in_thread(self._make_plan)
        self._budgets = plan.budgets(self._group.budget if self._group else None)
        if self._group and self._out:
            await self._group.answers.join(plan.members, plan.manifest, self._out)
        if plan.has_rule or self._cell:
            from engine.running.stopping.stopper import Stopper

            self._stopper = Stopper(plan, self.control, self._cell)
        # A stream with no folder opens no files. A run that another starts shares its place.
        needs_place = self._has_summary and not _is_inside_run.get()
        _is_inside_run.set(_is_inside_run.get() or needs_place)
        try:
            # The cells of a race may have to take turns, and are then opened once for each.
            while not await self._open_and_execute(needs_place) and self._stopper:
                await self.control.until_stopped(self._stopper.wait_for_turn)
        finally:
            self.control.progress._end()
            if self._stopper:
                self._stopper.leave()
        self._has_ended = True

    def _make_plan(self) -> Plan:
        check_benchmark(self._benchmark)
        by_id = bool(self._group and self._group.draws_by_id)
        is_in_suite = bool(self._group and self._group.checkpoints)
        return make_plan(
            self._benchmark, self.resources, self._out, draws_by_id=by_id, is_in_suite=is_in_suite
        )

    async def _open_and_execute(self, needs_place: bool) -> bool:
        """Whether the run has come to its end."""
        with ExitStack() as stack:
            if needs_place:
                await self._wait_for_place(stack)
            source, context = await self._open(stack)
            await self._wait_for_group()
            self._has_begun = True
            self.control.progress._start()
            if source.planned and not (
                context.store.calls.is_empty or context.store.results.log.size
            ):
                await self.control.until_stopped(partial(_replay_saved, source, context))
            backend = await self._backend(source, context)
            await evaluate_all(context, backend, self._pending(source, context), self._take)
            await self._correct(source, context)
            if self._stopper and not await self._stopper.has_ended():
                return False
            await self._summarise(source, context.store)
            return True

    async def _backend(self, source: Source, context: Context) -> Backend:
        checkpoints, number = self._group and self._group.checkpoints, self._plan.checkpoint
        if not checkpoints or number is None:
            return open_live
        answering = Answering(checkpoints, self._plan, number)
        await answering.answer_ahead(context, source.entries(context.store))
        return answering.backend

    async def _wait_for_place(self, stack: ExitStack) -> None:
        """Wait until the engine has file descriptors to spare. The input is checked meanwhile."""
        places = self.resources.open_runs
        if places.value:
            await _hold(places, stack)
            return
        if not self._is_ready:
            async with self.resources.checks:
                await self._check_without_opening()
        if self._stopper:
            self._stopper.take_turns()
        await self._wait_for_group()
        if not await self.control.until_stopped(partial(_hold, places, stack)):
            if self.is_closed or (self._group and not self._has_begun):
                self.control.check()
            await _hold(self.resources.checks, stack)  # only to write the summary

    async def _wait_for_group(self) -> None:
        self._ready()
        if self._group:
            await self.control.until_stopped(self._group.all_checked.wait)

    async def _check_without_opening(self) -> None:
        with ExitStack() as stack:
            await self._check(stack, Log(), None)
            if self._out:
                await in_thread(check_folder, self._out, self._plan.manifest)
            if self._out and is_run(self._out):
                await self._charge(stack.enter_context(await in_thread(SavedRun, self._out)).calls)

    async def _check(self, stack: ExitStack, selection: Log, inputs: Log | None) -> Source:
        seed = self._cell.race.seed if self._cell else None
        source = source_for(self._plan, is_shuffled=bool(self._stopper), seed=seed)
        stack.callback(source.close)
        await source.check(selection, kept := KeptWriter(inputs) if inputs else None)
        if kept:
            kept.flush()
        self.control.progress.planned = source.planned
        if self._stopper:
            await self._stopper.join(source)
        return source

    async def _open(self, stack: ExitStack) -> tuple[Source, Context]:
        """Find every fault that can be found without spending, and open the folder."""
        plan, answers = self._plan, self._group.answers if self._group else None
        with ExitStack() as until_copied:
            selection, inputs = await in_thread(self._temporary_logs, until_copied)
            source = await self._check(stack, selection, inputs)
            _note_data(source, plan)
            if self._out:
                await self._check_sandbox(self._out)
                store = await in_thread(self._open_folder, self._out, selection, inputs, stack)
            else:
                results = Log.temporary() if self._has_summary else Log()
                stack.push(until_copied.pop_all())
                stack.callback(results.close)
                store = stack.enter_context(
                    Store(plan.manifest, {ITEMS: selection, RESULTS: results})
                )
        await self._charge(store.calls)
        if answers and store.path:
            await answers.expect_batches(store, stack)
        reusable = await open_reusable(plan, stack)
        is_command = self._group is not None
        return source, Context(
            plan, self.control, store, self._budgets, reusable, answers, is_command
        )

    async def _check_sandbox(self, out: Path) -> None:
        """Results from a sandbox are set aside only if they can be made again."""
        plan = self._plan
        if not ((plan.sandbox or plan.needs.python) and is_run(out)) or plan.cluster:
            return
        if (await in_thread(read_manifest, out)).made_by != plan.manifest.made_by:
            async with AsyncExitStack() as stack:
                await open_on_this_machine(plan, self.control, stack)

    def _temporary_logs(self, stack: ExitStack) -> tuple[Log, Log | None]:
        selection = stack.enter_context(closing(Log.temporary() if self._has_summary else Log()))
        if not (self._out and self._plan.benchmark.keep_inputs):
            return selection, None
        return selection, stack.enter_context(closing(Log.temporary(near=self._out)))

    def _open_folder(
        self, path: Path, selection: Log, inputs: Log | None, stack: ExitStack
    ) -> Store:
        folder = Folder(path, self._plan.manifest, keeps_inputs=inputs is not None)
        stack.enter_context(folder).begin(selection, inputs)
        return folder

    async def _charge(self, calls: Calls) -> None:
        if self._budgets and not self._is_charged:
            self._is_charged = True
            await charge_earlier_calls(self._plan, self._budgets, calls)

    async def _pending(self, source: Source, context: Context) -> Entries:
        await collect_earlier_batches(context)
        entries = self._stopper.entries() if self._stopper else source.entries(context.store)
        if self._unread:
            entries = self._unread.paced(entries, self)
        entries = unfinished(context, entries, self._take)
        async with aclosing(
            self._stopper.in_step(entries) if self._stopper else entries
        ) as pending:
            async for entry in pending:
                yield entry

    def _take(self, result: Result) -> None:
        if self._stopper:
            self._stopper.count(result)
        if self._unread:
            self._unread.add(result)

    def _note_retraction(self, _: Sequence[ItemHeader], error: str) -> None:
        self._has_retracted = True
        if self._stopper:
            self._object(RunStopped(error))

    def _object(self, objection: RunStopped) -> None:
        self._objection = objection
        self.control.stop(objection)

    async def _correct(self, source: Source, context: Context) -> None:
        """Allow for what the server, or its later replies, have shown about the earlier ones."""
        if self.control.progress._calls and (change := await change_of_weights(context)):
            self._object(change)
        is_replayable = source.planned and not (context.store.calls.is_empty or self._objection)
        if self._has_retracted and is_replayable and not self._plan.is_shuffled:
            await _replay_saved(source, context)

    async def _summarise(self, source: Source, store: Store) -> None:
        """Then raise whatever ended the run early."""
        threads, cause = self.resources.summary_threads, self._objection or self.control.cause
        if self._stopper:
            self._stopper.leave()
        if self._stopper and not self._objection:
            cause = await in_thread(self._stopper.decide, store, limiter=threads)
        _note_data(source, self._plan)
        store.manifest.stopped = stop_of(cause)
        store.flush()
        try:
            if self._has_summary:
                finish = partial(conclude, rows_left=source.rows_left)
                arguments = (self._plan.benchmark, store, source.items)
                self.summary = await in_thread(finish, *arguments, limiter=threads)
        except RunStopped as error:
            self.summary = error.summary
            cause = cause if cause and not isinstance(cause, Interrupted) else error
        if isinstance(cause, RunStopped):
            cause.summary = self.summary
        if cause:
            raise cause


async def _replay_saved(source: Source, context: Context) -> None:
    """Make again the results that were set aside, before a call that fails can stop the run."""
    offline = replace(context, control=RunControl(), answers=None, saves_errors=False)
    backend = partial(open_offline, quiet=True)
    entries = unfinished(offline, source.entries(context.store), lambda _: None)
    await evaluate_all(offline, backend, entries, lambda _: None)


async def open_reusable(plan: Plan, stack: ExitStack) -> Calls | None:
    """The calls of the run that `reuse` names."""
    if not (path := plan.options.reuse):
        return None
    return stack.enter_context(await in_thread(SavedRun, path)).calls


async def charge_earlier_calls(plan: Plan, budgets: Sequence[Budget], calls: Calls) -> None:
    costs = plan.earlier_costs()
    costs.charge(budgets, await in_thread(costs.spent_in, calls))


def _note_data(source: Source, plan: Plan) -> None:
    manifest, data = plan.manifest, source.data
    manifest.revisions, manifest.skipped = data.revisions, dict(data.skipped)
    manifest.layouts = list(data.layouts)


async def _hold(semaphore: anyio.Semaphore, stack: ExitStack) -> None:
    await semaphore.acquire()
    stack.callback(semaphore.release)
