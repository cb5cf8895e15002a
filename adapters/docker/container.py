"""One container, from its creation to its removal."""

import logging
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from aiodocker import Docker, DockerError
from aiodocker.containers import DockerContainer as Created
from aiodocker.stream import Stream

from adapters.docker import owners
from adapters.docker.daemon import FAULTS, explained
from adapters.docker.disk import Disk, Space, default_cap, in_units
from adapters.docker.shell import Shell
from engine.api.sandbox import MAX_OUTPUT, ContainerSpec, Ran
from engine.errors import EngineError, ItemError

log = logging.getLogger("engine")

_TIME_TO_START = 300.0
_TIME_TO_COPY = 120.0
_NO_QUOTAS = re.compile(r"storage.opt|quota|size", re.I)


class DockerContainer:
    def __init__(
        self,
        docker: Docker,
        spec: ContainerSpec,
        config: Mapping[str, Any],
        starts: anyio.Semaphore,
        disk: Disk,
    ) -> None:
        self.title = spec.title or spec.image
        self.phase = "starting"
        self.since = anyio.current_time()
        self.cap = 0
        """How many bytes it may write, once it has started."""
        self._docker = docker
        self._spec = spec
        self._config = config
        self._starts = starts
        self._disk = disk
        self._has_quota = False
        self._ended_by: EngineError | None = None
        self._name: str | None = None
        self._stream: Stream | None = None

    async def start(self) -> None:
        if space := await self._disk.space():
            space.require_room()
        self.cap = self._spec.disk or default_cap(space)
        needs = "bash, run as process 1"
        if self._spec.gpus:
            needs += ", and the NVIDIA Container Toolkit on the host"
        advice = f"it needs {needs}; if the image is damaged, remove it with `docker rmi`"
        async with (
            self._starts,
            explained(self._docker, f"cannot start {self._spec.image}", advice),
        ):
            with anyio.fail_after(_TIME_TO_START):
                await self._launch()
        if not (space or self._has_quota):
            await self._check_room_from_inside()
        if self._spec.gpus:
            await self._check_gpus()

    async def end(self, cause: EngineError) -> None:
        """Remove it from under its user, whose present or next call then raises `cause`."""
        self._ended_by = self._ended_by or cause
        with suppress(*FAULTS):
            if self._name:
                await owners.remove(self._docker, self._name)

    async def enforce_cap(self) -> None:
        """Where the daemon has no quotas, end a container that wrote too much. This is slow."""
        with anyio.move_on_after(_TIME_TO_COPY), suppress(*FAULTS):
            if self._name and not self._has_quota:
                described = await self._docker.containers.container(self._name).show(size="true")
                if described.get("SizeRw", 0) > self.cap:
                    cause = f"the container wrote more than its {in_units(self.cap)} of disk"
                    await self.end(ItemError(f"{cause} while {self.phase}"))

    async def remove(self) -> None:
        name, self._name = self._name, None
        stream, self._stream = self._stream, None
        try:
            if name:
                await owners.remove(self._docker, name)
        except FAULTS:
            log.debug("%s could not be removed, and will end by itself", name, exc_info=True)
        finally:
            if stream:
                with suppress(AssertionError, OSError):  # the daemon may have closed its end
                    await stream.close()

    async def renew(self) -> None:
        await self.remove()
        await self.start()

    async def run(
        self, command: Sequence[str], *, phase: str, timeout: float, max_output: int = MAX_OUTPUT
    ) -> Ran:
        async with self._during(phase):
            ran = await self._shell.run(command, timeout, max_output)
        if ran.exit_code != 0:
            await self._raise_if_disk_is_full()
        return ran

    async def write(self, path: str, content: bytes) -> None:
        try:
            async with self._during(f"writing {path}"):
                with anyio.fail_after(_TIME_TO_COPY):
                    await self._shell.write(path, content)
        except ItemError as error:
            if "No space left" in str(error):
                await self._raise_if_disk_is_full()
            raise

    async def read(self, path: str, max_size: int = MAX_OUTPUT) -> bytes | None:
        command = ["bash", "-c", '[ -f "$0" ] && exec head -c "$1" <"$0"', path, str(max_size + 1)]
        ran = await self.run(
            command, phase=f"reading {path}", timeout=_TIME_TO_COPY, max_output=max_size
        )
        return ran.output if ran.exit_code == 0 and not ran.truncated else None

    async def _launch(self) -> None:
        self._name = f"engine-{secrets.token_hex(8)}"
        # If the request were dropped half-way, the container could appear after its removal.
        with anyio.fail_after(_TIME_TO_START, shield=True):
            container = await self._create()
            self._stream = container.attach(stdin=True, stdout=True, stderr=True)
            await self._stream.__aenter__()
            await container.start()
        self._shell = Shell(self._stream)
        await self._shell.greet()

    async def _create(self) -> Created:
        create = self._docker.containers.create
        self._has_quota = self._disk.has_quotas
        if self._has_quota:
            host = {**self._config["HostConfig"], "StorageOpt": {"size": str(self.cap)}}
            try:
                return await create({**self._config, "HostConfig": host}, name=self._name)
            except DockerError as error:
                if not _NO_QUOTAS.search(error.message):
                    raise
                self._disk.has_quotas = self._has_quota = False
        return await create(self._config, name=self._name)

    async def _raise_if_disk_is_full(self) -> None:
        """Raise if the disk is full, so that a failed command is not blamed on the item."""
        if (space := await self._disk.space()) is None:
            if not self._has_quota:
                await self._check_room_from_inside()
        elif space.is_short:
            await self.enforce_cap()
            if self._ended_by:
                raise self._ended_by
            space.require_room()

    async def _check_room_from_inside(self) -> None:
        async with self._during("measuring the disk"):
            ran = await self._shell.run(["stat", "-fc", "%S %a %b", "/"], _TIME_TO_COPY, 1000)
        if found := re.fullmatch(rb"(\d+) (\d+) (\d+)\n", ran.output):
            block, free, total = map(int, found.groups())
            Space(free * block, total * block).require_room()

    async def _check_gpus(self) -> None:
        ran = await self.run(["nvidia-smi", "--list-gpus"], phase="counting GPUs", timeout=120)
        seen = sum(line.startswith(b"GPU ") for line in ran.output.splitlines())
        if seen < self._spec.gpus:
            raise ItemError(
                f"the container sees {seen} of its {self._spec.gpus} GPU(s); "
                "check the NVIDIA Container Toolkit, and `nvidia-smi` on the host"
            )

    @asynccontextmanager
    async def _during(self, phase: str) -> AsyncIterator[None]:
        self.phase, self.since = phase, anyio.current_time()
        try:
            async with explained(self._docker, f"the sandbox failed while {phase}"):
                yield
        except ItemError:
            if not self._ended_by:
                raise
        if self._ended_by:
            raise self._ended_by
