"""Starts the Python of a warm sandbox as a container's first process."""

import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from aiodocker import Docker

from adapters.docker import owners
from adapters.docker.config import warm_config
from adapters.docker.daemon import FAULTS, connect, explained, facts
from adapters.docker.disk import Disk
from adapters.docker.images import Images
from adapters.docker.shell import STDOUT, is_open
from adapters.warm.sandbox import Died, Launcher, Pipe
from engine.api.python import PythonSpec

log = logging.getLogger("engine")

DEFAULT_IMAGE = "python:3.11-slim"
_TIME_TO_START = 300.0
_LAST_WORDS = 4096


class Containers:
    def __init__(self, docker: Docker, image: str, content: str, config: Mapping[str, Any]) -> None:
        self.name = content
        self._docker, self._image, self._config = docker, image, config

    async def launch(self) -> Pipe:
        container = _Attached(self._docker)
        try:
            async with explained(self._docker, f"cannot start {self._image}", "it needs python3"):
                await container.start(self._config)
        except BaseException:
            await container.aclose()
            raise
        return container


class _Attached:
    def __init__(self, docker: Docker) -> None:
        self._docker = docker
        self._name = f"engine-{secrets.token_hex(8)}"
        self._container = docker.containers.container(self._name)
        self._stream = self._container.attach(stdin=True, stdout=True, stderr=True)
        self._last_words = b""

    async def start(self, config: Mapping[str, Any]) -> None:
        # If the request were dropped half-way, the container could appear after its removal.
        with anyio.fail_after(_TIME_TO_START, shield=True):
            await self._docker.containers.create(dict(config), name=self._name)
            await self._stream.__aenter__()
            await self._container.start()

    async def send(self, data: bytes) -> None:
        with suppress(*FAULTS):  # `receive` will say why
            if is_open(self._stream):
                await self._stream.write_in(data)

    async def receive(self) -> bytes:
        with suppress(*FAULTS):
            while message := await self._stream.read_out():
                if message.stream == STDOUT:
                    return message.data
                self._last_words = (self._last_words + message.data)[-_LAST_WORDS:]
        raise Died.saying(self._last_words)

    async def aclose(self) -> None:
        try:
            await owners.remove(self._docker, self._name)
        except FAULTS:
            log.debug("%s could not be removed, and will end by itself", self._name, exc_info=True)
        finally:
            with suppress(AssertionError, OSError):  # the daemon may have closed its end
                await self._stream.close()


@asynccontextmanager
async def open_launcher(spec: PythonSpec) -> AsyncIterator[Launcher]:
    image = spec.image or DEFAULT_IMAGE
    async with connect() as docker:
        images = Images(docker, Disk(await facts(docker)), 1, remove_pulled=False)
        async with owners.owning(docker) as labels, images.use(image, on_gpus=False) as content:
            yield Containers(docker, image, content, warm_config(spec, content, labels))
