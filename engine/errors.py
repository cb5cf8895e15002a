"""The exception tree. Each class says how far a failure reaches: the input, an item or the run."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.api.records import Summary


class EngineError(Exception):
    """The base of every error that the engine raises on purpose."""


class InputError(EngineError, ValueError):
    """An argument or a row is wrong. The message says where."""


class ItemError(EngineError):
    """Infrastructure failed one item. Its status is `error`, and a resume tries it again."""


class RequestRefused(ItemError):
    """The server works, and will never take this item's request as it stands."""


class NoResponse(ItemError):
    """The response that was to be graded is missing from its file, or its request had failed."""

    _START = "no response to grade"

    def __str__(self) -> str:
        return f"{self._START}: {super().__str__()}"

    @classmethod
    def is_in(cls, message: str) -> bool:
        return message.startswith(cls._START)


class OverLimit(ItemError):
    """A call of `ports.compute` took too long or too much memory, and was ended."""


class RunStopped(EngineError):
    """A key, quota, budget, disk or daemon gave out. What was finished is saved."""

    summary: "Summary | None" = None


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the likeliest spelling."""
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    advice = f"did you mean `{close[0]}`?" if close else f"choose from: {', '.join(names)}"
    return InputError(f"unknown {kind} `{name}`; {advice}")


def describe(error: BaseException) -> str:
    """One line about an exception, naming its class unless it is ours."""
    if isinstance(error, EngineError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
