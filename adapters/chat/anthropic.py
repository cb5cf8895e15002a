"""The Anthropic messages protocol."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from adapters.chat.caching import CacheMarks, Turn
from adapters.chat.schemas import ANTHROPIC, StrictSchemas
from engine.api.extra_body import encode_with
from engine.api.models import ChatRequest, Completion, Finish, Message
from engine.api.records import Usage

VERSION = "2026-10-21"

_CAP_WHEN_NONE_IS_ASKED = 4096  # the protocol requires one
_FINISHES: Mapping[str | None, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


class _Request(Struct, omit_defaults=True):
    model: str
    max_tokens: int
    messages: Sequence[Turn]
    system: Any = None
    temperature: float | None = None
    top_p: float | None = None
    output_config: Mapping[str, Any] | None = None


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""


class _OutputDetails(Struct):
    thinking_tokens: int | None = None


class _CacheWrites(Struct):
    ephemeral_1h_input_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None
    cache_creation: _CacheWrites | None = None
    speed: str | None = None


class _Response(Struct):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    model: str | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Response).decode


class AnthropicCodec:
    never_accepts = frozenset({"temperature", "top_p", "top_logprobs"})  # as of VERSION
    wire_names: Mapping[str, Sequence[str]] = {
        "temperature": ["temperature"],
        "top_p": ["top_p"],
        "reasoning_effort": ["effort"],
        "json_schema": ["output_config", "schema"],
        "max_tokens": ["max_tokens"],
    }
    quota_headers: Mapping[Literal["requests", "tokens"], tuple[str, str]] = {
        "requests": (
            "anthropic-ratelimit-requests-remaining",
            "anthropic-ratelimit-requests-reset",
        ),
        "tokens": ("anthropic-ratelimit-tokens-remaining", "anthropic-ratelimit-tokens-reset"),
    }

    def __init__(self, model: str) -> None:
        self._model = model
        self._schemas = StrictSchemas(ANTHROPIC)
        self._cache: CacheMarks | None = CacheMarks()

    def encode(self, request: ChatRequest) -> bytes:
        system, *turns = self._turns(request)
        output: dict[str, Any] = {}
        if request.reasoning_effort:
            output["effort"] = request.reasoning_effort
        if schema := request.json_schema:
            output["format"] = {"type": "json_schema", "schema": self._schemas.of(schema) or schema}
        body = _Request(
            self._model,
            request.max_tokens or _CAP_WHEN_NONE_IS_ASKED,
            turns,
            (system.content or None) if isinstance(system, Message) else system["content"],
            request.temperature,
            request.top_p,
            output or None,
        )
        return encode_with(body, request.extra_body)

    def _turns(self, request: ChatRequest) -> Sequence[Turn]:
        """The system prompt, which may be empty, and then the conversation."""
        system = [m.content for m in request.messages if m.role == "system" and m.content]
        turns = [Message("system", "\n\n".join(system))]
        turns += [message for message in request.messages if message.role != "system"]
        has_own_marks = request.extra_body and "cache_control" in request.extra_body
        return self._cache.mark(turns) if self._cache and not has_own_marks else turns

    def decode(self, body: bytes) -> Completion | None:
        response = _decode(body)
        if response.error or not (response.content or response.stop_reason):
            return None
        is_void = response.stop_reason == "schema_enforcement_failed"
        blocks = [] if is_void else response.content or []
        usage = response.usage or _Usage()
        writes = usage.cache_creation or _CacheWrites()
        return Completion(
            "".join(block.text for block in blocks if block.type == "text"),
            _FINISHES.get(response.stop_reason, "stop"),
            "".join(block.thinking for block in blocks),
            _usage(usage),
            model=response.model or "",
            cache_write_tokens=usage.cache_creation_input_tokens or 0,
            hour_cache_tokens=writes.ephemeral_1h_input_tokens or 0,
            tier=usage.speed or "",
        )

    def respell(self, sent: bytes, error_text: str) -> bool:
        """Some gateways and older models take no cache marks."""
        if "cache_control" in error_text and _has_marks(msgspec.json.decode(sent)):
            self._cache = None
            return True
        return False


def _has_marks(body: Mapping[str, Any]) -> bool:
    contents = [body.get("system"), *(turn["content"] for turn in body.get("messages", ()))]
    return any(isinstance(content, list) for content in contents) and "cache_control" not in body


def _usage(usage: _Usage) -> Usage:
    read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    thought = (usage.output_tokens_details or _OutputDetails()).thinking_tokens or 0
    prompt = (usage.input_tokens or 0) + read + written
    return Usage(prompt, usage.output_tokens or 0, read, thought)
