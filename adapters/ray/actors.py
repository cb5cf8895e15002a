"""A Ray actor with an owner."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@asynccontextmanager
async def running_on(node: str, kind: type, *arguments: Any, **claims: Any) -> AsyncIterator[Any]:
    """The actor starts once its node has room, and is killed at the end of the block.

    Ray's head keeps `arguments`, so they must hold no secret.
    """

    def start() -> Any:
        pinned = NodeAffinitySchedulingStrategy(node, soft=False)
        return ray.remote(num_cpus=0, scheduling_strategy=pinned, **claims)(kind).remote(*arguments)

    actor = await anyio.to_thread.run_sync(start)
    try:
        yield actor
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(ray.kill, actor)
