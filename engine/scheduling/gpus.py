"""GPU semaphores, shared by containers and local models."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property
from itertools import chain, takewhile

from engine.errors import InputError, ItemError
from engine.tasks import Notifier

Gpus = tuple[str, ...]

_GPU_ID = re.compile(r"\d+|(GPU|MIG)-\S+")


def visible_gpus() -> tuple[str, ...]:
    """The GPUs that CUDA would show this process, as ids of the host."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        named = (part.strip() for part in listed.split(","))
        # CUDA stops at the first entry that is not a GPU, which is how -1 hides them all.
        return tuple(takewhile(_GPU_ID.fullmatch, named))
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return tuple(subprocess.check_output(query, text=True, timeout=30).split())
    except (OSError, subprocess.SubprocessError):
        return ()


class GpuPool:
    """Leases several GPUs at once or none, strictly in order of asking.

    That way a large request is not starved. The exception is a container of a run whose model
    holds GPUs: it goes first, as those ahead of it may be waiting for that very model's GPUs.
    """

    def __init__(self, ids: Sequence[str] | None = None, holders_per_gpu: int = 1) -> None:
        self._given = ids
        self.holders_per_gpu = holders_per_gpu
        self._holders: Counter[str] = Counter()
        self._waiters: dict[object, Gpus] = {}  # each waiter, with the GPUs that it holds already
        self.changed = Notifier()
        self.reclaim: Callable[[], None] = lambda: None
        """Called when a lease must wait, to have a model that nobody uses unloaded."""

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The first use may run `nvidia-smi`, so make it off the event loop."""
        return tuple(dict.fromkeys(visible_gpus() if self._given is None else self._given))

    def check(self, count: int, holding: Gpus = ()) -> None:
        """Raise if a lease could never be granted to a run whose models are `holding` some."""
        if shortage := self.shortage([count]):
            raise ItemError(shortage)
        if self._place([count], Counter(holding)) is None:
            raise InputError(
                f"a container needs {count} GPU(s), and the run's own model holds "
                f"{len(holding)} of the {len(self.ids)}; see --gpu-ids and --holders-per-gpu"
            )

    @asynccontextmanager
    async def lease(self, count: int, holding: Gpus = ()) -> AsyncIterator[Gpus]:
        """Hold `count` GPUs. Asking for more than could ever be free raises at once."""
        if count:
            self.check(count, holding)
        async with self.lease_together([count], holding) as [leased]:
            yield leased

    @asynccontextmanager
    async def lease_together(
        self, counts: Sequence[int], holding: Gpus = ()
    ) -> AsyncIterator[list[Gpus]]:
        """Several leases that all begin at the same moment."""
        leases: list[Gpus] = [()] * len(counts)
        if any(counts):
            leases = await self._acquire(counts, holding)
        try:
            yield leases
        finally:
            self._holders.subtract(chain(*leases))
            self.changed.notify()

    def shortage(self, counts: Sequence[int]) -> str | None:
        """Why these leases could never be held together, if that is so."""
        if not any(counts) or self._place(counts, Counter()) is not None:
            return None
        return f"needs {sum(counts)} GPU(s), and {len(self.ids)} can be used; see --gpu-ids"

    async def _acquire(self, counts: Sequence[int], holding: Gpus) -> list[Gpus]:
        if shortage := self.shortage(counts):
            raise ItemError(shortage)
        self._waiters[ticket := object()] = holding
        try:
            self._refuse_deadlock(counts, holding)
            while True:
                if holding or next(iter(self._waiters)) is ticket:
                    if leases := self._place(counts, self._holders.copy()):
                        self._holders.update(chain(*leases))
                        return leases
                    self.reclaim()
                await self.changed.wait()
        finally:
            del self._waiters[ticket]
            self.changed.notify()

    def _refuse_deadlock(self, counts: Sequence[int], holding: Gpus) -> None:
        # Containers of runs that share a loaded model hold the same tuple, which counts once.
        of_waiters = {id(held): held for held in self._waiters.values()}.values()
        if holding and self._place(counts, Counter(chain(*of_waiters))) is None:
            raise ItemError("the GPUs are held by the models of other runs that wait for GPUs too")

    def _place(self, counts: Sequence[int], load: Counter[str]) -> list[Gpus] | None:
        """The least busy GPUs for each lease, if there is room for all."""
        leases = []
        for count in counts:
            by_load = sorted(self.ids, key=load.__getitem__)
            free = [gpu for gpu in by_load if load[gpu] < self.holders_per_gpu]
            if len(free) < count:
                return None
            leases.append(tuple(free[:count]))
            load.update(free[:count])
        return leases


class GpuShare:
    """Leases GPUs for one run's models.

    Each calls `lease` while it is checked. The first to enter takes the GPUs of all, so that an
    ensemble never holds some while it waits for the rest.
    """

    def __init__(self, pool: GpuPool) -> None:
        self._pool = pool
        self._counts: list[int] = []
        self._leases: list[Gpus] = []

    @property
    def ids(self) -> Gpus:
        return self._pool.ids

    def another(self) -> "GpuShare":
        """For a model that is never loaded at the same time as these."""
        return GpuShare(self._pool)

    def lease(self, count: int) -> AbstractAsyncContextManager[Gpus]:
        self._counts.append(count)
        if shortage := self._pool.shortage(self._counts):
            raise InputError(f"the run {shortage}, --num-gpus and --holders-per-gpu")
        return self._hold(len(self._counts) - 1)

    @property
    def _held(self) -> Gpus:
        return tuple(chain(*self._leases))

    @asynccontextmanager
    async def _hold(self, turn: int) -> AsyncIterator[Gpus]:
        taken = len(self._leases)
        async with self._pool.lease_together(self._counts[taken:], self._held) as leases:
            self._leases += leases
            try:
                yield self._leases[turn]
            finally:
                del self._leases[taken:]
