"""One request to `engine serve`: reading its body, replying, and noticing that its client left."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import TypeVar

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from engine.errors import InputError
from engine.rewards.protocol import Problem, Refusal
from engine.text import encodable

T = TypeVar("T")

_STATUS: Mapping[Problem, int] = {
    "bad_input": 400,
    "unauthorized": 401,
    "not_found": 404,
    "too_large": 413,
    "busy": 429,
    "unscored": 502,
    "stopped": 503,
}
_HEADERS: Mapping[Problem, Mapping[str, str]] = {
    "unauthorized": {"www-authenticate": "Bearer"},
    "busy": {"retry-after": "1"},
}
_SECONDS_FOR_A_BODY = 60.0
_SECONDS_TO_DISCARD_A_BODY = 10.0


class Refused(Exception):
    def __init__(self, problem: Problem, message: str) -> None:
        super().__init__(message)
        self.problem = problem

    def response(self) -> Response:
        refusal = Refusal(encodable(str(self)), self.problem)
        return JsonResponse(refusal, _STATUS[self.problem], _HEADERS.get(self.problem))


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


class Capacity:
    """A limit that refuses at once, where a semaphore would wait."""

    def __init__(self, limit: int, unit: str) -> None:
        self.limit = limit
        self.used = 0
        self._unit = unit

    def take(self, amount: int) -> None:
        if self.used + amount > self.limit:
            raise Refused("busy", f"the queue is full, at {self.limit:,} {self._unit}; try again")
        self.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount


class Body:
    """A request's body. Its bytes count against `held` until the end of its `with` block."""

    def __init__(self, request: Request, most: int, held: Capacity) -> None:
        self.is_whole = False
        self._request, self._most, self._held = request, most, held
        self._size = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._held.release(self._size)

    async def read(self) -> bytes:
        declared, chunks = self._request.headers.get("content-length", ""), []
        self._check_size(int(declared) if declared.isdecimal() else 0)
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                while not self.is_whole:
                    chunks.append(chunk := await self._next_chunk())
                    self._check_size(self._size + len(chunk))
                    self._held.take(len(chunk))
                    self._size += len(chunk)
        except TimeoutError:
            raise InputError(f"the body did not arrive within {_SECONDS_FOR_A_BODY:g} s") from None
        return b"".join(chunks)

    async def refuse(self, response: Response, send: Send) -> None:
        """Send the refusal at once, but do not end it while the client is still sending.

        Closing the connection then would reset it, and the client would never read the refusal.
        """
        status, headers = response.status_code, response.raw_headers
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        # uvicorn cancels what outlasts the drain, and would log that with a traceback.
        with suppress(TimeoutError, ClientDisconnect, asyncio.CancelledError):
            async with asyncio.timeout(_SECONDS_TO_DISCARD_A_BODY):
                while not self.is_whole:
                    await self._next_chunk()
        await send({"type": "http.response.body"})

    async def _next_chunk(self) -> bytes:
        message = await self._request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self.is_whole = not message.get("more_body")
        chunk: bytes = message.get("body", b"")
        return chunk

    def _check_size(self, size: int) -> None:
        if size > self._most:
            raise Refused("too_large", f"a body has at most {self._most:,} bytes (--max-body)")


async def unless_client_leaves(request: Request, work: Awaitable[T]) -> T:
    """Call it once the body is read: the only message left is then that of a disconnection."""
    with anyio.CancelScope() as scope:
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: scope.cancel())
        try:
            return await work
        finally:
            leaving.cancel()
    raise ClientDisconnect
