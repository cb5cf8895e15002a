"""Tests that are a function's arguments. What it should return is given, or a solution's result."""

import json
import marshal
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import Any

from checkers.code.inside import evalplus
from checkers.code.inside.equality import TOLERANCE, as_json, is_close
from checkers.code.inside.remote import Ended, Reply, Solution, Unsuitable
from checkers.code.inside.tally import Tally, shown, shown_arguments
from checkers.code.inside.values import PLAIN, RAISED, WITH_OBJECTS, dumps, loads

Task = dict[str, Any]

_LARGEST_KEPT = 1024
_DIGEST = b"#"


def prepare(task: Task, solution: Solution, tally: Tally, start: str, code: str | None) -> bytes:
    """Try the task's own solution, or else keep its results. A large one is kept as a digest."""
    if task["outputs"]:
        if code is not None:
            run(task, solution, tally, start, code, b"")
        return b""
    results: list[bytes] = []

    def keep(number: int, reply: Reply) -> None:
        if reply.kind == RAISED:
            solution.value_of(reply)
        if (
            reply.kind == WITH_OBJECTS
            and evalplus.RULES.get(task["name"]) is not evalplus.matches_alike
        ):
            raise Unsuitable("its own solution returns an object that is not plain data")
        results.append(_kept(reply.data))

    _try_each(task, solution, tally, start, code or "", keep)
    return marshal.dumps(results)


def run(
    task: Task, solution: Solution, tally: Tally, start: str, code: str, prepared: bytes
) -> None:
    expected = _Given(task, solution) if task["outputs"] else _Computed(task, solution, prepared)
    _try_each(task, solution, tally, start, code, expected.check)


class _Wrong(AssertionError):
    """It has the actual and the expected value."""


def _try_each(
    task: Task,
    solution: Solution,
    tally: Tally,
    start: str,
    code: str,
    check: Callable[[int, Reply], None],
) -> None:
    inputs = _inputs(task)
    tally.tests = len(inputs)
    solution.ask("load", start, code, [], bool(task["outputs"]))
    replies = solution.call_each(task["function"], inputs)
    for number, arguments in enumerate(inputs):
        try:
            check(number, next(replies))
            tally.passed += 1
        except (Exception, Ended) as error:  # noqa: BLE001 - it is the verdict
            values = map(shown, error.args if isinstance(error, _Wrong) else ())
            texts = dict(zip(("actual", "expected"), values, strict=False))
            tally.fail(
                error, f"it fails test {number + 1}", input=shown_arguments(arguments), **texts
            )


def _inputs(task: Task) -> list[list[Any]]:
    return evalplus.restored(task["name"], json.loads(task["inputs"]))


def _kept(data: bytes) -> bytes:
    return data if len(data) <= _LARGEST_KEPT else _DIGEST + sha256(data).digest()


class _Given:
    def __init__(self, task: Task, solution: Solution) -> None:
        self._accepted, self._solution = json.loads(task["outputs"]), solution

    def check(self, number: int, reply: Reply) -> None:
        actual, accepted = self._solution.value_of(reply), self._accepted[number]
        if not any(is_close(as_json(actual), each) for each in accepted):
            raise _Wrong(actual, accepted[0])


class _Computed:
    def __init__(self, task: Task, solution: Solution, prepared: bytes) -> None:
        self._task, self._solution = task, solution
        self._kept: list[bytes] = marshal.loads(prepared)
        self._rule = evalplus.RULES.get(task["name"])

    def check(self, number: int, reply: Reply) -> None:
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
