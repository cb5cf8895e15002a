"""Turns at the worker processes, given so that related calls find one worker's caches warm."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice

import anyio

_LOOK_AHEAD = 32


class Turns:
    """An ended turn goes to a call on the same topic, or else on one that nobody is working on."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._taken: dict[anyio.Event, str | None] = {}
        self._waiting: dict[anyio.Event, str | None] = {}

    @asynccontextmanager
    async def take(self, topic: str | None) -> AsyncIterator[None]:
        is_free, turn = len(self._taken) < self._count, anyio.Event()
        (self._taken if is_free else self._waiting)[turn] = topic
        try:
            if not is_free:
                await turn.wait()
            yield
        finally:
            if turn in self._waiting:
                del self._waiting[turn]
            else:
                self._pass_on(self._taken.pop(turn))

    def _pass_on(self, topic: str | None) -> None:
        if not self._waiting:
            return
        turn = next(iter(self._waiting))
        if topic is not None:
            first, busy = islice(self._waiting.items(), _LOOK_AHEAD), set(self._taken.values())
            turn, _ = min(first, key=lambda each: (each[1] != topic, each[1] in busy))
        self._taken[turn] = self._waiting.pop(turn)
        turn.set()
