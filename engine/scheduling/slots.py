"""A fixed number of slots for requests or containers, divided fairly among runs."""

import asyncio
import math
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from operator import attrgetter
from time import monotonic

import anyio

Target = tuple[str, str]
"""A server's address, and a model's name."""

_STALLED_AFTER = 20.0


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Slots:
    """A freed slot goes to the waiting run that holds fewest, so a slow run cannot keep them all.

    A run whose server hangs frees none. If it holds more than its fair share, a run that calls
    other models may in the end take its own, in spite of the capacity.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self.members: set[Share] = set()
        self.waiting: dict[Share, None] = {}  # in the order of their turns
        self._timer: asyncio.TimerHandle | None = None

    @property
    def fair_share(self) -> int:
        return math.ceil(self.capacity / len(self.members))

    @contextmanager
    def share(self, targets: Collection[Target] = ()) -> Iterator["Share"]:
        self.members.add(share := Share(self, targets))
        try:
            yield share
        finally:
            self.members.remove(share)
            self.grant()
            if self._timer and not self.members:
                self._timer.cancel()
                self._timer = None

    def grant(self) -> None:
        while self.waiting and (ready := self._ready()):
            share = min(ready, key=attrgetter("held"))
            del self.waiting[share]
            share.take()
            share.queue.popleft().set()
            if share.queue:
                self.waiting[share] = None

    def watch_for_stalls(self) -> None:
        if self._timer is None and self.waiting and len(self.members) > 1:
            self._timer = asyncio.get_running_loop().call_later(_STALLED_AFTER / 4, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, since = None, monotonic() - _STALLED_AFTER
        stalled = [share for share in self.members if share.held and share.active_at < since]
        for share in self.members:
            share.overdraft = self._overdraft(share, stalled) if stalled else 0
        self.grant()
        self.watch_for_stalls()

    def _overdraft(self, share: "Share", stalled: list["Share"]) -> int:
        """How many slots a run may take beyond the capacity, to make up for stalled runs."""
        if not share.targets or any(share.targets & other.targets for other in stalled):
            return 0
        servers = {server for other in stalled for server, _ in other.targets}
        is_elsewhere = servers.isdisjoint(server for server, _ in share.targets)
        is_crowded_out = is_elsewhere and len(self.members) > self.capacity
        return max(is_crowded_out, sum(max(other.held - self.fair_share, 0) for other in stalled))

    def _ready(self) -> list["Share"]:
        return [share for share in self.waiting if share.may_take]


class Share:
    """One run's access to the slots."""

    def __init__(self, slots: Slots, targets: Collection[Target] = ()) -> None:
        self._slots = slots
        self.targets = frozenset(targets)
        self.capacity = slots.capacity
        self.held = 0
        self.queue: deque[anyio.Event] = deque()
        self.proven = False
        """A reply has come back. Until then its server may hang, so it gets only its fair share."""
        self.active_at = 0.0
        self.overdraft = 0

    @property
    def may_take(self) -> bool:
        slots = self._slots
        if slots.free > 0:
            return self.proven or self.held < slots.fair_share
        return slots.free + self.overdraft > 0 and self.held < slots.fair_share

    def take(self) -> None:
        if not self.held:
            self.active_at = monotonic()
        self._slots.free -= 1
        self.held += 1

    def try_acquire(self) -> bool:
        if self.queue or not self.may_take:
            return False
        self.take()
        return True

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        turn = anyio.Event()
        self.queue.append(turn)
        self._slots.waiting[self] = None
        self._slots.watch_for_stalls()
        try:
            await turn.wait()
        except BaseException:
            self._withdraw(turn)
            raise

    def release(self) -> None:
        self.held -= 1
        self.active_at = monotonic()
        self._slots.free += 1
        if self._slots.waiting:
            self._slots.grant()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        await self.acquire()
        try:
            yield
            self.proven = True
        finally:
            self.release()

    def _withdraw(self, turn: anyio.Event) -> None:
        if turn.is_set():
            self.release()
            return
        self.queue.remove(turn)
        if not self.queue:
            del self._slots.waiting[self]
