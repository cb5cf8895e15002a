"""Submits and collects one batch, journalling each step so that none is paid for twice."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio
from msgspec.structs import replace

from engine.api.chat_benchmark import WAIT_FOR_SERVER
from engine.api.models import Completion
from engine.calls.batch_queue import BatchRefused, QueueFull
from engine.calls.http import AdaptiveCodec
from engine.calls.members import Member
from engine.calls.retries import Retries
from engine.calls.wire import BatchApi, Fault, Reply
from engine.errors import RunStopped
from engine.storage.calls import BatchEntry, Call, Calls
from engine.threads import in_thread

log = logging.getLogger("engine")

T = TypeVar("T")

_FIRST_POLL = 0.25
_SLOWEST_POLL = 60.0
_RETRIES = 12
_WHILE_AWAY = 15.0


class BatchClient:
    def __init__(self, member: Member, api: BatchApi, codec: AdaptiveCodec, calls: Calls) -> None:
        self.member = member
        self.api = api
        self.codec = codec
        self.wait: float | None = member.options.wait_for_server
        self._calls = calls
        self._has_answered = False

    async def submit(self, entry: BatchEntry, bodies: list[bytes]) -> BatchEntry:
        self._calls.add_batch(entry)
        is_in_doubt = False

        async def submit_once() -> str:
            nonlocal is_in_doubt
            if is_in_doubt and (found := await self._find(entry, set())):
                return found
            try:
                return await self.api.submit(list(zip(entry.keys, bodies, strict=True)), entry.tag)
            except QueueFull:
                is_in_doubt = False  # it was looked for, and not found
                raise
            except Fault as fault:
                is_in_doubt |= fault.may_be_billed or fault.policy.is_own_failure
                raise

        try:
            entry = replace(entry, id=await self._with_retries(submit_once))
        except (RunStopped, QueueFull):
            if not is_in_doubt:
                self._close(entry)
            raise
        self._calls.add_batch(replace(entry, keys=[], caps=[]))
        log.info("%s: batch %s holds %d requests", self.member.name, entry.id, len(bodies))
        return entry

    async def collect(self, entry: BatchEntry, take: Callable[[str, Reply], None]) -> None:
        """Wait for the batch to end, and pass each of its replies to `take` once."""
        wanted, foreign = set(entry.keys), set[str]()
        find = partial(self._find, entry, foreign)

        async def download(batch_id: str) -> None:
            async for key, reply in self.api.replies(batch_id):
                if key in wanted:
                    wanted.remove(key)
                    take(key, reply)

        batch_id = entry.id or await self._with_retries(find)
        while batch_id:
            await self._wait_for(batch_id)
            try:
                await self._with_retries(partial(download, batch_id))
            except (BatchRefused, QueueFull):
                self._close(entry)
                raise
            # One that was found by its time and size, and has none of our keys, was another's.
            foreign.add(batch_id)
            batch_id = await self._with_retries(find) if len(wanted) == len(entry.keys) else None
        self._close(entry)

    def record(self, key: str, reply: Completion, cap: int | None) -> None:
        """Save a reply that no item is given now."""
        name, endpoint = self.member.name, self.member.endpoint
        self._calls.add(Call(key, name, endpoint, reply=reply, max_tokens=cap, at=time.time()))

    def _close(self, entry: BatchEntry) -> None:
        self._calls.add_batch(replace(entry, keys=[], caps=[], closed=True))

    async def _find(self, entry: BatchEntry, foreign: set[str]) -> str | None:
        candidates = await self.api.find(entry.tag, entry.planned_at, len(entry.keys))
        return next((batch_id for batch_id in candidates if batch_id not in foreign), None)

    async def _wait_for(self, batch_id: str) -> None:
        pause = _FIRST_POLL
        while not await self._with_retries(partial(self.api.has_ended, batch_id)):
            await anyio.sleep(pause)
            pause = min(pause * 1.5, _SLOWEST_POLL)

    async def _with_retries(self, step: Callable[[], Awaitable[T]]) -> T:
        retries, started = Retries(_RETRIES), time.monotonic()
        while True:
            try:
                result = await step()
                self._has_answered = True
                return result
            except (BatchRefused, QueueFull):
                raise
            except Fault as fault:
                wait = retries.wait_after(fault)
                if wait is None and self._may_return(fault, time.monotonic() - started):
                    wait = _WHILE_AWAY
                if fault.policy.is_lasting or wait is None:
                    cause = self.codec.redact(str(fault))
                    raise RunStopped(f"{self.member.name}: the batch API failed: {cause}") from None
            await anyio.sleep(wait)

    def _may_return(self, fault: Fault, waited: float) -> bool:
        left = (WAIT_FOR_SERVER if self.wait is None else self.wait) - waited
        if not self._has_answered or fault.policy.is_about_access or left <= 0:
            return False
        log.warning("Waiting up to %.0f s more for the batch API of %s.", left, self.member.name)
        return True


@asynccontextmanager
async def open_batch_client(member: Member, calls: Calls) -> AsyncIterator[BatchClient]:
    assert member.api and member.api.batches
    api = await in_thread(member.api.batches, member.api)
    try:
        yield BatchClient(member, api, AdaptiveCodec(member.api), calls)
    finally:
        with anyio.move_on_after(5, shield=True):
            await api.aclose()
