"""The tasks that evaluate items, for every way of running."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any

import anyio

from engine.scheduling.slots import Slots
from engine.tasks import Notifier, task_group

Work = Callable[[Any, anyio.CancelScope], Awaitable[None]]
"""Takes a job, and the scope that cancels that job alone for as long as the call lasts."""

_MAX_TASKS_FACTOR = 8


class TaskPool:
    """Works on `size` jobs at a time. A job that is backing off does not count, up to a bound.

    Each caller has a queue of its own, and the queues take turns. A task goes from job to job,
    which costs much less than a task for each.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.taken = Notifier()
        self.calls = Slots(0)
        """For a scorer, the calls that may be under way. Those that back off do not count."""
        self._queues: deque[deque[Any]] = deque()
        self._idle: list[asyncio.Future[None]] = []
        self._awake = self._backing_off = 0

    @asynccontextmanager
    async def open(self, work: Work) -> AsyncIterator[None]:
        """Leaving the block cancels the jobs under way, and drops those that wait."""
        # Tasks outlive the caller whose job started them, so they take nothing of its context.
        self._work, self._context = work, copy_context()
        try:
            async with task_group() as self._group:
                yield
                self._group.cancel_scope.cancel()
        finally:
            self._queues.clear()
            self._idle.clear()
            self._awake = 0

    def put(self, queue: deque[Any], job: object) -> None:
        if not queue:
            self._queues.append(queue)
        queue.append(job)
        self._wake()

    async def back_off(self, seconds: float) -> None:
        self._backing_off += 1
        self.calls.free += 1
        try:
            self.calls.grant()
            self._wake()
            await anyio.sleep(seconds)
        finally:
            self._backing_off -= 1
            self.calls.free -= 1

    def _wake(self) -> None:
        room = min(self.size + self._backing_off, self.size * _MAX_TASKS_FACTOR) - self._awake
        if room > 0 and self._queues and not self._group.cancel_scope.cancel_called:
            self._awake += 1
            if self._idle:
                self._idle.pop().set_result(None)
            else:
                self._context.run(self._group.start_soon, self._serve)

    async def _serve(self) -> None:
        while not self._group.cancel_scope.cancel_called:
            with anyio.CancelScope() as scope:
                await self._work_until_cancelled(scope)

    async def _work_until_cancelled(self, scope: anyio.CancelScope) -> None:
        while not scope.cancel_called:
            if self._queues and self._awake - self._backing_off <= self.size:
                await self._work(self._take(), scope)
                # Ending all of a turn's jobs before beginning others keeps less code in use at a
                # time, so more of it stays in the processor's caches.
                await asyncio.sleep(0)
            else:
                self._awake -= 1
                self._idle.append(woken := asyncio.get_running_loop().create_future())
                await woken

    def _take(self) -> Any:
        job = (queue := self._queues.popleft()).popleft()
        if queue:
            self._queues.append(queue)
        self.taken.notify()
        return job
