"""GPU semaphores, shared by containers and local models."""

import os
import re
import subprocess
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property
from itertools import chain, takewhile

from engine.errors import InputError, ItemError
from engine.tasks import Signal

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

    Nobody holds some while waiting for more, so there is no deadlock; nobody overtakes, so a large
    request is not starved.
    """

    def __init__(self, ids: Sequence[str] | None = None, holders_per_gpu: int = 1) -> None:
        self._given = ids
        self.holders_per_gpu = holders_per_gpu
        self._holders: Counter[str] = Counter()
        self._line: deque[object] = deque()
        self._changed = Signal()

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The first use may run `nvidia-smi`, so make it off the event loop."""
        return tuple(dict.fromkeys(visible_gpus() if self._given is None else self._given))

    def check(self, count: int) -> None:
        """Raise `ItemError` if a lease of `count` could never be granted."""
        if shortage := self.shortage([count]):
            raise ItemError(shortage)

    @asynccontextmanager
    async def lease(self, count: int) -> AsyncIterator[Gpus]:
        """Hold `count` GPUs. Asking for more than exist raises `ItemError` at once."""
        async with self.lease_together([count]) as [leased]:
            yield leased

    @asynccontextmanager
    async def lease_together(self, counts: Sequence[int]) -> AsyncIterator[list[Gpus]]:
        """Several leases that all begin at the same moment."""
        leases: list[Gpus] = await self._acquire(counts) if any(counts) else [()] * len(counts)
        try:
            yield leases
        finally:
            self._holders.subtract(chain(*leases))
            self._changed.notify()

    def shortage(self, counts: Sequence[int]) -> str | None:
        """Why these leases could never be held together, if that is so."""
        if self._place(counts, Counter()) is not None:
            return None
        return f"needs {sum(counts)} GPU(s), and {len(self.ids)} can be used; see --gpu-ids"

    async def _acquire(self, counts: Sequence[int]) -> list[Gpus]:
        if shortage := self.shortage(counts):
            raise ItemError(shortage)
        ticket = object()
        self._line.append(ticket)
        try:
            while self._line[0] is not ticket or not (
                leases := self._place(counts, self._holders.copy())
            ):
                await self._changed.wait()
        finally:
            self._line.remove(ticket)
            self._changed.notify()
        self._holders.update(chain(*leases))
        return leases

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
    """What one run's models lease through.

    Each calls `lease` while it is checked. The first to enter takes the GPUs of all, so that an
    ensemble never holds some while it waits for the rest.
    """

    def __init__(self, pool: GpuPool) -> None:
        self._pool = pool
        self._counts: list[int] = []
        self._held: list[Gpus] = []

    @property
    def ids(self) -> Gpus:
        return self._pool.ids

    def lease(self, count: int) -> AbstractAsyncContextManager[Gpus]:
        self._counts.append(count)
        if shortage := self._pool.shortage(self._counts):
            raise InputError(f"the run {shortage}, --num-gpus and --holders-per-gpu")
        return self._hold(len(self._counts) - 1)

    @asynccontextmanager
    async def _hold(self, turn: int) -> AsyncIterator[Gpus]:
        async with self._pool.lease_together(self._counts[len(self._held) :]) as leases:
            self._held += leases
            yield self._held[turn]
