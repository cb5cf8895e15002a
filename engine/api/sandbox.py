"""The sandbox port: throwaway containers, for any benchmark that runs code."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from msgspec import Struct

from engine.scheduling.gpus import GpuPool, Gpus
from engine.scheduling.slots import Share

MAX_OUTPUT = 16 * 2**20


class ContainerSpec(Struct, frozen=True, kw_only=True):
    """The container that an item wants. The image must have bash. Sizes are in bytes."""

    image: str
    title: str = ""
    """Stands for the item in notices."""
    workdir: str = "/"
    environment: Mapping[str, str] = {}
    gpus: int = 0
    memory: int | None = None
    """By default, three quarters of the machine's."""
    shared_memory: int | None = None
    cpus: float | None = None
    processes: int = 16384
    network: bool = False
    proxy_port: int | None = None
    """A port of the host that the container's proxy variables should point at. Needs `network`."""
    lifetime: float = 3600.0
    """Seconds after which it ends by itself, whatever has become of its owner."""
    disk: int | None = None
    """How much it may write. By default, half of what is free, up to 64 GiB."""


class Ran(Struct, frozen=True):
    """How a command ended."""

    exit_code: int | None
    """None if it ran out of time."""
    output: bytes
    """Standard output and error, merged. Over the cap, it is the head and the tail."""
    truncated: bool = False


class Container(Protocol):
    """Takes one call at a time. A fault raises `ItemError`, or `RunStopped` if none can work."""

    async def run(
        self, command: Sequence[str], *, phase: str, timeout: float, max_output: int = MAX_OUTPUT
    ) -> Ran:
        """Run a command as root, with no shell. No process that it started outlives the call."""

    async def write(self, path: str, content: bytes) -> None:
        """Make or replace a file, and the folders above it."""

    async def read(self, path: str, max_size: int = MAX_OUTPUT) -> bytes | None:
        """A file's content, or None if there is no such file or it is too large."""

    async def renew(self) -> None:
        """Start again from the image, without queueing again for a slot or GPUs."""


class Sandbox(Protocol):
    in_hand: int

    def container(self, spec: ContainerSpec) -> AbstractAsyncContextManager[Container]:
        """Wait for the image, the GPUs and a slot. The container is removed with the block."""


class ImageSandbox(Sandbox, Protocol):
    """What the Docker sandbox offers besides. It is not public."""

    def image(self, spec: ContainerSpec) -> AbstractAsyncContextManager[str]:
        """Wait for the spec's image, and keep it during the block. The value names its content."""


class SandboxSpec(Struct, frozen=True, kw_only=True):
    """What a sandbox plug-in is given. It returns an async context manager of a `Sandbox`."""

    slots: Share
    gpus: GpuPool
    held_gpus: Gpus = ()
    """The GPUs that the run's own models hold, which must be passed to `gpus.lease`."""
    settings: Mapping[str, Any]
    shared: Callable[
        [Hashable, Callable[[], AbstractAsyncContextManager[Any]]], AbstractAsyncContextManager[Any]
    ]
    """Opens a client once for each key, and keeps it for as long as the engine is open."""


def names_registry(image: str) -> bool:
    """Whether the name starts with a host. Docker takes any other to be on docker.io."""
    return bool(re.match(r"(localhost|[^/]*[.:][^/]*)/", image))
