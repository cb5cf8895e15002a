"""Pulling each image once, shortly before it is needed, and removing it afterwards."""

import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from itertools import takewhile
from typing import Any

import anyio
from aiodocker import Docker, DockerError

from adapters.docker.daemon import FAULTS, NOT_FOUND, explained
from adapters.docker.disk import Disk
from adapters.docker.logins import login_for
from engine.api.sandbox import names_registry
from engine.errors import ItemError
from engine.tasks import Notifier

log = logging.getLogger("engine")

_NAME = re.compile(r"\w[\w.:-]*(/\w[\w.:-]*)*(@\w+:\w+)?", re.ASCII)
_PULLS_AT_ONCE = 3
_LONGEST_SILENCE = 900.0
_NOTICE_EVERY = 15.0
_TIME_TO_REMOVE = 300.0
_PAUSES = (1.0, 3.0, 10.0)
_REFUSAL = re.compile(r"denied|unauthorized|not found|manifest unknown|auth credentials", re.I)


class _Wanted:
    """An image that tasks are using or waiting for."""

    def __init__(self) -> None:
        self.users: Counter[bool] = Counter()
        """By whether they need GPUs."""
        self.turn = anyio.Lock(fast_acquire=True)
        self.id = ""
        self.failure = ""


class Images:
    """Pulls an image when a task first needs it. Tasks that need other images do not wait."""

    def __init__(self, docker: Docker, disk: Disk, slots: int, *, remove_pulled: bool) -> None:
        self._docker = docker
        self._disk = disk
        self._slots = slots
        self._remove_pulled = remove_pulled
        self._wanted: dict[str, _Wanted] = {}  # in the order of asking
        self._to_remove: dict[str, str] = {}  # the id that each name was pulled as
        self._changed = Notifier()
        self._pulls = anyio.Semaphore(_PULLS_AT_ONCE)
        self._removal = anyio.Lock()

    @asynccontextmanager
    async def use(self, image: str, *, on_gpus: bool) -> AsyncIterator[str]:
        """The image's id. A failed pull fails those who wait for it, and the next tries afresh."""
        if not _NAME.fullmatch(image):
            raise ItemError(f"{image!r} is not the name of an image")
        image = image if names_registry(image) else f"docker.io/{image}"
        wanted = self._wanted.setdefault(image, _Wanted())
        wanted.users[on_gpus] += 1
        try:
            async with wanted.turn:
                if not (wanted.id or wanted.failure):
                    await self._fetch(image, wanted, on_gpus)
            if wanted.failure:
                raise ItemError(wanted.failure)
            yield wanted.id
        finally:
            wanted.users[on_gpus] -= 1
            if not wanted.users.total() and self._wanted.get(image) is wanted:
                del self._wanted[image]
            self._changed.notify()

    async def remove_unused(self) -> None:
        """Remove the images that this run pulled and no task wants, if it was asked to.

        It is called before each pull and at the end, and not as soon as an image has no user,
        because a Ray worker is given its tasks one by one.
        """
        async with self._removal:
            while image := next(iter(self._to_remove.keys() - self._wanted.keys()), None):
                pulled = self._to_remove.pop(image)
                try:
                    with anyio.fail_after(_TIME_TO_REMOVE, shield=True):
                        if await self._id_of(image) == pulled:
                            await self._docker.images.delete(image)
                            log.info("Removed %s.", image)
                except FAULTS as error:  # such as another run's container that uses it
                    log.info("%s was not removed: %s", image, error)

    async def _fetch(self, image: str, wanted: _Wanted, on_gpus: bool) -> None:
        try:
            wanted.id = await self._look_for(image)
            if not wanted.id:
                while not self._is_due(wanted, on_gpus):
                    await self._changed.wait()
                async with self._pulls:
                    await self.remove_unused()
                    # Someone else may have pulled it during the wait, and then it is not ours.
                    wanted.id = await self._look_for(image) or await self._pull_with_retries(image)
        except ItemError as error:
            wanted.failure = str(error)
            del self._wanted[image]

    async def _look_for(self, image: str) -> str:
        async with self._removal, explained(self._docker, f"cannot inspect {image}"):
            return await self._id_of(image)

    def _is_due(self, wanted: _Wanted, on_gpus: bool) -> bool:
        """Whether it is the next image, or all the tasks ahead of it could be running.

        Tasks that need GPUs go at their own pace, so the two kinds are counted apart.
        """
        earlier = takewhile(lambda other: other is not wanted, self._wanted.values())
        ahead = [count for other in earlier if (count := other.users[on_gpus])]
        return len(ahead) <= 1 or sum(ahead) <= self._slots

    async def _pull_with_retries(self, image: str) -> str:
        await self._disk.require_room()
        for tries, pause in enumerate(_PAUSES, 1):
            try:
                return await self._pull(image)
            except ItemError as error:
                if tries > 1 and _REFUSAL.search(str(error)):
                    raise
                log.info("Pulling %s failed (%s); trying again.", image, error)
            await anyio.sleep(pause)
        return await self._pull(image)

    async def _pull(self, image: str) -> str:
        log.info("Pulling %s.", image)
        login = await login_for(image.partition("/")[0])
        progress = _Progress(image)
        async with explained(
            self._docker, f"cannot pull {image}", "check its name and `docker login`"
        ):
            with anyio.fail_after(_LONGEST_SILENCE) as silence:
                async for event in self._docker.images.pull(image, auth=login, stream=True):
                    silence.deadline = anyio.current_time() + _LONGEST_SILENCE
                    progress.add(event)
            if not (found := await self._id_of(image)):
                raise EOFError("the download broke off")
        if self._remove_pulled:
            self._to_remove[image] = found
        log.info("Pulled %s.", image)
        return found

    async def _id_of(self, image: str) -> str:
        """The image's id, or an empty text if the daemon does not have it."""
        try:
            with anyio.fail_after(_LONGEST_SILENCE):
                return str((await self._docker.images.inspect(image))["Id"])
        except DockerError as error:
            if error.status != NOT_FOUND:
                raise
            return ""


class _Progress:
    def __init__(self, image: str) -> None:
        self._image = image
        self._layers: dict[str, tuple[int, int]] = {}
        self._told = anyio.current_time()

    def add(self, event: Mapping[str, Any]) -> None:
        if event.get("status") == "Downloading":
            detail = event.get("progressDetail", {})
            self._layers[event["id"]] = (detail.get("current", 0), detail.get("total", 0))
        if self._layers and anyio.current_time() - self._told >= _NOTICE_EVERY:
            self._told = anyio.current_time()
            done, known = (sum(sizes) / 1e6 for sizes in zip(*self._layers.values(), strict=True))
            log.info("Pulling %s: %.0f of at least %.0f MB.", self._image, done, known)
