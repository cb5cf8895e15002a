"""A row's prompt and id, and the words by which a response to it is recognised."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from msgspec import Struct

from checkers.conversations.cells import list_in
from checkers.conversations.columns import prompt_in
from checkers.conversations.messages import is_given, message_of, refuse_flattened
from engine.api.models import Message
from engine.datasets.rows import Row, is_null
from engine.errors import InputError

if TYPE_CHECKING:
    from checkers.responses.layouts import Response

ID_COLUMNS = ("id", "uid", "question_id", "prompt_id", "key")
LATER = "later_turns"
"""Where a run's folder has the questions that follow the `prompt`."""
TURN_COLUMNS = ("turns", LATER)


class Prompt(Struct):
    """What a row asks. A benchmark's subclass holds whatever else it has read from the row."""

    row: Row[Any]
    turns: Sequence[Message]
    name: str | None
    """The id that is written in the row, if there is one."""

    @property
    def id(self) -> str:
        return self.row.name(self.name)

    @property
    def script(self) -> Sequence[Message]:
        """The words by which saved responses are joined to it."""
        return self.turns

    def own_responses(self) -> Sequence["Response"]:
        """The responses that the row itself holds, for a run that has no other source."""
        raise NotImplementedError


def name_in(row: Row[Any], fields: Mapping[str, Any]) -> str | None:
    """The row's id, under any of the names that sets of prompts give it."""
    return row.written(next((fields[n] for n in ID_COLUMNS if is_given(fields.get(n))), None))


def text_in(fields: Mapping[str, Any], name: str) -> str | None:
    value = fields.get(name)
    return None if is_null(value) or value == "" else str(value)


def question_of(row: Row[Any], fields: Mapping[str, Any]) -> tuple[list[Message], str | None]:
    """The turns that await an answer, and the answer that the conversation ends in, if any."""
    turns, later, reference = questions_of(row, fields)
    if later:
        raise row.error(
            "has several `turns`, which only generate, judge and arena play; "
            "to take the first, add --columns prompt=turns.0"
        )
    return turns, reference


def questions_of(
    row: Row[Any], fields: Mapping[str, Any]
) -> tuple[list[Message], list[str], str | None]:
    """As `question_of`, with the questions that are asked after the first has been answered."""
    try:
        fields, later = split_turns(fields)
        turns = prompt_in(fields)
        if row.all_text:
            refuse_flattened(*(turn.content for turn in turns))
    except InputError as error:
        raise row.error(str(error)) from None
    reference = turns.pop().content if turns[-1].role == "assistant" else None
    if not any(turn.content.strip() for turn in turns):
        raise row.error("the prompt is empty")
    return turns, later, reference


def split_turns(fields: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
    """The row with the first of its `turns` as its `prompt`, and the others.

    A row that has a `prompt` as well asks only that.
    """
    written, prompt = fields.get("turns"), fields.get("prompt")
    if not (turns := listed(written)):
        return fields, listed(fields.get(LATER))
    if is_given(prompt) and prompt != written:
        if prompt != turns[0] and prompt in turns:
            raise InputError("`prompt` is one of the later `turns`, and needs those before it")
        return fields, []
    try:
        said = [message_of({"content": t} if isinstance(t, str) else t, "user") for t in turns]
    except InputError as error:
        raise InputError(f"`turns` {error}") from None
    if any(message.role != "user" for message in said):  # a conversation, and no list of questions
        return {**fields, "prompt": said}, []
    first, *later = (message.content for message in said)
    if not all(map(is_given, later)):
        raise InputError("one of the `turns` is empty")
    return {**fields, "prompt": first}, later


def listed(value: object) -> list[Any]:
    """A column's list, which a table holds as text. Any other value gives an empty one."""
    if isinstance(value, str):
        return list_in(value) or []
    return list(value) if isinstance(value, list | tuple) else []


def script_of(prompt: Sequence[Message], later: Sequence[str]) -> list[Message]:
    """All that a row asks, without the answers that come between."""
    return [*prompt, *(Message("user", question) for question in later)]


def wording_of(prompt: Sequence[Message]) -> str:
    """What two files must share to be about one prompt: its turns, but not its system text."""
    turns = (turn for turn in prompt if turn.role != "system")
    words = "\0".join(turn.content.strip() for turn in turns)
    if words.isascii() and "\r" not in words:
        return words
    return normalize("NFC", words.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " "))


def system_of(prompt: Sequence[Message]) -> str:
    """Its system text, tools and documents, however they are spaced."""
    return " ".join(
        word for turn in prompt if turn.role == "system" for word in turn.content.split()
    )
