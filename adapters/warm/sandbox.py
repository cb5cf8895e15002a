"""One warm sandbox, whatever confines it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import anyio
import msgspec

from adapters.warm.inside.wire import ORDER, REPLY
from engine.api.python import Finished, Program, PythonSpec, sources_of
from engine.errors import RunStopped

_TIME_TO_START = 300.0
_INSIDE = "adapters.warm.inside"
_MODULES = ("wire", "scratch", "confinement", "usage", "supervisor")

# The limit on the stack takes full effect only in a new program. Deep recursion needs the room.
_WITH_A_LARGE_STACK = """
import os, resource, sys
most = resource.getrlimit(resource.RLIMIT_STACK)[1]
resource.setrlimit(resource.RLIMIT_STACK, (2**29 if most < 0 else min(2**29, most), most))
os.execv(sys.executable, [sys.executable, "-c", sys.argv[1]])
"""
_LOADER = f"""
import json, sys, types
with open(0, "rb", closefd=False) as orders:
    own, *settings = json.loads(orders.readline())
for name, source in own.items():
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
sys.modules["{_INSIDE}.supervisor"].main(*settings)
"""
ARGUMENTS = ("-S", "-c", _WITH_A_LARGE_STACK, _LOADER)
"""What a launcher gives to Python."""
ENVIRONMENT = {
    "HOME": "/tmp",
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",  # so that the order of a set decides no verdict by chance
    "PYTHONINTMAXSTRDIGITS": "0",  # an answer may have more digits than Python prints by default
    "PYTHONUNBUFFERED": "",
    "LD_BIND_NOW": "1",  # or each child would look up the same symbols again
    # Pools of threads, and the memory that is set aside for each, count against the limits.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Died(Exception):
    """The sandbox has ended."""

    @classmethod
    def saying(cls, stderr: bytes) -> "Died":
        return cls(stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed")


class Pipe(Protocol):
    """The standard input and output of a sandbox's first process. Either call may raise `Died`."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    async def aclose(self) -> None:
        """Wait until the sandbox is gone, even if the caller has been cancelled."""


class Launcher(Protocol):
    name: str
    """Stands for the Python and the libraries that its sandboxes have."""

    async def launch(self) -> Pipe: ...


OpenLauncher = Callable[[PythonSpec], AbstractAsyncContextManager[Launcher]]


class WarmSandbox:
    """Runs one program at a time."""

    def __init__(self, pipe: Pipe) -> None:
        self.aclose: Callable[[], Awaitable[None]] = pipe.aclose
        self.is_clean = False
        """It is idle, and nothing is left of the last program."""
        self.version = ""
        self._pipe = pipe
        self._unread = bytearray()

    @classmethod
    async def start(cls, launcher: Launcher, settings: bytes) -> "WarmSandbox":
        sandbox = cls(await launcher.launch())
        try:
            with anyio.fail_after(_TIME_TO_START):
                sandbox.version = (await sandbox.run([settings])).stdout.decode()
        except (Died, TimeoutError) as error:
            raise RunStopped(f"its sandbox did not start: {str(error) or 'no answer'}") from error
        finally:
            if not sandbox.version:
                await sandbox.aclose()
        return sandbox

    async def run(self, order: Sequence[bytes]) -> Finished:
        self.is_clean = False
        await self._pipe.send(b"".join(order))
        exit_code, limit, is_clean, *sizes = REPLY.unpack(await self._read(REPLY.size))
        stdout, stderr = [await self._read(size) for size in sizes]
        self.is_clean = is_clean
        return Finished(exit_code, stdout, stderr, limit.rstrip(b"\0").decode() or None)

    async def _read(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._unread += await self._pipe.receive()
        read = bytes(self._unread[:size])
        del self._unread[:size]
        return read


def settings_of(spec: PythonSpec) -> bytes:
    """The first line that a sandbox is sent. This blocks."""
    limits = {name: getattr(spec, name) for name in ("memory", "disk", "processes", "output")}
    return msgspec.json.encode([sources_of(_INSIDE, _MODULES), limits, spec.modules]) + b"\n"


def order_of(program: Program) -> list[bytes]:
    sources = (program.source, program.examiner or "")
    parts = [*(source.encode(errors="surrogatepass") for source in sources), program.stdin]
    return [ORDER.pack(program.cpu_seconds, program.idle_seconds, *map(len, parts)), *parts]
