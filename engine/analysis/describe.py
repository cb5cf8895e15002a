"""One item, laid out for a person to read. The terminal and the report show the same parts."""

from collections.abc import Iterator

from msgspec import Struct

from engine.analysis.cells import Said
from engine.analysis.items import Kind, description_of, name_of, score_shown
from engine.analysis.kept import Asked, Kept
from engine.api.descriptions import Description, Text, Vote, as_text, is_question, texts_of
from engine.api.models import Completion
from engine.api.records import Result

_LONGEST_TITLE = _LONGEST_OTHER_COLUMN = 200
_SHORTEST_REPEAT = 8


class Exchange(Struct, omit_defaults=True):
    """One call: a judge's vote, or any other request."""

    model: str
    notes: list[Text] = []
    prompt: list[Text] = []
    reply: list[Text] = []


class Described(Struct, kw_only=True):
    name: str
    subset: str | None
    title: str
    said: Said
    explanation: str
    score: float | None
    verdict: str | None
    inputs: list[Text]
    missing: str | None
    findings: list[Text]
    exchanges: list[Exchange]

    def lines(self) -> Iterator[str]:
        """All that the report shows of the item, for a search."""
        calls = self.exchanges
        texts = [*self.inputs, *self.findings]
        texts += [text for call in calls for text in (*call.notes, *call.prompt, *call.reply)]
        parts = [self.name, self.subset or "", self.title, self.said.words, self.said.more]
        parts += [self.explanation, *(call.model for call in calls)]
        parts += [part for text in texts for part in (text.label, text.text)]
        return (line for part in parts for line in part.split("\n"))


def describe(kind: Kind, result: Result, kept: Kept) -> Described:
    said = description_of(kind, result, kept.data)
    inputs, exchanges = list(said.inputs), list(_exchanges(list(said.votes), kept))
    title = _title(said, inputs)
    inputs += _other_columns(kept, inputs)
    shown = {text.text for text in inputs} | {t.text for each in exchanges for t in each.reply}
    shown.add(said.explanation)
    error = [Text("error", result.error, is_good=False)] if result.error else []
    findings = (t for t in said.findings if t.text not in shown or len(t.text) < _SHORTEST_REPEAT)
    return Described(
        name=name_of(result),
        subset=result.subset,
        title=title,
        said=Said.of(result, said),
        explanation=said.explanation,
        score=score_shown(result, said),
        verdict=None if said.verdict is None else as_text(said.verdict),
        inputs=inputs,
        missing=kept.missing,
        findings=[*error, *findings],
        exchanges=exchanges,
    )


def _title(said: Description, inputs: list[Text]) -> str:
    """The opening of the text by which a reader would know the item."""
    asked = [text.text for text in inputs if is_question(text.label)]
    text = said.title or max(asked[-1:] or [text.text for text in inputs], key=len, default="")
    line = " ".join(text[: 2 * _LONGEST_TITLE].split())
    return line if len(line) <= _LONGEST_TITLE else f"{line[:_LONGEST_TITLE]}…"


def _other_columns(kept: Kept, inputs: list[Text]) -> list[Text]:
    """The short columns of the item's row that its data does not hold."""
    shown = {part for text in inputs for part in (text.label, text.text)} | {"id", "subset"}
    return [
        text
        for name, value in (kept.row.items() if isinstance(kept.row, dict) else ())
        if not isinstance(value, list | dict) and len(str(value)) <= _LONGEST_OTHER_COLUMN
        if name not in shown and value not in shown and name != "__split__"
        for text in texts_of(name, value)
    ]


def _exchanges(votes: list[Vote], kept: Kept) -> Iterator[Exchange]:
    """Each vote with the request that it answers, after any requests that were not for votes."""
    unmatched = list(kept.asked)
    requests = [_take(unmatched, vote) for vote in votes]
    for asked in unmatched:
        yield Exchange(asked.model, [], _prompt(asked), _reply(asked.reply))
    for vote, request in zip(votes, requests, strict=True):
        reply = request.reply if request else Completion(vote.reply)
        yield Exchange(vote.model, list(vote.notes), _prompt(request), _reply(reply))


def _take(requests: list[Asked], vote: Vote) -> Asked | None:
    """Remove and return the request that fits the vote best, or the first of several that do."""

    def fit(asked: Asked) -> tuple[bool, bool]:
        return asked.model.endswith(vote.model), any(
            vote.about in m.content for m in asked.messages
        )

    same = [each for each in requests if each.reply and each.reply.text == vote.reply]
    if found := max(same, key=fit, default=None):
        requests.remove(found)
    return found


def _prompt(asked: Asked | None) -> list[Text]:
    if asked is None:
        return []
    unsent = {"messages", "optional", *(asked.reply.dropped if asked.reply else ())}
    given = [f"{k}={as_text(v)}" for k, v in asked.parameters.items() if k not in unsent]
    messages = [Text(message.role, message.content) for message in asked.messages]
    return [*messages, *texts_of("parameters", ", ".join(given))]


def _reply(reply: Completion | None) -> list[Text]:
    if reply is None:
        return []
    label = {"length": "reply (cut off)", "refusal": "reply (refused)"}.get(reply.finish, "reply")
    return [*texts_of("reasoning", reply.reasoning), Text(label, reply.text)]
