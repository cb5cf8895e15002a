"""The code under test, as its examiner reaches it."""

import builtins
import select
from types import MethodType
from typing import Any, NamedTuple

from checkers.code.inside.values import FRAME, PLAIN, RAISED, dumps, loads

_MILLISECONDS_BETWEEN_LOOKS = 50
_CHUNK = 2**16
_LARGEST_REPLY = 2**29


class Ended(BaseException):
    """No more can be asked of the program. It has a verdict and a reason."""


class Unsuitable(BaseException):
    """The task's tests cannot be run apart from the program."""


class Reply(NamedTuple):
    kind: bytes
    data: bytes


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    returned: list[Any]


class Solution:
    def __init__(self, program: Any, seconds_for_each: float) -> None:
        self.last_call: Call | None = None
        self.last_error: BaseException | None = None
        """What the program raised last, as opposed to what a test did."""
        self.error_text = ""
        """That error, as a line for a reader."""
        self.ended: Ended | None = None
        self.seconds_allowed = seconds_for_each
        self.seconds_taken = 0.0
        """The CPU time of the last call, if it was a slow one."""
        self._program = program
        self._unread = bytearray()
        self._is_streaming = False
        self._readable = select.poll()
        self._readable.register(program.socket, select.POLLIN)

    def ask(self, *request: object) -> Any:
        self._send(request)
        return self.value_of(self.receive())

    def call(self, function: "Remote", arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = (*arguments, *keywords.values())
        if any(type(each).__name__ == "ndarray" for each in given):
            raise Unsuitable("its tests give the program a NumPy array, which would become a list")
        self.last_call = call = Call(arguments, keywords, [])
        try:
            result, changed = self.ask("call", function, arguments, keywords)
        except StopIteration as error:  # it would end a test's `map` early, as if all were well
            self.last_error = RuntimeError(*error.args)
            raise self.last_error from None
        for ours, theirs in zip(given, changed, strict=False):
            _overwrite(ours, theirs)
        call.returned.append(result)
        return result

    def call_each(self, name: str, inputs: list[Any]) -> None:
        """A reply for each is then to be received."""
        self._send(("call_each", name, inputs))
        self._is_streaming = True

    def receive(self) -> Reply:
        self._started: float | None = None
        self.seconds_taken = 0.0
        kind, size = FRAME.unpack(self._read(FRAME.size))
        if size > _LARGEST_REPLY:
            raise self._end("output limit", "its result is too large")
        return Reply(kind, self._read(size))

    def value_of(self, reply: Reply) -> Any:
        """Raises what the program raised, as the nearest built-in class."""
        value = loads(reply.data, lambda number, kind: Remote(self, int(number), str(kind)))
        if reply.kind != RAISED:
            return value
        name, arguments, text = str(value[0]), tuple(value[1]), str(value[2])
        if name in ("SystemExit", "KeyboardInterrupt", "GeneratorExit", "BaseException"):
            raise self._end("exited", f"it raised {text}")
        kind = getattr(builtins, name, None)
        kind = kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception
        self.last_error = kind.__new__(kind)  # some take other arguments than a text
        self.last_error.args, self.error_text = arguments, text
        raise self.last_error

    def _send(self, request: object) -> None:
        if self.ended:
            raise self.ended
        if self._is_streaming:
            raise TypeError("it returned an object that is not plain data")
        data = dumps(request, _number_of)
        try:
            self._program.socket.sendall(FRAME.pack(PLAIN, len(data)) + data)
        except OSError:
            raise self._gone() from None

    def _read(self, size: int) -> bytes:
        while len(self._unread) < size:
            while not self._readable.poll(_MILLISECONDS_BETWEEN_LOOKS):
                self._check_time()
            try:
                chunk = self._program.socket.recv(_CHUNK)
            except OSError:
                chunk = b""
            if not chunk:
                raise self._gone()
            self._unread += chunk
        data = bytes(memoryview(self._unread)[:size])
        del self._unread[:size]
        return data

    def _check_time(self) -> None:
        """Reading the clock takes longer than most calls, so it starts only for a slow one."""
        used = self._program.cpu_seconds()
        self._started = used if self._started is None else self._started
        self.seconds_taken = used - self._started
        if self.seconds_taken > self.seconds_allowed:
            raise self._end("time limit", f"it took over {self.seconds_allowed:.3g} s of CPU time")

    def _gone(self) -> Ended:
        return self._end("exited", "its process ended before it gave a result")

    def _end(self, verdict: str, reason: str) -> Ended:
        self.ended = Ended(verdict, reason)
        return self.ended


class Remote:
    """An object that stays with the program. A test can use it, but it equals no plain data."""

    __slots__ = ("_kind", "_number", "_solution")
    _kind: str
    _number: int
    _solution: Solution

    def __init__(self, solution: Solution, number: int, kind: str) -> None:
        for name, value in (("_solution", solution), ("_number", number), ("_kind", kind)):
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        """The program may compare two of its own, as it could as well have returned one twice."""
        return isinstance(other, Remote) and self._apply("equals", other) is True

    def __hash__(self) -> Any:
        return self._apply("hash")

    def __repr__(self) -> str:
        return f"<{self._kind} object>"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._solution.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries ask for these to learn how to compare
            raise AttributeError(name)
        return self._apply("getattr", name)

    def __setattr__(self, name: str, value: object) -> None:
        self._apply("setattr", name, value)

    def __getitem__(self, key: object) -> Any:
        return self._apply("getitem", key)

    def __setitem__(self, key: object, value: object) -> None:
        self._apply("setitem", key, value)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Remote) and self._apply("has_instance", value) is True

    def __bool__(self) -> Any:
        return self._apply("bool")

    def __len__(self) -> Any:
        return self._apply("len")

    def __iter__(self) -> Any:
        return self._apply("iter")

    def __next__(self) -> Any:
        return self._apply("next")

    def __str__(self) -> Any:
        return self._apply("str")

    def _apply(self, operation: str, *operands: object) -> Any:
        return self._solution.ask("apply", operation, self, *operands)


def _number_of(value: object) -> int:
    if isinstance(value, Remote):
        return value._number
    if isinstance(value, memoryview | MethodType):  # a program can forge these two
        raise TypeError("it returned an object that is not plain data")
    raise Unsuitable(
        f"its tests give the program a {type(value).__name__}, which is not plain data"
    )


def _overwrite(ours: Any, theirs: Any) -> None:
    if isinstance(ours, list | bytearray):
        ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)
