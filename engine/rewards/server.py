"""Runs the reward routes under uvicorn, until a signal drains them."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import anyio
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from engine.errors import InputError
from engine.rewards.protocol import TOKEN_VARIABLE
from engine.tasks import task_group

_BACKLOG = 4096
_KEEP_ALIVE = 75


def bind(host: str, port: int, *, has_token: bool) -> socket.socket:
    """Take the port before any model is loaded. A trainer that comes early waits for that."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"other machines can reach {host}, and spend your money: set {TOKEN_VARIABLE} to a "
                "secret, here and for the trainer"
            )
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(_BACKLOG)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}, port {port}: {reason}") from None
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class _JoinedWrites:
    """A transport that sends all that is written in one turn of the loop as one packet.

    uvicorn writes a response's head and body apart, which takes two system calls at each end.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._unwritten: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._unwritten:
            self._loop.call_soon(self._flush)
        self._unwritten.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        data, self._unwritten = b"".join(self._unwritten), []
        if not self.is_closing():
            self._transport.write(data)


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast("asyncio.Transport", _JoinedWrites(transport)))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handler would kill the process before the folders are closed."""
        yield


async def serve(
    app: ASGIApp, listener: socket.socket, drain: int, ready: Callable[[], None]
) -> None:
    """SIGTERM or SIGINT gives the requests in hand `drain` seconds, and a second one ends them."""
    server = _Server(
        uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=drain,
        )
    )

    async def stop_on(signals: AsyncIterator[signal.Signals]) -> None:
        async for _ in signals:
            server.force_exit, server.should_exit = server.should_exit, True

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with task_group() as group:
            group.start_soon(stop_on, signals)
            ready()
            await server.serve([listener])
            group.cancel_scope.cancel()
