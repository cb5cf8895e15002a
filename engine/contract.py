"""What a benchmark must keep to. A breach is named before it can reach a run's files."""

import inspect
import numbers
from typing import Any, get_args

import msgspec

from engine.benchmark import Benchmark
from engine.data import as_plain
from engine.errors import InputError
from engine.records import Item, Outcome, Scores, Status

_STATUSES = frozenset(get_args(Status)) - {"not_run"}


def check_benchmark(benchmark: Benchmark) -> None:
    kind = type(benchmark)
    require_methods(benchmark, "items", "evaluate")
    if inspect.isgeneratorfunction(kind.items) or inspect.iscoroutinefunction(kind.items):
        raise InputError(f"{kind.__name__}.items must be an `async def` that yields each item")
    if is_plain_function(kind.evaluate):
        raise InputError(f"{kind.__name__}.evaluate must be an `async def`")


def require_methods(benchmark: Benchmark, *methods: str) -> None:
    for method in methods:
        if getattr(type(benchmark), method) is getattr(Benchmark, method):
            raise InputError(f"{type(benchmark).__name__} has no method `{method}`")


def is_plain_function(method: Any) -> bool:
    """Whether calling it is sure to give nothing to await. A decorator may hide that."""
    is_async = map(inspect.iscoroutinefunction, (method, inspect.unwrap(method)))
    return inspect.isroutine(method) and not any(is_async)


def check_item(item: object) -> None:
    if not isinstance(item, Item):
        raise InputError(f"`items` must yield each Item, not {type(item).__name__}")
    names = (item.id, item.subset or "", item.group or "")
    if not (type(item.attempt) is int and all(map(isinstance, names, (str, str, str)))):
        raise InputError(f"an Item's `id`, `subset` and `group` are strings, unlike {names!r}")


def check_outcome(outcome: object) -> Outcome:
    if not isinstance(outcome, Outcome):
        raise InputError(f"`evaluate` must return an Outcome, not {type(outcome).__name__}")
    if outcome.status not in _STATUSES:
        raise InputError(f"an Outcome's status is one of {', '.join(sorted(_STATUSES))}")
    return outcome


def as_credit(score: Any) -> float | None:
    """Booleans and numpy's numbers become plain ones."""
    if score is None or (type(score) is float and 0 <= score <= 1):
        return score
    plain = as_plain(score) if hasattr(score, "tolist") else score
    if isinstance(plain, numbers.Real) and 0 <= float(plain) <= 1:
        return float(plain)
    raise InputError(f"a score is from 0 to 1, not {score!r}; keep other values in `detail`")


def as_detail(detail: object) -> dict[str, Any]:
    plain = msgspec.to_builtins(detail, str_keys=True, enc_hook=as_plain)
    if not isinstance(plain, dict):
        raise InputError(f"an Outcome's `detail` is a mapping, not {type(detail).__name__}")
    return plain


def checked_scores(scores: object) -> Scores:
    if not isinstance(scores, Scores):
        raise InputError(f"`summarize` must return Scores, not {type(scores).__name__}")
    try:
        return msgspec.convert(as_detail(scores), Scores)
    except msgspec.ValidationError as error:
        raise InputError(f"`summarize`: each figure is an Estimate: {error}") from None
