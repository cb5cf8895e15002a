"""CPU-bound calls with a time limit, in processes that can be killed.

A call travels alone, so that none waits behind one that hangs. The trip costs more than a quick
function does, so the calls of one that has proved quick go in bunches, under one short limit. If a
bunch fails as a whole, each of its calls goes again alone.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from engine.errors import InputError, ItemError, OverLimit
from engine.scheduling.processes import Packed, ProcessPool
from engine.scheduling.turns import Turns
from engine.scheduling.worker import (
    FUNCTIONS_KEPT,
    Answer,
    Job,
    NoProcess,
    answer_all,
    answer_each,
    dumps,
)
from engine.tasks import Notifier
from engine.threads import in_thread

log = logging.getLogger("engine")

_PROOF = 200  # quick calls in a row
_LARGEST_BUNCH = 64
_BUNCH_LIMIT = 0.5


class _Bunch:
    def __init__(self) -> None:
        self.arguments: list[bytes] = []
        self.answers: list[Answer] = []
        self.has_left = False
        self.ended = Notifier()


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.alone = Packed(function)
        self.in_bunches = Packed(partial(answer_each, function))
        self.bunch: _Bunch | None = None
        self.proof = _PROOF
        """It doubles with each bunch that fails, as that may cost a warm process."""


class LimitedCalls:
    """One run's calls that have a time limit."""

    def __init__(self, processes: ProcessPool) -> None:
        self._processes = processes
        # Only so many wait in the pool's own line, so that runs take turns there.
        self._turns = Turns(len(processes.workers))
        self._thread = anyio.Lock()
        self._functions: dict[int, _Function] = {}
        self._has_warned = False

    async def call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float
    ) -> Any:
        if not timeout > 0:
            raise InputError(f"`timeout` is a positive number of seconds, not {timeout!r}")
        topic = arguments[0] if arguments and isinstance(arguments[0], str) else None
        try:
            known = self._known(function)
            if known.alone.quick_calls >= known.proof and timeout >= _BUNCH_LIMIT:
                answer = await self._call_in_bunch(known, dumps(arguments))
                if answer and not isinstance(answer[1], MemoryError):
                    return _value_of(answer)
            async with self._turns.take(topic):
                return await self._processes.call_within(known.alone, arguments, timeout)
        except NoProcess as reason:
            if not self._has_warned:
                log.warning("Scoring in a thread, which cannot be killed if it hangs: %s", reason)
            self._has_warned = True
        return await self._call_in_thread((function, arguments), timeout)

    def _known(self, function: Callable[..., Any]) -> _Function:
        if id(function) not in self._functions:  # a `Packed` keeps its function, and so the id
            if len(self._functions) == FUNCTIONS_KEPT:
                self._functions.clear()
            self._functions[id(function)] = _Function(function)
        return self._functions[id(function)]

    async def _call_in_bunch(self, function: _Function, arguments: bytes) -> Answer | None:
        """The first call of a bunch waits for a turn, and others join it meanwhile."""
        bunch = function.bunch
        if bunch is None or bunch.has_left or len(bunch.arguments) == _LARGEST_BUNCH:
            bunch = function.bunch = _Bunch()
        place = len(bunch.arguments)
        bunch.arguments.append(arguments)
        await (bunch.ended.wait() if place else self._send(function, bunch))
        return bunch.answers[place] if bunch.answers else None

    async def _send(self, function: _Function, bunch: _Bunch) -> None:
        try:
            async with self._turns.take(None):
                bunch.has_left = True
                if function.alone.quick_calls >= function.proof:
                    call = function.in_bunches, (bunch.arguments,), _BUNCH_LIMIT
                    bunch.answers = await self._processes.call_within(*call)
        except (ItemError, NoProcess):
            function.alone.quick_calls, function.proof = 0, 2 * function.proof
        finally:
            bunch.has_left = True
            bunch.ended.notify()

    async def _call_in_thread(self, job: Job, timeout: float) -> Any:
        async with self._thread:
            with anyio.move_on_after(timeout) as limit:
                own = anyio.CapacityLimiter(1)
                [answer], _ = await in_thread(answer_all, [job], limiter=own, abandon_after=0)
        if limit.cancelled_caught:
            raise OverLimit(f"it took over {timeout:g} s")
        return _value_of(answer)


def _value_of(answer: Answer) -> Any:
    value, error = answer
    if error is not None:
        raise error
    return value
