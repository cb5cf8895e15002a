"""Reads a message in any vendor's format, and writes messages out as text for a judge.

A `Message` holds only text, so tool calls and reasoning become text in their turn. A part that
has no text, such as an image, is an `InputError`: nothing is left out in silence.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from engine.api.models import Message
from engine.datasets.rows import as_plain, is_null
from engine.errors import InputError

_SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")
_MESSAGES_AS_TEXT = re.compile(
    r"""\[\s*\{\s*['"](role|content)['"]\s*:|\[?\s*\{\s*['"]from['"]\s*:\s*['"](human|gpt)['"]"""
)


def as_text(turns: Sequence[Message], *, speakers: bool | None = None) -> str:
    """A conversation for a judge to read. By default, a lone turn is only its text."""
    if speakers is False or (speakers is None and len(turns) == 1):
        return "\n\n".join(turn.content for turn in turns)
    return "\n\n".join(f"{turn.role.title()}: {turn.content}" for turn in turns)


def text_of(content: object) -> str:
    """A message's content, which may be a list of parts."""
    if isinstance(content, str):
        return content
    if is_null(content):
        return ""
    parts = content if isinstance(content, list | tuple) else [content]
    return "\n".join(filter(None, map(_part, parts)))


def transcript_turns(text: object) -> list[Message]:
    """The turns of a `Human:` and `Assistant:` transcript, or none if the text is not one."""
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return []
    _, *pieces = _TRANSCRIPT_TURN.split(text)
    speakers = ["user" if name == "Human" else "assistant" for name in pieces[::2]]
    return list(map(Message, speakers, pieces[1::2])) if "assistant" in speakers else []


def is_flattened(text: str) -> bool:
    """Whether the text is a list of messages, as a table saves one."""
    return bool(_MESSAGES_AS_TEXT.match(text))


def refuse_flattened(*texts: str) -> None:
    if any(map(is_flattened, texts)):
        raise InputError("a cell holds a list of messages as text; save the rows as JSONL")


def is_given(value: object) -> bool:
    """False for the nulls, blanks and empty lists with which tables fill unused columns."""
    if value is None or isinstance(value, str):
        return bool(value and not value.isspace())
    return len(value) > 0 if isinstance(value, list | tuple | Mapping) else not is_null(value)


def is_said(text: str, turns: Sequence[Message]) -> bool:
    """Whether some turn holds the text, however it is spaced."""
    words = " ".join(text.split())
    return any(words in " ".join(turn.content.split()) for turn in turns)


def speaker_of(turn: Mapping[str, Any]) -> str | None:
    if isinstance(role := turn.get("role"), str):
        return _SPEAKERS.get(role, role) if is_given(turn.get("parts")) else role
    if not isinstance(name := turn.get("from"), str):
        return None
    return _SPEAKERS.get(name := name.strip().lower(), name)


def message_of(turn: object, role: str | None = None) -> Message:
    if isinstance(turn, Message):
        return turn
    if not isinstance(turn, Mapping):
        raise InputError(f"holds {kind_of(turn)} where a message should be")
    named = speaker_of(turn)
    if (speaker := named or role or named) is None:  # an empty role is taken
        raise InputError("has a message without `role`")
    bodies = [turn[name] for name in ("content", "value", "parts") if not is_null(turn.get(name))]
    if speaker == "tool":  # its result may be any object
        bodies = [as_json(b) if isinstance(b, Mapping) and "type" not in b else b for b in bodies]
    text = next(filter(None, map(text_of, bodies)), "")
    if turn.get("from") == "function_call":
        text = f"<tool_call>{text}</tool_call>"
    is_plain = len(turn) == 2 and "role" in turn and bodies
    pieces = [text] if is_plain else [*_thoughts(turn), text, *_actions(turn)]
    if not bodies and not any(pieces):
        raise InputError("has a message without `content`")
    return Message(speaker, "\n".join(filter(None, pieces)))


def _thoughts(turn: Mapping[str, Any]) -> list[str]:
    texts = dict.fromkeys(text for n in _REASONING_FIELDS if isinstance(text := turn.get(n), str))
    return [f"<think>{text}</think>" for text in texts if text]


def _actions(turn: Mapping[str, Any]) -> list[str]:
    """What a turn holds beside its content."""
    for name in ("audio", "images"):
        if is_given(turn.get(name)):
            raise _cannot_be_shown(name)
    calls = turn.get("tool_calls") if is_given(turn.get("tool_calls")) else []
    calls = [*(calls if isinstance(calls, list | tuple) else [calls]), turn.get("function_call")]
    refusal = turn.get("refusal")  # in some sets, a label that says whether the turn is one
    return [refusal if isinstance(refusal, str) else "", *map(_tool_call, filter(is_given, calls))]


def _part(part: object) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise InputError(f"has {kind_of(part)} where a message's text should be")
    match kind := part.get("type"):
        case "tool_use" | "tool_call" | "function_call" | "server_tool_use":
            return _tool_call(part)
        case "tool_result":
            return f"<tool_result>{text_of(part.get('content'))}</tool_result>"
        case "thinking" | "reasoning":
            return f"<think>{text_of(part.get(kind) or part.get('text'))}</think>"
    for name in ("text", "refusal", "answer"):
        if isinstance(text := part.get(name), str) and (text or "text" in str(kind or "text")):
            return text
    raise _cannot_be_shown(str(kind or next(iter(part), "empty")))


def _tool_call(call: object) -> str:
    """The name and the arguments. A call's id is random, and says nothing of its worth."""
    inner = (call.get("function") or call) if isinstance(call, Mapping) else call
    if isinstance(inner, Mapping):
        inner = {k: v for k, v in inner.items() if k not in ("id", "call_id", "type", "index")}
    return f"<tool_call>{inner if isinstance(inner, str) else as_json(inner)}</tool_call>"


def _cannot_be_shown(kind: str) -> InputError:
    return InputError(f"has a part of the type `{kind}`, and only text and tool calls can be shown")


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=as_plain)


def kind_of(value: object) -> str:
    names = {str: "a text", bool: "a boolean", int: "a number", float: "a number", list: "a list"}
    return "null" if is_null(value) else names.get(type(value), f"a {type(value).__name__}")
