"""A row's prompt and id, and the words by which a response to it is recognised."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from msgspec import Struct

from checkers.conversations.columns import prompt_in
from checkers.conversations.messages import is_given, refuse_flattened, text_of
from engine.api.models import Message
from engine.datasets.rows import Row, is_null
from engine.errors import InputError

if TYPE_CHECKING:
    from checkers.responses.layouts import Response

ID_COLUMNS = ("id", "uid", "question_id", "prompt_id", "key")


class Prompt(Struct):
    """What a row asks. A benchmark's subclass holds whatever else it has read from the row."""

    row: Row[Any]
    turns: Sequence[Message]
    name: str | None
    """The id that is written in the row, if there is one."""

    @property
    def id(self) -> str:
        return self.row.name(self.name)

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
    try:
        turns = prompt_in(_with_prompt(fields))
        if row.all_text:
            refuse_flattened(*(turn.content for turn in turns))
    except InputError as error:
        raise row.error(str(error)) from None
    reference = turns.pop().content if turns[-1].role == "assistant" else None
    if not any(turn.content.strip() for turn in turns):
        raise row.error("the prompt is empty")
    return turns, reference


def _with_prompt(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The row with a `prompt`, which Arena-Hard's first release lists under `turns`."""
    turns = fields.get("turns")
    if "prompt" in fields or not (isinstance(turns, list) and turns):
        return fields
    if len(turns) > 1:
        raise InputError("`turns` holds several questions, and a row gets one answer")
    (turn,) = turns
    return {**fields, "prompt": text_of(turn.get("content") if isinstance(turn, dict) else turn)}


def wording_of(prompt: Sequence[Message]) -> str:
    """What two files must share to be about one prompt: its turns, but not its system text."""
    turns = (turn for turn in prompt if turn.role != "system")
    words = "\0".join(turn.content.strip() for turn in turns)
    return normalize("NFC", words.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " "))


def system_of(prompt: Sequence[Message]) -> str:
    """Its system text, tools and documents, however they are spaced."""
    return " ".join(
        word for turn in prompt if turn.role == "system" for word in turn.content.split()
    )
