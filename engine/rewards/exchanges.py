"""One request to `engine serve`: reading its body, replying, and noticing that its client left."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from engine.errors import InputError
from engine.rewards.protocol import Problem, Refusal
from engine.text import encodable

Headers = Sequence[tuple[bytes, bytes]]

_STATUS: Mapping[Problem, int] = {
    "bad_input": 400,
    "unauthorized": 401,
    "not_found": 404,
    "too_large": 413,
    "busy": 429,
    "unscored": 502,
    "stopped": 503,
}
_HEADERS: Mapping[Problem, Headers] = {
    "unauthorized": [(b"www-authenticate", b"Bearer")],
    "busy": [(b"retry-after", b"1")],
}
_JSON = (b"content-type", b"application/json")
_LARGEST_BODIES_HELD = 16
_SECONDS_FOR_A_BODY = 60.0
_SECONDS_TO_DISCARD_A_BODY = 10.0
_SECONDS_BETWEEN_CHECKS = 0.25

_encode = msgspec.json.Encoder().encode


class Refused(Exception):
    def __init__(self, problem: Problem, message: str) -> None:
        super().__init__(message)
        self.problem = problem

    def response(self) -> Response:
        refusal = Refusal(encodable(str(self)), self.problem)
        return JsonResponse(refusal, _STATUS[self.problem], _HEADERS.get(self.problem, ()))


class JsonResponse(Response):
    """Starlette's own works out its headers in a more general way, which is slower."""

    def __init__(self, value: object, status: int = 200, headers: Headers = ()) -> None:
        self.status_code, self.body, self.background = status, _encode(value), None
        self.raw_headers = [_JSON, (b"content-length", b"%d" % len(self.body)), *headers]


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


class Exchanges:
    """The requests in hand, which share a limit on bytes and one timer.

    A timeout and a task that watches the client would each cost every request several percent of
    its CPU time. The timer finds the few that last long enough to need them.
    """

    def __init__(self, max_body: int) -> None:
        self.max_body = max_body
        self.bytes = Capacity(_LARGEST_BODIES_HELD * max_body, "bytes")
        self.in_hand: set[Exchange] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, exchange: "Exchange") -> None:
        self.in_hand.add(exchange)
        if not self._timer:
            self._check_later()

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_CHECKS, self._check)

    def _check(self) -> None:
        self._timer, now = None, monotonic()
        for exchange in self.in_hand:
            if now - exchange.began > _SECONDS_BETWEEN_CHECKS:
                exchange.watch(now)
        if self.in_hand:
            self._check_later()


class Exchange:
    """Its `with` block raises `ClientDisconnect` if the client leaves, which ends its work."""

    def __init__(self, exchanges: Exchanges, scope: Scope, receive: Receive) -> None:
        self.began = monotonic()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._exchanges, self._scope, self._receive = exchanges, scope, receive
        self._task = asyncio.current_task()
        self._size = 0
        self._has_body = False
        self._leaving: asyncio.Future[Message] | None = None
        self._interruption: Exception | None = None

    def __enter__(self) -> None:
        self._exchanges.add(self)

    def __exit__(self, *_: object) -> None:
        self._exchanges.in_hand.remove(self)
        self._exchanges.bytes.release(self._size)
        if self._leaving:
            self._leaving.cancel()
        if self._interruption and self._task:
            self._task.uncancel()
            raise self._interruption from None

    def parameter(self, name: str) -> str | None:
        return Request(self._scope).query_params.get(name)

    async def body(self) -> bytes:
        declared = self.headers.get(b"content-length", b"")
        self._check_size(int(declared) if declared.isdigit() else 0)
        chunks = []
        while not self._has_body:
            chunks.append(chunk := await self._next_chunk())
            self._check_size(self._size + len(chunk))
            self._exchanges.bytes.take(len(chunk))
            self._size += len(chunk)
        return b"".join(chunks)

    async def reply(self, response: Response, send: Send) -> None:
        """A refusal is sent at once, but not ended while the client is still sending.

        Closing the connection then would reset it, and the client would never read the refusal.
        """
        status, headers, body = response.status_code, response.raw_headers, response.body
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": not self._has_body})
        if not self._has_body:
            # uvicorn cancels what outlasts the drain, and would log that with a traceback.
            with suppress(TimeoutError, ClientDisconnect, asyncio.CancelledError):
                async with asyncio.timeout(_SECONDS_TO_DISCARD_A_BODY):
                    while not self._has_body:
                        await self._next_chunk()
            await send({"type": "http.response.body"})

    def watch(self, now: float) -> None:
        """Once the body is read, the only message left to receive is that of a disconnection."""
        if self._has_body and not self._leaving:
            self._leaving = asyncio.ensure_future(self._receive())
            self._leaving.add_done_callback(lambda _: self._interrupt(ClientDisconnect()))
        elif not self._has_body and now - self.began > _SECONDS_FOR_A_BODY:
            self._interrupt(InputError(f"the body did not arrive within {_SECONDS_FOR_A_BODY:g} s"))

    def _interrupt(self, reason: Exception) -> None:
        if self._task and self in self._exchanges.in_hand and not self._interruption:
            self._interruption = reason
            self._task.cancel()

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._has_body = not message.get("more_body")
        chunk: bytes = message.get("body", b"")
        return chunk

    def _check_size(self, size: int) -> None:
        if size > (most := self._exchanges.max_body):
            raise Refused("too_large", f"a body has at most {most:,} bytes (--max-body)")
