"""A worker process's end of its pipes: it answers requests until they close."""

import ctypes
import faulthandler
import gc
import os
import resource
import signal
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import ItemError, describe
from engine.scheduling.pickling import pack, unpack

Job = tuple[Callable[..., Any], tuple[Any, ...]]
Answer = tuple[Any, Exception | None]
Answered = tuple[list[Answer], float]
"""A chunk's answers, and the CPU seconds that they took."""

LENGTH = struct.Struct("<Q")
READY = b"\0ready\0"
OUT_OF_TIME = b"Timeout "
"""How the watchdog's report begins, which arrives in the place of a reply's length."""
FUNCTIONS_KEPT = 32
MEMORY_LIMIT = 4 * 2**30

_PR_SET_PDEATHSIG = 1


class NoProcess(Exception):
    """The work cannot be done in another process: it holds a lock, say, or none will start."""


class Limited(NamedTuple):
    """One call with limits. Its function stays in the worker, as it may hold a large table."""

    slot: int
    function: bytes | None
    """`None` if the slot already holds it."""
    arguments: tuple[Any, ...]
    timeout: float


class _Server:
    def __init__(self, replies: int) -> None:
        self._replies = replies
        self._functions: dict[int, Callable[..., Any]] = {}
        self._most_memory = 0

    def reply_to(self, message: bytes) -> bytes:
        try:
            request = loads(message)
            if isinstance(request, Limited):
                return dumps(self._answer(request))
            return dumps(answer_all(request))
        except NoProcess as reason:
            return dumps(reason)

    def _answer(self, call: Limited) -> tuple[bytes, float]:
        """Loading a function imports its module, so that comes before the limits."""
        if call.function is not None:
            self._functions[call.slot] = loads(call.function)
            self._most_memory = _memory_in_use() + MEMORY_LIMIT
        with _time_limit(call.timeout, self._replies), _memory_limit(self._most_memory):
            [answer], seconds = answer_all([(self._functions[call.slot], call.arguments)])
        try:
            return dumps(answer), seconds
        except NoProcess as reason:
            return dumps(stays_behind(answer[1] or reason)), seconds


def serve() -> None:
    """The main loop. It ends when its pipe closes, so also when its owner is killed."""
    if sys.platform == "linux":
        # Die with the owner, even during a call, and before it if the machine runs out of memory.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    gc.set_threshold(20_000)  # parsers make many small objects, and few of them are garbage
    requests, nothing = os.fdopen(os.dup(0), "rb"), os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)  # a function must not read the requests
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what a function prints must not be taken for a reply
        # A child that held the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, replies.fileno()))
        server = _Server(replies.fileno())
        replies.write(READY)
        replies.flush()
        while header := requests.read(LENGTH.size):
            reply = server.reply_to(requests.read(*LENGTH.unpack(header)))
            sys.stdout.flush()
            replies.write(framed(reply))
            replies.flush()


def answer_all(jobs: Iterable[Job]) -> Answered:
    started = time.thread_time()
    answers: list[Answer] = []
    for function, arguments in jobs:
        try:
            answers.append((function(*arguments), None))
        except Exception as error:  # noqa: BLE001 - raised in the caller
            answers.append((None, error))
        except SystemExit as error:
            answers.append((None, ItemError(f"scoring called sys.exit({error.code!r})")))
    return answers, time.thread_time() - started


def answer_each(function: Callable[..., Any], arguments: list[bytes]) -> list[Answer]:
    """Each call's arguments come pickled apart, so that no call can change another's."""
    return answer_all((function, loads(each)) for each in arguments)[0]


def stays_behind(reason: Exception) -> Answer:
    return None, ItemError(f"the result cannot leave its scoring process: {describe(reason)}")


def framed(message: bytes) -> bytes:
    return LENGTH.pack(len(message)) + message


def dumps(value: object) -> bytes:
    """Pickle by value the functions and classes that a worker could not import."""
    try:
        return pack(value)
    except Exception as error:  # an object's own hooks can raise anything
        raise NoProcess(describe(error)) from error


def loads(message: bytes) -> Any:
    try:
        return unpack(message)
    except Exception as error:
        raise NoProcess(describe(error)) from error


@contextmanager
def _time_limit(seconds: float, replies: int) -> Iterator[None]:
    """The watchdog is a C thread, so it needs neither the interpreter nor an alarm of its own.

    As the time is kept here, a busy owner cannot take a call that has ended for a late one.
    """
    faulthandler.dump_traceback_later(seconds, file=replies, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def _memory_limit(most: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or most < soft):
        resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _memory_in_use() -> int:
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
