"""The response that a judge scored, and the prompt that it answers, as training data."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from checkers.conversations.columns import conversation_of
from checkers.conversations.messages import as_text
from checkers.judge.cases import Case
from checkers.responses.layouts import Response
from checkers.responses.prompts import question_of
from checkers.responses.turns import exchanges
from engine.api.descriptions import Answered
from engine.api.models import Message, saved_reply
from engine.api.records import Result
from engine.datasets.rows import Row
from engine.errors import InputError


def samples_of(result: Result, score: float, data: Any, row: Any) -> Iterator[Answered]:
    case = msgspec.convert(data, Case)
    if case.label is not None:
        raise InputError(
            "this run's scores say whether the judge agrees with your labels, and not how good "
            "a response is; run it without --label"
        )
    prompt = case.prompt or _prompt_of(case.fields, row)
    turns = result.detail.get("by_turn", [result.detail])
    is_cut = any(turn.get("finish") == "length" for turn in turns)
    if prompt and (answer := _answer_of(case, result.detail.get("response"))):
        was_asked = "response" in result.detail
        yield Answered(prompt, answer, score, "length" if is_cut else "stop", was_asked)


def _prompt_of(fields: Mapping[str, Any], row: Any) -> list[Message]:
    """`fields` may have a conversation only as the transcript that the judge saw."""
    with suppress(InputError):
        if isinstance(row, dict) and as_text(turns := _turns_in(row)) == fields.get("prompt"):
            return turns
    with suppress(InputError):
        return _turns_in(fields)
    return []


def _turns_in(fields: Mapping[str, Any]) -> list[Message]:
    return question_of(Row(fields, 0, ""), {name.lower(): fields[name] for name in fields})[0]


def _answer_of(case: Case, written: str | list[str] | None) -> list[Message]:
    """Its turns without reasoning, with the questions that came between them."""
    given: Any = written or case.fields.get("response", case.fields.get("Response"))
    if case.saved:
        given = [each.text or "" for each in (case.saved, *case.saved.later)]
    if not given or not isinstance(given, str | list):
        return []
    if not isinstance(given, str) and not isinstance(given[0], str):
        return conversation_of(given, "assistant")
    texts = [given] if isinstance(given, str) else given[: len(case.later_turns) + 1]
    *earlier, last = (Response(saved_reply(text).answer) for text in texts)
    return [*exchanges(earlier, case.later_turns), Message("assistant", last.text or "")]
