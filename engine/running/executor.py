"""Takes items to their results. Runs, scorers, rewards, dry runs and rescoring all come here."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from engine.api.records import ItemHeader, Outcome, Result, failed
from engine.calls.batches import collect_earlier_batch
from engine.errors import EngineError, ItemError, RunStopped, describe
from engine.running.callers import callers_share
from engine.running.context import Backend, Context, Services
from engine.running.ports import ItemPorts, now
from engine.running.spool import Entries, Entry
from engine.scheduling.slots import Share
from engine.storage.calls import Call
from engine.storage.kept import KeptRequests
from engine.storage.results import item_key, retracted
from engine.tasks import Notifier, task_group
from engine.threads import in_thread

_MOST_READ_AHEAD = 256
_SYNC_EVERY = 1.0
_TO_SCORE_THE_LAST_REPLIES = 0.1


class Ticket:
    """One evaluation of an item. It ends with a result, with a failure, or with neither."""

    __slots__ = (
        *("calls", "entry", "failure", "is_wanted", "misread"),
        *("ports", "result", "scope", "share"),
    )

    def __init__(self, entry: Entry, calls: dict[str, Call] | None = None) -> None:
        self.entry = entry
        self.calls = calls or {}
        """The replies that it has had, with which a later ticket need not pay for them again."""
        self.result: Result | None = None
        self.failure: Exception | None = None
        """What went wrong, if that concerns more than this item."""
        self.misread = ""
        """How one of its replies was misread, if a later reply showed that before it ended."""
        self.is_wanted = True
        self.share: Share | None = None
        """Its caller's share of the calls, if it has to take turns with other callers."""
        self.ports: ItemPorts | None = None
        self.scope: anyio.CancelScope | None = None


Deliver = Callable[[Sequence[Ticket]], None]
"""Takes the tickets that ended in one turn of the loop, once their results are saved."""


class Executor:
    def __init__(self, context: Context, services: Services, deliver: Deliver) -> None:
        self._context, self._services, self._deliver = context, services, deliver
        self._control, self._store = context.control, context.store
        self._open: dict[Ticket, None] = {}
        self._ended: list[Ticket] = []
        self._changed = Notifier()
        self._control.on_retraction.append(self._retract)

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def submit(self, ticket: Ticket, queue: deque[Ticket]) -> None:
        """`queue` is the caller's own, in which its tickets wait for their turn."""
        self._open[ticket] = None
        self._control.tasks.put(queue, ticket)

    def withdraw(self, ticket: Ticket, *, at_once: bool) -> None:
        """Unless `at_once`, the item's requests in flight come back first, as they are paid for."""
        ticket.is_wanted = False
        if ticket.scope and ticket.ports:
            ticket.ports.traffic.end(ticket.scope.cancel, at_once=at_once)

    async def wait_until_idle(self) -> None:
        while self._open:
            await self._changed.wait()

    async def end_all(self) -> None:
        """For a run that has stopped, and whose calls have come back or run out of time."""
        with anyio.move_on_after(_TO_SCORE_THE_LAST_REPLIES):
            await self.wait_until_idle()
        for ticket in self._open:
            self.withdraw(ticket, at_once=True)
        await self.wait_until_idle()

    async def work(self, ticket: Ticket, scope: anyio.CancelScope) -> None:
        try:
            if ticket.is_wanted and not self._control.cause:
                ticket.scope = scope
                callers_share.set(ticket.share)
                await self._evaluate(ticket)
        except EngineError as error:
            ticket.failure = error
        finally:
            ticket.scope = ticket.ports = None
            if not self._ended:
                asyncio.get_running_loop().call_soon(self.save)
            self._ended.append(ticket)

    def save(self) -> None:
        """Write the results of one turn of the loop together. Their calls are saved already."""
        ended, self._ended = self._ended, []
        for ticket in ended:
            if ticket.misread and ticket.result:
                ticket.result = retracted(ticket.result, ticket.misread)
        try:
            self._write(ended)
        except RunStopped as error:
            for ticket in ended:
                ticket.result, ticket.failure = None, error
        for ticket in ended:
            del self._open[ticket]
            if ticket.result:
                self._control.progress._add(ticket.result)
            elif self._control.cause and not ticket.failure:
                ticket.failure = self._control.failure()
        self._changed.notify()
        try:
            self._deliver(ended)
        except Exception as error:  # noqa: BLE001 - nothing awaits this, and the run would hang
            self._control.stop(error)

    def close(self) -> None:
        """End the tickets that never had their turn."""
        self._control.on_retraction.remove(self._retract)
        self._ended = list(self._open)
        self.save()

    def _retract(self, items: Sequence[ItemHeader], error: str) -> None:
        """For the items that have begun, and whose results are not saved yet."""
        keys = set(map(item_key, items))
        for ticket in self._open:
            if (ticket.ports or ticket.result) and item_key(ticket.entry.head) in keys:
                ticket.misread = error

    def _write(self, tickets: Sequence[Ticket]) -> None:
        try:
            self._store.results.log.extend([each.result for each in tickets if each.result])
        except (ValueError, OverflowError, RecursionError) as error:  # such as a huge integer
            if len(tickets) == 1:
                problem = f"the result cannot be saved: {describe(error)}"
                tickets[0].result = failed(tickets[0].entry.head, problem)
            for ticket in tickets:
                self._write([ticket])

    async def _evaluate(self, ticket: Ticket) -> None:
        item, head = ticket.entry.item, ticket.entry.head
        ports = ticket.ports = ItemPorts(self._context, self._services, head, ticket.calls)
        outcome = await self._services.evaluate(item, ports)
        if ports.stopped:  # the benchmark caught it, so its outcome lacks a reply
            raise ports.stopped
        if ports.lacks:  # likewise
            outcome = Outcome(score=None, status="error", error=str(ports.lacks))
        is_dropped = outcome.status == "error" and not self._context.saves_errors
        if is_dropped or ports.traffic.was_cut_short:
            return
        if outcome.artefacts:
            outcome = await self._save_artefacts(outcome)
        if ports.requests and self._store.requests:
            self._store.requests.add(
                KeptRequests(head.id, head.attempt, head.input, ports.requests)
            )
        ticket.result = Result(
            head.id,
            head.attempt,
            head.input,
            head.subset,
            head.group,
            outcome.status,
            outcome.score,
            outcome.reference_score,
            ports.usage,
            outcome.detail,
            outcome.error,
            now() if ports.has_asked else ports.replayed_at or now(),
            metadata=head.metadata,
            key=head.key,
            refused=ports.was_refused and outcome.status == "error",
        )

    async def _save_artefacts(self, outcome: Outcome) -> Outcome:
        try:
            await in_thread(self._store.add_artefacts, outcome.artefacts)
        except ItemError as error:
            return replace(outcome, status="error", score=None, error=str(error))
        return outcome


@asynccontextmanager
async def open_executor(
    context: Context, backend: Backend, deliver: Deliver
) -> AsyncIterator[Executor]:
    for calls in (context.store.calls, context.reusable):
        if calls is not None and not calls.is_empty:
            await in_thread(calls.index)
    if context.store.calls or context.reusable:
        await in_thread(lambda: context.store.results.selected)
    async with backend(context) as services, task_group() as group:
        group.start_soon(_sync_regularly, context)
        executor = Executor(context, services, deliver)
        try:
            async with context.control.tasks.open(executor.work):
                yield executor
        finally:
            executor.close()
        group.cancel_scope.cancel()


async def evaluate_all(
    context: Context, backend: Backend, entries: Entries, take: Callable[[Result], None]
) -> None:
    """Evaluate the entries until they end or the run stops. `control.cause` then says why.

    The backend is opened only if there is an entry, so a finished run loads no model.
    """
    control = context.control

    def deliver(tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            if ticket.result:
                take(ticket.result)
            elif ticket.failure:
                control.stop(ticket.failure)

    async with task_group() as group, aclosing(entries):
        group.start_soon(_cancel_once_stopped, context, group)
        try:
            control.check()
            if first := await anext(entries, None):
                async with open_executor(context, backend, deliver) as executor:
                    await _feed(executor, context, first, entries)
        except EngineError as error:
            control.stop(error)
        group.cancel_scope.cancel()


async def unfinished(context: Context, entries: Entries, take: Callable[[Result], None]) -> Entries:
    """The entries that have no usable result. The results of the others go to `take`."""
    control, results = context.control, context.store.results
    if results.log.size:
        await in_thread(lambda: results.index.catch_up())
    is_new = not results.log.size
    async with aclosing(entries):
        async for entry in entries:
            earlier = None if is_new or entry.item.redo else results.get(entry.head)
            if earlier and earlier.status != "error":
                control.progress._add(earlier, is_resumed=True)
                take(replace(earlier, resumed=True))
            else:
                control.refused_before += bool(earlier and earlier.refused)
                yield entry


async def collect_earlier_batches(context: Context) -> None:
    """Batches that a provider still holds are paid for, whether or not this run uses any."""
    calls, members = context.store.calls, {member.name: member for member in context.plan.members}
    if batches := await in_thread(calls.open_batches):
        await in_thread(calls.index)
        for batch in batches:
            member = members[batch.model]
            await collect_earlier_batch(member, batch, context.billing(member), calls)
        if context.answers and context.store.path:
            await context.answers.batches_collected(context.store.path)


async def _feed(executor: Executor, context: Context, first: Entry, rest: Entries) -> None:
    control, queue = context.control, deque[Ticket]()
    entry: Entry | None = first
    try:
        while entry and not control.cause:
            executor.submit(Ticket(entry), queue)
            while len(queue) >= min(control.tasks.size, _MOST_READ_AHEAD):
                await control.tasks.taken.wait()
            entry = await anext(rest, None)
    except Exception as error:  # noqa: BLE001 - it stops the run once the rows before it are done
        await executor.wait_until_idle()
        control.stop(error)
    await executor.wait_until_idle()


async def _cancel_once_stopped(context: Context, group: TaskGroup) -> None:
    await context.control.wait_until_stopped()
    await anyio.sleep(_TO_SCORE_THE_LAST_REPLIES)
    group.cancel_scope.cancel()


async def _sync_regularly(context: Context) -> None:
    while context.store.path:
        await anyio.sleep(_SYNC_EVERY)
        context.store.flush()
        try:
            await in_thread(context.store.sync)
        except RunStopped as error:
            context.control.stop(error)
