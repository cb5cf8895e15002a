"""Counts the tests that pass, and says why the first of the others failed."""

import reprlib
from itertools import islice
from typing import Any

from checkers.code.inside.remote import Ended, Solution

_LONGEST = 500
_VERDICTS = {SyntaxError: "syntax error", MemoryError: "memory limit"}


class Enough(BaseException):
    """A test has failed, and the others are not wanted."""


class Tally:
    def __init__(self, solution: Solution, *, runs_all: bool) -> None:
        self.passed = self.tests = self.first_passed = 0
        self.failure: dict[str, str] = {}
        self._solution, self._runs_all = solution, runs_all

    def fail(self, error: BaseException, reason: str = "", **shown: str) -> None:
        """Raises `Enough` unless the other tests are still to be run."""
        self.note(error, reason, **shown)
        if self._solution.ended or not self._runs_all:
            raise Enough

    def note(self, error: BaseException, reason: str = "", **shown: str) -> None:
        if self.failure:
            return
        verdict = "wrong answer"
        if isinstance(error, Ended):
            verdict, reason = error.args
        elif error is self._solution.last_error:
            kinds = (name for kind, name in _VERDICTS.items() if isinstance(error, kind))
            verdict, reason = next(kinds, "exception"), self._solution.error_text
        elif not isinstance(error, AssertionError):
            reason = f"its result could not be checked: {type(error).__name__}: {error}"
        self.first_passed = self.passed
        self.failure = {"verdict": verdict, "reason": reason[:_LONGEST], **shown}


class _Short(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 4
        self.maxlist = self.maxtuple = self.maxset = self.maxdict = 20
        self.maxstring = self.maxlong = self.maxother = 200

    def repr_int(self, value: int, level: int) -> str:
        bits = value.bit_length()
        return super().repr_int(value, level) if bits < 10_000 else f"<an integer of {bits} bits>"


def shown(value: object) -> str:
    return _Short().repr(value)[:_LONGEST]


def shown_arguments(arguments: Any, keywords: dict[str, Any] | None = None) -> str:
    named = (f"{name}={shown(value)}" for name, value in (keywords or {}).items())
    return ", ".join([*map(shown, islice(arguments, 20)), *named])[:_LONGEST]
