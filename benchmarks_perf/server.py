"""A chat server on loopback that costs as little as it can, so that clients are what counts."""

import asyncio
import multiprocessing
import random
import re
import socket
import ssl
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, cast

import msgspec
import uvloop

if TYPE_CHECKING:  # it would count towards the memory of a benchmark that runs in its own process
    import trustme

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_REPLY = "The first answer follows the request more closely, and is correct. " * 4 + "[[A]]"


def _response(status: int, body: object) -> bytes:
    content = msgspec.json.encode(body)
    head = (
        f"HTTP/1.1 {status} X\r\ncontent-type: application/json\r\ncontent-length: {len(content)}"
    )
    return head.encode() + b"\r\n\r\n" + content


def _event(choices: list[object], **more: object) -> bytes:
    """One server-sent event, as a chunk of HTTP."""
    head = {"id": "chatcmpl-0123456789", "object": "chat.completion.chunk", "created": 0}
    data = msgspec.json.encode({**head, "model": "judge", "choices": choices, **more})
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


_USAGE = {"prompt_tokens": 600, "completion_tokens": 60, "total_tokens": 660}
_STREAM_HEAD = (
    b"HTTP/1.1 200 X\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_TOKEN = _event([{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])


def _stream_end(text: str) -> bytes:
    last = _event([{"index": 0, "delta": {"content": text}, "finish_reason": "stop"}])
    return last + _event([], usage=_USAGE) + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"


def _answer(text: str) -> bytes:
    message = {"role": "assistant", "content": text}
    choices = [{"index": 0, "finish_reason": "stop", "message": message}]
    about = {"id": "c", "object": "chat.completion", "created": 0, "model": "judge"}
    return _response(200, {**about, "choices": choices, "usage": _USAGE})


_REFUSAL = _response(429, {"error": {"message": "slow down"}})
_FAILURES = [
    *(_response(code, {"error": {"message": "down"}}) for code in (500, 529)),
    b"",
    _answer(_REPLY)[:-40],
]


@dataclass
class Behaviour:
    latency: float = 0.02
    reply: str | list[str] = _REPLY
    """Several take turns. A stream ends in the first."""
    quota: float | None = None
    """Requests a second, from a bucket that holds one second's worth. Nothing announces it."""
    failing: float = 0.0
    authority: "trustme.CA | None" = None
    """With one, the server speaks TLS."""
    streamed_tokens: int = 0
    """With any, each reply is a stream of that many events, `latency` seconds apart."""


class Tally(msgspec.Struct):
    requests: int = 0
    refused: int = 0
    first: float = 0.0
    last: float = 0.0


class _State:
    def __init__(self, behaviour: Behaviour) -> None:
        self.behaviour = behaviour
        texts = [behaviour.reply] if isinstance(behaviour.reply, str) else behaviour.reply
        self.answers = cycle(map(_answer, texts))
        self.stream_end = _stream_end(texts[0])
        self.tally = Tally()
        self.draw = random.Random(0)
        self._bucket = behaviour.quota or 0.0

    def admits(self) -> bool:
        now, tally, quota = time.monotonic(), self.tally, self.behaviour.quota
        if quota:
            self._bucket = min(quota, self._bucket + (now - tally.last) * quota)
        tally.requests += 1
        tally.first, tally.last = tally.first or now, now
        if quota and self._bucket < 1:
            tally.refused += 1
            return False
        self._bucket -= 1
        return True


class _Connection(asyncio.Protocol):
    def __init__(self, state: _State) -> None:
        self._state = state
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if (end := self._received.find(b"\r\n\r\n")) < 0:
            return
        length = _LENGTH.search(self._received, 0, end)
        if len(self._received) >= end + 4 + (int(length[1]) if length else 0):
            request, self._received = self._received, b""
            self._serve(request)

    def _serve(self, request: bytes) -> None:
        state = self._state
        if request.startswith(b"GET"):
            self._write(_response(200, state.tally))
        elif not state.admits():
            self._write(_REFUSAL)
        elif state.behaviour.streamed_tokens:
            self._transport.write(_STREAM_HEAD)
            self._stream(state.behaviour.streamed_tokens)
        else:
            fails = state.draw.random() < state.behaviour.failing
            reply = state.draw.choice(_FAILURES) if fails else next(state.answers)
            asyncio.get_running_loop().call_later(state.behaviour.latency, self._write, reply)

    def _stream(self, tokens: int) -> None:
        if not self._transport.is_closing():
            self._transport.write(_TOKEN if tokens else self._state.stream_end)
            if tokens:
                delay = self._state.behaviour.latency
                asyncio.get_running_loop().call_later(delay, self._stream, tokens - 1)

    def _write(self, reply: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(reply)
            if not reply.endswith(b"}") or reply is _FAILURES[-1]:
                self._transport.close()


async def _serve(listener: socket.socket, behaviour: Behaviour) -> None:
    state, loop = _State(behaviour), asyncio.get_running_loop()
    context = None
    if behaviour.authority:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        behaviour.authority.issue_cert("127.0.0.1").configure_cert(context)
    server = await loop.create_server(
        lambda: _Connection(state), sock=listener, backlog=4096, ssl=context
    )
    await server.serve_forever()


@contextmanager
def serving(behaviour: Behaviour) -> Iterator[str]:
    """Yields the base URL of a server in a process of its own."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=lambda: uvloop.run(_serve(listener, behaviour)), daemon=True)
        process.start()
        try:
            scheme = "https" if behaviour.authority else "http"
            yield f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()
            process.join()


def tally_of(url: str) -> Tally:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return msgspec.json.decode(response.read(), type=Tally)
