"""The driver's side of an item's calls.

Each goes through the ordinary `Ports`, so replay, limits, the budget, retries and the journal are
exactly those of a local run. Only the models differ: they pass an attempt back to the worker.
"""

import logging
from contextlib import AsyncExitStack
from contextvars import ContextVar
from itertools import count
from time import monotonic
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from adapters.ray.peer import Peer
from adapters.ray.plan import stays_on_driver
from engine.calls.members import Member
from engine.calls.senders import Local, Sender
from engine.cluster import Job
from engine.errors import ItemError
from engine.models import Assessment, ChatRequest, Completion, Conversations
from engine.options import label
from engine.ports import OpenChat, Outlets, Ports
from engine.records import Selected
from engine.scheduling.gate import Lane
from engine.storage.journal import Call, Journal

log = logging.getLogger("engine")


_asker: ContextVar[Peer] = ContextVar("the worker whose call this task is answering")


class Visit(Journal):
    """One item's view of the journal. Its calls are kept, to be replayed if its worker is lost."""

    worker: Peer
    ports: Ports

    def __init__(self, ticket: int, head: Selected, journal: Journal) -> None:
        self.ticket = ticket
        self.head = head
        self.open_calls = 0
        self.is_landing = False
        self._journal = journal
        self._calls: dict[str, Call] = {}

    def earlier_call(self, key: str) -> Call | None:
        return self._calls.get(key) or self._journal.earlier_call(key)

    def add_call(self, call: Call) -> None:
        self._journal.add_call(call)
        self._calls[call.key] = call

    def note_dropped(self, model: str, parameters: tuple[str, ...]) -> None:
        self._journal.note_dropped(model, parameters)


class Desk:
    """Workers call `complete`, `score`, `announce` and `notice`, through their `Peer`."""

    def __init__(self, job: Job) -> None:
        self.in_hand = 0
        """How many items it takes to keep the driver's own slots and models busy."""
        self._job = job
        self._outlets = Outlets(journal=job.journal, reusable=job.wiring.reusable)
        self._tickets = count()
        self._visits: dict[int, Visit] = {}
        self._notices: set[str] = set()

    @classmethod
    async def open(cls, job: Job, stack: AsyncExitStack) -> Self:
        desk, wiring = cls(job), job.wiring
        desk._outlets.chat = [
            OpenChat(member.name, member.endpoint, await desk._sender(number, member, stack))
            for number, member in enumerate(wiring.members)
        ]
        if wiring.reward:
            desk._outlets.reward_name = label(wiring.needs.reward)
            if isinstance(wiring.needs.reward, str):
                desk._outlets.reward = _OnWorker()
            else:
                desk._outlets.reward = own = await stack.enter_async_context(wiring.reward)
                desk._want(getattr(own, "in_hand", 0))
        return desk

    def begin(self, head: Selected) -> Visit:
        return Visit(next(self._tickets), head, self._job.journal)

    def seat(self, visit: Visit, worker: Peer) -> None:
        """Start the item from its beginning."""
        self._job.control.check()
        self._visits[visit.ticket] = visit
        visit.worker = worker
        visit.ports = Ports(replace(self._outlets, journal=visit), visit.head)

    def unseat(self, visit: Visit) -> None:
        self._visits.pop(visit.ticket, None)
        self._land(visit)

    async def complete(self, ticket: int, request: ChatRequest, member: int) -> Completion:
        visit = self._visit(ticket)
        self._land(visit)
        visit.open_calls += 1
        try:
            reply = await visit.ports.complete(request, member)
        finally:
            visit.open_calls -= 1
        # A run that is stopping waits for the paid reply to be scored, as a local one does.
        if not visit.open_calls and ticket in self._visits:
            visit.is_landing = True
            self._job.control.in_flight += 1
        return reply

    async def score(self, ticket: int, conversations: Conversations) -> Assessment:
        return await self._visit(ticket).ports._assess(conversations)

    def announce(self, member: int, unit: str, left: float, wait: float, taken: float) -> None:
        lane = self._lane(self._job.wiring.members[member])
        getattr(lane, unit).announce(left, monotonic() + wait, taken)

    def notice(self, text: str) -> None:
        if text not in self._notices:  # every worker says the same
            self._notices.add(text)
            log.info("%s", text)

    def _visit(self, ticket: int) -> Visit:
        if (visit := self._visits.get(ticket)) is None:
            raise ItemError("the item has ended")
        _asker.set(visit.worker)
        return visit

    def _land(self, visit: Visit) -> None:
        if visit.is_landing:
            visit.is_landing = False
            self._job.control.landed()

    async def _sender(self, number: int, member: Member, stack: AsyncExitStack) -> Sender:
        job = self._job
        stays = stays_on_driver(member, job)
        if member.local and stays:
            own = Local(await stack.enter_async_context(member.local))
            self._want(own.in_hand)
            return own
        if member.local:
            return Local(_OnWorker(number))
        self._want(job.shared.requests.capacity)
        via = None if stays else _FromWorker(number, self._lane(member))
        return await job.wiring.paced(member, job.journal, job.control, via)

    def _lane(self, member: Member) -> Lane:
        return self._job.shared.lanes[member.endpoint, member.name]

    def _want(self, in_hand: int) -> None:
        self.in_hand = max(self.in_hand, in_hand)


class _FromWorker(Struct, frozen=True):
    """A remote model, to which the worker sends each request that the driver has admitted."""

    member: int
    lane: Lane

    async def complete(self, request: ChatRequest) -> Completion:
        taken = (self.lane.requests.taken, self.lane.tokens.taken)
        reply: Completion = await _asker.get().call("post", self.member, request, taken)
        return reply


class _OnWorker(Struct, frozen=True):
    """A model that the worker has loaded."""

    member: int = 0

    async def complete(self, request: ChatRequest) -> Completion:
        reply: Completion = await _asker.get().call("generate", self.member, request)
        return reply

    async def score_together(self, conversations: Conversations) -> Any:
        return await _asker.get().call("score", conversations)
