"""The tasks that evaluate a run's items."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio

from engine.tasks import Notifier, task_group

_MAX_TASKS_FACTOR = 8
_MOST_READ_AHEAD = 256


class TaskPool:
    """Works on `size` items at a time. An item that is backing off does not count, up to a bound.

    Each task goes from item to item, which costs much less than a task for each item.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._tasks = 0
        self._backing_off = 0
        self._backlog: deque[Any] = deque()
        self._taken = Notifier()

    async def map(self, items: AsyncIterator[Any], work: Callable[[Any], Awaitable[None]]) -> None:
        self._work = work
        read_ahead = min(self.size, _MOST_READ_AHEAD)
        async with task_group() as self._group:
            async for item in items:
                self._backlog.append(item)
                self._start_task()
                while len(self._backlog) >= read_ahead:
                    await self._taken.wait()

    async def back_off(self, seconds: float) -> None:
        self._backing_off += 1
        try:
            self._start_task()
            await anyio.sleep(seconds)
        finally:
            self._backing_off -= 1

    def _start_task(self) -> None:
        has_room = self._tasks < min(self.size + self._backing_off, self.size * _MAX_TASKS_FACTOR)
        if has_room and self._backlog:
            self._tasks += 1
            self._group.start_soon(self._work_on, self._take())

    async def _work_on(self, item: Any) -> None:
        try:
            while True:
                await self._work(item)
                # Ending all of a turn's items before beginning others keeps less code in use at a
                # time, so more of it stays in the processor's caches.
                await asyncio.sleep(0)
                if not self._backlog or self._tasks - self._backing_off > self.size:
                    return
                item = self._take()
        finally:
            self._tasks -= 1

    def _take(self) -> Any:
        self._taken.notify()
        return self._backlog.popleft()
