"""Submitting and collecting batches, with each step journalled so that none is paid for twice."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import anyio
from msgspec.structs import replace

from engine.calls.members import Member
from engine.calls.retries import Retries
from engine.calls.senders import Till
from engine.calls.translator import Translator
from engine.calls.wire import BatchApi, Fault, Reply
from engine.errors import RunStopped
from engine.models import ChatRequest
from engine.storage.journal import BatchEntry, Call, Journal

log = logging.getLogger("engine")

T = TypeVar("T")

_FIRST_POLL = 0.25
_SLOWEST_POLL = 60.0
_RETRIES = 12


class BatchDesk:
    def __init__(
        self, member: Member, api: BatchApi, translator: Translator, journal: Journal
    ) -> None:
        self.member = member
        self.api = api
        self.translator = translator
        self._journal = journal

    async def submit(self, entry: BatchEntry, bodies: list[bytes]) -> BatchEntry:
        self._journal.add_batch(entry)
        is_in_doubt = False

        async def submit_once() -> str:
            nonlocal is_in_doubt
            if is_in_doubt and (found := await self._find(entry, set())):
                return found
            try:
                return await self.api.submit(list(zip(entry.keys, bodies, strict=True)), entry.tag)
            except Fault as fault:
                is_in_doubt |= fault.may_be_billed or fault.kind == "busy"
                raise

        try:
            entry = replace(entry, id=await self._patiently(submit_once))
        except RunStopped:
            if not is_in_doubt:
                self._close(entry)
            raise
        self._journal.add_batch(replace(entry, keys=[]))
        log.info("%s: batch %s holds %d requests", self.member.name, entry.id, len(bodies))
        return entry

    async def collect(self, entry: BatchEntry, take: Callable[[str, Reply], None]) -> None:
        """Wait for the batch to end, and pass each of its replies to `take` once."""
        wanted, strangers = set(entry.keys), set[str]()
        find = partial(self._find, entry, strangers)

        async def download(batch_id: str) -> None:
            async for key, reply in self.api.replies(batch_id):
                if key in wanted:
                    wanted.remove(key)
                    take(key, reply)

        batch_id = entry.id or await self._patiently(find)
        while batch_id:
            await self._wait_for(batch_id)
            await self._patiently(partial(download, batch_id))
            # One that was found by its time and size, and has none of our keys, was another's.
            strangers.add(batch_id)
            batch_id = await self._patiently(find) if len(wanted) == len(entry.keys) else None
        self._close(entry)

    def _close(self, entry: BatchEntry) -> None:
        self._journal.add_batch(replace(entry, keys=[], closed=True))

    async def _find(self, entry: BatchEntry, strangers: set[str]) -> str | None:
        candidates = await self.api.find(entry.tag, entry.planned_at, len(entry.keys))
        return next((batch_id for batch_id in candidates if batch_id not in strangers), None)

    async def _wait_for(self, batch_id: str) -> None:
        pause = _FIRST_POLL
        while not await self._patiently(partial(self.api.has_ended, batch_id)):
            await anyio.sleep(pause)
            pause = min(pause * 1.5, _SLOWEST_POLL)

    async def _patiently(self, step: Callable[[], Awaitable[T]]) -> T:
        retries = Retries(_RETRIES)
        while True:
            try:
                return await step()
            except Fault as fault:
                if fault.kind == "fatal" or (wait := retries.wait_after(fault)) is None:
                    cause = self.translator.redact(str(fault))
                    raise RunStopped(f"{self.member.name}: the batch API failed: {cause}") from None
            await anyio.sleep(wait)


@asynccontextmanager
async def open_desk(member: Member, journal: Journal) -> AsyncIterator[BatchDesk]:
    assert member.api and member.api.batches
    api = await anyio.to_thread.run_sync(member.api.batches, member.api)
    try:
        yield BatchDesk(member, api, Translator(member.api), journal)
    finally:
        with anyio.move_on_after(5, shield=True):
            await api.aclose()


async def pick_up(member: Member, entry: BatchEntry, till: Till, journal: Journal) -> None:
    """Record the replies to a batch that an earlier try submitted, for this try to replay."""
    log.info("%s: picking up a batch of %d requests", member.name, len(entry.keys))

    def take(key: str, reply: Reply) -> None:
        if journal.earlier_call(key):
            return
        with suppress(Fault):  # it is simply asked again
            completion = till.priced(desk.translator.read(reply, ChatRequest([]), b"{}"))
            journal.add_call(Call(key, member.name, member.endpoint, reply=completion))
            till.charge(completion.usage.cost or 0.0)

    try:
        async with open_desk(member, journal) as desk:
            await desk.collect(entry, take)
    except RunStopped as stopped:
        advice = "if the batch is gone for good, delete batches.jsonl to ask for its items again"
        raise RunStopped(f"{stopped}; {advice}") from None
    till.charge(-entry.reserved)
