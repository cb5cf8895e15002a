"""Worker processes for CPU-bound calls.

They are fresh interpreters that are sent what to run, so unlike those of `multiprocessing` they
never import the user's script.
"""

import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from engine.errors import ItemError, OverLimit, describe
from engine.scheduling import worker
from engine.scheduling.slots import cores
from engine.scheduling.worker import Answer, Answered, Job, Limited, NoProcess, dumps, loads

_WORKER = f"import sys; sys.path[:] = sys.argv[1:]; from {worker.__name__} import serve; serve()"
_PIPE_ENDED = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)
_QUICK = 0.001
_LONGEST_TIMEOUT = 86400.0 * 365


class WorkerDied(ItemError):
    pass


class Packed:
    """A function as it is now, pickled once for any number of calls. Raises `NoProcess`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.pickled = function, dumps(function)
        self.quick_calls = 0
        """How many calls in a row have taken under a millisecond of CPU."""


class Worker:
    """A process that starts when it is first given work, and again if it has died."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._slots: dict[Packed, int] = {}

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def call_all(self, jobs: list[Job]) -> Answered:
        await self._start()
        answered: Answered = await self._ask(jobs)
        return answered

    async def call_within(self, packed: Packed, arguments: tuple[Any, ...], timeout: float) -> Any:
        """A process that has reached a limit is replaced, as the call may have left it unsound."""
        await self._start()
        if not (is_known := packed in self._slots) and len(self._slots) == worker.FUNCTIONS_KEPT:
            self._slots.clear()
        slot, pickled = self._slots.get(packed, len(self._slots)), packed.pickled
        call = Limited(slot, None if is_known else pickled, arguments, timeout)
        try:
            reply, seconds = await self._ask(call)
        except TimeoutError:
            raise OverLimit(f"it took over {timeout:g} s") from None
        value, error = _answer_in(reply)
        self._slots[packed] = slot
        packed.quick_calls = packed.quick_calls + 1 if seconds < _QUICK else 0
        if isinstance(error, MemoryError):
            await self.end()
            raise OverLimit(f"it ran out of memory (the limit is {worker.MEMORY_LIMIT >> 30} GiB)")
        if error is not None:
            raise error
        return value

    def kill(self) -> None:
        """Whatever a function has started goes too."""
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def end(self) -> None:
        self.kill()
        await self.reap()

    async def reap(self) -> None:
        process, self._process = self._process, None
        self._slots.clear()
        if process:
            with anyio.CancelScope(shield=True):
                await process.aclose()

    async def _ask(self, request: object) -> Any:
        process = self._process
        assert process and process.stdin
        try:
            await process.stdin.send(worker.framed(dumps(request)))
            header = await self._replies.receive_exactly(worker.LENGTH.size)
            if header == worker.OUT_OF_TIME:
                await self.end()
                raise TimeoutError
            reply = loads(await self._replies.receive_exactly(*worker.LENGTH.unpack(header)))
        except _PIPE_ENDED:
            await self.end()
            raise WorkerDied(f"a scoring process died with status {process.returncode}") from None
        if isinstance(reply, NoProcess):
            raise reply
        return reply

    async def _start(self) -> None:
        if self.is_running:
            return
        await self.reap()  # it may have been killed while idle, and its id given out again
        command = [sys.executable, "-c", _WORKER, *map(str, sys.path)]
        try:
            with anyio.CancelScope(shield=True):
                # In a session of its own, so that Ctrl-C reaches only the program that owns it.
                process = await anyio.open_process(command, stderr=None, start_new_session=True)
            assert process.stdout
            self._process, self._replies = process, BufferedByteReceiveStream(process.stdout)
            await self._replies.receive_until(worker.READY, 2**16)  # a start-up script may print
        except (OSError, anyio.IncompleteRead, anyio.DelimiterNotFound) as error:
            await self.end()
            raise NoProcess(f"none starts ({describe(error)})") from error


class ProcessPool:
    """An engine's worker processes, one for each core, which its runs borrow in turn."""

    def __init__(self) -> None:
        self.workers = [Worker() for _ in range(cores())]
        # A stack, so that no more processes are started than the work keeps busy.
        self._idle = self.workers.copy()
        self._free = anyio.Semaphore(len(self.workers), fast_acquire=True)

    async def call_all(self, jobs: list[Job], wait: float) -> Answered | None:
        """The answers, or `None` if no process became free within `wait` seconds."""
        with anyio.move_on_after(wait) as waiting:
            await self._free.acquire()
        if waiting.cancelled_caught:
            return None
        async with self._lent() as lent:
            return await lent.call_all(jobs)

    async def call_within(self, packed: Packed, arguments: tuple[Any, ...], timeout: float) -> Any:
        await self._free.acquire()
        async with self._lent() as lent:
            return await lent.call_within(packed, arguments, min(timeout, _LONGEST_TIMEOUT))

    @asynccontextmanager
    async def _lent(self) -> AsyncIterator[Worker]:
        lent = self._idle.pop()
        try:
            yield lent
        except anyio.get_cancelled_exc_class():
            await lent.end()  # it may be in a call that never returns
            raise
        finally:
            self._idle.append(lent)
            self._free.release()


@asynccontextmanager
async def open_process_pool() -> AsyncIterator[ProcessPool]:
    pool = ProcessPool()
    try:
        yield pool
    finally:
        for each in pool.workers:
            if each.is_running:
                each.kill()
        for each in pool.workers:
            await each.reap()


def _answer_in(reply: bytes) -> Answer:
    try:
        answer: Answer = loads(reply)
    except NoProcess as reason:
        return worker.stays_behind(reason)
    return answer
