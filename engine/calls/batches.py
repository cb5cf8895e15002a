"""Calls gathered into a provider's batches. A benchmark sees only that replies take longer."""

import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from engine.calls.batch_desk import BatchDesk, open_desk
from engine.calls.budget import with_firm_cap
from engine.calls.members import Member
from engine.calls.retries import Retries
from engine.calls.senders import Record, Till
from engine.calls.wire import Fault, Reply
from engine.control import Control
from engine.errors import ItemError, RunStopped
from engine.models import ChatRequest, Completion
from engine.storage.journal import BatchEntry, Journal
from engine.tasks import Signal, task_group

_QUIET_BEFORE_SUBMITTING = 0.5
_MOST_IN_HAND = 50_000
_BYTES_AROUND_A_LINE = 200
_RESUBMISSIONS = 3


class _Line:
    def __init__(self, key: str, request: ChatRequest, body: bytes, record: Record) -> None:
        self.key = key
        self.request = request
        self.body = body
        self.record = record
        self.reserved = 0.0
        self.outcome: Completion | Fault = Fault("busy", "the batch ended without this request")
        self.is_submitted = False
        self.settled = anyio.Event()


class Batched:
    """Submits what has gathered when a limit is reached, or when nothing more is coming."""

    in_hand = _MOST_IN_HAND

    def __init__(self, desk: BatchDesk, till: Till, control: Control, group: TaskGroup) -> None:
        self._desk = desk
        self._till = till
        self._control = control
        self._group = group
        self._gathered: list[_Line] = []
        self._size = 0
        self._arrived = Signal()

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        request = with_firm_cap(request) if self._till.budgets else request
        retries = Retries(_RESUBMISSIONS)
        while True:
            outcome = await self._attempt(_Line(key, *self._desk.translator.write(request), record))
            if isinstance(outcome, Completion):
                return outcome
            if outcome.kind == "fatal":
                raise RunStopped(f"{self._desk.member.name}: {outcome}")
            if retries.wait_after(outcome) is None:
                raise ItemError(f"{self._desk.member.name}: {outcome}")
            request = outcome.instead or request

    async def submit_when_quiet(self) -> None:
        while True:
            while not (waiting := len(self._gathered)):
                await self._arrived.wait()
            await anyio.sleep(_QUIET_BEFORE_SUBMITTING)
            if len(self._gathered) == waiting:
                self._submit()

    async def _attempt(self, line: _Line) -> Completion | Fault:
        # The journal holds one reservation for the whole batch, so this one is never committed.
        reservation = self._till.reservation(line.request)
        try:
            if reservation:
                await reservation.hold(self._till.budgets)
                line.reserved = reservation.dollars
            self._gather(line)
            await line.settled.wait()
            return line.outcome
        finally:
            if reservation:
                reservation.release(_cost(line))

    def _gather(self, line: _Line) -> None:
        size, api = len(line.body) + _BYTES_AROUND_A_LINE, self._desk.api
        if len(self._gathered) >= api.max_requests or self._size + size > api.max_bytes:
            self._submit()
        self._gathered.append(line)
        self._size += size
        self._arrived.notify()

    def _submit(self) -> None:
        if self._gathered and not self._control.cause:
            self._group.start_soon(self._see_through, {line.key: line for line in self._gathered})
        self._gathered, self._size = [], 0

    async def _see_through(self, lines: dict[str, _Line]) -> None:
        entry = BatchEntry(
            tag=uuid.uuid4().hex,
            model=self._desk.member.name,
            keys=list(lines),
            reserved=sum(line.reserved for line in lines.values()),
            planned_at=time.time(),
        )
        for line in lines.values():
            line.is_submitted = True
        try:
            entry = await self._desk.submit(entry, [line.body for line in lines.values()])
            await self._desk.collect(entry, lambda key, reply: self._take(lines[key], reply))
        except RunStopped as stopped:
            self._control.stop(stopped)
            return
        for line in lines.values():
            line.settled.set()

    def _take(self, line: _Line, reply: Reply) -> None:
        try:
            completion = self._desk.translator.read(reply, line.request, line.body)
        except Fault as fault:
            line.outcome = fault
        else:
            line.outcome = self._till.priced(completion)
            line.record(line.outcome)


def _cost(line: _Line) -> float | None:
    if isinstance(line.outcome, Completion):
        return line.outcome.usage.cost
    is_still_with_the_provider = line.is_submitted and not line.settled.is_set()
    return None if is_still_with_the_provider or line.outcome.may_be_billed else 0.0


@asynccontextmanager
async def open_batched(
    member: Member, till: Till, journal: Journal, control: Control
) -> AsyncIterator[Batched]:
    async with open_desk(member, journal) as desk, task_group() as group:
        batched = Batched(desk, till, control, group)
        group.start_soon(batched.submit_when_quiet)
        yield batched
        group.cancel_scope.cancel()
