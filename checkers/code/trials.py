"""Runs a program against a task's tests in the sandboxes, and says how that went."""

import json
import signal
from collections.abc import Mapping, Sequence
from functools import cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from checkers.code.extraction import Source
from checkers.code.outputs import is_same_output
from checkers.code.tasks import Calls, Stdin, Task
from checkers.grading.rows import Ungradable
from engine.api.python import Finished, Program, Python, sources_of
from engine.errors import ItemError
from engine.text import encodable
from engine.threads import in_thread

_INSIDE = "checkers.code.inside"
_MODULES = (
    *("values", "solution", "remote", "tally", "equality", "evalplus"),
    *("asserts", "calls", "examiner"),
)
_SERVE = f"from {_INSIDE}.solution import serve; serve()"
_EXAMINE = f"from {_INSIDE}.examiner import examine; examine(program)"
_RUN_SCRIPT = f"from {_INSIDE}.solution import run_script; run_script(%a)"

_SLOW_TESTS = 20
"""All of a function's tests together may take as long as this many at the limit."""
_LONGEST_SHOWN = 500
_LONGEST_ON_THE_LOOP = 2**14
_LIMITS = {
    "time": ("time limit", "it used too much CPU time"),
    "idle": ("time limit", "it slept or waited for too long"),
    "memory": ("memory limit", "it used too much memory"),
    "disk": ("disk limit", "it wrote too much to files"),
    "output": ("output limit", "it printed too much"),
}
_BY_EXCEPTION = {
    **dict.fromkeys(("SyntaxError", "IndentationError", "TabError"), "syntax error"),
    "MemoryError": "memory limit",
}


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The texts are about the first test that failed."""

    verdict: str = "passed"
    reason: str | None = None
    input: str | None = None
    expected: str | None = None
    actual: str | None = None
    passed: int = 0
    tests: int = 0
    first_passed: int = 0
    """How many tests passed before that one."""

    @property
    def is_pass(self) -> bool:
        return self.verdict == "passed"


@cache
def modules() -> Mapping[str, str]:
    """This blocks."""
    return sources_of(_INSIDE, _MODULES)


class Trial(Struct, frozen=True):
    task: Task
    python: Python
    seconds: float
    """Of CPU time, for each test."""

    async def prepare(self) -> bytes:
        """What the examiner needs, which is worked out once. Raises `Ungradable`."""
        failures = []
        codes: Sequence[str | None] = self.task.solutions
        for code in codes or [None]:
            verdict, prepared = await self._run(code, "", None, runs_all=False)
            if verdict.is_pass:
                return prepared
            failures.append(verdict)
        if (first := failures[0]).verdict == "unsuitable":
            raise Ungradable(first.reason)
        raise Ungradable(f"its own solution fails ({first.verdict}: {first.reason})")

    async def run(self, source: Source, prepared: bytes, *, runs_all: bool) -> Verdict:
        verdict, _ = await self._run(source.code, source.start, prepared, runs_all=runs_all)
        if verdict.verdict != "unsuitable":
            return verdict
        if self.task.solutions:  # the tests work with those, so the fault is this program's
            return replace(
                verdict, verdict="wrong answer", reason="its result could not be checked"
            )
        raise Ungradable(verdict.reason)

    async def _run(
        self, code: str | None, start: str, prepared: bytes | None, *, runs_all: bool
    ) -> tuple[Verdict, bytes]:
        """With nothing `prepared` yet, the code is the task's own."""
        task, prepares = self.task, prepared is None
        if code is None and isinstance(task, Stdin | Calls):
            return Verdict(), b""
        if isinstance(task, Stdin):
            return await self._run_script(task, code or "", runs_all, cached=prepares), b""
        order = {"task": task, "start": start, "code": code, "seconds": self.seconds}
        line = msgspec.json.encode(order | {"prepares": prepares, "runs_all": runs_all})
        stdin = b"".join([line, b"\n", prepared or b""])
        program = Program(_SERVE, stdin, _SLOW_TESTS * self.seconds, self.seconds, _EXAMINE)
        return _report_of(await self.python.run(program, cached=prepares))

    async def _run_script(self, task: Stdin, code: str, runs_all: bool, *, cached: bool) -> Verdict:
        """Each test gets a new process, and what is expected never enters the sandbox."""
        source, passed, failure = _RUN_SCRIPT % code, 0, None
        for number, (text, accepted) in enumerate(zip(task.inputs, task.outputs, strict=True), 1):
            program = Program(source, text.encode(), self.seconds, self.seconds)
            finished = await self.python.run(program, cached=cached)
            if not (found := _crash_of(finished) or await _mistake_in(finished, accepted, number)):
                passed += 1
                continue
            failure = failure or replace(found, input=_shown(text))
            if not runs_all or found.verdict in ("time limit", "syntax error"):
                break
        return replace(failure or Verdict(), passed=passed, tests=len(task.inputs))


def _report_of(finished: Finished) -> tuple[Verdict, bytes]:
    line, is_whole, prepared = finished.stdout.partition(b"\n")
    if is_whole:
        fields = {k: encodable(v) if isinstance(v, str) else v for k, v in json.loads(line).items()}
        verdict = msgspec.convert(fields, Verdict)
    elif finished.limit or finished.exit_code < 0:  # a program can signal its examiner
        verdict = Verdict(verdict="exited", reason="it stopped the process of its tests")
    else:
        raise ItemError(f"the tests could not be run: {_last_line(finished.stderr)}")
    if finished.limit:
        name, reason = _LIMITS[finished.limit]
        verdict = replace(verdict, verdict=name, reason=reason)
    return verdict, prepared


def _crash_of(finished: Finished) -> Verdict | None:
    if finished.limit:
        name, reason = _LIMITS[finished.limit]
    elif finished.exit_code < 0:
        name, reason = "exited", f"a signal ended it: {signal.strsignal(-finished.exit_code)}"
    elif finished.exit_code == 1 and b'File "' in finished.stderr:
        reason = _last_line(finished.stderr)
        name = _BY_EXCEPTION.get(reason.partition(":")[0], "exception")
    elif finished.exit_code:
        name, reason = "exited", f"it exited with status {finished.exit_code}"
    else:
        return None
    return Verdict(verdict=name, reason=reason)


async def _mistake_in(finished: Finished, accepted: list[str], number: int) -> Verdict | None:
    actual = finished.stdout.decode(errors="replace")
    for expected in accepted:
        if len(actual) + len(expected) > _LONGEST_ON_THE_LOOP:
            is_same = await in_thread(is_same_output, actual, expected)
        else:
            is_same = is_same_output(actual, expected)
        if is_same:
            return None
    texts = _shown(accepted[0] if accepted else ""), _shown(actual)
    reason = f"it fails test {number}"
    return Verdict(verdict="wrong answer", reason=reason, expected=texts[0], actual=texts[1])


def _last_line(stderr: bytes) -> str:
    return _shown(stderr.strip().rpartition(b"\n")[2].decode(errors="replace"))


def _shown(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"
