"""What a benchmark says of a result or a run, for the terminal, the report and exports alike."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from engine.api.models import Message, saved_reply
from engine.api.records import Estimate, Result

Mark = Literal["right", "partial", "wrong"]

_WRAPPERS = ("fields", "columns")
_MOST_LEVELS = 8


class Text(Struct, frozen=True, omit_defaults=True):
    label: str
    text: str
    is_good: bool | None = None
    """Whether it is a right answer or a check that passed, if it is an answer or a check."""
    is_candidate: bool = False
    """It is one of several answers, which the report sets side by side."""
    is_minor: bool = False
    """The report folds it away."""


class Vote(Struct, frozen=True):
    """One reply of a judge. A reader finds its request by the model and the reply."""

    model: str
    reply: str
    notes: Sequence[Text] = ()
    about: str = ""
    """Words of the request, which tell it from others that got the same reply."""


class Description(Struct, frozen=True, kw_only=True):
    """Its iterables are read at most once. Make them lazy, as a list of items reads none."""

    mark: Mark | None = None
    """Unset if the item has no right answer, or was not scored."""
    verdict: Any = None
    """What the judge or the checks decided."""
    outcome: str | None = None
    """A few words in place of the verdict and the score, such as "step-100 won"."""
    title: str = ""
    """What a reader knows the item by, if that is not its question."""
    reply: str = ""
    """The model's words."""
    explanation: str = ""
    """Why the item got its score, if something says that better than the reply does."""
    inputs: Iterable[Text] = ()
    """The item's data, with the question first."""
    findings: Iterable[Text] = ()
    votes: Iterable[Vote] = ()
    is_split: bool = False
    """Judges who were asked the same question disagreed."""
    has_lost_votes: bool = False
    """A judge's reply had no verdict."""
    columns: Mapping[str, Any] = {}
    """More columns for `engine export --rows`, which puts `engine_` before their names."""
    score: float | None = None
    """To show and export in place of the result's, which lies between 0 and 1."""


class Answered(Struct, frozen=True):
    """A response that was scored, for `engine export --best` and `--pairs`."""

    prompt: Sequence[Message]
    answer: Sequence[Message]
    """The assistant's turn without reasoning, and any turns after it."""
    score: float
    finish: str = "stop"
    was_asked: bool = False
    """It answers the item's first request, which then stands in place of `prompt`."""


class Table(Struct, frozen=True):
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Estimate]]


class RunDescription(Struct, frozen=True, kw_only=True):
    """What a run concluded, where its headline does not say it."""

    answer: str = ""
    """It stands in place of the headline, so the run is not ranked with others."""
    table: Table | None = None
    """The figures behind the answer."""
    remarks: Sequence[str] = ()


def describe_plainly(result: Result, data: Any, hidden: Collection[str] = ()) -> Description:
    """The data and the `detail` field by field, less those that `hidden` names."""
    detail, is_scored = result.detail, result.status == "scored"
    return Description(
        mark=mark_of(result),
        verdict=detail.get("verdict") if is_scored else None,
        reply=str(detail.get("response") or detail.get("reply") or ""),
        explanation=str(detail.get("reason") or ""),
        inputs=inputs_in(data, hidden),
        findings=texts_in(detail, hidden),
    )


def answered(fields: Mapping[str, Any], score: float | None) -> Iterator[Answered]:
    """The sample in a `prompt`, which is a text or messages, a `response` and a `finish`."""
    prompt, response = fields.get("prompt"), fields.get("response")
    if isinstance(prompt, str) and prompt:
        prompt = [{"role": "user", "content": prompt}]
    is_prompt = isinstance(prompt, list) and prompt and all(map(_is_turn, prompt))
    if is_prompt and isinstance(response, str) and score is not None:
        reply = saved_reply(response, finish=fields.get("finish", "stop"))
        answer = [Message("assistant", reply.answer)]
        yield Answered(msgspec.convert(prompt, list[Message]), answer, score, reply.finish)


def mark_of(result: Result) -> Mark | None:
    if result.status != "scored" or result.score is None:
        return None
    return mark_for(result.score)


def mark_for(score: float) -> Mark:
    return "right" if score >= 1 else "partial" if score > 0 else "wrong"


def inputs_in(data: Any, hidden: Collection[str] = ()) -> Iterator[Text]:
    """An item's data as texts. Fields that hold a whole row are shown as its columns."""
    if not isinstance(data, dict):
        yield from texts_of("input", data)
        return
    fields: dict[str, Any] = {}
    for name, value in data.items():
        if name in _WRAPPERS and isinstance(value, dict):
            fields |= value
        elif value is not None and name not in fields:
            fields[name] = value
        elif value is not None and [*texts_of(name, value)] != [*texts_of(name, fields[name])]:
            fields[f"{name} (as read)"] = value
    in_order = sorted(fields, key=lambda name: not is_question(name))
    yield from texts_in({name: fields[name] for name in in_order}, {*hidden, "__split__"})


def is_question(label: str) -> bool:
    return label.partition(" ")[0].lower() in ("prompt", "question", "instruction", "messages")


def texts_in(fields: Mapping[str, Any], hidden: Collection[str] = ()) -> Iterator[Text]:
    return (text for name in fields if name not in hidden for text in texts_of(name, fields[name]))


def texts_of(name: str, value: Any, levels: int = _MOST_LEVELS) -> Iterator[Text]:
    """A JSON value as texts: one for each turn of a conversation, or each member of an object."""
    if isinstance(value, list) and value and all(map(_is_turn, value)):
        for turn in value:
            label = name if len(value) == 1 else f"{name} ({turn['role']})"
            yield Text(label, as_text(turn["content"]))
    elif isinstance(value, dict) and levels:
        for key, each in value.items():
            yield from texts_of(f"{name}.{key}", each, levels - 1)
    elif value not in (None, "", []):
        yield Text(name, as_text(value))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"role", "content"}
