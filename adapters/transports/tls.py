"""TLS over a connection, with the handshake's arithmetic in other threads.

A handshake takes milliseconds of CPU, and a run opens hundreds of connections at once. The event
loop's own TLS would do them all on the loop, which stalls it for a second or more.
"""

import asyncio
import ssl
from concurrent.futures import Executor
from typing import Any, cast

from engine.tasks import Notifier

_LONGEST_RECORD = 2**14


class TlsLayer(asyncio.Protocol, asyncio.Transport):
    """The protocol of the connection below it, and the transport of the protocol above it."""

    def __init__(self, context: ssl.SSLContext, host: str | None, threads: Executor) -> None:
        super().__init__()
        self._threads = threads
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._above: asyncio.Protocol | None = None
        self._early = b""
        """What has arrived during the handshake, when only its thread may touch the buffers."""
        self._changed = Notifier()
        self._lost: Exception | None = None

    async def prepare(self) -> None:
        """Make the first message, which needs no connection yet."""
        await self._advance_in_thread(b"")

    async def handshake(self, protocol: asyncio.Protocol) -> None:
        """Verify the server, and then connect `protocol`. Raises `OSError`."""
        is_done = False
        while not is_done:
            self._flush()
            while not self._early:
                if self._lost:
                    raise self._lost
                await self._changed.wait()
            received, self._early = self._early, b""
            is_done = await self._advance_in_thread(received)
        if self._lost:
            raise self._lost
        self._above = protocol
        protocol.connection_made(self)
        self.data_received(self._early)

    async def _advance_in_thread(self, received: bytes) -> bool:
        try:
            step = self._threads.submit(self._advance, received)
        except RuntimeError:  # the pool is closed, as all are once the main thread has ended
            return self._advance(received)
        return await asyncio.wrap_future(step)

    def _advance(self, received: bytes) -> bool:
        self._incoming.write(received)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._below = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        if self._above is None:
            self._early += data
            self._changed.notify()
            return
        self._incoming.write(data)
        try:
            while self._incoming.pending:
                if not (plain := self._tls.read(_LONGEST_RECORD)):
                    self.eof_received()
                    return
                self._above.data_received(plain)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.connection_lost(error)
        if self._outgoing.pending:  # the server has asked for new keys
            self._flush()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._lost:
            self._lost = error or ConnectionResetError()
            self._changed.notify()
            if self._above:  # first, as it examines the socket
                self._above.connection_lost(error)
            self._below.abort()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._above = cast("asyncio.Protocol", protocol)

    def write(self, data: Any) -> None:
        try:
            self._tls.write(data)
        except ssl.SSLError as error:
            self.connection_lost(error)
        else:
            self._below.write(self._outgoing.read())

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tls if name == "ssl_object" else self._below.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._below.is_closing()

    def abort(self) -> None:
        self._below.abort()

    def _flush(self) -> None:
        if self._outgoing.pending and not self.is_closing():
            self._below.write(self._outgoing.read())
