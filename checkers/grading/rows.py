"""A row as a problem to solve, and a problem with one response as an item's data."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from checkers.conversations.messages import is_given
from checkers.responses.layouts import Response, finish_in, response_in
from checkers.responses.prompts import Prompt
from engine.api.models import Message
from engine.datasets.rows import Row, fields_present, is_null
from engine.errors import InputError

Fields = Mapping[str, Any]
G = TypeVar("G")

SUBSET_COLUMNS = ("subset", "subject", "category")
GROUND_TRUTHS = ("ground_truth", "reward_model.ground_truth")
"""In a mix of tasks, these hold an answer in some rows and a program's tests in others."""

_A_TEST = re.compile(r"""(?:^|["']|\\n)[ \t]*assert\b|["']inputs?["']""", re.MULTILINE)
_NOT_NEEDED = Response("(none)")


class Skip(Exception):
    """The row cannot be graded, through no fault of the model's. The summary counts each reason."""


class Ungradable(Exception):
    """Grading has shown that the problem is at fault, so the response gets no score."""


class Problem(Struct, Generic[G], frozen=True):
    """What a benchmark reads from a row."""

    prompt: Sequence[Message]
    """The row's own words, by which saved responses are joined to it."""
    gold: G
    """All that a response is graded against."""
    name: str | None = None
    """Its id, if the row has that under a name of the benchmark's own."""
    context: str = ""
    """What tells it from other rows with those words, such as its options."""
    has_response: bool = True
    """Otherwise the gold alone is graded."""


class Case(Struct, Generic[G], frozen=True, omit_defaults=True):
    """An item's data."""

    prompt: Sequence[Message]
    gold: G | None
    """Unknown only for a failed response, in a run's folder that did not keep its row."""
    response: Response
    asked: Sequence[Message] = ()
    """What the model is sent, if the response is still to be written."""
    temperature: float | None = None


class Posed(Prompt):
    """Its `turns` hold the problem's context too, as system text."""

    fields: Fields
    problem: Problem[Any]
    subset: str | None
    response_columns: Sequence[str]

    def own_responses(self) -> Sequence[Response]:
        if not self.problem.has_response:
            return [_NOT_NEEDED]
        try:
            return _responses_in(self.fields, self.response_columns)
        except InputError as error:
            raise self.row.error(str(error)) from None


def _responses_in(fields: Fields, columns: Sequence[str]) -> list[Response]:
    name = next((name for name in columns if not is_null(fields.get(name))), None)
    if name is None and is_given(many := fields.get("responses")):
        if not isinstance(many, list):
            raise InputError("`responses` must be a list; a table holds one `response` in each row")
        return [response_in(each, name="responses") for each in many]
    if name is None and fields.keys().isdisjoint((*columns, "responses")):
        raise InputError(
            f"has no `response`{fields_present(fields)}; add --model or --responses, or name "
            "another column with --columns response=NAME"
        )
    return [response_in(name and fields[name], finish_in(fields))]


def with_prompt_from(fields: Fields, names: Sequence[str]) -> Fields:
    """The row with one of these columns as its `prompt`, unless it has a question already."""
    if any(is_given(fields.get(name)) for name in ("prompt", "question")):
        return fields
    found = values_in(fields, names)
    return {**fields, "prompt": next(filter(is_given, found), found[0])} if found else fields


def first_in(row: Row[Any], fields: Fields, names: Sequence[str]) -> Any:
    """The first of these columns that is not blank. `a.b` names a value inside `a`."""
    for value in values_in(fields, names):
        if is_given(value):
            return value
    if values_in(fields, names):
        raise Skip(f"`{names[0]}` is blank")
    raise row.error(
        f"missing the field `{names[0]}`{fields_present(fields)}; "
        f"name another with --columns {names[0]}=NAME"
    )


def tests_in_ground_truth(fields: Fields) -> Any:
    """`None` if the row has no ground truth, or one that is an answer."""
    truths = values_in(fields, GROUND_TRUTHS)
    return next((truth for truth in truths if _A_TEST.search(str(truth))), None)


def values_in(fields: Fields, names: Sequence[str]) -> list[Any]:
    """The values of those columns that the row has, blank or not."""
    values = []
    for name in names:
        outer, _, inner = name.partition(".")
        if outer not in fields:
            continue
        if not inner or is_null(fields[outer]):
            values.append(fields[outer])
        elif isinstance(fields[outer], Mapping) and inner in fields[outer]:
            values.append(fields[outer][inner])
    return values
