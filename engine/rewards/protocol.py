"""What `engine serve` and its client say to each other."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from engine.api.options import Positive
from engine.api.records import Result

TOKEN_VARIABLE = "ENGINE_SERVE_TOKEN"
MOST_LEVELS = 64
TOO_DEEP = f"is nested over {MOST_LEVELS} levels deep"

_NESTS = (Mapping, list, tuple)

Problem = Literal[
    "bad_input", "unauthorized", "not_found", "too_large", "busy", "stopped", "unscored"
]


class Request(Struct, forbid_unknown_fields=True, omit_defaults=True):
    rows: list[dict[str, Any]]
    deadline: Positive | None = None
    """Seconds after which the rows that are not done get no reward."""


class Response(Struct):
    rewards: list[float | None]
    results: list[Result]


class Refusal(Struct):
    error: str
    problem: Problem


def is_too_deep(row: Mapping[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MOST_LEVELS):
        members = (each.values() if isinstance(each, Mapping) else each for each in level)
        inner = (v for values in members for v in values if type(v) is not str)
        # Each once, or a row that holds itself twice would double at every level.
        if not (level := list({id(v): v for v in inner if isinstance(v, _NESTS)}.values())):
            return False
    return True
