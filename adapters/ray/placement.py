"""Which worker an item goes to."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import anyio

from adapters.ray.fleet import Fleet, Hand
from adapters.ray.peer import Lost
from engine.errors import EngineError
from engine.records import Item
from engine.scheduling.slots import Share
from engine.tasks import gather


class LeastLoaded:
    """A worker holds as many items as its ports want, or `least` if that is more."""

    def __init__(self, fleet: Fleet, least: int) -> None:
        self._fleet = fleet
        self._least = least
        self._line = anyio.Lock(fast_acquire=True)  # only its first watches the fleet

    async def take(self, item: Item[Any]) -> Hand:
        """Call `give_back` afterwards."""
        if not (hand := self._choose()):
            async with self._line:
                while not (hand := self._choose()):
                    await self._fleet.changed.wait()
        hand.load += 1
        return hand

    def give_back(self, item: Item[Any], hand: Hand) -> None:
        hand.load -= 1
        self._fleet.changed.notify()

    def _choose(self) -> Hand | None:
        hand = min(self._fleet.ready, key=lambda hand: hand.load, default=None)
        return hand if hand and hand.load < max(hand.in_hand, self._least) else None


class NearImages:
    """Among the hosts with room for a container and its GPUs, one that has the image is first.

    It reads the attributes `image` and `gpus` of an item's data, where there are such.
    """

    def __init__(self, fleet: Fleet, slots: Share, holders_per_gpu: int) -> None:
        self._fleet = fleet
        self._slots = slots
        self._holders_per_gpu = holders_per_gpu
        # A line for each number of GPUs, so that those who wait for some hold up no others.
        self._lines: defaultdict[int, anyio.Lock] = defaultdict(anyio.Lock)

    async def take(self, item: Item[Any]) -> Hand:
        """Call `give_back` afterwards."""
        image, gpus = getattr(item.data, "image", ""), _gpus_of(item)
        async with self._lines[gpus]:
            await self._slots.acquire()
            try:
                hand = await self._wait_for_room(image, gpus)
            except BaseException:
                self._slots.release()
                raise
        hand.load += 1
        hand.gpu_load += gpus
        hand.images[image] = bool(image)  # it pulls what it lacks
        return hand

    def give_back(self, item: Item[Any], hand: Hand) -> None:
        hand.load -= 1
        hand.gpu_load -= _gpus_of(item)
        self._slots.proven = True
        self._slots.release()
        self._fleet.changed.notify()

    async def _wait_for_room(self, image: str, gpus: int) -> Hand:
        while True:
            if image and (unasked := [h for h in self._fleet.ready if image not in h.images]):
                await gather([self._ask(hand, image) for hand in unasked])
            elif roomy := self._with_room(gpus):
                return min(
                    roomy, key=lambda h: (not h.images.get(image), h.load / h.place.containers)
                )
            else:
                await self._fleet.changed.wait()

    def _with_room(self, gpus: int) -> list[Hand]:
        hands = [hand for hand in self._fleet.ready if hand.load + 1 <= hand.place.containers]
        if not gpus or all(place.gpus < gpus for place in self._fleet.staffed):
            return hands  # one that fits nowhere fails on any host, as it would on one machine
        return [
            hand
            for hand in hands
            if gpus <= min(hand.place.gpus, hand.place.gpus * self._holders_per_gpu - hand.gpu_load)
        ]

    async def _ask(self, hand: Hand, image: str) -> None:
        found = False
        with suppress(Lost, EngineError):  # the item itself will meet whatever is wrong
            found = hand in self._fleet.ready and await hand.peer.call("has_image", image)
        hand.images.setdefault(image, found)


def _gpus_of(item: Item[Any]) -> int:
    return getattr(item.data, "gpus", 0)
