"""Starts the engine's own Python under bubblewrap, with its standard library and NumPy."""

import asyncio
import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import distribution
from itertools import chain
from pathlib import Path

import anyio

from adapters.warm.sandbox import ARGUMENTS, ENVIRONMENT, Died, Launcher, Pipe
from engine.api.python import PythonSpec
from engine.errors import RunStopped
from engine.threads import in_thread

_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_PACKAGES = "/packages"
_SCRATCH = ("/tmp", "/dev/shm")
_TIME_TO_END = 10.0
_CHUNK = 2**18


class Bubblewrap:
    def __init__(self, spec: PythonSpec) -> None:
        """This blocks."""
        if not (program := shutil.which("bwrap")):
            raise RunStopped(
                "it is not installed; on Linux, `apt install bubblewrap`, or without root "
                "`conda install -c conda-forge bubblewrap`"
            )
        python = Path(sys.executable).resolve()
        self.name = f"{python} with NumPy {distribution('numpy').version}"
        options = chain(_isolation(), _scratch(program, spec.disk), _libraries(python), _sealed())
        self._command = [program, *chain.from_iterable(options), str(_inside(python)), *ARGUMENTS]

    async def launch(self) -> Pipe:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=_CHUNK)
            try:
                return _Process(self._command, theirs, reader, writer)
            except OSError as error:
                writer.close()
                raise RunStopped(f"bubblewrap cannot be started: {error}") from error


class _Process:
    def __init__(
        self,
        command: list[str],
        theirs: socket.socket,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._reader, self._writer = reader, writer
        # It is started by the loop's thread, because it dies with the thread that started it. Some
        # loops' own way to start a process would copy the page tables of a large host program.
        self._process = subprocess.Popen(
            command,
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.PIPE,
            env={**ENVIRONMENT, "PATH": "/usr/bin:/bin", "PYTHONPATH": _PACKAGES},
            start_new_session=True,  # out of reach of the terminal, and of its Ctrl-C
        )
        self._last_words = b""

    async def send(self, data: bytes) -> None:
        with suppress(OSError, RuntimeError):  # `receive` will say why
            self._writer.write(data)
            await self._writer.drain()

    async def receive(self) -> bytes:
        with suppress(OSError):
            if data := await self._reader.read(_CHUNK):
                return data
        await self.aclose()
        raise Died.saying(self._last_words)

    async def aclose(self) -> None:
        self._writer.transport.abort()
        if self._process.returncode is None:
            with anyio.CancelScope(shield=True):
                await in_thread(self._wait)

    def _wait(self) -> None:
        with self._process as process:
            try:
                self._last_words = process.communicate(timeout=_TIME_TO_END)[1]
            except subprocess.TimeoutExpired:
                process.kill()


@asynccontextmanager
async def open_launcher(spec: PythonSpec) -> AsyncIterator[Launcher]:
    yield await in_thread(Bubblewrap, spec)


def _isolation() -> Iterator[list[str]]:
    yield ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
    yield ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
    if os.getuid() == 0:
        # Root's processes are never limited in number, even under another name in a user
        # namespace. So the supervisor is left what it needs to become a different user.
        yield ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        yield ["--unshare-user"]
    yield ["--proc", "/proc", "--dev", "/dev"]


def _scratch(program: str, size: int) -> Iterator[list[str]]:
    """Before release 0.7 there is no `--size`, and only the supervisor enforces the limit."""
    has_size = b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout
    for folder in _SCRATCH:
        yield [*["--size", str(size)] * has_size, "--perms", "1777", "--tmpfs", folder]


def _libraries(python: Path) -> Iterator[list[str]]:
    """Other packages are hidden, because some hold data sets with their tests."""
    own = Path(sys.base_prefix).resolve()
    library = Path(sysconfig.get_path("stdlib")).resolve()
    for path in dict.fromkeys([*map(Path, _SYSTEM), own / "lib", library, python]):
        yield ["--perms", "0755", "--dir", str(_inside(path).parent)]
        yield ["--ro-bind-try", str(path), str(_inside(path))]
    for folder in map(Path, site.getsitepackages([str(own)])):
        if folder.is_dir() and folder.is_relative_to(own / "lib"):
            yield ["--tmpfs", str(_inside(folder)), "--remount-ro", str(_inside(folder))]
    yield ["--setenv", "LD_LIBRARY_PATH", str(_inside(own / "lib"))]
    yield ["--perms", "0755", "--dir", _PACKAGES]
    for name in ("numpy", "numpy.libs"):
        yield ["--ro-bind-try", str(distribution("numpy").locate_file(name)), f"{_PACKAGES}/{name}"]


def _inside(path: Path) -> Path:
    """Where the sandbox has it. A Python that is installed in a scratch folder has to move."""
    return Path(f"/host{path}") if any(map(path.is_relative_to, _SCRATCH)) else path


def _sealed() -> Iterator[list[str]]:
    yield ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
