"""Runs the reward routes under uvicorn, until a signal drains them."""

import ipaddress
import signal
import socket
from collections.abc import AsyncIterator, Callable

import anyio
import uvicorn
from starlette.types import ASGIApp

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


async def serve(
    app: ASGIApp, listener: socket.socket, drain: int, ready: Callable[[], None]
) -> None:
    """SIGTERM or SIGINT gives the requests in hand `drain` seconds, and a second one ends them."""
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            http="httptools",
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
        await anext(signals)
        server.should_exit = True
        await anext(signals)
        server.force_exit = True

    # uvicorn raises its signal again as it ends, which would kill us before the folders are closed.
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with task_group() as group:
            group.start_soon(stop_on, signals)
            ready()
            await server.serve([listener])
            group.cancel_scope.cancel()
