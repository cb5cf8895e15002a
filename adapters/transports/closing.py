"""Tells whether a server can have read a request whose reused connection ended with no reply.

A server may close a connection that it thinks is idle just as a request is written to it. That
request costs nothing. One that the server read first may be billed, however soon the end came.
"""

import asyncio
import fcntl
import os
import socket
import sys
import termios

import anyio

_GOODBYE = 64  # bytes; TLS answers a close with an alert, which nobody acknowledges
_AT_ONCE = 0.02
_FOR_A_RESET = 0.05


class Closed(Exception):
    """A reused connection ended before any of the reply, and the request was not read."""

    async def was_read(self) -> bool:
        return False


class _ClosedLate(Closed):
    async def was_read(self) -> bool:
        return True


class _ClosedInOrder(Closed):
    """A server that shuts its own side, with data unread, resets the connection a moment later."""

    def __init__(self, descriptor: int, wait: float) -> None:
        self._socket = socket.socket(fileno=os.dup(descriptor))
        self._wait = wait

    async def was_read(self) -> bool:
        with self._socket:
            await anyio.sleep(self._wait)
            return not self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def examine(
    transport: asyncio.Transport, error: Exception | None, seconds: float, round_trip: float
) -> Closed:
    """Call it before the socket is closed, `seconds` after sending. In doubt, it was read."""
    own = transport.get_extra_info("socket")
    descriptor = own.fileno() if own else -1
    if descriptor >= 0 and _unacknowledged(descriptor) > _GOODBYE:
        return Closed()
    # A close with data unread is a reset. Under TLS, uvloop shows one only as a missing socket.
    if error or descriptor < 0:
        return Closed() if seconds < round_trip + _AT_ONCE else _ClosedLate()
    # A server that is ending TLS takes in what still arrives, and drops it.
    if seconds < _AT_ONCE and transport.get_extra_info("ssl_object"):
        return Closed()
    try:
        return _ClosedInOrder(descriptor, round_trip + _FOR_A_RESET)
    except OSError:  # too many open files
        return _ClosedLate()


def _unacknowledged(descriptor: int) -> int:
    """The bytes that were written, and that the server has not acknowledged. Only Linux tells."""
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:
        return 0
