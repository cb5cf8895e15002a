"""Asks `engine serve` for rewards."""

import logging
import os
import random
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import anyio
import msgspec

from engine import plugins
from engine.api.records import ItemHeader, failed
from engine.calls.wire import Fault, Reply, Transport
from engine.datasets.nesting import TOO_DEEP, is_too_deep
from engine.datasets.rows import as_json_values
from engine.errors import InputError, RunStopped
from engine.rewards.job import Rewarded
from engine.rewards.protocol import TOKEN_VARIABLE, Refusal, Response
from engine.running.scorer import Fields
from engine.tasks import gather
from engine.text import without_credentials
from engine.threads import in_thread

log = logging.getLogger("engine")

# Well under the server's default limits.
_ROWS_PER_REQUEST = 256
_BYTES_PER_REQUEST = 2**20
_REQUESTS_PER_CALL = 16

_FIRST_CONTACT = 5.0
"""The seconds after which the user is told of an address that has never answered."""
_TIME_TO_REPLY = 5.0
_NO_DEADLINE = 86400.0
_LONGEST_WAIT = 2.0
_WORTH_REPEATING = (408, 429, 500, 502, 503, 504)

_encode = msgspec.json.Encoder().encode


class _TooLarge(Exception):
    pass


_RAISED = {"stopped": RunStopped, "unauthorized": RunStopped, "too_large": _TooLarge}


class _Part(NamedTuple):
    """The rows of one request, and how many of the caller's come before them."""

    rows: list[bytes]
    offset: int

    def halves(self) -> "tuple[_Part, _Part]":
        half = len(self.rows) // 2
        return _Part(self.rows[:half], self.offset), _Part(self.rows[half:], self.offset + half)

    def renumbered(self, message: str) -> str:
        return re.sub(r"^row (\d+)", lambda row: f"row {int(row[1]) + self.offset}", message)


class RewardClient:
    """Repeats a request while the server is busy or away, which is safe as a row is paid once."""

    def __init__(self, url: str, transport: Transport) -> None:
        self._url = url.rstrip("/")
        self._shown = without_credentials(self._url)
        self._transport = transport
        self._headers = {"content-type": "application/json"}
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            self._headers["authorization"] = f"Bearer {token}"
        self._has_answered = self._has_warned = False

    async def read(self, rows: Sequence[Fields]) -> list[_Part]:
        return list(_in_parts(rows))

    async def rewards_of(self, read: Sequence[_Part], deadline: float | None) -> Rewarded:
        ends_at = anyio.current_time() + (deadline or _NO_DEADLINE)
        places = anyio.Semaphore(_REQUESTS_PER_CALL)

        async def ask(part: _Part) -> Rewarded:
            async with places:
                return await self._ask_or_split(part, ends_at)

        return _joined(await gather(map(ask, read)))

    async def _ask_or_split(self, part: _Part, ends_at: float) -> Rewarded:
        """The server's limits may be lower than its defaults. A row that is over them fails."""
        try:
            return await self._ask(part, ends_at)
        except _TooLarge as refusal:
            if len(part.rows) == 1:
                return _unscored(part, str(refusal))
        return _joined([await self._ask_or_split(half, ends_at) for half in part.halves()])

    async def _ask(self, part: _Part, ends_at: float) -> Rewarded:
        began, wait, problem = anyio.current_time(), 0.05, "the deadline passed"
        while (left := ends_at - anyio.current_time()) > 0:
            body = b'{"deadline":%r,"rows":[%b]}' % (float(left), b",".join(part.rows))
            try:
                post = partial(self._transport.post, self._url, self._headers)
                return self._read(await post(body, left + _TIME_TO_REPLY), part)
            except Fault as fault:
                problem = f"{self._shown}: {fault}"
                if fault.kind == "fatal":
                    raise RunStopped(problem) from None
                if fault.kind == "unreachable" and not self._has_answered:
                    self._doubt(problem, anyio.current_time() - began, ends_at - wait)
            await anyio.sleep(min(wait * random.uniform(0.5, 1.0), left))
            wait = min(2 * wait, _LONGEST_WAIT)
        return _unscored(part, problem)

    def _doubt(self, problem: str, waited: float, last_try_at: float) -> None:
        """The server may be starting, so only at the deadline is its address taken to be wrong."""
        if anyio.current_time() > last_try_at:
            raise RunStopped(f"{problem}; is `engine serve` running there?") from None
        if waited > _FIRST_CONTACT and not self._has_warned:
            self._has_warned = True
            log.warning("%s; waiting for `engine serve` until the deadline.", problem)

    def _read(self, reply: Reply, part: _Part) -> Rewarded:
        """Raises `Fault` if the request is worth repeating."""
        self._has_answered = True
        with suppress(msgspec.DecodeError, UnicodeError):
            if reply.status == 200:
                response = msgspec.json.decode(reply.body, type=Response)
                if len(response.rewards) == len(response.results) == len(part.rows):
                    return Rewarded(response.rewards, response.results)
            refusal = msgspec.json.decode(reply.body, type=Refusal)
            if refusal.problem == "busy":
                raise Fault("busy", refusal.error)
            raise _RAISED.get(refusal.problem, InputError)(
                f"{self._shown}: {part.renumbered(refusal.error)}"
            )
        if reply.status in _WORTH_REPEATING:
            raise Fault("busy", f"HTTP {reply.status}")
        raise InputError(f"{self._shown} does not answer as `engine serve`: HTTP {reply.status}")


@asynccontextmanager
async def open_client(url: str) -> AsyncIterator[RewardClient]:
    transport: Transport = await in_thread(lambda: plugins.load("transports", "http1")())
    try:
        yield RewardClient(url, transport)
    finally:
        await transport.aclose()


def _in_parts(rows: Sequence[Fields]) -> Iterator[_Part]:
    part, size = _Part([], 0), 0
    for offset, row in enumerate(rows):
        encoded = _encoded(row, offset + 1)
        is_full = len(part.rows) == _ROWS_PER_REQUEST or size + len(encoded) > _BYTES_PER_REQUEST
        if part.rows and is_full:
            yield part
            part, size = _Part([], offset), 0
        part.rows.append(encoded)
        size += len(encoded)
    if part.rows:
        yield part


def _encoded(row: Fields, number: int) -> bytes:
    """A response that JSON cannot hold goes as null, so that it fails and training goes on."""
    problem = TOO_DEEP
    for fields in (row, {**row, "response": None}):
        if not is_too_deep(fields):
            with suppress(UnicodeError):
                return _encode(as_json_values(fields))
            problem = "holds half of a character"
    raise InputError(f"row {number}: {problem}")


def _unscored(part: _Part, reason: str) -> Rewarded:
    result = failed(ItemHeader("", 1, "", None, None), reason)
    return Rewarded([None] * len(part.rows), [result] * len(part.rows))


def _joined(parts: Sequence[Rewarded]) -> Rewarded:
    return Rewarded(
        [reward for part in parts for reward in part.rewards],
        [result for part in parts for result in part.results],
    )
