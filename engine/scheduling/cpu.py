"""Pure, CPU-bound scoring, kept off the event loop: in a thread, or for much work in processes.

Calls are awaited one by one and carried out in chunks, as a trip to another thread or process
costs more than most calls do. The workers are fresh interpreters that are sent what to run, so
unlike those of `multiprocessing` they never import the user's script.
"""

import ctypes
import logging
import os
import signal
import struct
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
from anyio.abc import Process, TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream

from engine.errors import ItemError, describe
from engine.pickling import pack, unpack
from engine.tasks import Signal, task_group

T = TypeVar("T")

Job = tuple[Callable[..., Any], tuple[Any, ...]]
Answer = tuple[Any, Exception | None]
Answered = tuple[list[Answer], float]
"""A chunk's answers, and the CPU seconds that they took."""

log = logging.getLogger("engine")

_MANY_ITEMS = 2000
_MUCH_WORK_SECONDS = 1.0
_CHUNK_SECONDS = 0.05
_LARGEST_CHUNK = 128
_MOST_IN_HAND = 4096

_LENGTH = struct.Struct("<Q")
_WORKER = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"
_READY = b"\0ready\0"
_PR_SET_PDEATHSIG = 1


class _Call:
    __slots__ = ("answer", "done", "is_wanted", "job")
    answer: Answer

    def __init__(self, job: Job) -> None:
        self.job = job
        self.done = anyio.Event()
        self.is_wanted = True


class _NoProcess(Exception):
    """The work cannot be done in another process: it holds a lock, say, or none will start."""


class _WorkerDied(Exception):
    pass


class CpuPool:
    def __init__(self, group: TaskGroup, workers: list["_Worker"], planned: int | None) -> None:
        self.in_hand = min(2 * _LARGEST_CHUNK * len(workers), _MOST_IN_HAND)
        self._group = group
        self._workers = workers
        # A stack, so that no more processes are started than the work keeps busy.
        self._idle = self._workers.copy()
        self._waiting: deque[_Call] = deque()
        self._changed = Signal()
        self._has_many_items = (planned or 0) >= _MANY_ITEMS
        self._may_use_processes = True
        self._seconds = 0.0
        self._chunk_size = 1
        group.start_soon(self._dispatch)

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Raises what the function raises, or `ItemError` if it kills its process."""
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
        return bool(self._idle) if self._uses_processes else len(self._idle) == len(self._workers)

    async def _dispatch(self) -> None:
        while True:
            while not (self._waiting and self._has_room()):
                await self._changed.wait()
            size = min(self._chunk_size, len(self._waiting))
            chunk = [self._waiting.popleft() for _ in range(size)]
            self._group.start_soon(self._occupy, self._idle.pop(), chunk)

    async def _occupy(self, worker: "_Worker", chunk: list[_Call]) -> None:
        await self._settle(worker, [call for call in chunk if call.is_wanted])
        self._idle.append(worker)
        self._changed.notify()

    async def _settle(self, worker: "_Worker", chunk: list[_Call]) -> None:
        try:
            answers, seconds = await self._carry_out(worker, chunk)
        except _WorkerDied as death:
            if len(chunk) > 1:  # find the call that did it, and spare the others
                for call in chunk:
                    await self._settle(worker, [call])
                return
            answers, seconds = [(None, ItemError(str(death)))] * len(chunk), _CHUNK_SECONDS
        self._seconds += seconds
        fitting = int(_CHUNK_SECONDS * len(chunk) / max(seconds, 1e-6))
        self._chunk_size = max(1, min(fitting, _LARGEST_CHUNK))
        for call, answer in zip(chunk, answers, strict=True):
            call.answer = answer
            call.done.set()

    async def _carry_out(self, worker: "_Worker", chunk: list[_Call]) -> Answered:
        if self._uses_processes:
            try:
                return await worker.carry_out([call.job for call in chunk])
            except _NoProcess as reason:
                if self._may_use_processes:
                    log.info("Scoring on one core, as other processes cannot do it: %s", reason)
                self._may_use_processes = False
        # Lazily, so that a thread that was abandoned stops after the call that it is in.
        jobs = (call.job if call.is_wanted else (bool, ()) for call in chunk)
        return await anyio.to_thread.run_sync(_answer, jobs, abandon_on_cancel=True)


@asynccontextmanager
async def open_cpu_pool(planned: int | None) -> AsyncIterator[CpuPool]:
    """`planned` is the run's number of items, if that is known."""
    workers = [_Worker() for _ in range(_cores())]
    try:
        async with task_group() as group:
            yield CpuPool(group, workers, planned)
            group.cancel_scope.cancel()
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            await worker.reap()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Worker:
    """A process that starts when it is first given work, and again if it has died."""

    def __init__(self) -> None:
        self._process: Process | None = None

    async def carry_out(self, jobs: list[Job]) -> Answered:
        request = _dumps(jobs)
        process = self._process or await self._start()
        assert process.stdin
        try:
            await process.stdin.send(_framed(request))
            answered: Answered | _NoProcess = _loads(await self._receive())
        except (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self.reap()
            raise _WorkerDied(f"a scoring process died with status {process.returncode}") from None
        if isinstance(answered, _NoProcess):
            raise answered
        return answered

    def kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def reap(self) -> None:
        process, self._process = self._process, None
        if process:
            with anyio.CancelScope(shield=True):
                await process.aclose()

    async def _start(self) -> Process:
        command = [sys.executable, "-c", _WORKER, *map(str, sys.path)]
        try:
            with anyio.CancelScope(shield=True):
                # In a session of its own, so that Ctrl-C reaches only the program that owns it.
                process = await anyio.open_process(command, stderr=None, start_new_session=True)
            assert process.stdout
            self._process, self._replies = process, BufferedByteReceiveStream(process.stdout)
            await self._replies.receive_until(_READY, 2**16)  # a start-up script may print
        except (OSError, anyio.IncompleteRead, anyio.DelimiterNotFound) as error:
            self.kill()
            await self.reap()
            raise _NoProcess(f"none starts ({describe(error)})") from error
        return process

    async def _receive(self) -> bytes:
        (length,) = _LENGTH.unpack(await self._replies.receive_exactly(_LENGTH.size))
        return await self._replies.receive_exactly(length)


def _serve() -> None:
    """A worker's whole life. It ends with its input, so also when its owner is killed."""
    if sys.platform == "linux":  # and here at once, even in a call that never returns
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    requests = sys.stdin.buffer
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what a function prints must not be taken for a reply
        replies.write(_READY)
        replies.flush()
        while header := requests.read(_LENGTH.size):
            reply = _reply_to(requests.read(*_LENGTH.unpack(header)))
            sys.stdout.flush()
            replies.write(_framed(reply))
            replies.flush()


def _reply_to(request: bytes) -> bytes:
    try:
        return _dumps(_answer(_loads(request)))
    except _NoProcess as reason:
        return _dumps(reason)


def _answer(jobs: Iterable[Job]) -> Answered:
    started = time.thread_time()
    answers: list[Answer] = []
    for function, arguments in jobs:
        try:
            answers.append((function(*arguments), None))
        except Exception as error:  # noqa: BLE001 - raised to the one who asked
            answers.append((None, error))
    return answers, time.thread_time() - started


def _framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def _dumps(value: object) -> bytes:
    """Functions and classes that a worker could not import, such as a script's, go by value."""
    try:
        return pack(value)
    except Exception as error:  # an object's own hooks can raise anything
        raise _NoProcess(describe(error)) from error


def _loads(message: bytes) -> Any:
    try:
        return unpack(message)
    except Exception as error:
        raise _NoProcess(describe(error)) from error
