"""The port that runs short Python programs in warm sandboxes, thousands of times a minute."""

from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Literal, Protocol

from msgspec import Struct

SandboxKind = Literal["bubblewrap", "docker"]
Limit = Literal["time", "idle", "memory", "disk", "output"]


class PythonSpec(Struct, frozen=True, kw_only=True):
    """The sandboxes that a benchmark wants, and what each program may use. Sizes are in bytes."""

    sandbox: SandboxKind | None = None
    """By default Docker if there is an `image`, and else the first of the two that works."""
    image: str | None = None
    """A Docker image with `python3`, of release 3.10 or later."""
    modules: Mapping[str, str] = {}
    """The source of modules by their names. Each sandbox imports them once, in this order."""
    memory: int = 2 * 2**30
    disk: int = 256 * 2**20
    processes: int = 32
    """Threads count too."""
    output: int = 16 * 2**20


class Program(Struct, frozen=True):
    """Python source that is run as `__main__`, in a fresh process and an empty folder."""

    source: str
    stdin: bytes = b""
    cpu_seconds: float = 10.0
    """For all of its processes together."""
    idle_seconds: float = 10.0
    """How long it may sleep or be blocked. Waiting for a busy machine does not count."""
    examiner: str | None = None
    """Trusted source that is run beside it, in a process that it cannot look into.

    The examiner gets `stdin`, and its end is the one reported. Its global `program` has a `socket`
    that is joined to the program's standard input and output, and `cpu_seconds()`.
    """


class Finished(Struct, frozen=True):
    exit_code: int
    """Negative if a signal ended it."""
    stdout: bytes
    stderr: bytes
    limit: Limit | None = None
    """The limit for which the program was ended."""


class Python(Protocol):
    in_hand: int

    async def run(self, program: Program, *, cached: bool = False) -> Finished:
        """Wait for a sandbox and run the program. If sandboxes keep dying, raise `ItemError`.

        With `cached`, an equal program is run once, and a slow success is kept between runs.
        """


def sources_of(package: str, modules: Iterable[str]) -> dict[str, str]:
    """Some of a package's modules, as `PythonSpec.modules` takes them. This blocks."""
    sources = {f"{package}.{n}": (files(package) / f"{n}.py").read_text("utf-8") for n in modules}
    return {package: "", **sources}
