"""Tests that are a function's arguments. What it should return is given, or a solution's result."""

import json
import marshal
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import Any

from checkers.code.inside import evalplus
from checkers.code.inside.equality import TOLERANCE, as_json, is_close
from checkers.code.inside.remote import Ended, Solution, Unsuitable
from checkers.code.inside.tally import Tally, shown, shown_arguments
from checkers.code.inside.values import PLAIN, RAISED, WITH_OBJECTS, dumps, loads

Task = dict[str, Any]
Check = Callable[[int], None]
"""Receives the result of the test with that number, and raises if it is wrong."""

_LARGEST_KEPT = 1024
_DIGEST = b"#"
_SLACK = 4
"""A test may take this many times as long as it took the task's own solution, as in EvalPlus."""


def prepare(task: Task, solution: Solution, tally: Tally, start: str, code: str | None) -> bytes:
    """Try the task's own solution, or else keep its results. A large one is kept as a digest."""
    assert code is not None
    if task["outputs"]:
        run(task, solution, tally, start, code, b"")
        return b""
    _try_each(task, solution, tally, start, code, recorder := _Recorder(task, solution))
    return marshal.dumps((recorder.results, recorder.seconds))


def run(
    task: Task, solution: Solution, tally: Tally, start: str, code: str, prepared: bytes
) -> None:
    check = _Given(task, solution) if task["outputs"] else _Computed(task, solution, prepared)
    _try_each(task, solution, tally, start, code, check)


class _Wrong(AssertionError):
    """It has the actual and the expected value."""


def _try_each(
    task: Task, solution: Solution, tally: Tally, start: str, code: str, check: Check
) -> None:
    inputs = _inputs(task)
    tally.tests = len(inputs)
    solution.ask("load", start, code, [], bool(task["outputs"]))
    solution.call_each(task["function"], inputs)
    for number, arguments in enumerate(inputs):
        try:
            check(number)
            tally.passed += 1
        except (Exception, Ended) as error:  # noqa: BLE001 - it is the verdict
            values = map(shown, error.args if isinstance(error, _Wrong) else ())
            texts = dict(zip(("actual", "expected"), values, strict=False))
            reason = f"it fails test {number + 1}"
            tally.fail(error, reason, input=shown_arguments(arguments), **texts)


def _inputs(task: Task) -> list[list[Any]]:
    return evalplus.restored(task["name"], json.loads(task["inputs"]))


def _kept(data: bytes) -> bytes:
    return data if len(data) <= _LARGEST_KEPT else _DIGEST + sha256(data).digest()


class _Recorder:
    def __init__(self, task: Task, solution: Solution) -> None:
        self.results: list[bytes] = []
        self.seconds: dict[int, float] = {}
        self._solution = solution
        self._takes_objects = evalplus.RULES.get(task["name"]) is evalplus.matches_alike
        solution.seconds_allowed *= _SLACK

    def __call__(self, number: int) -> None:
        if (reply := self._solution.receive()).kind == RAISED:
            self._solution.value_of(reply)
        if reply.kind == WITH_OBJECTS and not self._takes_objects:
            raise Unsuitable("its own solution returns an object that is not plain data")
        self.results.append(_kept(reply.data))
        if self._solution.seconds_taken:
            self.seconds[number] = self._solution.seconds_taken


class _Given:
    def __init__(self, task: Task, solution: Solution) -> None:
        self._accepted, self._solution = json.loads(task["outputs"]), solution

    def __call__(self, number: int) -> None:
        actual, accepted = self._solution.value_of(self._solution.receive()), self._accepted[number]
        if not any(is_close(as_json(actual), each) for each in accepted):
            raise _Wrong(actual, accepted[0])


class _Computed:
    def __init__(self, task: Task, solution: Solution, prepared: bytes) -> None:
        self._task, self._solution = task, solution
        self._kept, self._seconds = marshal.loads(prepared)
        self._limit = solution.seconds_allowed
        self._rule = evalplus.RULES.get(task["name"])

    def __call__(self, number: int) -> None:
        self._solution.seconds_allowed = max(self._limit, _SLACK * self._seconds.get(number, 0))
        reply = self._solution.receive()
        if reply.kind == PLAIN and _kept(reply.data) == self._kept[number]:
            return
        actual, expected = self._solution.value_of(reply), self._expected(number)
        if is_close(actual, expected, self._task["tolerance"] or TOLERANCE):
            return
        if not (self._rule and self._rule(actual, expected, self._inputs[number])):
            raise _Wrong(actual, expected)

    def _expected(self, number: int) -> Any:
        """Equal values may differ in their bytes, so a digest can only say yes."""
        if (data := self._kept[number]).startswith(_DIGEST):
            data = dumps(self._reference(*self._inputs[number]), id)
        return loads(data, lambda number, kind: f"<{kind} object>")

    @cached_property
    def _inputs(self) -> list[list[Any]]:
        return _inputs(self._task)

    @cached_property
    def _reference(self) -> Any:
        exec(self._task["solutions"][0], names := {"__name__": "reference"})
        return names[self._task["function"]]
