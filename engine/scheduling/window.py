"""How many items a run has in hand."""

import anyio

from engine.tasks import Signal

_MAX_STRETCH = 8


class Window:
    """Admits `size` items at work. One that is only waiting lends its place, up to a bound."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._live = 0
        self._resting = 0
        self._room = Signal()

    async def wait_for_room(self) -> None:
        while self._live - self._resting >= self.size or self._live >= self.size * _MAX_STRETCH:
            await self._room.wait()

    def enter(self) -> None:
        self._live += 1

    def leave(self) -> None:
        self._live -= 1
        self._room.notify()

    async def rest(self, seconds: float) -> None:
        self._resting += 1
        self._room.notify()
        try:
            await anyio.sleep(seconds)
        finally:
            self._resting -= 1
