"""Checks what a benchmark returns, so that a mistake is named before it reaches a run's files."""

import inspect
import numbers
from typing import Any, get_args

import msgspec
from xxhash import xxh3_128_hexdigest

from engine.api.benchmark import Benchmark
from engine.api.options import refuse_collisions
from engine.api.records import Item, Outcome, Scores, Status
from engine.datasets.rows import as_plain
from engine.digests import canonical
from engine.errors import InputError

_KINDS_OF_NAME = (str, str | None, str | None)
_OUR_PACKAGES = ("engine.", "checkers.")
_ROUNDING = 1e-9
_STATUSES = frozenset(get_args(Status)) - {"not_run"}


def check_benchmark(benchmark: object) -> None:
    if not isinstance(benchmark, Benchmark):
        raise InputError(f"expected a benchmark with its options, not {benchmark!r}")
    check_names(kind := type(benchmark))
    for method in ("items", "evaluate"):
        if getattr(kind, method) is getattr(Benchmark, method):
            raise InputError(f"{kind.__name__} has no method `{method}`")
    if inspect.isgeneratorfunction(kind.items) or inspect.iscoroutinefunction(kind.items):
        raise InputError(f"{kind.__name__}.items must be an `async def` that yields each item")


def check_names(kind: type[Benchmark]) -> None:
    """Refuse a class that takes a name from the engine, or from a built-in benchmark."""
    ours = (base for base in kind.__mro__[1:] if base.__module__.startswith(_OUR_PACKAGES))
    refuse_collisions(kind, *ours)


def check_item(item: object) -> None:
    if not isinstance(item, Item):
        raise InputError(f"`items` must yield each Item, not {type(item).__name__}")
    names = (item.id, item.subset, item.group)
    if not (type(item.attempt) is int and all(map(isinstance, names, _KINDS_OF_NAME))):
        raise InputError(f"an Item's `id`, `subset` and `group` are strings, unlike {names!r}")


def fingerprint_of(item: Item[Any]) -> tuple[str, int]:
    """The item's `input` in a run's files, and the size of the JSON that it was made from."""
    task = item.data if item.task is None else item.task
    encoded = canonical((item.id, task, item.subset, item.group), item.origin)
    fingerprint, size = xxh3_128_hexdigest(encoded), len(encoded)
    if task is not item.data:
        encoded = canonical((fingerprint, item.data), item.origin)
        fingerprint, size = fingerprint[:16] + xxh3_128_hexdigest(encoded)[16:], size + len(encoded)
    return fingerprint, size


def checked_outcome(outcome: object) -> Outcome:
    """The outcome with plain floats for its scores, and JSON values in its `detail`."""
    if not isinstance(outcome, Outcome):
        raise InputError(f"`evaluate` must return an Outcome, not {type(outcome).__name__}")
    if outcome.status not in _STATUSES:
        raise InputError(f"an Outcome's status is one of {', '.join(sorted(_STATUSES))}")
    if not (outcome.error is None or isinstance(outcome.error, str)):
        raise InputError(f"an Outcome's `error` is a message, not {outcome.error!r}")
    return Outcome(
        score=_as_credit(outcome.score) if outcome.status == "scored" else _if_unread(outcome),
        status=outcome.status,
        reference_score=_as_credit(outcome.reference_score),
        detail=as_detail(outcome.detail),
        error=outcome.error,
        artefacts=outcome.artefacts,
    )


def _if_unread(outcome: Outcome) -> float | None:
    return None if outcome.status == "error" or outcome.score is None else 0.0


def _as_credit(score: Any) -> float | None:
    """Check a score, and turn a boolean or a numpy number into a float."""
    if score is None or (type(score) is float and 0 <= score <= 1):
        return score
    plain = as_plain(score) if hasattr(score, "tolist") else score
    if isinstance(plain, numbers.Real) and -_ROUNDING <= float(plain) <= 1 + _ROUNDING:
        return min(max(float(plain), 0.0), 1.0)
    raise InputError(f"a score is from 0 to 1, not {score!r}; keep other values in `detail`")


def as_detail(detail: object, what: str = "an Outcome's `detail`") -> dict[str, Any]:
    try:
        plain = msgspec.to_builtins(detail, str_keys=True, enc_hook=as_plain)
    except TypeError as error:
        raise InputError(f"{type(detail).__name__} cannot be written as JSON: {error}") from None
    if not isinstance(plain, dict):
        raise InputError(f"{what} is a mapping, not {type(detail).__name__}")
    return plain


def checked_scores(scores: object) -> Scores:
    if not isinstance(scores, Scores):
        raise InputError(f"`summarize` must return Scores, not {type(scores).__name__}")
    try:
        # By way of JSON, in which NaN and infinity become null.
        return msgspec.json.decode(msgspec.json.encode(as_detail(scores)), type=Scores)
    except msgspec.ValidationError as error:
        raise InputError(
            f"`summarize`: each figure is an Estimate of finite numbers: {error}"
        ) from None
