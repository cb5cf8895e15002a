"""What `engine serve` and its client say to each other."""

from typing import Any, Literal

from msgspec import Struct

from engine.api.options import Positive
from engine.api.records import Result

TOKEN_VARIABLE = "ENGINE_SERVE_TOKEN"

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
