"""The built-in transport: HTTP/1.1 on the event loop, with the parsing left to llhttp.

At thousands of requests a second, a general client's own work on each request, or handing each
reply over from a client's thread, costs more than all the rest of an item.
"""

import asyncio
import math
import zlib
from collections import deque
from collections.abc import Mapping
from time import monotonic
from typing import Any, cast

import anyio.lowlevel
import httptools

from adapters.transports.closing import Closed, examine
from adapters.transports.dialing import Dialer, Route
from engine.calls.wire import IDLE_TIMEOUT, LINGER, MAX_REPLY, Fault, Reply, Sink

_GZIP_OR_ZLIB = 47
_WRITTEN_TOGETHER = 24


class _Server:
    """The connections to one URL, and when the request that it answered last was sent."""

    def __init__(self, url: str) -> None:
        self.route = Route.to(url)
        self.idle: deque[_Connection] = deque()
        self.last_sent_at = self.last_answered_at = -math.inf
        self.round_trip = 1.0
        """At most this, going by the quickest that a connection has been made."""
        self._unwritten: list[tuple[asyncio.Transport, bytes]] = []

    def write_soon(self, transport: asyncio.Transport, request: bytes) -> None:
        """Write one turn's requests in bunches.

        A system call between two items evicts the interpreter from the processor's caches. Waiting
        for all of a long turn's would leave the server idle.
        """
        if not self._unwritten:
            asyncio.get_running_loop().call_soon(self._write_all)
        self._unwritten.append((transport, request))
        if len(self._unwritten) == _WRITTEN_TOGETHER:
            self._write_all()

    def is_unwritten(self, transport: asyncio.Transport) -> bool:
        return any(each is transport for each, _ in self._unwritten)

    def _write_all(self) -> None:
        unwritten, self._unwritten = self._unwritten, []
        for transport, request in unwritten:
            if not transport.is_closing():
                transport.write(request)

    def reuse(self) -> "_Connection | None":
        idle, too_old = self.idle, monotonic() - IDLE_TIMEOUT
        while idle and idle[0].idle_since < too_old:
            idle.popleft().close()
        while idle:
            if (connection := idle.pop()).is_open:
                return connection
        return None


class _Connection(asyncio.Protocol):
    """One exchange at a time. The `on_` methods are called by the parser."""

    def __init__(self, server: _Server, peers: set["_Connection"]) -> None:
        self._server = server
        self._peers = peers
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[Reply] | None = None
        self._sink: Sink | None = None
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._decompressor: Any = None
        self._received = 0
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._started = monotonic()
        self.idle_since = 0.0
        self.is_open = True

    def send(self, request: bytes, timeout: float, sink: Sink | None) -> asyncio.Future[Reply]:
        self._reply = reply = self._loop.create_future()
        self._sent_at = now = monotonic()
        self._sink, self._received, self._timeout, self._deadline = sink, 0, timeout, now + timeout
        if self._deadline < self._timer_due:
            self._check_deadline()
        self._server.write_soon(self._transport, request)
        return reply

    def _check_deadline(self) -> None:
        """One timer serves many exchanges, as setting and cancelling one each time is costly."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = None, math.inf
        if self._reply and self._server.last_sent_at <= self._sent_at + self._timeout / 4:
            # The server is still answering the requests that were ahead of this one in its queue.
            self._deadline = max(self._deadline, self._server.last_answered_at + self._timeout)
        if self._reply and (left := self._deadline - monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._check_deadline)
            self._timer_due = self._deadline
        elif self._reply:
            self.close(Fault.timed_out(self._timeout))

    def close(self, failure: Exception | None = None) -> None:
        self.is_open = False
        self._peers.discard(self)
        self._transport.abort()
        if self._timer:
            self._timer.cancel()
        if failure and self._reply and not self._reply.done():
            self._reply.set_exception(failure)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._server.round_trip = min(self._server.round_trip, monotonic() - self._started)
        self._peers.add(self)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._reply is None or self._received > MAX_REPLY:
            self.close(Fault.too_large())
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            cause = error.__context__
            self.close(
                cause if isinstance(cause, Fault) else Fault("broken", f"a bad reply: {cause}")
            )
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.close(Fault("broken", f"the reply is not HTTP: {error}"))
        if self._sink and self._sink.has_ended and self.is_open:
            self._timeout, self._deadline = LINGER, monotonic() + LINGER
            self._check_deadline()

    def eof_received(self) -> None:
        self.connection_lost(None)  # at once, so that no further request is written to it

    def connection_lost(self, error: Exception | None) -> None:
        has_length = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._headers and not (has_length or error):  # such a body ends with its connection
            self.on_message_complete()
        if self._reply and not self._reply.done() and self.idle_since and not self._received:
            self.close(self._closed(error))
        self.close(Fault("broken", f"the request failed: {error or 'the connection was closed'}"))

    def _closed(self, error: Exception | None) -> Closed:
        if self._server.is_unwritten(self._transport):
            return Closed()
        seconds = monotonic() - self._sent_at
        return examine(self._transport, error, seconds, self._server.round_trip)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, chunk: bytes) -> None:
        if b"content-encoding" in self._headers:
            chunk = self._decompress(chunk)
        if self._sink is None:
            self._body.append(chunk)
        elif self._sink.feed(chunk):
            self._received = 1  # the sink limits what it keeps
            self._deadline = monotonic() + self._timeout

    def _decompress(self, chunk: bytes) -> bytes:
        """None is asked for, but some gateways compress whatever they are told."""
        encoding = self._headers[b"content-encoding"].strip().lower().decode("latin-1")
        if encoding in ("", "identity"):
            return chunk
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise Fault("fatal", f"the server compresses its replies with {encoding}, unasked")
        self._decompressor = self._decompressor or zlib.decompressobj(_GZIP_OR_ZLIB)
        plain: bytes = self._decompressor.decompress(chunk, MAX_REPLY)
        self._received += len(plain)
        if self._received > MAX_REPLY:
            raise Fault.too_large()
        return plain

    def on_message_complete(self) -> None:
        headers, body, status = self._headers, b"".join(self._body), self._parser.get_status_code()
        self._headers, self._body, self._decompressor = {}, [], None
        if status < 200:  # an interim reply
            return

        def header(name: str) -> str | None:
            value = headers.get(name.encode())
            return None if value is None else value.decode("latin-1").strip()

        reply, self._reply, self._sink = self._reply, None, None
        self.idle_since = self._server.last_answered_at = monotonic()
        self._server.last_sent_at = self._sent_at
        if reply and not reply.done():
            reply.set_result(Reply(status, header, body))
        if not self._parser.should_keep_alive():
            self.close()


class Http1Transport:
    def __init__(self, most_connections: int = 2**20) -> None:
        self._most_connections = most_connections
        self._dialer = Dialer()
        self._connections: set[_Connection] = set()
        self._servers: dict[str, _Server] = {}
        self._heads: dict[tuple[object, ...], bytes] = {}

    async def post(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout: float,
        sink: Sink | None = None,
    ) -> Reply:
        head = self._heads.get((url, *headers.items())) or self._new_head(url, headers)
        request = b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)
        server = self._servers[url]
        connection = server.reuse() or await self._connect(server)
        while True:
            try:
                reply = await connection.send(request, timeout, sink)
                break
            except Closed as closed:
                if await closed.was_read():
                    raise Fault("broken", "the request failed: the connection was closed") from None
                connection = await self._connect(server)
            except BaseException:
                connection.close()
                raise
        server.idle.append(connection)
        return reply

    async def aclose(self) -> None:
        for connection in list(self._connections):
            connection.close(Fault("broken", "the engine was closed"))
        self._dialer.close()
        await anyio.lowlevel.checkpoint()  # sockets close on the loop's next turn

    def _new_head(self, url: str, headers: Mapping[str, str]) -> bytes:
        route = self._servers.setdefault(url, _Server(url)).route
        head = self._heads[url, *headers.items()] = route.head(dict(headers))
        return head

    async def _connect(self, server: _Server) -> _Connection:
        if len(self._connections) >= self._most_connections:
            self._close_one_idle()
        connection = _Connection(server, self._connections)
        await self._dialer.connect(server.route, connection)
        if not connection.is_open:
            raise Fault("unreachable", "cannot connect: the connection was closed at once")
        return connection

    def _close_one_idle(self) -> None:
        for server in self._servers.values():
            while server.idle:
                if (connection := server.idle.popleft()).is_open:
                    connection.close()
                    return
