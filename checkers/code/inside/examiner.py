"""The process that holds a task's tests, and gives the verdict on the program beside it."""

import json
import os
import sys
from contextlib import suppress
from typing import Any, NoReturn

from checkers.code.inside import asserts, calls
from checkers.code.inside.remote import Solution, Unsuitable
from checkers.code.inside.tally import Enough, Tally

_DEEPEST_RECURSION = 20_000


def examine(program: Any) -> NoReturn:
    """Its input is a line of JSON, and then what was prepared. So is its output."""
    order, prepared = json.loads(sys.stdin.buffer.readline()), sys.stdin.buffer.read()
    output = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # tests may print
    sys.setrecursionlimit(_DEEPEST_RECURSION)
    solution = Solution(program, order["seconds"])
    tally = Tally(solution, runs_all=order["runs_all"])
    prepared = _run(order, prepared, solution, tally)
    counts = {name: getattr(tally, name) for name in ("passed", "tests", "first_passed")}
    with os.fdopen(output, "wb") as file:
        file.write(json.dumps({**counts, **tally.failure}).encode() + b"\n" + prepared)
    os._exit(bool(tally.failure))


def _run(order: dict[str, Any], prepared: bytes, solution: Solution, tally: Tally) -> bytes:
    kind = asserts if order["task"]["type"] == "Asserts" else calls
    arguments = order["task"], solution, tally, order["start"], order["code"]
    try:
        with suppress(Enough):
            if order["prepares"]:
                return bytes(kind.prepare(*arguments))
            kind.run(*arguments, prepared)
    except Unsuitable as error:
        tally.failure = tally.failure or {"verdict": "unsuitable", "reason": str(error)}
    except BaseException as error:  # noqa: BLE001 - whatever the program sent, it has not passed
        tally.note(error, "it fails an assertion")
    return b""
