"""What one engine owns: its jobs, and the limits, threads, connections and models they share."""

import asyncio
import logging
import os
import resource
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Self

import anyio
from msgspec import Struct

from engine import plugins
from engine.api.models import Provider
from engine.calls.control import GRACE, RunControl
from engine.calls.wire import Api, Transport
from engine.errors import EngineError, RunStopped
from engine.running.sharing import SharedContexts
from engine.scheduling.gpus import GpuPool
from engine.scheduling.limiter import Limits, ModelQuota
from engine.scheduling.slots import Slots, cores
from engine.tasks import BackgroundTask, Notifier
from engine.threads import engine_limiter, in_thread

log = logging.getLogger("engine")

_WAIT_FOR_SERVER = 30.0
CONTAINERS = 4
_SHORT_THREADS = 32
_SUMMARY_THREADS = 8
_CHECKS_AT_ONCE = 4
_DESCRIPTORS_PER_RUN = 10
_SPARE_DESCRIPTORS = 64
_HELD_ITEMS_BYTES = 64 * 2**20


class Allowance(Struct):
    """Bytes of memory that runs take from and give back."""

    left: int


class Resources:
    """An engine's state. It serves one loop at a time, and holds nothing once idle and closed."""

    def __init__(
        self,
        n_concurrent: int,
        n_containers: int | None,
        gpus: GpuPool,
        *,
        providers: Mapping[str, Provider],
        http_client: Any = None,
        ray_address: str | None = None,
    ) -> None:
        self.gpus = gpus
        self.providers = dict(providers)
        self.http_client = http_client
        self.ray_address = ray_address
        self.requests = Slots(n_concurrent)
        self.containers = Slots(n_containers or CONTAINERS)
        self.programs = Slots(n_containers or cores())
        """For warm sandboxes, each of which keeps one core busy."""
        self.quotas: defaultdict[tuple[str, str], ModelQuota] = defaultdict(ModelQuota)
        self.wait_for_server = _WAIT_FOR_SERVER
        """The default for runs that do not set `wait_for_server`."""
        self.item_memory = Allowance(_HELD_ITEMS_BYTES)
        self.shared = SharedContexts(gpus)
        self._n_concurrent = n_concurrent
        self._limits: dict[tuple[object, ...], Limits] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._binding = threading.Lock()
        self._blocks = 0
        self._closings = 0
        self._jobs: set[Job] = set()
        self._working = 0

    def limits(
        self, scope: str, n_concurrent: int | None, rpm: float | None, tpm: float | None
    ) -> Limits:
        """Runs that name the same limits for the same scope count against them together."""
        key = (scope, n_concurrent, rpm, tpm)
        return self._limits.setdefault(key, Limits(n_concurrent, rpm, tpm))

    def transport(self, api: Api) -> AbstractAsyncContextManager[Transport]:
        if api.client is not None:
            return _open_transport("sdk", api.client)
        if self.http_client:
            return _open_transport("httpx", self.http_client)
        opener = partial(_open_transport, "http1", self._most_sockets)
        return self.shared.use("transport", opener)

    def open(self) -> None:
        """Keep what jobs open until the matching `close`."""
        self._bind()
        self._blocks += 1

    async def close(self, grace: float = GRACE) -> None:
        """Stop every job, wait for them even if the caller is cancelled, and free everything."""
        self._blocks = max(self._blocks - 1, 0)
        if self._blocks or not self._loop:
            return
        self._closings += 1
        closing = BackgroundTask(partial(self._close, grace))
        try:
            await closing.wait()
        finally:
            for job in self._jobs:
                job.close(0.0)
            try:
                await closing.join()
            finally:
                self._closings -= 1
                self._unbind_if_idle()

    def check_loop(self) -> None:
        if self._loop is not asyncio.get_running_loop():
            raise EngineError("this Engine is in use on another event loop; give each its own")

    def spawn(self, job: "Job") -> BackgroundTask:
        if self._closings and not self._blocks:
            raise RunStopped("the engine was closed")
        self._bind()
        self._jobs.add(job)
        self._working += 1
        task = BackgroundTask(partial(self._supervise, job))
        task.when_done(partial(self._forget, job))
        return task

    async def _supervise(self, job: "Job") -> None:
        engine_limiter.set(self.short_threads)
        try:
            await job.work()
        finally:
            self._working -= 1
            if not (self._working or self._blocks):
                await self.shared.close()

    async def _close(self, grace: float) -> None:
        jobs = list(self._jobs)
        for job in jobs:
            job.close(grace)
        await BackgroundTask.join_all(job.task for job in jobs)
        if not self._blocks:
            await self.shared.close()

    def _forget(self, job: "Job") -> None:
        self._jobs.remove(job)
        self._unbind_if_idle()

    def _bind(self) -> None:
        with self._binding:
            if self._loop is None:
                self._set_limits()
                self._loop = asyncio.get_running_loop()
        self.check_loop()

    def _unbind_if_idle(self) -> None:
        if not (self._jobs or self._blocks or self._closings):
            self._loop, self._working = None, 0

    def _set_limits(self) -> None:
        """Half of the free file descriptors are for sockets, and half for the files of runs."""
        self._most_sockets = half = max(_free_descriptors() // 2, 1)
        if half < self._n_concurrent and self.requests.capacity == self._n_concurrent:
            log.info(
                "Sending %d requests at a time, not %d: raise the limit on open files (ulimit -n).",
                half,
                self._n_concurrent,
            )
        self.requests = Slots(min(self._n_concurrent, half))
        self.checks = anyio.Semaphore(_CHECKS_AT_ONCE)
        self.open_runs = anyio.Semaphore(
            max(half // _DESCRIPTORS_PER_RUN - _CHECKS_AT_ONCE, 2), fast_acquire=True
        )
        self.short_threads = anyio.CapacityLimiter(_SHORT_THREADS)
        # Apart from the others, because a summary reads the items again, which takes one of those.
        self.summary_threads = anyio.CapacityLimiter(_SUMMARY_THREADS)


class Job:
    """A run or a scorer. It works in a task that the engine owns, and `async with` bounds it."""

    task: BackgroundTask

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.control = RunControl()
        self.is_closed = False
        self._is_ready = False
        self._changed = Notifier()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel()

    async def work(self) -> None:
        """Do the job. Call `_ready` once the input is checked, which lets `start` return."""
        raise NotImplementedError

    async def start(self) -> None:
        self.task = self.resources.spawn(self)
        self.task.when_done(self._changed.notify)
        try:
            while not (self._is_ready or self.task.is_done):
                await self._changed.wait()
        except BaseException:
            await self.cancel()
            raise
        if not self._is_ready:
            raise self.task.failure or RunStopped("the engine was closed")

    async def cancel(self) -> None:
        """Drop the calls in flight, and return once the job's threads and files are closed."""
        self.task.cancel()
        await self.task.join()

    def close(self, grace: float) -> None:
        """The engine is closing: end within `grace` seconds, waiting for no reader."""
        self.is_closed = True
        self.control.stop(RunStopped("the engine was closed"), grace)
        self._changed.notify()
        if not self._is_ready:
            self.task.cancel()

    def _ready(self) -> None:
        self._is_ready = True
        self._changed.notify()


@asynccontextmanager
async def _open_transport(name: str, *arguments: Any) -> AsyncIterator[Transport]:
    # Importing a client and reading the system's certificates both take a while.
    kind = await in_thread(plugins.load, "transports", name)
    transport: Transport = await in_thread(kind, *arguments)
    try:
        yield transport
    finally:
        with anyio.move_on_after(5, shield=True):
            await transport.aclose()


def _free_descriptors() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return 2**20
    return limit - len(os.listdir("/dev/fd")) - _SPARE_DESCRIPTORS  # noqa: PTH208
