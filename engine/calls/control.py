"""The state that a run's tasks share: its progress, and whether it is stopping."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from time import monotonic
from typing import Any

import anyio

from engine.api.records import ItemHeader, Progress
from engine.errors import ItemError, RunStopped
from engine.scheduling.task_pool import TaskPool
from engine.tasks import Notifier, task_group

GRACE = 5.0
"""The seconds that a stopping run gives its calls in flight, which are already paid for."""


class Interrupted(RunStopped):
    """The user asked the run to stop, and nothing has gone wrong."""


class ServerAway(RunStopped):
    """A server failed for longer than the run would wait. Nothing says that the run is wrong."""


class Traffic:
    """One item's requests: where they went, and how many are in flight."""

    __slots__ = ("_cancel", "_in_flight", "replicas", "was_cut_short")

    def __init__(self) -> None:
        self.replicas: dict[object, Any] = {}
        self.was_cut_short = False
        self._in_flight = 0
        self._cancel: Callable[[], None] | None = None

    def end(self, cancel: Callable[[], None], *, at_once: bool) -> None:
        """Let no more requests leave, and call `cancel` at once or when none is in flight."""
        self._cancel = cancel
        if at_once or not self._in_flight:
            cancel()

    def __enter__(self) -> None:
        """Surrounds each request."""
        if self._cancel:
            self.was_cut_short = True
            raise ItemError("nobody waits for the item any more")
        self._in_flight += 1

    def __exit__(self, *_: object) -> None:
        self._in_flight -= 1
        if self._cancel and not self._in_flight:
            self._cancel()


item_traffic: ContextVar[Traffic] = ContextVar("that of the item which this task works for")


class RunControl:
    def __init__(self) -> None:
        self.progress = Progress()
        self.tasks = TaskPool(1)
        self.cause: Exception | None = None
        """The first reason that the run was given to stop."""
        self.refused_before = 0
        """How many of the items being tried again were refused for their own sake last time."""
        self.sampled: set[str] = set()
        """The models whose batches are held back until a small first one has been read."""
        self.on_retraction: list[Callable[[Sequence[ItemHeader], str], None]] = []
        """Each is told of the items whose replies were misread, as later ones show, and how."""
        self._deadline = math.inf
        self._changed = Notifier()

    def stop(self, cause: Exception, grace: float = GRACE) -> None:
        """Send nothing more, and give the paid calls in flight `grace` seconds to come back."""
        self.cause = self.cause or cause
        self._deadline = min(self._deadline, monotonic() + grace)
        self._changed.notify()

    def resume(self) -> None:
        self.cause, self._deadline = None, math.inf

    def check(self) -> None:
        if self.cause:
            raise self.failure()

    def failure(self) -> RunStopped:
        """A new exception for the cause, as each caller attaches its own traceback."""
        return (ServerAway if isinstance(self.cause, ServerAway) else RunStopped)(str(self.cause))

    def call_ended(self) -> None:
        self.progress.in_flight -= 1
        if self.cause:
            self._changed.notify()

    async def wait_for_cause(self) -> None:
        while not self.cause:
            await self._changed.wait()

    async def until_stopped(self, wait: Callable[[], Awaitable[None]]) -> bool:
        """Whether the wait came to its end before the run was told to stop."""

        async def cancel_on_cause() -> None:
            await self.wait_for_cause()
            group.cancel_scope.cancel()

        has_waited = False
        async with task_group() as group:
            group.start_soon(cancel_on_cause)
            await wait()
            has_waited = True
            group.cancel_scope.cancel()
        return has_waited

    async def wait_until_stopped(self) -> None:
        """Return once the run is stopping, and its calls have come back or run out of time."""
        await self.wait_for_cause()
        while self.progress.in_flight and (left := self._deadline - monotonic()) > 0:
            with anyio.move_on_after(min(left, 3600)):
                await self._changed.wait()
