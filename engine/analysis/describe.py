"""One item, laid out for a person to read. The terminal and the report show the same parts."""

from collections.abc import Iterator, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from msgspec import Struct

from engine.analysis.items import (
    as_text,
    is_in_favour,
    name_of,
    outcome_of,
    pick_of,
    records_in,
    verdict_of,
    votes_of,
)
from engine.analysis.kept import Asked, Kept
from engine.api.models import Completion
from engine.api.records import Result

_WRAPPERS = ("fields", "example", "task", "columns")
_NOT_FOR_READERS = ("own_code", "whole", "kind", "role", "num_correct", "__split__", "credit")
_SHOWN_WITH_VOTES = ("votes", "ratings", "order", "lengths", "verdict", "criteria")
_SHOWN_AS_CHECKS = ("instruction_id_list", "kwargs", "strict", "loose", "reasons")
_LONGEST_OTHER_COLUMN = 200


class Text(Struct, frozen=True, omit_defaults=True):
    label: str
    text: str
    is_good: bool | None = None
    """Whether it is a right answer or a check that passed, if it is an answer or a check."""


class Exchange(Struct, omit_defaults=True):
    """One call: a judge's vote, or any other request."""

    model: str
    notes: list[Text] = []
    prompt: list[Text] = []
    reply: list[Text] = []


class Described(Struct, kw_only=True):
    name: str
    subset: str | None
    outcome: str
    score: float | None
    verdict: str | None
    inputs: list[Text]
    missing: str | None
    findings: list[Text]
    exchanges: list[Exchange]


def describe(result: Result, kept: Kept) -> Described:
    inputs, verdict = inputs_of(kept), verdict_of(result)
    exchanges = list(_exchanges(result, kept))
    shown = {text.text for text in inputs} | {t.text for each in exchanges for t in each.reply}
    return Described(
        name=name_of(result),
        subset=result.subset,
        outcome=outcome_of(result),
        score=result.score if result.status == "scored" else None,
        verdict=None if verdict is None else as_text(verdict),
        inputs=inputs,
        missing=kept.missing,
        findings=list(_findings(result, kept.data, shown)),
        exchanges=exchanges,
    )


def inputs_of(kept: Kept) -> list[Text]:
    """The item's data, and then the short columns of its row that the data does not hold."""
    fields = _unwrapped(kept.data)
    hidden = {*_NOT_FOR_READERS, "criteria"}
    if "instruction_id_list" in fields:
        hidden.update(_SHOWN_AS_CHECKS)
    texts: list[Text] = []
    for name in sorted((name for name in fields if name not in hidden), key=_reading_order):
        is_answers = name == "answers" and isinstance(fields[name], list)
        texts += _answers(fields) if is_answers else _texts(name, fields[name])
    shown = {text.text for text in texts}
    for name, value in kept.row.items() if isinstance(kept.row, dict) else ():
        is_short = not isinstance(value, list | dict) and len(str(value)) <= _LONGEST_OTHER_COLUMN
        if is_short and name not in {*fields, *hidden, "id", "subset"} and value not in shown:
            texts += _texts(name, value)
    return texts


def question_of(kept: Kept) -> str:
    """The text by which a reader would know the item."""
    texts = inputs_of(kept)
    asked = [text for text in texts if not _reading_order(text.label.partition(" ")[0])]
    return asked[-1].text if asked else max((text.text for text in texts), key=len, default="")


def _reading_order(name: str) -> bool:
    return name.lower() not in ("prompt", "question", "instruction", "messages")


def _unwrapped(data: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        return {"input": data}
    fields: dict[str, Any] = {}
    for name, value in data.items():
        if name in _WRAPPERS and isinstance(value, dict):
            fields |= value
        elif value is not None and name not in fields:
            fields[name] = value
        elif value is not None and [*_texts(name, value)] != [*_texts(name, fields[name])]:
            fields[f"{name} (as read)"] = value
    return fields


def _texts(name: str, value: Any) -> Iterator[Text]:
    turns = records_in({name: value}, name)
    if turns and all(turn.keys() == {"role", "content"} for turn in turns):
        for turn in turns:
            label = name if len(turns) == 1 else f"{name} ({turn['role']})"
            yield Text(label, as_text(turn["content"]))
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _texts(f"{name}.{key}", each)
    elif value not in (None, "", []):
        yield Text(name, as_text(value))


def _answers(fields: Mapping[str, Any]) -> Iterator[Text]:
    """The right ones come first, unless they are different models' or have no right one."""
    answers, models = fields["answers"], fields.get("models")
    has_right = "prompt" in fields and fields.get("kind", "pair") == "pair" and not models
    for number, answer in enumerate(answers):
        label, is_right = f"answer {number + 1}", None
        if has_right:
            is_right = number < fields.get("num_correct", 1)
            label += " (right)" if is_right else " (wrong)"
        elif isinstance(models, list) and len(models) == len(answers):
            label += f" ({models[number]})"
        yield Text(label, as_text(answer), is_right)


def _findings(result: Result, data: Any, shown: set[str]) -> Iterator[Text]:
    detail, hidden = result.detail, {"columns", "num_correct"}
    if result.error:
        yield Text("error", result.error, is_good=False)
    if "label" in detail:
        yield from _texts("label", result.metadata.get("label"))
    if detail.keys() >= {"instruction_id_list", "strict", "loose", "reasons"}:
        hidden.update(_SHOWN_AS_CHECKS)
        yield from _instructions(detail, _unwrapped(data).get("kwargs") or ())
    if _is_arena(detail):
        hidden.update(("games", "styles", "battles"))
        yield from _share_of_games(result)
    if votes_of(result):
        hidden.update(_SHOWN_WITH_VOTES)
        yield from map(_criterion, records_in(detail, "criteria"))
    for name, value in detail.items():
        for text in () if name in hidden else _texts(name, value):
            if text.text not in shown or len(text.text) < 8:
                yield text


def _instructions(detail: Mapping[str, Any], arguments: Sequence[Any]) -> Iterator[Text]:
    for number, name in enumerate(detail["instruction_id_list"]):
        is_followed = detail["strict"][number]
        said = "followed" if is_followed else f"not followed: {detail['reasons'][number]}"
        if detail["loose"][number] and not is_followed:
            said += " (it passes the loose check)"
        given = arguments[number] if number < len(arguments) else {}
        wanted = ", ".join(f"{k}={as_text(v)}" for k, v in given.items() if v is not None)
        yield Text(f"{name} ({wanted})" if wanted else name, said, is_followed)


def _share_of_games(result: Result) -> Iterator[Text]:
    if result.status == "scored" and result.score is not None:
        shares = zip(result.detail["models"], (result.score, 1 - result.score), strict=False)
        yield Text("wins", ", ".join(f"{name} {share:.0%}" for name, share in shares))


def _criterion(graded: Mapping[str, Any]) -> Text:
    verdict, points = graded.get("verdict"), graded.get("points", 1)
    label = f"{graded.get('criterion')} ({points:+g})"
    return Text(label, verdict or "no verdict", is_in_favour(graded))


def _exchanges(result: Result, kept: Kept) -> Iterator[Exchange]:
    """Each vote with the request that it answers, after any requests that were not for votes."""
    unmatched = list(kept.asked)
    votes = [(about, vote, _take(unmatched, about, vote)) for about, vote in votes_of(result)]
    for asked in unmatched:
        yield Exchange(asked.model, [], _prompt(asked), _reply(asked.reply))
    for about, vote, request in votes:
        reply = request.reply if request else Completion(str(vote.get("reply", "")))
        notes = list(_notes(about, vote, result.detail))
        yield Exchange(str(vote.get("model", "")), notes, _prompt(request), _reply(reply))


def _take(requests: list[Asked], about: str, vote: Mapping[str, Any]) -> Asked | None:
    """Remove and return the request that fits the vote best, or the first of several that do."""

    def fit(asked: Asked) -> tuple[bool, bool]:
        is_about = about.startswith("answer ") or any(about in m.content for m in asked.messages)
        return asked.model.endswith(str(vote.get("model"))), is_about

    same = [each for each in requests if each.reply and each.reply.text == vote.get("reply")]
    if found := max(same, key=fit, default=None):
        requests.remove(found)
    return found


def _notes(about: str, vote: Mapping[str, Any], detail: Mapping[str, Any]) -> Iterator[Text]:
    if about:
        yield Text("about", about)
    if isinstance(order := vote.get("order") or detail.get("order"), list):
        names = [_answer_name(each, detail) if isinstance(each, int) else each for each in order]
        slots = zip(ascii_uppercase, names, strict=False)
        yield Text("order", ", ".join(f"{letter} = {name}" for letter, name in slots))
    verdict, pick = vote.get("verdict", vote.get("rating")), pick_of(vote, detail)
    if verdict is None:
        yield Text("vote", "no verdict")
    elif "order" in detail and isinstance(pick, int):
        said = f"{verdict}: answer {pick + 1}, which is {'wrong' if pick else 'right'}"
        yield Text("vote", said, is_good=not pick)
    else:
        yield Text("vote", as_text(verdict))


def _answer_name(number: int, detail: Mapping[str, Any]) -> str:
    return str(detail["models"][number]) if _is_arena(detail) else f"answer {number + 1}"


def _is_arena(detail: Mapping[str, Any]) -> bool:
    return detail.keys() >= {"models", "games", "styles"}


def _prompt(asked: Asked | None) -> list[Text]:
    if asked is None:
        return []
    unsent = {"messages", "optional", *(asked.reply.dropped if asked.reply else ())}
    given = [f"{k}={as_text(v)}" for k, v in asked.parameters.items() if k not in unsent]
    messages = [Text(message.role, message.content) for message in asked.messages]
    return [*messages, *_texts("parameters", ", ".join(given))]


def _reply(reply: Completion | None) -> list[Text]:
    if reply is None:
        return []
    label = {"length": "reply (cut off)", "refusal": "reply (refused)"}.get(reply.finish, "reply")
    return [*_texts("reasoning", reply.reasoning), Text(label, reply.text)]
