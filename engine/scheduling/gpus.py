"""GPU semaphores, shared by containers and local models."""

import os
import re
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from itertools import takewhile

from engine.errors import ItemError
from engine.tasks import Signal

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
        self._holders_per_gpu = holders_per_gpu
        self._holders: dict[str, int] = {}
        self._line: deque[object] = deque()
        self._changed = Signal()

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The first use may run `nvidia-smi`, so make it off the event loop."""
        return tuple(dict.fromkeys(visible_gpus() if self._given is None else self._given))

    def check(self, count: int) -> None:
        """Raise `ItemError` if a lease of `count` could never be granted."""
        if count > len(self.ids):
            raise ItemError(f"needs {count} GPU(s), and {len(self.ids)} can be used; see --gpu-ids")

    @asynccontextmanager
    async def lease(self, count: int) -> AsyncIterator[tuple[str, ...]]:
        """Hold `count` GPUs. Asking for more than exist raises `ItemError` at once."""
        leased = await self._acquire(count) if count else ()
        try:
            yield leased
        finally:
            for gpu in leased:
                self._holders[gpu] -= 1
            self._changed.notify()

    async def _acquire(self, count: int) -> tuple[str, ...]:
        self.check(count)
        ticket = object()
        self._line.append(ticket)
        try:
            while self._line[0] is not ticket or len(free := self._free()) < count:
                await self._changed.wait()
        finally:
            self._line.remove(ticket)
            self._changed.notify()
        for gpu in free[:count]:
            self._holders[gpu] += 1
        return tuple(free[:count])

    def _free(self) -> list[str]:
        """Those with room for one more holder, the least busy first."""
        by_load = sorted(self.ids, key=lambda gpu: self._holders.setdefault(gpu, 0))
        return [gpu for gpu in by_load if self._holders[gpu] < self._holders_per_gpu]
