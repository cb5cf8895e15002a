"""Structured concurrency that raises plain exceptions rather than groups."""

from collections.abc import AsyncIterator, Awaitable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from engine.errors import InputError

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group whose first failure comes out as itself, so that `except` can catch it."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return
    raise first


async def gather(calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Await the calls concurrently, and return their values in order.

    A failure is raised only once the others have finished: they are paid for, and a resume will
    replay them.
    """
    if len(calls) == 1:
        return [await calls[0]]
    values: dict[int, T] = {}
    failures: dict[int, Exception] = {}

    async def settle(index: int) -> None:
        try:
            values[index] = await calls[index]
        except Exception as failure:  # noqa: BLE001 - raised below
            failures[index] = failure

    try:
        async with anyio.create_task_group() as group:
            for index in range(len(calls)):
                group.start_soon(settle, index)
    finally:
        for call in calls:
            call.close()  # cancellation can come before a call has started
    if failures:
        raise failures[min(failures)]
    return [values[index] for index in range(len(calls))]


class Signal:
    """Wakes whoever is waiting for some state to change. With nobody waiting it costs nothing."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None


def awaitable(returned: Awaitable[T], method: str) -> Awaitable[T]:
    """What a method of the user's returned, if it can be awaited."""
    if not hasattr(returned, "__await__"):
        raise InputError(f"`{method}` must be an `async def`")
    return returned
