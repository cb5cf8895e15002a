"""Structured concurrency that raises plain exceptions, and tasks that outlast a cancellation."""

import asyncio
import inspect
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from engine.errors import InputError, RunStopped

T = TypeVar("T")

_MOST_NOTES = 5


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises one exception and not a group, so that `except` can catch it."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as failures:
        failure = most_serious([failures])
    else:
        return
    raise failure


def most_serious(failures: Iterable[BaseException]) -> BaseException:
    """The first failure that concerns a whole run, or else the first. The others become notes."""
    leaves = sorted(_leaves(failures), key=lambda e: not isinstance(e, RunStopped | InputError))
    first, *others = {(type(leaf), str(leaf)): leaf for leaf in leaves}.values()
    for other in others[:_MOST_NOTES]:
        first.add_note("Also raised: " + "".join(traceback.format_exception(other)).rstrip())
    return first


def _leaves(failures: Iterable[BaseException]) -> Iterator[BaseException]:
    for failure in failures:
        if isinstance(failure, BaseExceptionGroup):
            yield from _leaves(failure.exceptions)
        else:
            yield failure


async def gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await the calls concurrently, and return their values in order.

    A failure is raised only once the other calls have finished, because they are already paid
    for and a resume will replay them.
    """
    listed = list(calls)
    if len(listed) == 1:
        return [await listed[0]]
    values: dict[int, T] = {}
    failures: dict[int, BaseException] = {}

    async def settle(index: int) -> None:
        try:
            values[index] = await listed[index]
        except Exception as failure:  # noqa: BLE001 - raised below
            failures[index] = failure
        except asyncio.CancelledError as failure:
            if is_being_cancelled():
                raise
            failures[index] = failure

    try:
        async with anyio.create_task_group() as group:
            for index in range(len(listed)):
                group.start_soon(settle, index)
    finally:
        if len(values) < len(listed):  # cancellation can come before a call has started
            for call in filter(inspect.iscoroutine, listed):
                call.close()
    if failures:
        raise most_serious(failures[index] for index in sorted(failures))
    return [values[index] for index in range(len(listed))]


def is_being_cancelled() -> bool:
    """False if a `CancelledError` came only from awaiting something else that was cancelled."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def wait_despite_cancellation(
    future: asyncio.Future[Any], timeout: float | None = None
) -> None:
    """Wait until the future is done, and only then pass on a cancellation of this task.

    anyio's shield alone is not enough, because `Task.cancel` and `asyncio.timeout` go through it.
    """
    cancelled = None
    with anyio.move_on_after(timeout, shield=True) as scope:
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                if scope.cancel_called:
                    raise
                cancelled = error
    if cancelled:
        raise cancelled


class BackgroundTask:
    """Work in a task of its own, which its owner ends with `cancel` and awaits with `join`.

    It belongs to no task group, so it can be started and ended from different tasks. It is
    cancelled through an anyio scope, so shielded clean-up inside it always runs to its end.
    """

    def __init__(self, work: Callable[[], Awaitable[None]]) -> None:
        self.failure: Exception | None = None
        self._scope = anyio.CancelScope()
        self._task = asyncio.create_task(self._run(work))

    @property
    def is_done(self) -> bool:
        return self._task.done()

    def when_done(self, callback: Callable[[], object]) -> None:
        self._task.add_done_callback(lambda _: callback())

    def cancel(self) -> None:
        self._scope.cancel()

    async def wait(self) -> None:
        """Cancelling this wait leaves the work running."""
        if not self._task.done():
            await asyncio.wait([self._task])

    async def join(self) -> None:
        """Wait until the work has ended, even if the caller is cancelled meanwhile."""
        await wait_despite_cancellation(self._task)

    @staticmethod
    async def join_all(tasks: Iterable["BackgroundTask"]) -> None:
        await wait_despite_cancellation(
            asyncio.gather(*(each._task for each in tasks), return_exceptions=True)
        )

    async def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._scope:
                await work()
        except Exception as failure:  # noqa: BLE001 - the owner raises it
            self.failure = failure


class Notifier:
    """Wakes the tasks that are waiting for some state to change. Unused, it costs nothing."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    async def wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            self._waiters.pop(waiter, None)

    def notify(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, {}
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)


def awaitable(returned: Awaitable[T], method: str) -> Awaitable[T]:
    """Check that a method of the user's returned something that can be awaited."""
    if not hasattr(returned, "__await__"):
        raise InputError(f"`{method}` must be an `async def`")
    return returned
