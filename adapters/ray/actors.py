"""A Ray actor with an owner."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SECONDS_TO_KILL = 5.0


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
        # Only Ray's head can do it, and that may be what was lost.
        with anyio.move_on_after(_SECONDS_TO_KILL, shield=True):
            await anyio.to_thread.run_sync(ray.kill, actor, abandon_on_cancel=True)
