"""Reads a conversation from a value, or from whichever of a row's columns hold its parts."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from checkers.conversations.messages import (
    as_json,
    as_text,
    is_given,
    is_said,
    kind_of,
    message_of,
    speaker_of,
    text_of,
)
from engine.api.models import Message
from engine.datasets.rows import fields_present, is_null
from engine.errors import InputError

QUESTION_COLUMNS = ("prompt", "question", "input")
HISTORY_COLUMNS = ("messages", "conversations", "conversation", "context")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_TAGGED_COLUMNS = ("tools", "functions", "documents")
PROMPT_COLUMNS = (
    *QUESTION_COLUMNS,
    *HISTORY_COLUMNS,
    *SYSTEM_COLUMNS,
    "instruction",
    "history",
    *_TAGGED_COLUMNS,
)
"""Every column that `prompt_in` reads."""
_BESIDE_A_PROMPT = frozenset(PROMPT_COLUMNS) - {"prompt"}

_SHORTEST_REPEATED = 20
"""A shorter question, such as "why", may stand in an earlier turn by chance."""
_WORDS_IN_A_SENTENCE = 8
_MEDIA_PART = r'"(?:\w+_)?(?:image|audio|video|file|document|inline_?[dD]ata)\w*"'


class _BadTurn(InputError):
    def __init__(self, problem: object, place: int) -> None:
        super().__init__(f"{problem}")
        self.place = place


def conversation_of(value: object, role: str = "user") -> list[Message]:
    """The turns in a text, a message, a list of messages or an object with `messages`.

    `role` is the speaker of a bare text. Messages may be OpenAI's, Anthropic's or ShareGPT's.
    """
    if isinstance(value, str):
        return [Message(role, value)]
    if isinstance(value, Mapping) and is_given(value.get("messages")):
        return with_instructions(conversation_of(value["messages"], role), value)
    if isinstance(value, Mapping | Message):
        return [message_of(value, role)]
    if not isinstance(value, list | tuple):
        raise InputError(f"must be text or a list of messages, not {kind_of(value)}")
    if not value:
        raise InputError("is an empty list")
    if all(map(_is_part, value)):
        return [Message(role, text_of(value))]
    turns: list[Message] = []
    for turn in value:
        try:
            turns.append(message_of(turn))
        except InputError as error:
            raise _BadTurn(error, len(turns)) from None
    return turns


def column_of(fields: Mapping[str, Any], name: str, role: str = "user") -> list[Message]:
    """As `conversation_of`, with the column's name in any error."""
    try:
        return conversation_of(fields[name], role)
    except InputError as error:
        place = f"[{error.place}]" if isinstance(error, _BadTurn) else ""
        raise InputError(f"`{name}` {error} - at `$.{name}{place}`") from None


def answer_of(value: object) -> str:
    """An answer as one text. One of several turns, such as a use of tools, names its speakers."""
    return value if isinstance(value, str) else as_text(conversation_of(value, "assistant"))


def prompt_in(fields: Mapping[str, Any]) -> list[Message]:
    """All that a row puts to a model: its system text, tools, earlier turns and question."""
    if not (turns := question_in(fields)):
        raise no_prompt(fields)
    return with_instructions(turns, fields)


def no_prompt(fields: Mapping[str, Any]) -> InputError:
    return InputError(
        f"missing the field `prompt` (or `question`, `instruction`, `input` or `messages`)"
        f"{fields_present(fields)}; name another with --columns prompt=NAME"
    )


def question_in(fields: Mapping[str, Any], answers: Sequence[str] = ()) -> list[Message]:
    """A row's turns without its system text and tools, or none if it has no such column.

    A conversation that ends in one of `answers` is read without that turn.
    """
    if isinstance(text := fields.get("prompt"), str) and _BESIDE_A_PROMPT.isdisjoint(fields):
        return [Message("user", text)]
    turns = _question(fields)
    for name in HISTORY_COLUMNS:
        if are_messages(fields.get(name), strictly=bool(turns or answers)):
            history = column_of(fields, name)
            is_answered = history[-1].role == "assistant" and history[-1].content in answers
            turns = _joined(history[:-1] if is_answered else history, turns)
            break
    return [*earlier_turns(fields), *turns] if turns else turns


def with_instructions(turns: list[Message], fields: Mapping[str, Any]) -> list[Message]:
    """The turns, with a row's system text, tools and documents in one system message at their head.

    A context or history that had no question to be joined to goes there too.
    """
    if _BESIDE_A_PROMPT.isdisjoint(fields):
        return turns
    texts = [_system_text(fields, name) for name in SYSTEM_COLUMNS if has_content(fields.get(name))]
    for name in _TAGGED_COLUMNS:
        if has_content(value := fields.get(name)) and not _is_quoted(value, turns):
            texts.append(f"<{name}>{value if isinstance(value, str) else as_json(value)}</{name}>")
    passages = (_passage(fields, name) for name in ("history", "context") if name in fields)
    texts += (passage for passage in passages if passage and not is_said(passage, turns))
    if not (texts := [text for text in dict.fromkeys(texts) if not _is_told(text, turns)]):
        return turns
    if turns and turns[0].role == "system":
        texts, turns = [turns[0].content, *texts], turns[1:]
    return [Message("system", "\n\n".join(texts)), *turns]


def earlier_turns(fields: Mapping[str, Any]) -> list[Message]:
    """Alpaca's `history`: messages, or pairs of a question and its answer.

    Any other history, such as a list of texts, names no speakers, and so is read as a passage.
    """
    history: Any = fields.get("history")
    if not has_content(history):
        return []
    if are_messages(history, strictly=True):
        return column_of(fields, "history")
    return [
        Message(role, text_of(text))
        for pair in (history if _are_exchanges(history) else ())
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def has_content(value: object) -> bool:
    """Whether a column holds something to show. A number in `system` or `tools` is metadata."""
    if isinstance(value, list | tuple):
        return any(map(is_given, value))
    return is_given(value) and not isinstance(value, int | float) and value != "[]"


def unread_columns(fields: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """The columns with a sentence or more in them that are not read as part of the row."""
    unread = {
        name: value
        for name, value in fields.items()
        if name not in known
        or (
            name in HISTORY_COLUMNS and name != "context" and not are_messages(value, strictly=True)
        )
    }
    return [name for name, value in unread.items() if any(map(_is_sentence, _texts_in(value)))]


def _is_part(value: object) -> bool:
    return isinstance(value, Mapping) and "type" in value and not speaker_of(value)


def _is_sentence(text: str) -> bool:
    return len(text.split(maxsplit=_WORDS_IN_A_SENTENCE)) >= _WORDS_IN_A_SENTENCE


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)


def _is_quoted(value: object, turns: Sequence[Message]) -> bool:
    """Whether the turns already hold the value's sentences, as a prompt may its documents."""
    sentences = list(filter(_is_sentence, _texts_in(value)))
    return bool(sentences) and all(is_said(sentence, turns) for sentence in sentences)


def _system_text(fields: Mapping[str, Any], name: str) -> str:
    if _is_readable(fields[name], "system"):
        return as_text(column_of(fields, name, "system"), speakers=False)
    return _as_passage(fields[name])


def _is_told(instructions: str, turns: list[Message]) -> bool:
    """Whether the first turn already holds the system text. One word could be there by chance."""
    first = [turn for turn in turns[:1] if turn.role == "system" or " " in instructions]
    return is_said(instructions, first)


def _question(fields: Mapping[str, Any]) -> list[Message]:
    """The first column of a question, with any instruction, input or context that it leaves out."""
    names = [name for name in QUESTION_COLUMNS if is_given(fields.get(name))]
    if has_content(instruction := fields.get("instruction")):
        # Beside an instruction, an `input` may be any data, and is then added as a passage.
        names = [name for name in names if name == "prompt" or _is_readable(fields[name])]
        if not (names or _is_readable(instruction)):
            return [Message("user", _as_passage(instruction))]
        names.append("instruction")
    if not names:
        blanks = (fields.get(name) for name in QUESTION_COLUMNS)
        return [Message("user", text) for text in blanks if isinstance(text, str)][:1]
    turns = column_of(fields, names[0])
    for name in ("question", "input", "instruction", "context", "history"):
        if name != names[0] and _adds_to(turns, text := _passage(fields, name), name, names[0]):
            turns = _with_text(turns, text, is_first=name not in QUESTION_COLUMNS)
    return turns


def _passage(fields: Mapping[str, Any], name: str) -> str:
    """A column that is part of the question, as text. One that holds turns is read elsewhere."""
    if isinstance(value := fields.get(name), str):
        return value if is_given(value) and (name, value) != ("history", "[]") else ""
    if name in QUESTION_COLUMNS and isinstance(value, int | float) and "prompt" not in fields:
        return "" if is_null(value) else as_json(value)
    if not has_content(value) or are_messages(value, strictly=True):
        return ""
    if name == "history" and (_are_exchanges(value) or not any(_texts_in(value))):
        return ""
    if name == "context" and isinstance(value, list) and isinstance(value[0], int):
        return ""  # the ids of tokens, which Ollama saves with a response
    return _as_passage(value)


def _as_passage(value: object) -> str:
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    return as_json(value)


def _adds_to(turns: list[Message], text: str, name: str, question: str) -> bool:
    """Whether the column's text is missing from the turns. Alpaca's `instruction` always is."""
    return is_given(text) and (
        (name, question) == ("instruction", "input") or not is_said(text, turns)
    )


def _with_text(turns: list[Message], text: str, *, is_first: bool) -> list[Message]:
    *earlier, last = turns
    parts = (text, last.content) if is_first else (last.content, text)
    return [*earlier, Message(last.role, "\n\n".join(parts))]


def _joined(history: list[Message], question: list[Message]) -> list[Message]:
    """The history followed by the question, which is not repeated if the history holds it."""
    if not question:
        return history
    if len(question) > 1:
        return question
    for end in range(len(history), 0, -1):
        turn, text = history[end - 1], question[0].content
        is_same = turn.content.split() == text.split()
        is_telling = is_same or end == len(history) or len(text) >= _SHORTEST_REPEATED
        if turn.role == "user" and is_telling and is_said(text, [turn]):
            turns = history if history[-1].role == "user" else history[:end]
            return question if is_same and len(turns) == 1 else turns
    return [*history, *question]


def _are_exchanges(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple)
        and len(pair) == 2
        and all(_is_readable({"content": text or ""}) for text in pair)
        for pair in value
    )


def are_messages(value: object, *, strictly: bool = False) -> bool:
    """Whether a list starts with a message. `strictly` rules out a mere `{"role": "admin"}`."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    if isinstance(first, Mapping):
        return bool(speaker_of(first)) and (not strictly or _is_readable(first))
    return isinstance(first, Message)


def _is_readable(value: object, role: str = "user") -> bool:
    """Whether it is written as turns. One with an image is, so that reading it refuses the row."""
    try:
        conversation_of(value, role)
    except InputError:
        return bool(re.search(_MEDIA_PART, as_json(value)))
    return True
