"""What one result says in a list of items, going by its benchmark's description."""

from contextlib import suppress
from typing import Any

from engine import plugins
from engine.api.benchmark import Benchmark
from engine.api.descriptions import Description, as_text
from engine.api.records import ItemHeader, Result, Summary
from engine.errors import InputError, describe
from engine.storage.folder import SavedRun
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
    return installed_kind(name) if name else Benchmark


def installed_kind(name: str) -> Kind:
    if name in plugins.names("benchmarks"):
        with suppress(InputError):
            kind: Kind = plugins.load("benchmarks", name)
            return kind
    return Benchmark


def summary_of(run: SavedRun) -> Summary | None:
    """The run's summary, or `None` while it is going or after it was killed."""
    try:
        return run.summary()
    except InputError:
        return None


def description_of(kind: Kind, result: Result, data: Any = None) -> Description:
    try:
        return kind.describe_result(result, data)
    except Exception as error:
        given = f"a result whose status is {result.status}, and `data` of {type(data).__name__}"
        problem = f"{kind.__name__}.describe_result failed on {given}: {describe(error)}"
        raise InputError(problem) from error


def name_of(item: ItemHeader) -> str:
    return f"{item.id}#{item.attempt}" if item.attempt > 1 else item.id


def spellings_of(item: ItemHeader) -> list[str]:
    """A row's own id may follow its subset, and come before the name of one of its items."""
    ids = [item.id, item.id.removeprefix(f"{item.subset}/")]
    if item.group and "/" in ids[1]:
        ids += [name.rpartition("/")[0] for name in ids]
    return list(dict.fromkeys(name + end for name in ids for end in ("", f"#{item.attempt}")))


def score_shown(result: Result, said: Description) -> float | None:
    if result.status != "scored":
        return None
    return result.score if said.score is None else said.score


def detail_text(result: Result) -> str:
    return as_text(result.detail) if result.detail else ""


def excerpt(result: Result, said: Description, length: int) -> str:
    """A result's most telling text as one line, with its end, where a verdict would stand.

    An error or an explanation may exceed `length`, as its cause is often in the middle.
    """
    if text := result.error or said.explanation:
        length = _LONGEST_CAUSE
    text = text or said.reply.strip()
    text = text or ("The reply is empty." if any(said.votes) else detail_text(result))
    line = " ".join(text.split())
    if len(line) <= length:
        return line
    start, end = line[: length * 3 // 7], line[3 - length * 4 // 7 :]
    return f"{start.rpartition(' ')[0] or start} … {end.partition(' ')[2] or end}"
