"""Puts each protocol's streamed events together into the body of its ordinary reply."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from adapters.chat.openai import WireMessage, read_answer, read_reasoning
from engine.calls.wire import StreamFormat

_STREAM = b',"stream":true'
_DONE = b"[DONE]"
_EMPTY_DELTA = re.compile(rb'"delta": ?""')


def _parsed(payload: bytes) -> dict[str, Any]:
    """The standard library also reads half of a character, which may be an event's whole text."""
    try:
        event = json.loads(payload.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {"unreadable": True}
    return event if isinstance(event, dict) else {"unreadable": True}


def _joined(pieces: list[str]) -> str:
    """A character's two halves may have come in separate events."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _encode(body: object) -> bytes:
    return json.dumps(body).encode()


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: WireMessage | None = None
    finish_reason: str | None = None
    logprobs: dict[str, Any] | float | None = None
    usage: dict[str, Any] | None = None  # Moonshot's place for it
    error: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    model: str | None = None
    service_tier: str | None = None
    usage: dict[str, Any] | None = None
    x_groq: dict[str, Any] | None = None
    error: Any = None
    object: str | None = None
    unreadable: bool = False


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _ChatCompletions:
    is_thinking = False

    def __init__(self) -> None:
        self.size = 0
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._finish: str | None = None
        self._model: str | None = None
        self._tier: str | None = None
        self._usage: dict[str, Any] | None = None
        self._error: bytes | None = None
        self._is_done = self._has_gap = False

    def add(self, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            if payload == _DONE:
                self._is_done = True
                continue
            chunk = self._decode(payload)
            self._has_gap |= chunk.unreadable and not self._finish
            if chunk.error or chunk.object == "error":
                self._error = payload
            self._model, self._tier = chunk.model or self._model, chunk.service_tier or self._tier
            self._usage = chunk.usage or (chunk.x_groq and chunk.x_groq.get("usage")) or self._usage
            for choice in chunk.choices or ():
                if not choice.index:
                    self._add_choice(choice)
        for pieces in (self._text, self._reasoning):
            pieces[:] = ["".join(pieces)]
        listed = sum(map(len, self._logprobs.values()))
        self.size = len(self._text[0]) + len(self._reasoning[0]) + 100 * listed

    def body(self) -> bytes | None:
        if self._error:
            return self._error
        if self._has_gap or not (self._finish or (self._is_done and self._usage)):
            return None
        message = {
            "content": _joined(self._text),
            "reasoning_content": _joined(self._reasoning),
            "refusal": _joined(self._refusal) or None,
        }
        choice = {"message": message, "finish_reason": self._finish, "logprobs": self._logprobs}
        served = {"model": self._model, "service_tier": self._tier}
        return _encode({**served, "choices": [choice], "usage": self._usage})

    def _decode(self, payload: bytes) -> _Chunk:
        try:
            return _decode_chunk(payload)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            pass
        try:
            return msgspec.convert(_parsed(payload), _Chunk)
        except (msgspec.ValidationError, UnicodeError):
            return _Chunk(unreadable=True)

    def _add_choice(self, choice: _Choice) -> None:
        if delta := choice.delta:
            if text := read_answer(delta.content):
                self._text.append(text)
            if reasoning := read_reasoning(delta):
                self._reasoning.append(reasoning)
            if delta.refusal:
                self._refusal.append(delta.refusal)
        for name, more in choice.logprobs.items() if isinstance(choice.logprobs, dict) else ():
            self._logprobs.setdefault(name, []).extend(more if isinstance(more, list) else ())
        if choice.error:
            self._error = _encode({"error": choice.error})
        self._usage = choice.usage or self._usage
        self._finish = choice.finish_reason or self._finish


class _EventDelta(Struct, gc=False):
    text: str = ""
    thinking: str = ""


class _Event(Struct, gc=False):
    type: str = ""
    delta: _EventDelta | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class _Messages:
    def __init__(self) -> None:
        self.size = 0
        self.is_thinking = False
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._error: bytes | None = None
        self._has_gap = False

    def add(self, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            try:
                event = _decode_event(payload)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                event = _Event()
            if event.type == "content_block_delta" and event.delta:
                self._text.append(event.delta.text)
                self._thinking.append(event.delta.thinking)
            elif payload != _DONE:
                self._add_other(_parsed(payload), payload)
        for pieces in (self._text, self._thinking):
            pieces[:] = ["".join(pieces)]
        self.size = len(self._text[0]) + len(self._thinking[0])
        self.is_thinking = bool(self._message) and not self._text[0]

    def body(self) -> bytes | None:
        if self._error or self._has_gap or not self._message.get("stop_reason"):
            return self._error
        thinking = {"type": "thinking", "thinking": _joined(self._thinking)}
        content = [thinking, {"type": "text", "text": _joined(self._text)}]
        return _encode({**self._message, "content": content, "usage": self._usage})

    def _add_other(self, event: dict[str, Any], payload: bytes) -> None:
        kind = event.get("type")
        self._has_gap |= "unreadable" in event and not self._message.get("stop_reason")
        if kind == "error" or event.get("error"):
            self._error = payload
        elif kind in ("content_block_start", "content_block_delta"):
            block = event.get("content_block") or event.get("delta") or {}
            self._text.append(block.get("text") or "")
            self._thinking.append(block.get("thinking") or "")
        elif kind in ("message_start", "message_delta"):
            self._message |= (part := event.get("message") or event.get("delta") or {})
            # The counts are totals so far, and one that has not changed may be null.
            usage = event.get("usage") or part.get("usage") or {}
            self._usage |= {name: count for name, count in usage.items() if count is not None}


class _Responses:
    """The last event holds the whole response, though some gateways leave out its items."""

    _ITEM_BEGINS = "response.output_item.added"
    _LAST = ("response.completed", "response.incomplete", "response.failed")

    def __init__(self) -> None:
        self.size = 0
        self.is_thinking = False
        self._items: list[Any] = []
        self._body: bytes | None = None

    def add(self, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            if b'.delta"' in payload[:64]:
                self.size += not _EMPTY_DELTA.search(payload)
                continue
            event = _parsed(payload)
            # Hidden reasoning has an item, and no deltas.
            self.size += bool(event.get("delta")) or event.get("type") == self._ITEM_BEGINS
            if event.get("type") == self._ITEM_BEGINS:
                self.is_thinking = (event.get("item") or {}).get("type") == "reasoning"
            elif event.get("type") == "response.output_item.done":
                self._items.append(event.get("item"))
            elif event.get("type") in self._LAST:
                response = event.get("response") or {}
                self._body = _encode(response | {"output": response.get("output") or self._items})
            elif event.get("type") == "error" or event.get("error"):
                self._body = _encode({"error": event.get("error") or event})

    def body(self) -> bytes | None:
        return self._body


STREAM_FORMATS = {  # by the last part of each protocol's path
    "completions": StreamFormat(
        _ChatCompletions, _STREAM, b',"stream_options":{"include_usage":true}'
    ),
    "messages": StreamFormat(_Messages, _STREAM),
    "responses": StreamFormat(_Responses, _STREAM),
}
