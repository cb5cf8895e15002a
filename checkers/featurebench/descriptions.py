"""Describes an attempt at a task: the patch, and the tests that it failed."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from msgspec.structs import replace

from engine.api.descriptions import Description, Text, mark_of, texts_in, texts_of
from engine.api.records import Result

_SHOWN_ELSEWHERE = ("outcome", "reason", "failed_tests")


def describe(result: Result, data: Any) -> Description:
    detail, task = result.detail, _task(data["task"]) if data else ""
    failures = detail.get("failed_tests", ())
    return Description(
        mark=mark_of(result),
        verdict=detail.get("outcome") if result.status == "scored" else None,
        outcome=detail.get("outcome"),
        title=task,
        explanation=detail.get("reason", ""),
        inputs=_inputs(task, data) if data else (),
        findings=chain(
            (Text(test, message or "failed", is_good=False) for test, message in failures),
            _minor(texts_in(detail, _SHOWN_ELSEWHERE)),
        ),
    )


def _task(task: Mapping[str, Any]) -> str:
    return f"Make {task['targets'][0]} pass in {task['repo']} (level {task['level']})"


def _inputs(task: str, data: Mapping[str, Any]) -> Iterator[Text]:
    yield Text("task", task)
    yield from texts_of("problem statement", data.get("statement"))
    yield from texts_of("patch", "the original solution" if data["gold"] else data["patch"])
    yield from _minor(texts_in({**data["task"], **data}, ("task", "statement", "patch")))


def _minor(texts: Iterable[Text]) -> Iterator[Text]:
    return (replace(text, is_minor=True) for text in texts)
