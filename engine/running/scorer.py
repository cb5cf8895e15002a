"""Scores lists of rows with a benchmark that is kept open."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from pathlib import Path
from time import monotonic
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from engine.api import options
from engine.api.benchmark import STOPPING_OPTIONS, Benchmark
from engine.api.contract import check_benchmark
from engine.api.records import ItemHeader, Result, failed
from engine.calls.billing import Budget, BudgetReached
from engine.datasets.frames import as_rows, is_frame
from engine.datasets.rows import Data, Row
from engine.digests import digest
from engine.errors import InputError, RunStopped, describe
from engine.running.callers import new_share, open_in_turns
from engine.running.context import Context
from engine.running.executor import Executor, Ticket, open_executor
from engine.running.plan import make_plan
from engine.running.recent import Recent
from engine.running.resources import Job, Resources
from engine.running.run import charge_earlier_calls, open_reusable
from engine.running.sources import entry_of, keyed
from engine.running.spool import Entry
from engine.running.summary import stop_of, summarize
from engine.running.weights import change_of_weights
from engine.scheduling.slots import Share
from engine.storage.calls import Call
from engine.storage.folder import Folder, SavedRun, Store
from engine.storage.kept import KeptInput
from engine.storage.results import item_key
from engine.tasks import Notifier, task_group
from engine.threads import engine_limiter, in_thread

Fields = Mapping[str, Any]

log = logging.getLogger("engine")

_SHARE_OF_TIME_FOR_SUMMARIES = 0.01
_LONGEST_WAIT_FOR_A_PAUSE = 300.0
_ASK_FOR_WEIGHTS_EVERY = 2.0
_LEFT = "the deadline passed, or the caller left"

_current_row: ContextVar[Fields] = ContextVar("the row that this task is turning into an item")


class Scorer:
    """A benchmark with its models open, as `Engine.scorer` gives it."""

    def __init__(self, job: "ScorerJob") -> None:
        self._job = job

    async def score(self, rows: Iterable[Fields]) -> list[Result]:
        """One result for each row, in order. Any number of tasks may call this at once.

        A row that fails has the status `error`. Raises `InputError` for a bad row before any
        call is made, and `RunStopped` if a key, quota or budget gives out. If the budget does so
        after some of these rows were paid for, their results are returned, and the next call
        raises. The scorer can be used again after either.
        """
        if is_frame(rows):
            rows = await in_thread(as_rows, rows)
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
            raise InputError(f"`score` takes a list of rows, not {type(rows).__name__}")
        wanted = [await self._job.read(row, number) for number, row in enumerate(rows, 1)]
        ended = await self._job.evaluate(wanted)
        is_paid = any(isinstance(each, Result) and _is_new(each) for each in ended)
        results = []
        for row, each in zip(wanted, ended, strict=True):
            if isinstance(each, Exception) and not (is_paid and isinstance(each, BudgetReached)):
                raise each
            if isinstance(row, Wanted):
                each = failed(row.entry.head, str(each)) if isinstance(each, Exception) else each
                each = each if each.id == row.id else replace(each, id=row.id)
            results.append(each)
        return results  # type: ignore[return-value]


class Wanted(msgspec.Struct):
    """A caller's row, read."""

    entry: Entry
    id: str
    """The item's own. In a scorer that remembers, its entry has a name made from its content."""
    row: Row[Any]


class _Evaluation:
    """One item's work, which goes on for as long as any caller waits for it."""

    __slots__ = ("changed", "has_ended", "is_claimed", "ticket", "waiters", "wanted")

    def __init__(self, wanted: Wanted, ticket: Ticket) -> None:
        self.wanted, self.ticket = wanted, ticket
        self.waiters = 0
        self.has_ended = False
        self.changed = Notifier()
        self.is_claimed = False
        """A caller has been given the result, so for any other it cost nothing."""


class ScorerJob(Job):
    """One that `remembers` evaluates equal rows once. With the folder `out`, it always does."""

    _executor: Executor

    def __init__(
        self,
        benchmark: Benchmark,
        resources: Resources,
        out: Path | None = None,
        *,
        remembers: bool = False,
        shared_budget: Budget | None = None,
        own_budget: Budget | None = None,
    ) -> None:
        super().__init__(resources)
        check_benchmark(benchmark)
        if benchmark.dataset is not options.fields(type(benchmark))["dataset"].default:
            raise InputError("a scorer is given its rows by `score`, so leave out `dataset`")
        if any(getattr(benchmark, name) is not None for name in STOPPING_OPTIONS):
            raise InputError("a scorer scores every row, so leave out `precision` and the gates")
        self._benchmark = replace(benchmark, dataset=_CurrentRow(), limit=None)
        self._out = out
        self._remembers = remembers or out is not None
        self._given_budgets = shared_budget, own_budget
        self._is_open = False
        self._evaluations: dict[Ticket, _Evaluation] = {}
        self._by_name: dict[str, _Evaluation] = {}
        self._recent = Recent(Result)
        self._calls_of_failures = Recent(dict[str, Call])
        self._change_of_weights: RunStopped | None = None
        self.control.on_retraction.append(self._forget)

    async def work(self) -> None:
        self.plan = plan = await in_thread(make_plan, self._benchmark, self.resources, self._out)
        if self._remembers and any(member.options.batch for member in plan.members):
            raise InputError("a batch can take a day, so it cannot be used here: leave out `batch`")
        self._budgets = plan.budgets(*self._given_budgets)
        with ExitStack() as stack:
            self._store = store = await in_thread(self._open_store, stack)
            if self._budgets:
                await charge_earlier_calls(plan, self._budgets, store.calls)
            reusable = await open_reusable(plan, stack)
            self._context = context = Context(plan, self.control, store, self._budgets, reusable)
            try:
                async with (
                    open_executor(context, open_in_turns, self._deliver) as self._executor,
                    task_group() as group,
                ):
                    group.start_soon(self._summarise_regularly)
                    group.start_soon(self._watch_weights)
                    await self._stay_open()
                    group.cancel_scope.cancel()
            finally:
                with anyio.CancelScope(shield=True):
                    await self._summarise()

    async def read(
        self, fields: Fields, number: int, source: Fields | None = None
    ) -> Wanted | Result:
        """The row's item, or an error result if the benchmark leaves the row out.

        `source` is the row as the caller wrote it, if `fields` were made from that.
        """
        data = Data(self.plan.benchmark.columns, first_row=number)
        tokens = _current_row.set(fields), engine_limiter.set(self.resources.short_threads)
        try:
            items = [
                keyed(item, data.row, self.plan) async for item in self.plan.benchmark.items(data)
            ]
        finally:
            _current_row.reset(tokens[0])
            engine_limiter.reset(tokens[1])
        if len(items) > 1:
            raise InputError(
                f"row {number} makes {len(items)} items, and a scorer gives one result"
            )
        if not items:
            reason = next(iter(data.skipped), "the benchmark leaves it out")
            return unscored(number, f"skipped: {reason}")
        (item,), source = items, source or fields
        if self._remembers:
            group = None if item.group == item.id else item.group  # it may be the row's number
            name = digest((item.data, item.subset, group), item.origin)[:20]
            if isinstance(source, Mapping) and isinstance(own := source.get("id"), str | int):
                name = f"{own}/{name}"
            key = "" if self.plan.manifest.draws_by_id else item.known_as
            item = replace(item, id=name, key=key, group=group)
        return Wanted(entry_of(item), items[0].id, Row(None, 0, item.origin, source=source))

    async def evaluate(
        self, rows: Sequence[Wanted | Result], deadline: float | None = None
    ) -> list[Result | Exception]:
        """Each row's result, or the failure that concerned more than that row.

        A row that is not done within `deadline` seconds gets an error result.
        """
        limit = asyncio.timeout(deadline) if deadline else nullcontext()
        pending: list[_Evaluation | Result] = []
        try:
            async with limit:
                await self._wait_until_usable()
                caller = deque[Ticket](), new_share(self._context)
                pending += (self._join(r, *caller) if isinstance(r, Wanted) else r for r in rows)
                for each in pending:
                    while isinstance(each, _Evaluation) and not each.has_ended:
                        await each.changed.wait()
        except TimeoutError:
            pass
        finally:
            for each in pending:
                self._leave(each)
        late = f"not done within the deadline of {deadline or 0:g} s"
        return [_outcome(each, late) for each in pending or rows]

    async def _wait_until_usable(self) -> None:
        while self.control.cause and self._is_open and not self.is_closed:
            await self._changed.wait()
        if self.is_closed or not self._is_open:
            self.control.check()
            raise RunStopped("the scorer was closed")
        if self._change_of_weights:
            raise RunStopped(str(self._change_of_weights))
        self.resources.check_loop()

    def _join(self, wanted: Wanted, queue: deque[Ticket], share: Share) -> _Evaluation | Result:
        head = wanted.entry.head
        if not (evaluation := self._by_name.get(head.id)):
            if earlier := self._remembered(head):
                return replace(earlier, resumed=True)
            calls = self._calls_of_failures.get(head.id) if self._remembers else None
            evaluation = _Evaluation(wanted, Ticket(wanted.entry, calls))
            evaluation.ticket.share = share
            self._submit(evaluation, queue)
        evaluation.waiters += 1
        return evaluation

    def _remembered(self, head: ItemHeader) -> Result | None:
        if not self._out:
            return self._recent.get(head.id)
        self._store.results.index.catch_up()
        earlier = self._store.results.get(head)
        return earlier if earlier and earlier.status != "error" else None

    def _forget(self, items: Sequence[ItemHeader], _: str) -> None:
        for item in items:
            self._recent.discard(item.id)

    def _submit(self, evaluation: _Evaluation, queue: deque[Ticket]) -> None:
        self._evaluations[evaluation.ticket] = evaluation
        if self._remembers:
            self._by_name[evaluation.wanted.entry.head.id] = evaluation
        self._executor.submit(evaluation.ticket, queue)

    def _leave(self, evaluation: _Evaluation | Result) -> None:
        if isinstance(evaluation, _Evaluation):
            evaluation.waiters -= 1
            if not (evaluation.waiters or evaluation.has_ended):
                # A reply that nothing would record is not worth the place that its call holds.
                at_once = not (self._out or self._budgets)
                self._executor.withdraw(evaluation.ticket, at_once=at_once)

    def _deliver(self, tickets: Sequence[Ticket]) -> None:
        ended = []
        for ticket in tickets:
            evaluation = self._evaluations.pop(ticket)
            if evaluation.waiters and self._is_open and not (ticket.result or ticket.failure):
                # It was withdrawn, and then another caller came for it.
                evaluation.ticket = Ticket(ticket.entry, ticket.calls)
                evaluation.ticket.share = ticket.share
                self._submit(evaluation, deque())
                continue
            if not (ticket.result or ticket.failure or self._is_open):
                ticket.failure = RunStopped("the scorer was closed")
            evaluation.has_ended = True
            evaluation.changed.notify()
            ended.append(evaluation)
        if self._remembers:
            self._remember(ended)

    def _remember(self, ended: Sequence[_Evaluation]) -> None:
        for evaluation in ended:
            ticket, name = evaluation.ticket, evaluation.wanted.entry.head.id
            del self._by_name[name]
            if not (ticket.result and ticket.result.status != "error"):
                self._calls_of_failures.add(name, ticket.calls)
            elif not self._out:
                self._recent.add(name, ticket.result)
        if self._out:
            self._list(ended)
            failures = (each.ticket.failure for each in ended if each.ticket.failure)
            if ended and not self.is_closed:  # a stop stands until later rows get past it
                self._store.manifest.stopped = stop_of(next(failures, self.control.cause))

    def _list(self, ended: Sequence[_Evaluation]) -> None:
        """Add to the folder's items those that it lacks, and give each a result."""
        results, inputs = self._store.results, self._store.inputs
        results.selected.catch_up()
        new = [e.wanted for e in ended if not results.selected.get(item_key(e.wanted.entry.head))]
        if inputs:  # first, as a kill must not leave an item without its input
            for wanted in new:
                inputs.add(KeptInput.of(wanted.entry.item, wanted.entry.head, wanted.row))
            inputs.flush()
        results.selection.extend([wanted.entry.head for wanted in new])
        unfinished = (each.ticket for each in ended if not each.ticket.result)
        results.log.extend(
            [failed(t.entry.head, describe(t.failure) if t.failure else _LEFT) for t in unfinished]
        )

    def _open_store(self, stack: ExitStack) -> Store:
        plan = self.plan
        if not self._out:
            return stack.enter_context(Store(plan.manifest))
        folder = Folder(self._out, plan.manifest, keeps_inputs=plan.benchmark.keep_inputs)
        stack.enter_context(folder).begin(None)
        _ = folder.results.index, folder.results.selected
        return folder

    async def _stay_open(self) -> None:
        """A stop ends the rows under way. Later ones try again, as the server may be back."""
        self._is_open = True
        self._ready()
        try:
            while not self.is_closed:
                self.control.resume()
                self._changed.notify()
                await self.control.wait_until_stopped()
                await self._executor.end_all()
        finally:
            self._is_open = False
            self._changed.notify()

    async def _watch_weights(self) -> None:
        """A folder's results are used again, so they must all be of one model."""
        asked_after = 0
        while self._out and not self._change_of_weights:
            await anyio.sleep(_ASK_FOR_WEIGHTS_EVERY)
            if (calls := self.control.progress._calls) > asked_after:
                asked_after = calls
                self._change_of_weights = await change_of_weights(self._context)
        if self._change_of_weights:
            self.control.stop(self._change_of_weights, grace=0)

    async def _summarise_regularly(self) -> None:
        """A training job is more often killed than closed, and is looked at while it runs.

        A summary reads every result, and would slow the rows in hand, so it waits for a pause.
        """
        summarised, due, overdue = 0, 0.0, 0.0
        while self._out:
            await anyio.sleep(1)
            began, size = monotonic(), self._store.results.log.size
            if size != summarised and began >= (overdue if self._executor.is_busy else due):
                summarised = size
                await self._summarise()
                due = began + (monotonic() - began) / _SHARE_OF_TIME_FOR_SUMMARIES
                overdue = due + _LONGEST_WAIT_FOR_A_PAUSE

    async def _summarise(self) -> None:
        def write(path: Path) -> None:
            self._store.sync()
            self._store.save_manifest()
            with SavedRun(path) as snapshot:  # results go on being added meanwhile
                summary = summarize(self.plan.benchmark, snapshot.manifest, snapshot.results)
            self._store.save_summary(summary)

        if self._out and self._store.results.selection.size:
            self._store.flush()
            try:
                await in_thread(write, self._out, limiter=self.resources.summary_threads)
            except Exception as error:  # noqa: BLE001 - no reason to end a training job
                log.warning("The summary of %s cannot be written: %s", self._out, describe(error))


def unscored(number: int, reason: str) -> Result:
    return failed(ItemHeader(str(number), 1, "", None, None), reason)


def _is_new(result: Result) -> bool:
    return result.status != "error" and not result.resumed


def _outcome(each: _Evaluation | Wanted | Result, late: str) -> Result | Exception:
    if isinstance(each, Result):
        return each
    if isinstance(each, Wanted):
        return failed(each.entry.head, late)
    ticket = each.ticket
    if not (each.has_ended and ticket.result):
        return ticket.failure or failed(ticket.entry.head, late)
    was_claimed, each.is_claimed = each.is_claimed, True
    return replace(ticket.result, resumed=True) if was_claimed else ticket.result


class _CurrentRow:
    """The data set of a scorer's benchmark: the one row that the calling task is reading."""

    def __iter__(self) -> Iterator[Fields]:
        return iter([_current_row.get()])

    def __len__(self) -> int:
        return 1
