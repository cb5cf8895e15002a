"""A sandbox's first process, which forks for each program and then removes every trace of it.

Programs inherit its memory, so no order or reply passes through that: they go by way of files. As
process 1 it cannot be killed from inside, and can kill everything else at a stroke. When its input
closes, as it does however the engine dies, it exits and the sandbox goes with it.
"""

import _socket
import _thread
import gc
import mmap
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

from adapters.warm.inside.confinement import (
    Filter,
    file_in_memory,
    give_up_root,
    refuse_the_host,
    set_private,
)
from adapters.warm.inside.scratch import Scratch
from adapters.warm.inside.usage import is_idle, processes, usage
from adapters.warm.inside.wire import ORDER, REPLY

_TICK = 0.05
_WALL_PER_CPU_SECOND = 50
_OPEN_FILES = 256
_THREAD_STACK = 16 * 2**20
_CHILD_ENDED = {signal.SIGCHLD}


class Limits(NamedTuple):
    memory: int
    disk: int
    processes: int
    output: int


class Examined:
    """The program, as its examiner sees it."""

    def __init__(self, socket: _socket.socket) -> None:
        self.socket = socket

    def cpu_seconds(self) -> float:
        return usage(but=os.getpid()).cpu_seconds


class Script(NamedTuple):
    """What a child is to run."""

    source: int
    names: dict[str, object]


class Supervisor:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._filter = Filter()
        self._scratch = Scratch(limits.disk)
        self._nowhere = os.open(os.devnull, os.O_RDWR)

    def serve(self) -> Script:
        """Carry out orders. This returns only in a child, which so ends as any script does."""
        while True:
            header = bytearray(ORDER.size)
            _fill(header)
            cpu_seconds, idle_seconds, *sizes = ORDER.unpack(header)
            source, examiner, stdin = files = [_received(size) for size in sizes]
            stdout, stderr = outputs = [file_in_memory() for _ in range(2)]
            ends: tuple[_socket.socket, ...] = _socket.socketpair() if sizes[1] else ()
            # The examiner comes first, as the program may use up the processes at once.
            if not (lead := os.fork() if ends else -1):
                ends[0].close()
                return self._as_examiner(examiner, [stdin, *outputs], ends[1], cpu_seconds)
            if not (program := os.fork()):
                joined = [ends[0].fileno()] * 2 + [self._nowhere] if ends else [stdin, *outputs]
                return self._as_program(source, joined, ends)
            for end in ends:
                end.close()
            job = _Job(program, lead if ends else program, outputs, self._limits, self._scratch)
            self._reply(job.watch(cpu_seconds, idle_seconds), job.limit, stdout, stderr)
            for file in files + outputs:
                os.close(file)

    def _as_program(
        self, source: int, standard: list[int], ends: tuple[_socket.socket, ...]
    ) -> Script:
        limits = self._limits
        _become_child(standard, limits.memory)
        for end in ends:
            end.close()
        os.closerange(3, source)
        os.closerange(source + 1, _OPEN_FILES)
        _limit(resource.RLIMIT_FSIZE, max(limits.disk, limits.output + 1))
        os.setsid()  # the scheduler may share time by sessions
        self._filter.install()
        set_private(False)  # or it could not open /dev/stdin
        return Script(source, {})

    def _as_examiner(
        self, source: int, standard: list[int], socket: _socket.socket, cpu_seconds: float
    ) -> Script:
        # It may hold both an answer and the value that it expects.
        _become_child(standard, 2 * self._limits.memory)
        _limit(resource.RLIMIT_CPU, int(2 * cpu_seconds) + 10)
        return Script(source, {"program": Examined(socket)})

    def _reply(self, exit_code: int, limit: str, *outputs: int) -> None:
        if not (is_clean := self._scratch.is_clean()):
            if not limit and self._scratch.is_full():
                limit = "disk"
            self._scratch.empty()
            is_clean = self._scratch.is_clean()
        sizes = [min(os.fstat(output).st_size, self._limits.output) for output in outputs]
        os.write(1, REPLY.pack(exit_code, limit.encode(), is_clean, *sizes))
        for output, size in zip(outputs, sizes, strict=True):
            sent = 0
            while sent < size:
                sent += os.sendfile(1, output, sent, size - sent)


class _Job:
    """A running program. The `lead` is its examiner if it has one, and else itself."""

    def __init__(
        self, program: int, lead: int, outputs: list[int], limits: Limits, scratch: Scratch
    ) -> None:
        self.limit = ""
        self._program, self._lead, self._outputs = program, lead, outputs
        self._limits, self._scratch = limits, scratch
        self._examiner = 1 if lead == program else lead
        self._cpu_seconds = self._idle_seconds = 0.0
        self._exit_code: int | None = None

    def watch(self, cpu_seconds: float, idle_seconds: float) -> int:
        """Wait until the lead has ended and all else is gone, and return its exit code."""
        looked = time.monotonic()
        backstop = looked + _WALL_PER_CPU_SECOND * cpu_seconds + idle_seconds
        while self._exit_code is None:
            signal.sigtimedwait(_CHILD_ENDED, _TICK)
            if self._reap(os.WNOHANG) and self._exit_code is None:
                self._end_program()
            if self._exit_code is None and (now := time.monotonic()) - looked >= _TICK:
                looked = now
                self._enforce(cpu_seconds if now < backstop else -1, idle_seconds)
        _signal(-1, signal.SIGKILL)
        self._reap(0)
        self.limit = self.limit or self._passed(0, cpu_seconds)
        return self._exit_code

    def _enforce(self, cpu_seconds: float, idle_seconds: float) -> None:
        if select.select([0], [], [], 0)[0]:  # no order comes during a job, so the engine is gone
            os._exit(0)
        if is_idle() and is_idle():  # one look can miss two processes that take turns
            self._idle_seconds += _TICK
        if self._idle_seconds > idle_seconds + 1:  # so the examiner is stuck as well
            _signal(-1, signal.SIGKILL)
        used = usage(but=self._examiner)
        limit = self._passed(used.memory, cpu_seconds - used.cpu_seconds)
        if not limit and self._scratch.is_full():
            limit = "disk"
        if not limit and self._idle_seconds > idle_seconds:
            limit = "idle"
        if limit:
            self.limit = self.limit or limit
            self._end_program()

    def _passed(self, memory: int, cpu_seconds: float) -> str:
        if memory > self._limits.memory:
            return "memory"
        if any(os.fstat(output).st_size > self._limits.output for output in self._outputs):
            return "output"
        return "time" if self._cpu_seconds > cpu_seconds else ""

    def _reap(self, options: int) -> bool:
        """Whether the program's first process was among those that had ended."""
        has_ended = False
        with suppress(ChildProcessError):
            while (ended := os.wait4(-1, options))[0]:
                process, status, used = ended
                has_ended |= process == self._program
                if process != self._examiner:
                    self._cpu_seconds += used.ru_utime + used.ru_stime
                if process == self._lead:
                    self._exit_code = os.waitstatus_to_exitcode(status)
        return has_ended

    def _end_program(self) -> None:
        """The examiner is left to report. All are stopped first, so that none forks meanwhile."""
        _signal(-1, signal.SIGSTOP)
        for process in processes(but=self._examiner):
            _signal(process, signal.SIGKILL)
        _signal(-1, signal.SIGCONT)


def main(limits: dict[str, int], modules: dict[str, str]) -> None:
    refuse_the_host()
    give_up_root()
    set_private(True)
    os.chdir("/tmp")
    sys.path = list(filter(None, sys.path))  # or an examiner could import a program's files
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    _limit_processes(limits["processes"] + 2)
    _thread.stack_size(_THREAD_STACK)  # by default, each would take as much as the main one
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    signal.pthread_sigmask(signal.SIG_BLOCK, _CHILD_ENDED)
    supervisor = Supervisor(Limits(**limits))
    for name, source in modules.items():
        _run(name, source, {})
    gc.freeze()  # a collection in a child would else copy every page
    greeting = sys.version.encode()
    os.write(1, REPLY.pack(0, b"", True, len(greeting), 0) + greeting)
    script = supervisor.serve()
    text = os.pread(script.source, os.fstat(script.source).st_size, 0)
    os.close(script.source)
    _run("__main__", text, script.names)


def _run(name: str, source: str | bytes, names: dict[str, object]) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(names)
    exec(compile(source, f"<{name}>", "exec"), vars(module))


def _become_child(standard: list[int], memory: int) -> None:
    for number, file in enumerate(standard):
        os.dup2(file, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _CHILD_ENDED)
    _limit(resource.RLIMIT_AS, memory)


def _limit_processes(most: int) -> None:
    """Show that the limit holds, and that it counts only this sandbox's processes."""
    resource.setrlimit(resource.RLIMIT_NPROC, (1, most))
    if _can_fork():
        sys.exit("its number of processes cannot be limited, as its user is the host's root")
    _limit(resource.RLIMIT_NPROC, most)
    if not _can_fork():
        sys.exit("it can start no process; without root, it needs Linux 5.14 or later")


def _can_fork() -> bool:
    with suppress(BlockingIOError):
        return bool(os.waitpid(os.fork() or os._exit(0), 0))
    return False


def _limit(kind: int, most: int) -> None:
    resource.setrlimit(kind, (most, most))


def _signal(process: int, number: int) -> None:
    """-1 means every process in reach, which for process 1 is only the sandbox's."""
    assert os.getpid() == 1
    with suppress(ProcessLookupError):
        os.kill(process, number)


def _received(size: int) -> int:
    """A file in memory that holds the next bytes of the input."""
    file = file_in_memory()
    if size:
        os.ftruncate(file, size)
        with mmap.mmap(file, size) as mapped:
            _fill(mapped)
    return file


def _fill(buffer: bytearray | mmap.mmap) -> None:
    filled = 0
    while filled < len(buffer):
        if not (count := os.readv(0, [memoryview(buffer)[filled:]])):
            os._exit(0)  # the engine is gone
        filled += count
