"""The driver's evaluator: it sends each item to a worker, and to another if that one is lost."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import anyio
import ray
from anyio.abc import TaskStatus

from adapters.ray.connection import connect
from adapters.ray.driver_service import DriverService, OnWorker, RemoteItem, connect_from_worker
from adapters.ray.peer import Lost
from adapters.ray.placement import LeastLoaded, NearImages
from adapters.ray.places import Requirements
from adapters.ray.plan import packed_plan
from adapters.ray.pool import WorkerPool
from engine.api.records import Item, Outcome
from engine.running.backends import most_in_hand, open_chat
from engine.running.context import Context, Services
from engine.running.ports import ItemPorts
from engine.tasks import task_group
from engine.threads import in_thread

# An item spends part of its time between processes, so each slot needs more than one.
_ITEMS_PER_SLOT = 2
_MIN_CONCURRENCY = 256
_GIVEN_UP = "three Ray workers were lost while they had this item"
_SECONDS_FOR_OTHER_HOSTS = 10.0


class Driver:
    def __init__(self, service: DriverService, placement: LeastLoaded | NearImages) -> None:
        self._service = service
        self._placement = placement
        self._isolation = anyio.Lock()

    async def evaluate(self, item: Item[Any], ports: ItemPorts) -> Outcome:
        remote = self._service.begin(ports)
        if outcome := await self._try(remote, item) or await self._try(remote, item):
            return outcome
        # This item may be what kills its workers, so such items get their last attempt one by one.
        async with self._isolation:
            return await self._try(remote, item) or Outcome(status="error", error=_GIVEN_UP)

    async def _try(self, remote: RemoteItem, item: Item[Any]) -> Outcome | None:
        worker = await self._placement.take(item)
        try:
            self._service.assign(remote, worker.peer)
            outcome: Outcome = await worker.peer.call("evaluate", remote.number, item)
        except Lost:
            return None
        finally:
            self._service.unassign(remote)
            self._placement.release(item, worker)
        worker.finished += 1
        return outcome


@asynccontextmanager
async def open_driver(address: str, context: Context) -> AsyncIterator[Services]:
    plan = await in_thread(packed_plan, context)
    await in_thread(connect, address, abandon_after=0)
    requirements = Requirements.of(context, await in_thread(ray.nodes))
    async with AsyncExitStack() as stack:
        # Only the caller's own models and clients stay here. Workers have all the other ports.
        loaded = {number: OnWorker(number) for number in context.plan.loaders}
        chat = await open_chat(context, loaded, partial(connect_from_worker, context, stack), stack)
        wanted = context.plan.needs.reward
        reward = OnWorker() if isinstance(wanted, str) else wanted
        in_hand = most_in_hand(reward, *(each.sender for each in chat))
        service = DriverService(context)
        pool = WorkerPool(requirements, plan, service, context.control.stop)
        least = max(_ITEMS_PER_SLOT * in_hand, 1 if requirements.has_models else _MIN_CONCURRENCY)
        placement: LeastLoaded | NearImages = LeastLoaded(pool, least)
        if requirements.sandbox:
            slots = stack.enter_context(context.plan.resources.containers.share())
            placement = NearImages(pool, slots, context.plan.resources.gpus.holders_per_gpu)
        async with task_group() as group:
            group.start_soon(pool.maintain)
            await _wait_for_workers(pool, for_all=bool(requirements.sandbox))
            await group.start(_resize_task_pool, context, pool, least)
            yield Services(evaluate=Driver(service, placement).evaluate, chat=chat, reward=reward)
            group.cancel_scope.cancel()


async def _wait_for_workers(pool: WorkerPool, *, for_all: bool) -> None:
    """With `for_all`, wait briefly for every host, as the first may lack the Docker images."""
    while not pool.ready:
        await pool.changed.wait()
    with anyio.move_on_after(_SECONDS_FOR_OTHER_HOSTS if for_all else 0):
        while len(pool.ready) < len(pool.active):
            await pool.changed.wait()


async def _resize_task_pool(
    context: Context, pool: WorkerPool, least: int, task_status: TaskStatus[None]
) -> None:
    """Keep the run's concurrency high enough for all workers, including those still starting."""

    def resize() -> None:
        each = max((worker.concurrency for worker in pool.ready), default=0)
        context.control.tasks.size = max(least, each * len(pool.active))

    resize()
    task_status.started()
    while True:
        await anyio.sleep(1)
        resize()
