"""The process of the code under test. That code can change all of this, so none is trusted."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from operator import getitem, setitem
from types import CodeType, ModuleType
from typing import Any, NoReturn

from checkers.code.inside.values import FRAME, PLAIN, RAISED, WITH_OBJECTS, dumps, loads

_USUAL_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *(
        "statistics",
        "itertools",
        "functools",
        "operator",
        "io",
        "sys",
        "json",
        "builtins",
        "typing",
    ),
)
_DEEPEST_RECURSION = 200_000


def _usual_names() -> dict[str, Any]:
    """What contest sites import for a solution."""
    names: dict[str, Any] = {}
    for name in _USUAL_MODULES:
        exec(f"from {name} import *", names)
    return names | {name: import_module(name) for name in _USUAL_MODULES if name != "datetime"}


_USUAL_NAMES = _usual_names()


def run_script(code: str) -> None:
    exec(compile(code, "solution.py", "exec"), _module("__main__", _USUAL_NAMES))


def serve() -> NoReturn:
    """Do as the examiner asks. What the code prints goes nowhere."""
    server = _Server(os.dup(0))
    os.dup2(2, 0)
    os.dup2(2, 1)
    server.serve()
    os._exit(0)


def compiled_start(start: str) -> CodeType:
    """The code that a task begins with, whose last function may lack a body."""
    for source in (start, f"{start.rstrip()} pass"):
        try:
            return compile(source, "prompt.py", "exec")
        except (SyntaxError, ValueError):
            continue
    return compile("", "prompt.py", "exec")


def _module(name: str, names: dict[str, Any]) -> dict[str, Any]:
    sys.setrecursionlimit(_DEEPEST_RECURSION)
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(names)
    return vars(module)


class _Server:
    def __init__(self, socket: int) -> None:
        self._requests, self._replies = os.fdopen(socket, "rb"), os.fdopen(os.dup(socket), "wb")
        self._objects: dict[int, object] = {}
        self._has_objects = False

    def serve(self) -> None:
        while header := self._requests.read(FRAME.size):
            request = self._requests.read(FRAME.unpack(header)[1])
            action, *arguments = loads(request, lambda number, _: self._objects[number])
            if action == "call_each":
                name, inputs = arguments
                for each in inputs:
                    self._reply(self._call_named, name, each)
            else:
                self._reply(getattr(self, action), *arguments)

    def load(self, start: str, code: str, names: list[str], is_contest: bool) -> list[object]:
        compiled = compile(code, "solution.py", "exec")
        self._names = _module("solution", _USUAL_NAMES if is_contest else {})
        if start:
            exec(compiled_start(start), self._names)
        exec(compiled, self._names)
        return [eval(name, self._names) for name in names]

    def call(
        self, function: Callable[..., object], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[object, tuple[Any, ...]]:
        """The result, and the arguments if it has changed them."""
        before = dumps(given := (*arguments, *keywords.values()), self._number_of)
        result = function(*arguments, **keywords)
        return result, () if dumps(given, self._number_of) == before else given

    def apply(self, operation: str, *operands: Any) -> object:
        return _OPERATIONS[operation](*operands)

    def _call_named(self, name: str, arguments: list[Any]) -> object:
        if hasattr(owner := self._names.get("Solution"), name):
            return getattr(owner(), name)(*arguments)  # type: ignore[misc]
        if name not in self._names:
            raise NameError(f"name {name!r} is not defined")
        return self._names[name](*arguments)

    def _reply(self, action: Callable[..., object], *arguments: Any) -> None:
        try:
            result = action(*arguments)
            self._has_objects = False
            data = dumps(result, self._number_of)
            kind = WITH_OBJECTS if self._has_objects else PLAIN
        except BaseException as error:  # noqa: BLE001 - it is the reply
            kind, data = RAISED, dumps(_described(error), self._number_of)
        self._replies.write(FRAME.pack(kind, len(data)))
        self._replies.write(data)
        self._replies.flush()

    def _number_of(self, value: object) -> int:
        self._has_objects = True
        self._objects[id(value)] = value
        return id(value)


_OPERATIONS: dict[str, Callable[..., object]] = {
    "equals": lambda one, other: bool(one == other),
    "has_instance": lambda kind, value: isinstance(value, kind),
    **{each.__name__: each for each in (getattr, setattr, getitem, setitem)},
    **{each.__name__: each for each in (bool, hash, len, iter, next, str)},
}


def _described(error: BaseException) -> tuple[str, list[object], str]:
    """The nearest built-in class, its arguments, and a line for a reader."""
    builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    place, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "solution.py":
            place = f" (line {trace.tb_lineno})"
        trace = trace.tb_next
    line = f"{type(error).__name__}: {error}"[:1000].removesuffix(": ") + place
    return builtin.__name__, [*error.args] if type(error) is builtin else [str(error)], line
