"""The driver's evaluator: it sends each item to a worker, and to another if that one is lost."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
import ray
from anyio.abc import TaskStatus
from msgspec.structs import replace

from adapters.ray.connection import connect
from adapters.ray.desk import Desk, Visit
from adapters.ray.fleet import Fleet
from adapters.ray.peer import Lost
from adapters.ray.placement import LeastLoaded, NearImages
from adapters.ray.places import Demand
from adapters.ray.plan import packed_plan
from engine.cluster import Job
from engine.records import Artefacts, Item, Result, Selected, not_run
from engine.tasks import task_group

Evaluated = tuple[Result, Artefacts | None]

# An item spends part of its time between processes, so each slot needs more than one.
_ITEMS_PER_SLOT = 2
_FEWEST_IN_HAND = 256
_SECONDS_FOR_OTHER_HOSTS = 10.0


class Driver:
    def __init__(self, desk: Desk, placement: LeastLoaded | NearImages) -> None:
        self._desk = desk
        self._placement = placement
        self._suspects = anyio.Lock()

    async def evaluate(self, item: Item[Any], head: Selected) -> Evaluated:
        visit = self._desk.begin(head)
        if evaluated := await self._try(visit, item) or await self._try(visit, item):
            return evaluated
        # It may be what kills workers. Those that fell with it must not do so again.
        async with self._suspects:
            return await self._try(visit, item) or (_given_up(head), None)

    async def _try(self, visit: Visit, item: Item[Any]) -> Evaluated | None:
        hand = await self._placement.take(item)
        try:
            self._desk.seat(visit, hand.peer)
            evaluated: Evaluated = await hand.peer.call("evaluate", visit.ticket, item, visit.head)
        except Lost:
            return None
        finally:
            self._desk.unseat(visit)
            self._placement.give_back(item, hand)
        hand.finished += 1
        return evaluated


def _given_up(head: Selected) -> Result:
    why = "three Ray workers were lost while they had this item"
    now = round(time.time(), 3)
    return replace(not_run(head), status="error", error=why, finished_at=now)


@asynccontextmanager
async def open_driver(address: str, job: Job) -> AsyncIterator[Driver]:
    plan = await anyio.to_thread.run_sync(packed_plan, job)
    await anyio.to_thread.run_sync(connect, address, abandon_on_cancel=True)
    demand = Demand.of(job, await anyio.to_thread.run_sync(ray.nodes))
    async with AsyncExitStack() as stack:
        desk = await Desk.open(job, stack)
        fleet = Fleet(demand, plan, desk, job.control.stop)
        least = max(_ITEMS_PER_SLOT * desk.in_hand, 1 if demand.has_models else _FEWEST_IN_HAND)
        placement: LeastLoaded | NearImages = LeastLoaded(fleet, least)
        if demand.sandbox:
            slots = stack.enter_context(job.shared.containers.share())
            placement = NearImages(fleet, slots, job.shared.gpus.holders_per_gpu)
        async with task_group() as group:
            group.start_soon(fleet.keep_staffed)
            await _wait_for_workers(fleet, for_all=bool(demand.sandbox))
            await group.start(_size_window, job, fleet, least)
            yield Driver(desk, placement)
            group.cancel_scope.cancel()


async def _wait_for_workers(fleet: Fleet, *, for_all: bool) -> None:
    """The first Docker host to be ready may not be the one that has the images."""
    while not fleet.ready:
        await fleet.changed.wait()
    with anyio.move_on_after(_SECONDS_FOR_OTHER_HOSTS if for_all else 0):
        while len(fleet.ready) < len(fleet.staffed):
            await fleet.changed.wait()


async def _size_window(job: Job, fleet: Fleet, least: int, task_status: TaskStatus[None]) -> None:
    """Keep enough items in hand for every worker, those on their way included."""

    def resize() -> None:
        each = max((hand.in_hand for hand in fleet.ready), default=0)
        job.control.window.size = max(least, each * len(fleet.staffed))

    resize()
    task_status.started()
    while True:
        await anyio.sleep(1)
        resize()
