"""What a worker does for the driver: evaluate items, and make the calls that the driver allows."""

import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from time import monotonic
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import anyio
from anyio.abc import TaskGroup, TaskStatus

from adapters.ray.gpus import RayGpus
from adapters.ray.peer import Peer
from adapters.ray.places import Place
from adapters.ray.plan import Plan, Server
from engine.api.benchmark import Benchmark, Needs
from engine.api.models import Assessment, ChatModel, ChatRequest, Completion, Conversations
from engine.api.options import Option
from engine.api.ports import Ports
from engine.api.python import Python
from engine.api.records import Item, Outcome
from engine.api.sandbox import Sandbox
from engine.calls.control import RunControl
from engine.calls.http import connect as connect_model
from engine.calls.senders import LocalSender
from engine.calls.wire import Api, Transport
from engine.running.backends import OnThisMachine, open_on_this_machine
from engine.running.evaluation import Evaluator
from engine.running.plan import make_plan
from engine.running.ports import assess_with, declared
from engine.running.resources import Resources
from engine.scheduling.gpus import GpuPool
from engine.scheduling.limiter import ModelQuota
from engine.scheduling.pickling import unpack
from engine.scheduling.rates import AnnouncedQuota
from engine.threads import in_thread

T = TypeVar("T")

_DOCKER_SECONDS = 10.0


class WorkerService:
    """The driver calls its methods through a `Peer`, and `open` first."""

    driver: Peer

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._quotas: dict[Server, ModelQuota] = {}
        self._apis: dict[Server, ChatModel] = {}

    async def open(self, packed: bytes, place: Place) -> int:
        """Load models and connect. Return how many items the worker can take at a time."""
        self._plan = plan = await in_thread(unpack, packed)
        with suppress(OSError):  # where nodes share a disk, relative paths then mean the same
            os.chdir(plan.directory)
        self._evaluator = Evaluator(await in_thread(plan.restored_benchmark))
        concurrency: int = await self._group.start(self._keep_open, plan, place)
        return concurrency

    async def evaluate(self, number: int, item: Item[Any]) -> Outcome:
        ports = _ViaDriver(self.driver, number, self._here, self._plan.cheapest_first)
        return await self._evaluator.evaluate(item, ports)

    async def post(
        self, server: Server, request: ChatRequest, taken: tuple[float, float]
    ) -> Completion:
        """Send one attempt. `taken` counts the whole cluster's requests and tokens so far."""
        quota = self._quotas[server]
        quota.requests.taken, quota.tokens.taken = taken
        return await self._apis[server].complete(request)

    async def generate(self, member: int, request: ChatRequest) -> Completion:
        local = self._plan.needs.chat.index(self._plan.members[member])
        return await LocalSender(self._here.chat[local]).send(
            "", request, lambda reply, lower=None: reply
        )

    async def score(self, conversations: Conversations) -> Assessment:
        return await assess_with(self._here.reward, conversations)

    async def has_image(self, image: str) -> bool:
        from adapters.docker.daemon import FAULTS, connect  # aiodocker is slow to import

        with anyio.move_on_after(_DOCKER_SECONDS), suppress(*FAULTS):
            async with connect() as docker:
                return bool(await docker.images.inspect(quote(image, safe="/:@")))
        return False

    async def _keep_open(self, plan: Plan, place: Place, task_status: TaskStatus[int]) -> None:
        resources, control = _resources(plan, place), RunControl()
        control.progress.planned = plan.planned
        resources.open()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(resources.close)
            own = await in_thread(make_plan, _WithNeeds(wanted=plan.needs), resources, None)
            self._here = await open_on_this_machine(own, control, stack)
            for server, api in plan.apis.items():
                self._connect(
                    server, api, await stack.enter_async_context(resources.transport(api))
                )
            task_status.started(self._here.in_hand)
            await anyio.sleep_forever()

    def _connect(self, server: Server, api: Api, transport: Transport) -> None:
        quota = self._quotas[server] = ModelQuota()
        quota.requests = _Relayed(self.driver, server, "requests")
        quota.tokens = _Relayed(self.driver, server, "tokens")
        self._apis[server] = connect_model(api, transport, quota, self._plan.timeout)


def _resources(plan: Plan, place: Place) -> Resources:
    """Ray shows a worker only the GPUs that it claimed."""
    if place.model_gpus:
        gpus = GpuPool(None, plan.holders_per_gpu)
    else:
        gpus = RayGpus(place.gpus if place.containers else 0, plan.holders_per_gpu)
    return Resources(1, int(place.containers) or None, gpus, providers={})


class _WithNeeds(Benchmark, kw_only=True, frozen=True):
    """A benchmark with the driver's `Needs`, which may depend on files that a worker lacks."""

    wanted: Annotated[Needs, Option("", written=Any)]

    def needs(self) -> Needs:
        return self.wanted


class _ViaDriver(Ports):
    """One item's ports on a worker. The driver replays each call, or admits and records it."""

    def __init__(
        self, driver: Peer, number: int, here: OnThisMachine, cheapest_first: Sequence[int]
    ) -> None:
        self._driver, self._number, self._here = driver, number, here
        self._cheapest_first = cheapest_first

    async def complete(self, request: ChatRequest, member: int = 0) -> Completion:
        reply: Completion = await self._driver.call("complete", self._number, request, member)
        return reply

    @property
    def cheapest_first(self) -> Sequence[int]:
        return self._cheapest_first

    async def assess(self, conversations: Conversations) -> Assessment:
        found: Assessment = await self._driver.call("score", self._number, conversations)
        return found

    async def compute(
        self, function: Callable[..., T], *arguments: Any, timeout: float | None = None
    ) -> T:
        cpu = declared(self._here.cpu, "compute=True")
        return await cpu.compute(function, *arguments, timeout=timeout)

    @property
    def sandbox(self) -> Sandbox:
        return declared(self._here.sandbox, 'sandbox="docker"')

    @property
    def python(self) -> Python:
        return declared(self._here.python, "python=PythonSpec()")


class _Relayed(AnnouncedQuota):
    """Passes what rate-limit headers announce to the driver, whose clock is not this one."""

    def __init__(self, driver: Peer, server: Server, unit: str) -> None:
        super().__init__()
        self._driver = driver
        self._about = (server, unit)

    def announce(self, remaining: float, resets_at: float, taken_then: float) -> None:
        self._driver.tell("announce", *self._about, remaining, resets_at - monotonic(), taken_then)
