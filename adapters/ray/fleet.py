"""A run's workers: started wherever there is a place, and started again when they are lost."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import anyio
import ray

from adapters.ray.actors import running_on
from adapters.ray.peer import Peer
from adapters.ray.places import Demand, Place
from adapters.ray.worker import Worker
from engine.errors import EngineError, ItemError, RunStopped, describe
from engine.tasks import Signal, task_group

log = logging.getLogger("engine")

_LOOK_EVERY = 2.0
_PATIENCE = 20.0
_HEAD_SECONDS = 20.0  # after 60, Ray ends this process
_CLOSING_SECONDS = 60.0
_MOST_VAIN_STARTS = 4


class Hand:
    """A worker that is ready for items."""

    def __init__(self, place: Place, peer: Peer, in_hand: int) -> None:
        self.place = place
        self.peer = peer
        self.in_hand = in_hand
        self.load = 0
        self.gpu_load = 0
        self.finished = 0
        self.images: dict[str, bool] = {}


class Fleet:
    """`serves` answers the workers' calls. `stop` is told why, if the run cannot go on."""

    def __init__(
        self, demand: Demand, plan: bytes, serves: object, stop: Callable[[Exception], None]
    ) -> None:
        self.ready: list[Hand] = []
        self.staffed: set[Place] = set()
        """Where a worker is ready, or on its way."""
        self.changed = Signal()
        self._demand = demand
        self._plan = plan
        self._serves = serves
        self._stop = stop
        self._places: set[Place] = set()
        self._failure: EngineError = demand.unmet()

    async def keep_staffed(self) -> None:
        """Runs until it is cancelled. A node that joins gets its workers too."""
        tried: set[Place] = set()
        async with task_group() as group:
            group.start_soon(self._explain_a_long_wait)
            while True:
                await self._look()
                for place in self._places - tried:
                    tried.add(place)
                    self.staffed.add(place)
                    group.start_soon(self._staff, place)
                if not self.staffed:
                    self._stop(self._failure)
                await anyio.sleep(_LOOK_EVERY)

    async def _look(self) -> None:
        try:
            with anyio.fail_after(_HEAD_SECONDS):
                nodes = await anyio.to_thread.run_sync(ray.nodes, abandon_on_cancel=True)
        except (ray.exceptions.RayError, TimeoutError):
            self._stop(RunStopped("the Ray cluster's head does not answer"))
        else:
            self._places = set(self._demand.places(nodes))

    async def _explain_a_long_wait(self) -> None:
        await anyio.sleep(_PATIENCE)
        if not self.ready:
            log.info("No Ray worker is ready yet; `ray status` shows what they are waiting for.")

    async def _staff(self, place: Place) -> None:
        vain_starts = 0
        while vain_starts < _MOST_VAIN_STARTS and place in self._places:
            hands: list[Hand] = []
            try:
                await self._employ(place, hands)
            except EngineError as error:
                self._failure = RunStopped(str(error)) if isinstance(error, ItemError) else error
                log.info("Leaving out the Ray node at %s: %s", place.host, error)
                break
            except ray.exceptions.RayError as error:
                self._failure = RunStopped(f"every Ray worker is lost; the last: {_gist(error)}")
                if hands:
                    log.info("Lost a Ray worker at %s; its items go to others.", place.host)
            vain_starts = 0 if hands and hands[0].finished else vain_starts + 1
            await self._look()
        self.staffed.remove(place)
        self.changed.notify()

    async def _employ(self, place: Place, hands: list[Hand]) -> None:
        sandbox = self._demand.sandbox
        # Ray kills a dead driver's actors outright, which would leave their containers running.
        claims = {"resources": {sandbox: place.containers}, "lifetime": "detached"}
        async with running_on(
            place.node,
            Worker,
            bool(sandbox),
            num_gpus=place.model_gpus,
            **claims if sandbox else {},
        ) as actor:
            _check_version(await actor.greet.remote())
            try:
                await self._converse(actor, place, hands)
            except ray.exceptions.RayError:
                raise
            except BaseException:
                await _close(actor)
                raise

    async def _converse(self, actor: Any, place: Place, hands: list[Hand]) -> None:
        try:
            async with task_group() as group:
                peer = Peer(self._serves, group)
                group.start_soon(self._deliver, actor, peer)
                group.start_soon(_collect, actor, peer)
                hands.append(Hand(place, peer, await peer.call("open", self._plan, place)))
                self.ready += hands
                self.changed.notify()
        finally:
            # By now its calls have given back their slots, and none can be recorded any more.
            for hand in hands:
                self.ready.remove(hand)
                hand.peer.lose()

    async def _deliver(self, actor: Any, peer: Peer) -> None:
        try:
            while True:
                await actor.deliver.remote(await peer.next_batch())
        except ray.exceptions.RayTaskError as error:
            self._stop(RunStopped(f"a Ray worker cannot read an item: {describe(error.cause)}"))
        except RunStopped as error:
            self._stop(error)


async def _collect(actor: Any, peer: Peer) -> None:
    while True:
        if batch := await actor.collect.remote():
            peer.receive(batch)


async def _close(actor: Any) -> None:
    with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
        try:
            await actor.close.remote()
        except ray.exceptions.RayError as error:
            log.info("A Ray worker did not close in good order: %s", _gist(error))


def _check_version(theirs: str) -> None:
    if theirs != (ours := version("async-eval-engine")):
        raise RunStopped(f"a Ray node has version {theirs} of the engine, and this one has {ours}")


def _gist(error: Exception) -> str:
    """Ray's messages are pages long, and end with the cause."""
    return str(error).strip().rpartition("\n")[2][:300]
