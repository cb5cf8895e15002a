"""Running commands through one shell, which is the container's first process.

An order down its input takes a few milliseconds, where a Docker exec takes a hundred. As process
1 it cannot be killed from inside, and can kill everything else at a stroke. When its input closes,
as it does however the engine dies, it exits and the container goes with it.
"""

import secrets
import shlex
from collections.abc import Sequence

import anyio
from aiodocker.stream import Stream

from engine.api.sandbox import Ran

# Where a daemon shares the host's processes with its containers, `kill -1` would end them all.
# Job control keeps SIGINT from being ignored in commands, as it otherwise is after `&`.
PROGRAM = r"""
(($$ == 1)) || exit 1
set -m
lifetime=$1
trap exit ALRM
watch() { { sleep $((lifetime > SECONDS ? lifetime - SECONDS : 0)) && kill -ALRM 1; } & }
finish() { while kill -KILL -1; do sleep 0.001; done; watch; printf '%s%3s' "$mark" "$1"; }
run() { trap : HUP INT QUIT TERM; ("$@") </dev/null 2>&1; finish $?; }
store() {
  head -c "$2" | { mkdir -p -- "${1%/*}/" && cat >"$1" || { cat >/dev/null; false; }; } 2>&1
  finish $?
}
watch
while IFS= read -r -d '' order; do eval "$order"; done
"""

STDOUT = 1
_STATUS_SIZE = 3
_KILLED = b"end"
_TIME_TO_KILL = 60.0


def is_open(stream: Stream) -> bool:
    """aiodocker has no way to ask, and fails an assertion on a stream that the daemon closed."""
    connection = stream._resp and stream._resp.connection
    return bool(connection and connection.transport)


class Shell:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        # Ends each answer. It is sent down the input, so no command can see it.
        self._mark = secrets.token_hex(16).encode()
        self._unread = b""
        self._is_busy = False

    async def greet(self) -> None:
        await self._send(f"mark={self._mark.decode()}; finish 0")
        await self._answer(_Capped(0))

    async def run(self, command: Sequence[str], timeout: float, max_output: int) -> Ran:
        output = _Capped(max_output)
        with anyio.move_on_after(timeout):
            await self._send(f"run {shlex.join(command)} &")
            return output.ended(int(await self._answer(output)))
        with anyio.fail_after(_TIME_TO_KILL):
            self._is_busy = False
            await self._send(f"finish {_KILLED.decode()}")
            while await self._answer(output) != _KILLED:
                pass  # the command ended by itself just as its time ran out
        return output.ended(None)

    async def write(self, path: str, content: bytes) -> None:
        error_output = _Capped(1000)
        path = path if path.startswith("/") else f"./{path}"
        await self._send(f"store {shlex.quote(path)} {len(content)}", content)
        if status := int(await self._answer(error_output)):
            raise OSError(error_output.ended(status).output.decode(errors="replace").strip())

    async def _send(self, order: str, content: bytes = b"") -> None:
        if "\0" in order:
            raise ValueError("a command or path cannot hold a NUL")
        if not is_open(self._stream):
            raise EOFError("the container has ended")
        if self._is_busy:
            raise EOFError("an earlier call was cancelled or is still going; renew the container")
        self._is_busy = True
        await self._stream.write_in(order.encode(errors="surrogateescape") + b"\0" + content)

    async def _answer(self, output: "_Capped") -> bytes:
        """Pass on what comes before the mark, and return the status that follows it."""
        ending = len(self._mark) + _STATUS_SIZE
        while True:
            before, mark, after = self._unread.partition(self._mark)
            if mark and len(after) >= _STATUS_SIZE:
                output.add(before)
                self._unread, self._is_busy = after[_STATUS_SIZE:], False
                return after[:_STATUS_SIZE]
            output.add(self._unread[:-ending])
            self._unread = self._unread[-ending:]
            if (message := await self._stream.read_out()) is None:
                raise EOFError("the container has ended")
            if message.stream == STDOUT:
                self._unread += message.data


class _Capped:
    """The head and the tail of a stream."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped = 0

    def add(self, chunk: bytes) -> None:
        room = self._cap // 2 - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        if (excess := len(self._head) + len(self._tail) - self._cap) > 0:
            del self._tail[:excess]
            self._dropped += excess

    def ended(self, exit_code: int | None) -> Ran:
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        return Ran(exit_code, b"".join((self._head, gap, self._tail)), bool(self._dropped))
