"""Calls in both directions between the driver and one worker, carried in batches.

A Ray call costs more than most items do. Calls made while one batch is in transit go in the
next, so batches grow with the load and nothing waits for one to fill.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import Any

from anyio.abc import TaskGroup

from engine.calls.control import ServerAway
from engine.calls.policy import FaultKind
from engine.calls.wire import Fault
from engine.errors import EngineError, InputError, ItemError, RequestRefused, RunStopped, describe
from engine.scheduling.pickling import pack, unpack
from engine.tasks import Notifier

Handler = Callable[..., Awaitable[Any]]


class Lost(Exception):
    """The other end is gone."""


class Peer:
    """One end of the connection. The other calls the methods of `serves`, in `group`'s tasks."""

    def __init__(self, serves: object, group: TaskGroup) -> None:
        self._serves = serves
        self._group = group
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._outbox: list[tuple[int | None, str, Any]] = []
        self._enqueued = Notifier()

    async def call(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        answer = self._awaited[number] = asyncio.get_running_loop().create_future()
        self._enqueue(number, method, arguments)
        try:
            return await answer
        finally:
            del self._awaited[number]

    def tell(self, method: str, *arguments: Any) -> None:
        """Call a plain method, and wait for nothing."""
        self._enqueue(None, method, arguments)

    async def next_batch(self) -> bytes:
        while not self._outbox:
            await self._enqueued.wait()
        messages, self._outbox = self._outbox, []
        try:
            return pack(messages)
        except Exception as error:
            raise RunStopped(f"an item cannot be sent by Ray: {describe(error)}") from error

    def receive(self, batch: bytes) -> None:
        for number, verb, content in unpack(batch):
            if verb in ("return", "raise"):
                self._settle(number, verb, content)
            elif number is None:
                getattr(self._serves, verb)(*content)
            else:
                self._group.start_soon(self._answer, number, getattr(self._serves, verb), content)

    def lose(self) -> None:
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_exception(Lost())

    def _enqueue(self, number: int | None, verb: str, content: Any) -> None:
        self._outbox.append((number, verb, content))
        self._enqueued.notify()

    async def _answer(self, number: int, handler: Handler, arguments: tuple[Any, ...]) -> None:
        try:
            self._enqueue(number, "return", await handler(*arguments))
        except Exception as error:  # noqa: BLE001 - raised at the other end
            self._enqueue(number, "raise", _portable(error))

    def _settle(self, number: int, verb: str, content: Any) -> None:
        if (answer := self._awaited.get(number)) is None or answer.done():
            return
        if verb == "return":
            answer.set_result(content)
        else:
            kind, arguments, keywords = content
            answer.set_exception(kind(*arguments, **keywords))


def _portable(error: Exception) -> tuple[Callable[..., Exception], Sequence[str], dict[str, Any]]:
    """How to rebuild an exception's message and class at the other end, as not all pickle."""
    if isinstance(error, Fault):
        return _fault, (error.kind, str(error)), vars(error)
    kinds: tuple[type[EngineError], ...] = (ServerAway, RunStopped, InputError, RequestRefused)
    kind = next((kind for kind in kinds if isinstance(error, kind)), ItemError)
    return kind, (describe(error),), {}


def _fault(kind: FaultKind, message: str, /, **attributes: Any) -> Fault:
    fault = Fault(kind, message)
    vars(fault).update(attributes)
    return fault
