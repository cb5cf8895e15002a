"""Whose a container is, and removing it."""

import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from aiodocker import Docker, DockerError
from aiodocker.utils import clean_filters

from adapters.docker.daemon import FAULTS, NOT_FOUND
from engine.digests import digest
from engine.tasks import gather
from engine.threads import in_thread

log = logging.getLogger("engine")

MACHINE = "async-eval-engine.machine"
PROCESS = "async-eval-engine.process"
RUN = "async-eval-engine.run"

_ALREADY_GOING = 409
_TIME_TO_REMOVE = 120.0


def this_machine() -> str:
    """A name shared by just those processes that see the same process ids. It blocks."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return digest(parts)


@asynccontextmanager
async def owning(docker: Docker) -> AsyncIterator[dict[str, str]]:
    """The labels for containers that must not outlive the block. Killed runs' are removed first."""
    machine, run = await in_thread(this_machine), secrets.token_hex(8)
    with suppress(*FAULTS):
        if count := await remove_orphans(docker, machine):
            log.info("Removed %d container(s) that a killed run had left.", count)
    try:
        yield {MACHINE: machine, PROCESS: str(os.getpid()), RUN: run}
    finally:
        # For any whose removal failed, or that asyncio's own cancellation kept from it.
        with anyio.CancelScope(shield=True), suppress(*FAULTS):
            await gather([remove(docker, name) for name in await _labelled(docker, RUN, run)])


async def remove(docker: Docker, name: str) -> None:
    """Kill a container and wait until it is gone, even if the caller has been cancelled."""
    container = docker.containers.container(name)
    with anyio.fail_after(_TIME_TO_REMOVE, shield=True):
        while True:
            try:
                return await container.delete(force=True, v=True)
            except DockerError as error:
                if error.status == NOT_FOUND:
                    return None
                if error.status != _ALREADY_GOING:
                    raise
            await anyio.sleep(0.05)


async def remove_orphans(docker: Docker, machine: str) -> int:
    """Remove the containers whose owner is known to be dead, and count them."""
    containers = await _labelled(docker, MACHINE, machine)
    orphans = [name for name, labels in containers.items() if _is_dead(labels.get(PROCESS, ""))]
    await gather([remove(docker, name) for name in orphans])
    return len(orphans)


async def _labelled(docker: Docker, label: str, value: str) -> dict[str, dict[str, str]]:
    filters = clean_filters({"label": f"{label}={value}"})
    with anyio.fail_after(_TIME_TO_REMOVE):
        containers = await docker.containers.list(all=True, filters=filters)
    return {container.id: container["Labels"] for container in containers}


def _is_dead(process: str) -> bool:
    try:
        os.kill(int(process), 0)
    except (OSError, ValueError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False
