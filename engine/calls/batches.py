"""Gathers calls into batches for a provider's batch API, and hands out their replies."""

import logging
import math
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from engine.api.models import ChatRequest, Completion
from engine.calls.batch_budget import BatchBudget
from engine.calls.batch_client import BatchClient, open_batch_client
from engine.calls.batch_queue import BatchRefused, QueueFull, QueueRoom
from engine.calls.billing import Billing, Reservation
from engine.calls.blocks import SUSPICIOUS, refusal_for
from engine.calls.control import RunControl
from engine.calls.faults import ErrorReply
from engine.calls.members import Member
from engine.calls.retries import Retries
from engine.calls.senders import Record
from engine.calls.wire import Fault, Reply
from engine.errors import ItemError, RequestRefused, RunStopped
from engine.storage.calls import BatchEntry, Calls
from engine.tasks import Notifier, task_group

log = logging.getLogger("engine")

_QUIET_BEFORE_SUBMITTING = 0.5
_MAX_CONCURRENCY = 50_000
_BYTES_AROUND_A_LINE = 200
_RESUBMISSIONS = 3
_SAMPLE = 40
_WORTH_A_SAMPLE = 10 * _SAMPLE
_WAIT_FOR_SAMPLE = 3600.0
_WAIT_FOR_ROOM = 25 * 3600.0  # by then, every batch that held the room has ended or expired


async def collect_earlier_batch(
    member: Member, entry: BatchEntry, billing: Billing, calls: Calls
) -> None:
    """Record the replies to a batch that was submitted before this resume, for it to replay."""
    log.info("%s: picking up a batch of %d requests", member.name, len(entry.keys))
    caps = dict(zip(entry.keys, entry.caps, strict=False))
    blocked: dict[str, Fault] = {}
    has_passed = False

    def take(key: str, reply: Reply) -> None:
        nonlocal has_passed
        # A recorded reply with a lower cap was cut off, and this batch asked for it again.
        cap, recorded = caps.get(key), calls.get(key)
        if recorded and (recorded.max_tokens or 0) >= (cap or 0):
            has_passed = True
            return
        try:
            completion = billing.priced(client.codec.read(reply, ChatRequest([]), b"{}"))
        except Fault as fault:  # it is simply asked again
            if fault.kind == "blocked":
                blocked[key] = fault
            cost = None if fault.may_be_billed else 0.0
        else:
            client.record(key, completion, cap)
            cost, has_passed = completion.usage.cost, True
        if cost is not None:
            billing.charge(cost)
        elif entry.reserved:
            billing.keep_reserved(entry.reserved / len(entry.keys))

    try:
        async with open_batch_client(member, calls) as client:
            with suppress(BatchRefused, QueueFull):
                await client.collect(entry, take)
            # In a batch of their own, these would look like a block of the whole account.
            for key, fault in blocked.items() if has_passed else ():
                client.record(key, refusal_for(fault), caps.get(key))
    except RunStopped as stopped:
        advice = "if the batch is gone for good, delete batches.jsonl to ask for its items again"
        raise RunStopped(f"{stopped}; {advice}") from None
    billing.release_earlier(entry.reserved)


class _Line:
    def __init__(
        self, key: str, cap: int | None, request: ChatRequest, body: bytes, record: Record
    ) -> None:
        self.key = key
        self.cap = cap
        """The call's own cap, before it was fitted to the server."""
        self.request = request
        self.body = body
        self.record = record
        self.tokens = len(body) // 4
        self.reservation: Reservation | None = None
        self.outcome: Completion | Fault = Fault("busy", "the batch ended without this request")
        self.is_submitted = False
        self.settled = anyio.Event()


class BatchSender:
    """Submits a batch when it is full or nothing more is coming, and the queue has room for it.

    With `samples`, a large run's first batch is small, so that its replies can still stop the run.
    """

    in_hand = _MAX_CONCURRENCY

    def __init__(
        self,
        client: BatchClient,
        billing: Billing,
        control: RunControl,
        group: TaskGroup,
        *,
        samples: bool,
    ) -> None:
        self._client = client
        self._billing = billing
        self._control = control
        self._group = group
        self._samples = samples
        self._budget = BatchBudget(billing)
        self._gathered: deque[_Line] = deque()
        self._room = QueueRoom()
        self._changed = Notifier()

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        retries, cap, may_lower = Retries(_RESUBMISSIONS), request.max_tokens, True
        while True:
            async with self._budget.turn(is_idle=lambda: not self._room.queued):
                lower = self._budget.lower_cap(request) if may_lower else None
                line = self._line(key, cap, request, record, lower)
                await self._reserve(line)
            outcome = await self._attempt(line)
            if isinstance(outcome, Completion):
                self._budget.add(outcome)
                if not (lower and outcome.finish == "length"):
                    return outcome
                may_lower = False
                continue
            if outcome.policy.is_lasting:
                raise RunStopped(f"{self._client.member.name}: {outcome}")
            if outcome.policy.is_refusal:
                raise RequestRefused(f"{self._client.member.name}: {outcome}")
            if retries.wait_after(outcome) is None:
                raise ItemError(f"{self._client.member.name}: {outcome}")
            request = outcome.instead or request

    async def submit_when_quiet(self) -> None:
        while True:
            while not (waiting := len(self._gathered)) or self._control.cause:
                await self._changed.wait()
            await anyio.sleep(max(_QUIET_BEFORE_SUBMITTING, self._room.ready_at - time.monotonic()))
            is_quiet = len(self._gathered) == waiting
            if self._samples and len(self._gathered) + self._budget.waiting >= _WORTH_A_SAMPLE:
                await self._submit_sample()
                continue
            while lines := self._next_batch(is_quiet=is_quiet):
                self._start(lines)
            if is_quiet and self._gathered and self._room.queued:
                await self._changed.wait()

    async def _submit_sample(self) -> None:
        if not (lines := self._next_batch(is_quiet=True, most=_SAMPLE)):
            return
        self._start(lines)
        self._control.sampled.add(name := self._client.member.name)
        log.info("%s: the other requests wait for the first %d replies", name, len(lines))
        with anyio.move_on_after(_WAIT_FOR_SAMPLE):
            while self._room.queued:
                await self._changed.wait()
        await anyio.sleep(_QUIET_BEFORE_SUBMITTING)  # for the items to read their replies
        self._control.sampled.discard(name)

    def _start(self, lines: list[_Line]) -> None:
        tokens = sum(line.tokens for line in lines)
        self._group.start_soon(self._submit_and_collect, lines, tokens, self._room.queued)
        self._room.queued += tokens
        self._samples = False
        self._budget.note_batch()

    def _line(
        self, key: str, cap: int | None, request: ChatRequest, record: Record, lower: int | None
    ) -> _Line:
        """A reply that a `lower` cap cuts off is saved under that cap, and is not the item's."""
        write = self._client.codec.write
        if lower is None:
            return _Line(key, cap, *write(request), record)

        lowered = write(replace(request, max_tokens=lower))
        return _Line(key, lower, *lowered, partial(record, lower=lower))

    async def _reserve(self, line: _Line) -> None:
        """The journal holds one reservation for a whole batch, so this one is not committed."""
        if reservation := self._billing.reservation(line.request):
            try:
                await reservation.hold(may_lower=False)
            except BaseException:
                reservation.release(None, may_be_billed=False)
                raise
            line.reservation = reservation

    async def _attempt(self, line: _Line) -> Completion | Fault:
        try:
            self._gathered.append(line)
            self._changed.notify()
            await line.settled.wait()
            return line.outcome
        finally:
            if line.reservation:
                reply = line.outcome if isinstance(line.outcome, Completion) else None
                is_with_the_provider = line.is_submitted and not line.settled.is_set()
                may_be_billed = is_with_the_provider or _cost(line.outcome) is None
                line.reservation.release(reply, may_be_billed=may_be_billed)

    def _next_batch(self, *, is_quiet: bool, most: float = math.inf) -> list[_Line]:
        room, api = self._room, self._client.api
        if self._control.cause or room.ready_at > time.monotonic():
            return []
        count = size = tokens = 0
        for line in self._gathered:
            size, tokens = size + len(line.body) + _BYTES_AROUND_A_LINE, tokens + line.tokens
            is_full = count == min(most, api.max_requests) or size > api.max_bytes
            if tokens > room.free and room.queued:
                return []  # a whole batch later is better than a scrap now
            if count and (is_full or tokens > room.free):
                break
            count += 1
        else:
            count *= is_quiet
        return [self._gathered.popleft() for _ in range(count)]

    async def _submit_and_collect(self, lines: list[_Line], tokens: int, beside: int) -> None:
        by_key = {line.key: line for line in lines}
        entry = BatchEntry(
            tag=uuid.uuid4().hex,
            model=self._client.member.name,
            keys=list(by_key),
            caps=[line.cap for line in by_key.values()],
            reserved=sum(line.reservation.dollars() for line in lines if line.reservation),
            planned_at=time.time(),
        )
        for line in lines:
            line.is_submitted = True
        try:
            entry = await self._client.submit(entry, [line.body for line in lines])
            await self._client.collect(entry, lambda key, reply: self._take(by_key[key], reply))
        except QueueFull as full:
            self._room.refused(tokens, beside, full.limit, time.monotonic())
            self._wait_for_room(lines, self._client.codec.redact(str(full)))
            return
        except BatchRefused as refused:
            self._note_refusal(lines, refused)
        except RunStopped as stopped:
            self._control.stop(stopped)
            return
        self._settle_blocks(lines)
        self._room.ended(tokens)
        self._changed.notify()
        for line in lines:
            line.settled.set()

    def _settle_blocks(self, lines: list[_Line]) -> None:
        """A policy refused a request for its own sake only if it let another of the batch pass."""
        has_passed = any(isinstance(line.outcome, Completion) for line in lines)
        for line in lines:
            if isinstance(fault := line.outcome, Fault) and fault.kind == "blocked":
                if has_passed:
                    line.outcome = line.record(refusal_for(fault))
                else:
                    fault.kind = "fatal" if len(lines) >= SUSPICIOUS else "rejected"

    def _wait_for_room(self, lines: list[_Line], cause: str) -> None:
        """The requests go back in line, and spend none of their retries."""
        name, room, wait = self._client.member.name, self._room, self._client.wait
        # One that is only estimated to be too large is submitted by itself.
        most = (room.limit or math.inf) * (1 if len(lines) == 1 else 2)
        for line in lines:
            line.is_submitted = False
            if line.tokens > most:
                advice = "shorten the row, or leave out --batch"
                line.outcome = Fault("rejected", f"no batch can hold it: {cause}; {advice}")
                line.settled.set()
            else:
                self._gathered.append(line)
        log.info("%s: waiting for room in the batch queue: %s", name, cause)
        waited = time.monotonic() - (room.full_since or math.inf)
        if not room.queued and waited > (_WAIT_FOR_ROOM if wait is None else wait):
            self._control.stop(RunStopped(f"{name}: the batch queue stays full: {cause}"))
        self._changed.notify()

    def _note_refusal(self, lines: list[_Line], refused: BatchRefused) -> None:
        redact = self._client.codec.redact
        cause = ErrorReply(refused.cause).fault(redact)
        cause.kind = "fatal" if cause.kind == "unpaid" else cause.kind  # it is about no one row
        others = Fault("busy", f"its batch failed: {cause}")
        for number, line in enumerate(lines):
            line.outcome = cause if cause.policy.is_lasting else others
            if reply := refused.lines.get(number):
                self._take(line, reply)

    def _take(self, line: _Line, reply: Reply) -> None:
        try:
            completion = self._client.codec.read(reply, line.request, line.body)
        except Fault as fault:
            line.outcome = fault
        else:
            line.outcome = line.record(self._billing.priced(completion))
        if line.reservation and _cost(line.outcome) is None:
            line.reservation.commit()  # as the batch's own reservation ends when it is closed


def _cost(outcome: Completion | Fault) -> float | None:
    if isinstance(outcome, Completion):
        return outcome.usage.cost
    return None if outcome.may_be_billed else 0.0


@asynccontextmanager
async def open_batch_sender(
    member: Member, billing: Billing, calls: Calls, control: RunControl, *, samples: bool
) -> AsyncIterator[BatchSender]:
    async with open_batch_client(member, calls) as client, task_group() as group:
        batched = BatchSender(client, billing, control, group, samples=samples)
        group.start_soon(batched.submit_when_quiet)
        yield batched
        group.cancel_scope.cancel()
