"""The OpenAI chat completions protocol, as its look-alikes also speak it."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, Literal

import msgspec
from msgspec import Struct

from adapters.chat.schemas import OPENAI, StrictSchemas
from engine.api.extra_body import encode_with
from engine.api.models import ChatRequest, Completion, Finish, Message, TokenLogprobs
from engine.api.records import Usage

_FINISHES: Mapping[str, Finish] = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "token_limit"), "length"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded", "error_limit"), "length"),
    "repetition": "length",
    **dict.fromkeys(("content_filter", "content_filtered", "refusal", "sensitive"), "refusal"),
    **dict.fromkeys(("safety", "blocklist", "prohibited_content", "spii", "recitation"), "refusal"),
    **dict.fromkeys(("guardrail_intervened", "error_toxic"), "refusal"),
}
_IMPOSSIBLE = -9999.0  # what OpenAI writes for minus infinity; llama.cpp writes null
_FAILED = re.compile("error|abort|cancel|fail|time_?out|insufficient|overload")
_UNKNOWN_FIELD = re.compile(
    r"unsupported|not supported|unrecognized|unknown (field|param|name)|extra|not permitted", re.I
)


class _Request(Struct, omit_defaults=True):
    model: str
    messages: Sequence[Message]
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    response_format: Mapping[str, Any] | None = None
    logprobs: bool = False
    top_logprobs: int | None = None


class _Part(Struct):
    type: str = "text"
    text: str | None = None
    thought: bool | None = None
    thinking: Any = None
    summary: Any = None


class WireMessage(Struct, gc=False):
    """A whole message, or the part of one that a streamed event adds."""

    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_text: Any = None
    reasoning_details: Any = None
    thinking: Any = None


class WireToken(Struct):
    token: str = ""
    logprob: float | None = None
    top_logprobs: "list[WireToken] | None" = None


class _Logprobs(Struct):
    """Together has three lists in the place of `content`."""

    content: list[WireToken] | None = None
    tokens: list[str | None] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def read(self) -> tuple[TokenLogprobs, ...]:
        listed = zip_longest(self.tokens or (), self.token_logprobs or (), self.top_logprobs or ())
        return read_logprobs(self.content) or tuple(
            TokenLogprobs(
                token or "", _finite(own), {t: _finite(p) for t, p in (top or {}).items()}
            )
            for token, own, top in listed
        )


class _Choice(Struct):
    message: WireMessage | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    error: Any = None


class _Details(Struct):
    cached_tokens: float | None = None
    cache_write_tokens: float | None = None
    cache_creation_tokens: float | None = None
    reasoning_tokens: float | None = None


class WireUsage(Struct):
    """Every vendor's names for the counts, in this protocol and in Responses."""

    prompt_tokens: float | None = None
    input_tokens: float | None = None
    completion_tokens: float | None = None
    output_tokens: float | None = None
    total_tokens: float | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    reasoning_tokens: float | None = None
    thoughts_token_count: float | None = None
    cached_tokens: float | None = None
    prompt_cache_hit_tokens: float | None = None
    cache_read_input_tokens: float | None = None
    cache_creation_input_tokens: float | None = None
    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None


class _Response(Struct):
    choices: list[_Choice] | None = None
    usage: WireUsage | None = None
    model: str | None = None
    service_tier: str | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Response).decode
_NO_DETAILS = _Details()


class OpenAICodec:
    never_accepts = frozenset[str]()
    wire_names: Mapping[str, Sequence[str]] = {
        "temperature": ["temperature"],
        "top_p": ["top_p"],
        "reasoning_effort": ["reasoning_effort"],
        "json_schema": ["response_format", "json_schema"],
        "top_logprobs": ["logprobs"],
        "max_tokens": ["max_tokens", "max_completion_tokens"],
    }
    quota_headers: Mapping[Literal["requests", "tokens"], tuple[str, str]] = {
        "requests": ("x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"),
        "tokens": ("x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"),
    }

    def __init__(self, model: str, *, newer_cap_field: bool) -> None:
        self._model = model
        self._newer_cap_field = self._first_cap_field = newer_cap_field
        self._schemas = StrictSchemas(OPENAI)

    def encode(self, request: ChatRequest) -> bytes:
        first, *rest = messages = request.messages
        body = _Request(
            self._model,
            rest if first.role == "system" and not first.content else messages,
            request.temperature,
            request.top_p,
            request.reasoning_effort,
        )
        if self._newer_cap_field:
            body.max_completion_tokens = request.max_tokens
        else:
            body.max_tokens = request.max_tokens
        if request.json_schema:
            schema = self._schemas.openai_format(request.json_schema)
            body.response_format = {"type": "json_schema", "json_schema": schema}
        if request.top_logprobs is not None:
            body.logprobs, body.top_logprobs = True, request.top_logprobs
        return encode_with(body, request.extra_body)

    def decode(self, body: bytes) -> Completion | None:
        response = _decode(body)
        if response.error or not response.choices:
            return None
        choice = response.choices[0]
        if choice.error or (finish := _finish(choice.finish_reason)) is None:
            return None
        message = choice.message or WireMessage()
        text, reasoning = read_answer(message.content), read_reasoning(message)
        finish = "refusal" if message.refusal else finish
        if finish == "length" and text == reasoning:
            text = ""  # a parser that found no end to the reasoning gave it in both fields
        usage, cache_writes = read_usage(response.usage)
        has_ended = choice.finish_reason and (usage.input_tokens or not response.usage)
        if not (text or reasoning or usage.output_tokens or finish != "stop" or has_ended):
            return None  # a gateway's stand-in for a reply that it never got
        return Completion(
            text or message.refusal or "",
            finish,
            reasoning,
            usage,
            logprobs=choice.logprobs.read() if choice.logprobs else (),
            model=response.model or "",
            cache_write_tokens=cache_writes,
            tier=response.service_tier or "",
        )

    def respell(self, sent: bytes, error_text: str) -> bool:
        field = "max_completion_tokens" if self._first_cap_field else "max_tokens"
        refused = field in error_text and _UNKNOWN_FIELD.search(error_text)
        if refused and field in msgspec.json.decode(sent):
            self._newer_cap_field = not self._first_cap_field
            return True
        return False


def _finish(reason: str | None) -> Finish | None:
    """`None` if the server broke the reply off, as in DeepSeek's `insufficient_system_resource`."""
    if reason is None or reason == "stop":
        return "stop"
    reason = reason.partition(":")[0].lower()  # Gemini: `content_filter: PROHIBITED_CONTENT`
    return _FINISHES.get(reason, None if _FAILED.search(reason) else "stop")


def read_answer(content: str | list[_Part] | None) -> str | None:
    if isinstance(content, list):
        return "".join(part.text or "" for part in content if _is_answer(part))
    return content


def _is_answer(part: _Part) -> bool:
    return part.type in ("text", "output_text") and not part.thought


def read_reasoning(message: WireMessage) -> str:
    found = (
        message.reasoning
        or message.reasoning_content
        or message.reasoning_text
        or message.thinking
        or message.reasoning_details
    )
    if not found and isinstance(message.content, list):
        found = [p.thinking or p.summary or p.text for p in message.content if not _is_answer(p)]
    return _words_in(found) if found else ""


def _words_in(value: Any) -> str:
    """Vendors nest reasoning in lists and objects of their own."""
    if isinstance(value, list):
        return "".join(map(_words_in, value))
    if isinstance(value, dict):
        return _words_in([value.get(name) for name in ("text", "thinking", "summary", "content")])
    return value if isinstance(value, str) else ""


def read_logprobs(tokens: Sequence[WireToken] | None) -> tuple[TokenLogprobs, ...]:
    return tuple(
        TokenLogprobs(token.token, _finite(token.logprob), _top(token.top_logprobs or ()))
        for token in tokens or ()
    )


def _top(tokens: Sequence[WireToken]) -> dict[str, float]:
    """Tokens that are parts of characters can read alike. The likeliest, which is first, stays."""
    top: dict[str, float] = {}
    for token in tokens:
        top.setdefault(token.token, _finite(token.logprob))
    return top


def _finite(logprob: float | None) -> float:
    return _IMPOSSIBLE if logprob is None else logprob


def read_usage(usage: WireUsage | None) -> tuple[Usage, int]:
    """Count every billed token, whether or not the vendor's two main counts include it.

    The second value is the number of tokens that were written to the cache.
    """
    if usage is None:
        return Usage(), 0
    into = usage.prompt_tokens_details or usage.input_tokens_details or _NO_DETAILS
    out = usage.completion_tokens_details or usage.output_tokens_details or _NO_DETAILS
    prompt = usage.prompt_tokens or usage.input_tokens or 0
    reply = usage.completion_tokens or usage.output_tokens or 0
    thought = out.reasoning_tokens or usage.reasoning_tokens or usage.thoughts_token_count or 0
    read = into.cached_tokens or usage.cached_tokens or usage.prompt_cache_hit_tokens
    read = read or usage.cache_read_input_tokens or 0
    written = into.cache_write_tokens or into.cache_creation_tokens
    written = written or usage.cache_creation_input_tokens or 0
    total = usage.total_tokens or 0
    if read + written > prompt or (total - prompt - reply == read + written and not thought):
        prompt += read + written  # a gateway passed on Anthropic's count, which leaves them out
    if (unlisted := total - prompt - reply) > 0:
        reply, thought = reply + unlisted, max(thought, unlisted)  # Gemini, xAI
    elif thought > reply:
        reply += thought
    return Usage(int(prompt), int(reply), int(read), int(thought), _cost(usage)), int(written)


def _cost(usage: WireUsage) -> float | None:
    cost = usage.cost.get("total_cost") if isinstance(usage.cost, dict) else usage.cost
    if not isinstance(cost, int | float):
        return None
    # With the user's own key at the vendor, OpenRouter's cost is only its fee.
    has_upstream = usage.is_byok and isinstance(usage.cost_details, dict)
    upstream = usage.cost_details.get("upstream_inference_cost") if has_upstream else None
    return float(cost + upstream if isinstance(upstream, int | float) else cost)
