"""Runs blocking work in threads, under the engine's own limits and not the host program's."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio

from engine.tasks import wait_despite_cancellation

T = TypeVar("T")

engine_limiter: ContextVar[anyio.CapacityLimiter | None] = ContextVar("threads", default=None)
"""Set in every task that an engine owns. It bounds short work, such as reading and importing."""

_running: set[Future[None]] = set()
_marks = threading.local()


def mark_as_ours() -> None:
    _marks.is_ours = True


def is_our_thread() -> bool:
    """Whether an engine may have to wait for the present thread before it can close."""
    return hasattr(_marks, "is_ours")


def wait_for_abandoned(seconds: float) -> bool:
    """Whether all the work that was given to threads has ended by then."""
    return not wait(list(_running), seconds).not_done


async def in_thread(
    function: Callable[..., T],
    *arguments: Any,
    limiter: anyio.CapacityLimiter | None = None,
    abandon_after: float | None = None,
) -> T:
    """Call a function in a worker thread. However the caller is cancelled, the thread ends first.

    Work that can take minutes, or that itself waits for a thread, must bring its own `limiter`.
    Work that may never return and uses nothing of its caller's can set `abandon_after`, the
    seconds that a cancelled caller waits for it.
    """
    ended: Future[None] = Future()

    def call() -> Any:
        if not ended.set_running_or_notify_cancel():
            return None
        mark_as_ours()
        _running.add(ended)
        try:
            return function(*arguments)
        except SystemExit as error:  # raised on the loop, it would end every run and the host
            raise RuntimeError(f"sys.exit({error.code!r}) was called") from error
        finally:
            _running.remove(ended)
            ended.set_result(None)

    limiter = limiter or engine_limiter.get() or anyio.CapacityLimiter(1)
    try:
        value: T = await anyio.to_thread.run_sync(
            call, limiter=limiter, abandon_on_cancel=abandon_after is not None
        )
    except asyncio.CancelledError:
        if not ended.cancel() and abandon_after != 0:
            await wait_despite_cancellation(asyncio.wrap_future(ended), abandon_after)
        raise
    return value
