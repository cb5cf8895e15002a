"""Lets a scorer's callers take turns at its models.

Their items already take turns, but one item can make many calls. Every line beyond this one is
first come, first served, so only a few calls at a time are let into those.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from engine.api.models import Completion
from engine.calls.senders import Sender
from engine.running.backends import open_live
from engine.running.context import Context, Services
from engine.scheduling.slots import Share, Slots

callers_share: ContextVar[Share | None] = ContextVar("callers_share", default=None)
"""The share of the calls that belongs to whoever gave the scorer the current item."""

_CALLS_PER_SLOT = 2


def new_share(context: Context) -> Share:
    share = Share(context.control.tasks.calls)
    share.proven = True  # so it may take every slot that no other caller wants
    return share


class _InTurn:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def send(self, *call: Any) -> Completion:
        if (share := callers_share.get()) is None:
            return await self._sender.send(*call)
        await share.acquire()
        try:
            return await self._sender.send(*call)
        finally:
            share.release()


@asynccontextmanager
async def open_in_turns(context: Context) -> AsyncIterator[Services]:
    """A local model and a batch API are better off with all the calls that there are."""
    context.control.tasks.calls = Slots(_CALLS_PER_SLOT * context.plan.resources.requests.capacity)
    async with open_live(context) as services:
        services.chat = [
            each
            if each.member.local or each.member.options.batch
            else replace(each, sender=_InTurn(each.sender))
            for each in services.chat
        ]
        yield services
