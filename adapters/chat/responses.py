"""OpenAI's Responses protocol, which is the only one that some of its models speak."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from adapters.chat.openai import OpenAICodec, WireToken, WireUsage, read_logprobs, read_usage
from adapters.chat.schemas import OPENAI, StrictSchemas
from engine.api.extra_body import encode_with
from engine.api.models import ChatRequest, Completion, Finish, Message

_SMALLEST_CAP = 16  # the API refuses less


class _Request(Struct, omit_defaults=True):
    model: str
    input: Sequence[Message]
    store: bool
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning: Mapping[str, str] | None = None
    text: Mapping[str, Any] | None = None
    top_logprobs: int | None = None
    include: Sequence[str] | None = None


class _Part(Struct):
    type: str = ""
    text: str | None = None
    refusal: str | None = None
    logprobs: list[WireToken] | None = None


class _Item(Struct):
    type: str = ""
    phase: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    model: str | None = None
    service_tier: str | None = None
    status: str | None = None
    output: list[_Item] | None = None
    incomplete_details: _Incomplete | None = None
    usage: WireUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Response).decode


class ResponsesCodec:
    never_accepts = frozenset[str]()
    wire_names: Mapping[str, Sequence[str]] = {
        "temperature": ["temperature"],
        "top_p": ["top_p"],
        "top_logprobs": ["logprobs"],
        "reasoning_effort": ["reasoning.effort", "'reasoning'"],
        "json_schema": ["text.format", "json_schema", "response_format"],
        "max_tokens": ["max_output_tokens"],
    }
    quota_headers = OpenAICodec.quota_headers

    def __init__(self, model: str) -> None:
        self._model = model
        self._schemas = StrictSchemas(OPENAI)

    def encode(self, request: ChatRequest) -> bytes:
        body = _Request(
            self._model,
            [
                message
                for message in request.messages
                if message.content or message.role != "system"
            ],
            store=False,  # by default, OpenAI keeps every prompt and reply
            temperature=request.temperature,
            top_p=request.top_p,
        )
        if request.max_tokens is not None:
            body.max_output_tokens = max(request.max_tokens, _SMALLEST_CAP)
        if request.reasoning_effort:
            body.reasoning = {"effort": request.reasoning_effort}
        if request.json_schema:
            named = self._schemas.openai_format(request.json_schema)
            body.text = {"format": {"type": "json_schema", "strict": False, **named}}
        if request.top_logprobs is not None:
            body.top_logprobs, body.include = request.top_logprobs, ["message.output_text.logprobs"]
        return encode_with(body, request.extra_body)

    def decode(self, body: bytes) -> Completion | None:
        response = _decode(body)
        has_ended = response.status in (None, "completed", "incomplete")
        is_empty = not response.output and response.status != "incomplete"
        if response.error or is_empty or not has_ended:
            return None
        parts: list[_Part] = []
        thoughts: list[_Part] = []
        for item in response.output or ():
            if item.type == "reasoning" or item.phase == "commentary":
                thoughts += item.content or item.summary or ()
            elif item.type == "message":
                parts += item.content or ()
        usage, cache_writes = read_usage(response.usage)
        return Completion(
            "".join(part.text or part.refusal or "" for part in parts),
            _finish(response, parts),
            "\n\n".join(part.text or "" for part in thoughts),
            usage,
            logprobs=read_logprobs([token for part in parts for token in part.logprobs or ()]),
            model=response.model or "",
            cache_write_tokens=cache_writes,
            tier=response.service_tier or "",
        )

    def respell(self, sent: bytes, error_text: str) -> bool:
        return False


def _finish(response: _Response, parts: Sequence[_Part]) -> Finish:
    reason = response.incomplete_details.reason if response.incomplete_details else None
    if reason == "content_filter" or any(part.type == "refusal" for part in parts):
        return "refusal"
    return "length" if reason or response.status == "incomplete" else "stop"
