"""A fixed number of slots, dealt fairly among the runs that want them."""

import math
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from operator import attrgetter

import anyio


class Slots:
    """A freed slot goes to the waiting run that holds fewest, so a slow run cannot hoard them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self.members = 0
        self.waiting: dict[Share, None] = {}  # in the order of their turns

    @contextmanager
    def share(self) -> Iterator["Share"]:
        self.members += 1
        try:
            yield Share(self)
        finally:
            self.members -= 1
            self.deal()

    def deal(self) -> None:
        while self.free and (ready := [share for share in self.waiting if share.may_take]):
            share = min(ready, key=attrgetter("held"))
            del self.waiting[share]
            self.free -= 1
            share.held += 1
            share.queue.popleft().set()
            if share.queue:
                self.waiting[share] = None


class Share:
    """One run's access to the slots."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.held = 0
        self.queue: deque[anyio.Event] = deque()
        self.proven = False

    @property
    def may_take(self) -> bool:
        # Until something has come back, the server may be one that hangs: lend it no extra slots.
        return self.proven or self.held < math.ceil(self._slots.capacity / self._slots.members)

    def try_acquire(self) -> bool:
        if not self._slots.free or self.queue or not self.may_take:
            return False
        self._slots.free -= 1
        self.held += 1
        return True

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        turn = anyio.Event()
        self.queue.append(turn)
        self._slots.waiting[self] = None
        try:
            await turn.wait()
        except BaseException:
            self._withdraw(turn)
            raise

    def release(self) -> None:
        self.held -= 1
        self._slots.free += 1
        if self._slots.waiting:
            self._slots.deal()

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
