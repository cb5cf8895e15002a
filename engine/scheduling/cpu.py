"""Pure, CPU-bound scoring, kept off the event loop: in a thread, or for much work in processes.

Calls are awaited one by one and carried out in chunks, as a trip to another thread or process
costs more than most calls do. Those with a time limit are the matter of `limited`.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from engine.scheduling.limited import LimitedCalls
from engine.scheduling.processes import ProcessPool, WorkerDied
from engine.scheduling.worker import Answer, Answered, Job, NoProcess, answer_all
from engine.tasks import Notifier, task_group
from engine.threads import in_thread

T = TypeVar("T")

log = logging.getLogger("engine")

_MANY_ITEMS = 2000
_MUCH_WORK_SECONDS = 1.0
_CHUNK_SECONDS = 0.05
_LARGEST_CHUNK = 128
_WOKEN_PER_TURN = 16
_MAX_CONCURRENCY = 4096
_LONGEST_WAIT = 2.0  # for a process, as another run's function may never return
_ABANDON_AFTER = 2.0  # a thread cannot be killed, and a pure function touches nothing of the run's


class _Call:
    __slots__ = ("answer", "done", "is_wanted", "job")
    answer: Answer

    def __init__(self, job: Job) -> None:
        self.job = job
        self.done = anyio.Event()
        self.is_wanted = True


class CpuQueue:
    """One run's calls. They go to a thread of its own, or to the engine's processes."""

    def __init__(self, group: TaskGroup, processes: ProcessPool, planned: int | None) -> None:
        self.in_hand = min(2 * _LARGEST_CHUNK * len(processes.workers), _MAX_CONCURRENCY)
        self._group = group
        self._processes = processes
        self._thread = anyio.CapacityLimiter(1)
        self._limited = LimitedCalls(processes)
        self._chunks = 0
        self._waiting: deque[_Call] = deque()
        self._changed = Notifier()
        self._has_many_items = (planned or 0) >= _MANY_ITEMS
        self._may_use_processes = True
        self._seconds = 0.0
        self._chunk_size = 1
        group.start_soon(self._dispatch)

    async def compute(
        self, function: Callable[..., T], *arguments: Any, timeout: float | None = None
    ) -> T:
        """Raises what the function raises, or `ItemError` if it kills its process."""
        if timeout is not None:
            limited: T = await self._limited.call(function, arguments, timeout)
            return limited
        call = _Call((function, arguments))
        self._waiting.append(call)
        self._changed.notify()
        try:
            await call.done.wait()
        finally:
            call.is_wanted = False
        value: T
        value, error = call.answer
        if error is not None:
            raise error
        return value

    @property
    def _uses_processes(self) -> bool:
        is_large = self._has_many_items or self._seconds > _MUCH_WORK_SECONDS
        return is_large and self._may_use_processes

    def _has_room(self) -> bool:
        # A second thread would only contend for the interpreter.
        return self._chunks < (len(self._processes.workers) if self._uses_processes else 1)

    async def _dispatch(self) -> None:
        while True:
            while not (self._waiting and self._has_room()):
                await self._changed.wait()
            size = min(self._chunk_size, len(self._waiting))
            self._chunks += 1
            self._group.start_soon(self._run_chunk, [self._waiting.popleft() for _ in range(size)])

    async def _run_chunk(self, chunk: list[_Call]) -> None:
        await self._settle([call for call in chunk if call.is_wanted])
        self._chunks -= 1
        self._changed.notify()

    async def _settle(self, chunk: list[_Call]) -> None:
        try:
            answers, seconds = await self._call_all(chunk)
        except WorkerDied as death:
            if len(chunk) > 1:  # find the call that did it, and spare the others
                for call in chunk:
                    await self._settle([call])
                return
            answers, seconds = [(None, WorkerDied(str(death)))] * len(chunk), _CHUNK_SECONDS
        self._seconds += seconds
        fitting = int(_CHUNK_SECONDS * len(chunk) / max(seconds, 1e-6))
        self._chunk_size = max(1, min(fitting, _LARGEST_CHUNK))
        for count, (call, answer) in enumerate(zip(chunk, answers, strict=True), 1):
            call.answer = answer
            call.done.set()
            if count % _WOKEN_PER_TURN == 0:  # each woken call records a result, which takes time
                await anyio.lowlevel.checkpoint()

    async def _call_all(self, chunk: list[_Call]) -> Answered:
        if self._uses_processes:
            try:
                if answered := await self._processes.call_all(
                    [c.job for c in chunk], _LONGEST_WAIT
                ):
                    return answered
            except NoProcess as reason:
                if self._may_use_processes:
                    log.info("Scoring on one core, as other processes cannot do it: %s", reason)
                self._may_use_processes = False
        # Lazily, so that after a cancellation the thread stops with the call that it is in.
        jobs = (call.job if call.is_wanted else (bool, ()) for call in chunk)
        return await in_thread(answer_all, jobs, limiter=self._thread, abandon_after=_ABANDON_AFTER)


@asynccontextmanager
async def open_cpu_queue(processes: ProcessPool, planned: int | None) -> AsyncIterator[CpuQueue]:
    """`planned` is the run's number of items, if that is known."""
    async with task_group() as group:
        yield CpuQueue(group, processes, planned)
        group.cancel_scope.cancel()
