"""Pure, CPU-bound scoring, kept off the event loop."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class CpuPool:
    in_hand = 64

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(function, *arguments)


@asynccontextmanager
async def open_cpu_pool(planned: int | None) -> AsyncIterator[CpuPool]:
    """`planned` is the run's number of items, if that is known."""
    yield CpuPool()
