"""The sandbox of one run."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from operator import attrgetter
from typing import Any

import anyio
from aiodocker import Docker

from adapters.docker import owners
from adapters.docker.config import Host, container_config
from adapters.docker.container import DockerContainer
from adapters.docker.daemon import FAULTS, connect, explained, facts
from adapters.docker.disk import Disk
from adapters.docker.images import Images
from engine.api.sandbox import Container, ContainerSpec, Sandbox, SandboxSpec
from engine.errors import RunStopped
from engine.tasks import gather, task_group
from engine.threads import in_thread

log = logging.getLogger("engine")

_USUAL_GATEWAY = "172.17.0.1"
_WHICH_DAEMON = ("DOCKER_HOST", "DOCKER_CONTEXT")
_STARTS_AT_ONCE = 16  # more would only queue in the daemon, with their deadlines running
_NOTICE_EVERY = 60.0
_MEASURE_EVERY = 0.5


class DockerSandbox:
    in_hand = 4096  # so many that those waiting for an image or a GPU hold up nobody

    def __init__(
        self, docker: Docker, shared: SandboxSpec, host: Host, disk: Disk, labels: Mapping[str, str]
    ) -> None:
        self._docker = docker
        self._shared = shared
        self._host = host
        self._labels = labels
        self._disk = disk
        remove_pulled = bool(shared.settings.get("remove_images"))
        self.images = Images(docker, disk, shared.slots.capacity, remove_pulled=remove_pulled)
        self._starts = anyio.Semaphore(_STARTS_AT_ONCE)
        self._live: set[DockerContainer] = set()

    @asynccontextmanager
    async def image(self, spec: ContainerSpec) -> AsyncIterator[str]:
        if spec.gpus:
            await in_thread(self._shared.gpus.check, spec.gpus, self._shared.held_gpus)
        async with self.images.use(spec.image, on_gpus=bool(spec.gpus)) as image:
            yield image

    @asynccontextmanager
    async def container(self, spec: ContainerSpec) -> AsyncIterator[Container]:
        async with (
            self.image(spec),
            self._shared.gpus.lease(spec.gpus, self._shared.held_gpus) as gpus,
            self._shared.slots.slot(),
        ):
            config = container_config(spec, self._host, gpus, self._labels)
            container = DockerContainer(self._docker, spec, config, self._starts, self._disk)
            self._live.add(container)
            try:
                await container.start()
                yield container
            finally:
                self._live.remove(container)
                await container.remove()

    async def tell_of_long_phases(self) -> None:
        while True:
            await anyio.sleep(_NOTICE_EVERY)
            oldest = min(self._live, key=attrgetter("since"), default=None)
            if oldest and (seconds := anyio.current_time() - oldest.since) >= _NOTICE_EVERY:
                log.info("%s has been %s for %.0f s.", oldest.title, oldest.phase, seconds)

    async def watch_disk(self) -> None:
        """End containers that pass their cap, and all of them if the disk is still nearly full.

        They are measured only when the free space has fallen by a quarter of the smallest cap.
        """
        most_free = 0
        while space := await self._disk.space():
            most_free = max(most_free, space.free)
            started = [container for container in self._live if container.cap]
            if space.is_short or any(most_free - space.free > each.cap / 4 for each in started):
                most_free = space.free
                await gather([container.enforce_cap() for container in started])
                await self._stop_if_full()
            await anyio.sleep(_MEASURE_EVERY)

    async def _stop_if_full(self) -> None:
        try:
            await self._disk.require_room()
        except RunStopped as stopped:
            await gather([container.end(stopped) for container in self._live])


@asynccontextmanager
async def open_sandbox(spec: SandboxSpec) -> AsyncIterator[Sandbox]:
    async with spec.shared(("docker", *map(os.environ.get, _WHICH_DAEMON)), connect) as docker:
        info, sandbox = await facts(docker), None
        try:
            async with owners.owning(docker) as labels, task_group() as group:
                sandbox = DockerSandbox(docker, spec, await _host(docker, info), Disk(info), labels)
                group.start_soon(sandbox.tell_of_long_phases)
                group.start_soon(sandbox.watch_disk)
                yield sandbox
                group.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True), suppress(*FAULTS):
                if sandbox:
                    await sandbox.images.remove_unused()


async def diagnose() -> str:
    """The daemon's version. Raises an `EngineError` that says what to do if there is none."""
    async with connect() as docker:
        return str((await facts(docker))["ServerVersion"])


async def clean() -> int:
    """Remove the containers of this machine's dead runs, and count them."""
    async with connect() as docker, explained(docker, "cannot remove containers"):
        return await owners.remove_orphans(docker, await in_thread(owners.this_machine))


async def _host(docker: Docker, info: Mapping[str, Any]) -> Host:
    gateway = _USUAL_GATEWAY
    with anyio.move_on_after(30), suppress(*FAULTS, LookupError, TypeError):
        bridge = await docker.networks.get("bridge")
        gateway = (await bridge.show())["IPAM"]["Config"][0]["Gateway"]
    return Host(info["MemTotal"], info["NCPU"], gateway)
