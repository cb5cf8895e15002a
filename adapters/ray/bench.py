"""What a worker does for the driver: evaluate items, and make the calls that the driver allows."""

import os
from contextlib import ExitStack, aclosing, suppress
from time import monotonic
from typing import Any
from urllib.parse import quote

import anyio
from anyio.abc import TaskGroup, TaskStatus
from msgspec import Struct
from msgspec.structs import replace

from adapters.ray.gpus import RayGpus
from adapters.ray.peer import Peer
from adapters.ray.places import Place
from adapters.ray.plan import Plan
from engine.benchmark import Benchmark, Needs
from engine.calls.http import HttpChat
from engine.calls.senders import Record
from engine.control import Control
from engine.evaluator import Evaluator
from engine.models import Assessment, ChatRequest, Completion, Conversations
from engine.pickling import unpack
from engine.ports import OpenChat, Ports
from engine.records import Artefacts, Item, Result, Selected
from engine.scheduling.gate import Lane
from engine.scheduling.gpus import GpuPool
from engine.scheduling.pace import Allowance
from engine.scheduling.slots import Slots
from engine.shared import Shared
from engine.storage.journal import Journal
from engine.wiring import Wiring

_DOCKER_SECONDS = 10.0
_NO_ITEM = Selected("", 1, "", None, None)


class Bench:
    """The driver calls its methods through a `Peer`, and `open` first."""

    driver: Peer

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._lanes: dict[int, Lane] = {}
        self._apis: dict[int, HttpChat] = {}

    async def open(self, packed: bytes, place: Place) -> int:
        """Load models and connect. Return how many items they want in hand."""
        self._plan = plan = await anyio.to_thread.run_sync(unpack, packed)
        with suppress(OSError):  # where nodes share a disk, relative paths then mean the same
            os.chdir(plan.directory)
        self._benchmark = await anyio.to_thread.run_sync(plan.restored_benchmark)
        in_hand: int = await self._group.start(self._keep_open, plan, place)
        return in_hand

    async def evaluate(
        self, ticket: int, item: Item[Any], head: Selected
    ) -> tuple[Result, Artefacts | None]:
        chat = [
            OpenChat(name, "", _ViaDriver(self.driver, ticket, member))
            for member, name in enumerate(self._plan.members)
        ]
        outlets = replace(self._outlets, chat=chat, reward=_ViaDriver(self.driver, ticket))
        return await Evaluator(self._benchmark, outlets).evaluate(item, head)

    async def post(
        self, member: int, request: ChatRequest, taken: tuple[float, float]
    ) -> Completion:
        """One attempt. `taken` is the whole cluster's count, to read quota headers by."""
        lane = self._lanes[member]
        lane.requests.taken, lane.tokens.taken = taken
        return await self._apis[member].complete(request)

    async def generate(self, member: int, request: ChatRequest) -> Completion:
        local = self._plan.needs.chat.index(self._plan.members[member])
        return await Ports(self._outlets, _NO_ITEM).complete(request, local)

    async def score(self, conversations: Conversations) -> Assessment:
        return await Ports(self._outlets, _NO_ITEM)._assess(conversations)

    async def has_image(self, image: str) -> bool:
        from adapters.docker.daemon import FAULTS, connect  # aiodocker is slow to import

        with anyio.move_on_after(_DOCKER_SECONDS), suppress(*FAULTS):
            async with connect() as docker:
                return bool(await docker.images.inspect(quote(image, safe="/:@")))
        return False

    async def _keep_open(self, plan: Plan, place: Place, task_status: TaskStatus[int]) -> None:
        shared, control = _shared(plan, place), Control()
        with ExitStack() as resources:
            own = _Wanting(wanted=plan.needs)
            wiring = await anyio.to_thread.run_sync(Wiring, own, shared, resources)
            wiring.join([])
            async with (
                aclosing(shared),
                wiring.open(Journal(), control, plan.planned) as self._outlets,
            ):
                await self._connect(plan, shared)
                task_status.started(control.window.size)
                await anyio.sleep_forever()

    async def _connect(self, plan: Plan, shared: Shared) -> None:
        for member, api in plan.apis.items():
            lane = self._lanes[member] = Lane()
            lane.requests = _Relayed(self.driver, member, "requests")
            lane.tokens = _Relayed(self.driver, member, "tokens")
            self._apis[member] = HttpChat(api, await shared.transport(api), lane, plan.timeout)


def _shared(plan: Plan, place: Place) -> Shared:
    """Ray shows a worker only the GPUs that it claimed."""
    if place.model_gpus:
        gpus = GpuPool(None, plan.holders_per_gpu)
    else:
        gpus = RayGpus(place.gpus if place.containers else 0, plan.holders_per_gpu)
    return Shared(Slots(1), Slots(max(1, int(place.containers))), gpus, {}, None)


class _Wanting(Benchmark, kw_only=True, frozen=True):
    """Has the needs that the driver worked out, as only the driver is sure to have their files."""

    wanted: Needs

    def needs(self) -> Needs:
        return self.wanted


class _ViaDriver(Struct, frozen=True):
    """One item's model. The driver replays a call, or admits and records it."""

    driver: Peer
    ticket: int
    member: int = 0

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        reply: Completion = await self.driver.call("complete", self.ticket, request, self.member)
        return reply

    async def score_together(self, conversations: Conversations) -> Any:
        return await self.driver.call("score", self.ticket, conversations)


class _Relayed(Allowance):
    """Passes what rate-limit headers announce to the driver, whose clock is not this one."""

    def __init__(self, driver: Peer, member: int, unit: str) -> None:
        super().__init__()
        self._driver = driver
        self._about = (member, unit)

    def announce(self, remaining: float, resets_at: float, taken_then: float) -> None:
        self._driver.tell("announce", *self._about, remaining, resets_at - monotonic(), taken_then)
