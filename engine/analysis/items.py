"""What one result says in a list of items, going by its benchmark's description."""

from contextlib import suppress
from typing import Any

from engine import plugins
from engine.api.benchmark import Benchmark
from engine.api.descriptions import Description, as_text
from engine.api.records import ItemHeader, Result
from engine.errors import InputError, describe
from engine.storage.manifest import Manifest

UNFINISHED = ("error", "not_run")

Kind = type[Benchmark]

_LONGEST_CAUSE = 400

named_by_user: dict[str, Kind] = {}
"""The benchmarks in files that the command has named, by their classes' names."""


def kind_of(manifest: Manifest) -> Kind:
    """The benchmark that describes the run's results. A folder never causes a file's import."""
    if manifest.benchmark in named_by_user:
        return named_by_user[manifest.benchmark]
    name = manifest.extends or (manifest.source is None and manifest.benchmark)
    if name and name in plugins.names("benchmarks"):
        with suppress(InputError):
            kind: Kind = plugins.load("benchmarks", name)
            return kind
    return Benchmark


def description_of(kind: Kind, result: Result, data: Any = None) -> Description:
    try:
        return kind.describe_result(result, data)
    except Exception as error:
        given = f"a result whose status is {result.status}, and `data` of {type(data).__name__}"
        problem = f"{kind.__name__}.describe_result failed on {given}: {describe(error)}"
        raise InputError(problem) from error


def name_of(item: ItemHeader) -> str:
    return f"{item.id}#{item.attempt}" if item.attempt > 1 else item.id


def has_failed(result: Result) -> bool:
    """Whether the item was evaluated, and earned less than full credit."""
    if result.score is None:
        return result.status not in ("scored", "not_run")
    return result.score < 1


def detail_text(result: Result) -> str:
    return as_text(result.detail) if result.detail else ""


def excerpt(kind: Kind, result: Result, length: int) -> str:
    """A result's most telling text as one line, with its end, where a verdict would stand.

    An error or a reason may exceed `length`, as its cause is often in the middle.
    """
    said = description_of(kind, result)
    text = result.error or said.explanation or said.reply.strip()
    if text and text in (result.error, result.detail.get("reason")):
        length = _LONGEST_CAUSE
    text = text or ("The reply is empty." if any(said.votes) else detail_text(result))
    line = " ".join(text.split())
    if len(line) <= length:
        return line
    start, end = line[: length * 3 // 7], line[3 - length * 4 // 7 :]
    return f"{start.rpartition(' ')[0] or start} … {end.partition(' ')[2] or end}"
