"""The state that a run's tasks share: what is in hand, what is in flight, and whether to stop."""

import anyio

from engine.errors import RunStopped
from engine.scheduling.window import Window
from engine.tasks import Signal


class Control:
    def __init__(self) -> None:
        self.window = Window(1)
        self.in_flight = 0
        self.cause: Exception | None = None
        self._deadline = anyio.CancelScope()
        self._changed = Signal()

    def stop(self, cause: Exception, grace: float = 5.0) -> None:
        """Send nothing more, and give the paid calls in flight `grace` seconds to come back."""
        self.cause = self.cause or cause
        self._deadline.deadline = min(self._deadline.deadline, anyio.current_time() + grace)
        self._changed.notify()

    def check(self) -> None:
        if self.cause:
            raise RunStopped(str(self.cause))

    def landed(self) -> None:
        self.in_flight -= 1
        if self.cause:
            self._changed.notify()

    async def wait_until_stopped(self) -> None:
        with self._deadline:
            while not self.cause or self.in_flight:
                await self._changed.wait()
