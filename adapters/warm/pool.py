"""The warm sandboxes of one engine, and each run's use of them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from time import monotonic

import anyio
from xxhash import xxh3_128

from adapters.warm.sandbox import Died, Launcher, OpenLauncher, WarmSandbox, order_of, settings_of
from engine.api.python import Finished, Program, Python, PythonSpec, SandboxKind
from engine.digests import digest
from engine.errors import EngineError, InputError, ItemError, RunStopped
from engine.running.recent import Recent
from engine.running.resources import Resources
from engine.scheduling.slots import Share
from engine.storage.cache import Cache
from engine.tasks import Notifier, gather
from engine.threads import in_thread

_LAUNCHERS = {"bubblewrap": "adapters.bubblewrap.launcher", "docker": "adapters.docker.warm"}
_WORTH_A_FILE = 0.05
"""Seconds. The cache on disk keeps only what took longer."""
_ITEMS_PER_SANDBOX = 4

_saved = Cache("programs")


class Pool:
    """Sandboxes of one spec. It starts one when none is idle, so runs' slots bound their number."""

    def __init__(self, launcher: Launcher, settings: bytes, first: WarmSandbox) -> None:
        self._launcher, self._settings = launcher, settings
        self._name = digest([launcher.name, first.version, settings]).encode()
        self._idle = [first]
        self._recent = Recent(Finished)
        self._under_way: dict[str, Notifier] = {}

    async def run(self, order: Sequence[bytes]) -> Finished:
        while True:
            is_new = not self._idle
            if is_new:
                sandbox = await WarmSandbox.start(self._launcher, self._settings)
            else:
                sandbox = self._idle.pop()
            try:
                return await sandbox.run(order)
            except Died as death:
                if is_new:  # any other may have died before it was given this program
                    raise ItemError(f"the sandbox died: {death}") from death
            finally:
                if sandbox.is_clean:
                    self._idle.append(sandbox)
                else:
                    await sandbox.aclose()

    async def run_once(self, order: Sequence[bytes], slots: Share) -> Finished:
        key = xxh3_128(b"".join([self._name, *order])).hexdigest()
        while key in self._under_way:
            await self._under_way[key].wait()
        if not (finished := self._recent.get(key)):
            self._under_way[key] = Notifier()
            try:
                self._recent.add(key, finished := await self._load_or_run(key, order, slots))
            finally:
                self._under_way.pop(key).notify()
        return finished

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await gather([sandbox.aclose() for sandbox in self._idle])

    async def _load_or_run(self, key: str, order: Sequence[bytes], slots: Share) -> Finished:
        finished: Finished | None = await in_thread(_saved.load, key, Finished)
        if finished:
            return finished
        async with slots.slot():
            started = monotonic()
            finished = await self.run(order)
        if not (finished.exit_code or finished.limit) and monotonic() - started > _WORTH_A_FILE:
            await in_thread(_saved.save, key, finished)
        return finished


class PooledPython:
    """One run's port."""

    def __init__(self, pool: Pool, slots: Share) -> None:
        self._pool, self._slots = pool, slots
        self.in_hand = _ITEMS_PER_SANDBOX * slots.capacity

    async def run(self, program: Program, *, cached: bool = False) -> Finished:
        if cached:
            return await self._pool.run_once(order_of(program), self._slots)
        async with self._slots.slot():
            return await self._pool.run(order_of(program))


@asynccontextmanager
async def open_python(spec: PythonSpec, resources: Resources) -> AsyncIterator[Python]:
    """Raises `RunStopped`, and says what to install, if no sandbox can start."""
    async with resources.shared.use(("python", digest(spec)), lambda: open_pool(spec)) as pool:
        with resources.programs.share() as slots:
            yield PooledPython(pool, slots)


@asynccontextmanager
async def open_pool(spec: PythonSpec) -> AsyncIterator[Pool]:
    settings, faults = await in_thread(settings_of, spec), []
    for kind in _kinds(spec):
        opener: OpenLauncher = (await in_thread(import_module, _LAUNCHERS[kind])).open_launcher
        async with AsyncExitStack() as stack:
            try:
                launcher = await stack.enter_async_context(opener(spec))
                pool = Pool(launcher, settings, await WarmSandbox.start(launcher, settings))
            except EngineError as error:
                faults.append(f"With {kind}: {error}.")
                continue
            stack.push_async_callback(pool.aclose)
            yield pool
            return
    raise RunStopped(" ".join(["code is run only in a sandbox, and none works.", *faults])[:-1])


def _kinds(spec: PythonSpec) -> list[SandboxKind]:
    if spec.image and spec.sandbox == "bubblewrap":
        raise InputError("an `image` is for Docker; bubblewrap uses the engine's own Python")
    if spec.sandbox:
        return [spec.sandbox]
    return ["docker"] if spec.image else ["bubblewrap", "docker"]
