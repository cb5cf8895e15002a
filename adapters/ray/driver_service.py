"""The driver's side of an item's calls.

Each goes through the ordinary `Ports`, so replay, limits, the budget, retries and the journal are
exactly those of a local run. Only the models differ: they pass an attempt back to the worker.
"""

import logging
from contextlib import AsyncExitStack
from contextvars import ContextVar
from itertools import count
from time import monotonic
from typing import Any

from msgspec import Struct

from adapters.ray.peer import Peer
from adapters.ray.plan import Server, stays_on_driver
from engine.api.models import Assessment, ChatModel, ChatRequest, Completion, Conversations
from engine.errors import ItemError
from engine.running.backends import connect_here
from engine.running.context import Context
from engine.running.ports import ItemPorts
from engine.scheduling.limiter import ModelQuota

log = logging.getLogger("engine")


_calling_worker: ContextVar[Peer] = ContextVar("the worker that this task is answering")


class RemoteItem:
    """An item that a worker evaluates. Its ports replay its calls if that worker is lost."""

    worker: Peer

    def __init__(self, number: int, ports: ItemPorts) -> None:
        self.number = number
        self.ports = ports
        self.open_calls = 0
        self.awaits_scoring = False


class DriverService:
    """Workers call `complete`, `score`, `announce` and `notice`, through their `Peer`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._numbers = count()
        self._remotes: dict[int, RemoteItem] = {}
        self._notices: set[str] = set()

    def begin(self, ports: ItemPorts) -> RemoteItem:
        return RemoteItem(next(self._numbers), ports)

    def assign(self, remote: RemoteItem, worker: Peer) -> None:
        """Start the item from its beginning."""
        self._context.control.check()
        self._remotes[remote.number] = remote
        remote.worker = worker
        remote.ports.start_again()

    def unassign(self, remote: RemoteItem) -> None:
        self._remotes.pop(remote.number, None)
        self._mark_scored(remote)

    async def complete(self, number: int, request: ChatRequest, member: int) -> Completion:
        remote = self._remote(number)
        self._mark_scored(remote)
        remote.open_calls += 1
        try:
            reply = await remote.ports.complete(request, member)
        finally:
            remote.open_calls -= 1
        # A run that is stopping waits for the paid reply to be scored, as a local one does.
        if not remote.open_calls and number in self._remotes:
            remote.awaits_scoring = True
            self._context.control.progress.in_flight += 1
        return reply

    async def score(self, number: int, conversations: Conversations) -> Assessment:
        return await self._remote(number).ports.assess(conversations)

    def announce(self, server: Server, unit: str, left: float, wait: float, taken: float) -> None:
        plan = self._context.plan
        member = plan.members[server[0]]
        quota = plan.resources.quotas[member.address(server[1]), member.name]
        getattr(quota, unit).announce(left, monotonic() + wait, taken)

    def notice(self, text: str) -> None:
        if text not in self._notices:  # every worker says the same
            self._notices.add(text)
            log.info("%s", text)

    def _remote(self, number: int) -> RemoteItem:
        if (remote := self._remotes.get(number)) is None:
            raise ItemError("the item has ended")
        _calling_worker.set(remote.worker)
        return remote

    def _mark_scored(self, remote: RemoteItem) -> None:
        if remote.awaits_scoring:
            remote.awaits_scoring = False
            self._context.control.call_ended()


async def connect_from_worker(
    context: Context, stack: AsyncExitStack, number: int, replica: int
) -> ChatModel:
    plan, member = context.plan, context.plan.members[number]
    if stays_on_driver(member, context):
        return await connect_here(plan, stack, number, replica)
    return _FromWorker(
        (number, replica), plan.resources.quotas[member.address(replica), member.name]
    )


class _FromWorker(Struct, frozen=True):
    """A remote model, to which the worker sends each request that the driver has admitted."""

    server: Server
    quota: ModelQuota

    async def complete(self, request: ChatRequest) -> Completion:
        taken = (self.quota.requests.taken, self.quota.tokens.taken)
        reply: Completion = await _calling_worker.get().call("post", self.server, request, taken)
        return reply


class OnWorker(Struct, frozen=True):
    """A model that the worker has loaded."""

    member: int = 0

    async def complete(self, request: ChatRequest) -> Completion:
        reply: Completion = await _calling_worker.get().call("generate", self.member, request)
        return reply

    async def score_together(self, conversations: Conversations) -> Any:
        return await _calling_worker.get().call("score", conversations)
