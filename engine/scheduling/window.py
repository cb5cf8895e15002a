"""The items that a run has in hand, and the tasks that work on them."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio

from engine.tasks import Signal, task_group

_MAX_STRETCH = 8
_MOST_READ_AHEAD = 256


class Window:
    """Keeps `size` items at work. One that is only waiting lends its place, up to a bound.

    A task goes from item to item, which costs much less than a task for each.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._workers = 0
        self._resting = 0
        self._backlog: deque[Any] = deque()
        self._taken = Signal()

    async def work_through(
        self, items: AsyncIterator[Any], work: Callable[[Any], Awaitable[None]]
    ) -> None:
        self._work = work
        read_ahead = min(self.size, _MOST_READ_AHEAD)
        async with task_group() as self._group:
            async for item in items:
                self._backlog.append(item)
                self._hire()
                while len(self._backlog) >= read_ahead:
                    await self._taken.wait()

    async def rest(self, seconds: float) -> None:
        self._resting += 1
        try:
            self._hire()
            await anyio.sleep(seconds)
        finally:
            self._resting -= 1

    def _hire(self) -> None:
        has_room = self._workers < min(self.size + self._resting, self.size * _MAX_STRETCH)
        if has_room and self._backlog:
            self._workers += 1
            self._group.start_soon(self._keep_working, self._take())

    async def _keep_working(self, item: Any) -> None:
        try:
            await self._work(item)
            while self._backlog and self._workers - self._resting <= self.size:
                await self._work(self._take())
        finally:
            self._workers -= 1

    def _take(self) -> Any:
        self._taken.notify()
        return self._backlog.popleft()
