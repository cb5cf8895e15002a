"""What an error reply means, for every provider.

The status and the error's codes decide. The words of its message count only where they are the
server's own, and not a quotation of the prompt. Whether other calls succeed is for `Health`.
"""

import json
import math
import re
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from engine.api.models import ChatRequest
from engine.calls.policy import FaultKind
from engine.calls.wire import Fault, Reply
from engine.text import encodable

SYSTEM_ROLE = "system role"
"""Stands among a reply's dropped parameters if the system prompt was sent as the user's."""

_LONGEST_MESSAGE = 400
_LONGEST_READ = 4000
_LONGEST_WAIT = 120.0


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_OUT_OF_MONEY = _any_of(
    "insufficient_(quota|balance)|credit_balance_exhausted|billing_(not_active|error|hard_limit)",
    "spend_limit_(exceeded|reached)|usage_limit_exceeded|budget_exceeded|arrearage",
    "credit balance is too low|api usage limits|exceeded_current_quota",
    "insufficient (account )?(balance|credits?|funds)|balance is insufficient|余额不足",
    "all available credits|(monthly|reached (its|your)) spend(ing)? limit",
)
_PER_MINUTE_QUOTA = "#token-limit"  # Alibaba gives this the code of a used-up account
_DAILY_QUOTA = _any_of(r"per[ _-]?(day|month)|(daily|monthly) (quota|limit)|calls / month")
_BAD_KEY = _any_of(
    "invalid_api_key|api_key_invalid|api key (not valid|expired)|valid api key",
    "incorrect api key|authentication_error",
)
_BAD_MODEL = _any_of(
    "model_not_found|model_not_available|model_decommissioned|deploymentnotfound",
    r"not a valid model|invalid model|unknown model|model \S+ (not found|does not exist)",
)
_SAFETY_CODE = _any_of(
    "content_?filter|_policy\\b|policy_?violation|data_?inspection_?failed",
    r"moderation|prohibited_content|guardrail|sensitive_?content|\bsafety\b|^1301$",
    "censorship|unsafe",
)
_SAFETY_WORDS = _any_of(
    "content[ _](filter|management policy|policy|moderation)|usage polic(y|ies)",
    "requires moderation|flagged|prohibited[ _]content|inappropriate content",
    "content exists risk|considered high risk|for safety reasons|safety (system|filter|polic)",
    "violates (\\w+ )?(usage|content|safety) guidelines|unsafe content|responsible ai",
    "(in|out)put (new_)?sensitive|limited access to this content",
)
_ABOUT_THE_ACCOUNT = _any_of(
    r"(resource|account|organi[sz]ation|subscription|project|your access|key)\b[^.]{0,60}"
    r"\b(been|is|was) (temporarily )?(blocked|suspended|restricted|revoked|disabled|limited)",
    "temporarily (blocked|suspended)",
)
_WANTS_MORE_TOKENS = _any_of(r"(higher|larger|increase( the)?) \W?max_(completion_|output_)?tokens")
# A 5xx may also name a filter because the filter is down, so there only these count.
_SURELY_BLOCKED = _any_of("blocked by (the )?content (filter|polic)|(in|out)put (new_)?sensitive")
_TOO_LONG = _any_of(
    "context[ _](length|window|size)|(prompt|input|request|message|string)s? (is )?too[ _]long",
    "maximum (model|prompt|input|context) length|max_model_len|string_above_max_length",
    r"input token count|`inputs` tokens|too many (input )?tokens|reduce the length|longer than",
)
_TOO_LARGE = _any_of("(request|payload|entity)[ _]too[ _]large")
_LIMIT_AND_REQUEST = re.compile(r"limit:? (\d{1,12}),.{0,30}?requested:? ~?(\d{1,12})", re.I)
_TOKENS_A_MINUTE = re.compile(r"limit of ([\d,]{1,12}\d) (?:input )?tokens per minute", re.I)
_TOKEN_LIMIT_HEADERS = ("anthropic-ratelimit-input-tokens-limit", "x-ratelimit-limit-tokens")
_MOST_CHARACTERS_PER_TOKEN = 6  # English has 4 or 5
_NO_SYSTEM_ROLE = _any_of(
    "system (role|messages?|prompts?|instructions?) (is |are )?not (supported|allowed|enabled)",
    "not support (the )?.?system|developer instruction is not enabled|roles must alternate",
    "only user and assistant roles",
)
_STARTING = _any_of("loading|starting|initiali[sz]ing|warming up|not ready|scaling up")
_DELAY = re.compile(r"retryDelay\W+([\d.]+s)")
# Validation errors repeat the value that they were given, which may be the whole request.
_ECHO = re.compile(r"""['"]input['"]: |input_value=""")
_WORD = re.compile(r"\\[nrt]|([^\W_]+)")
_SHORTEST_QUOTATION = 3  # words

_SHORTEN = "shorten the row, lower --max-tokens, or use a model with a larger context"
_RAISE_LIMIT = "shorten the row, lower --max-tokens, or have the account's limit raised"
_WORTH_RETRYING = (408, 409, 424, 425, 498, 499)  # Bedrock's 424, Groq's 498 and Google's 499 too
_GATEWAY_GAVE_UP = (504, 524)
_STATUS_OF_TYPE = {
    "rate_limit": 429,
    "authentication": 401,
    "permission": 403,
    "invalid_request": 400,
    "invalid_prompt": 400,
    "context_length": 400,
    "overloaded": 529,
}
_DURATION_PART = re.compile(r"([\d.]+)(ms|s|m|h)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class ErrorReply:
    """An error reply, whether its status admits it or not."""

    def __init__(self, reply: Reply, request: ChatRequest | None = None) -> None:
        self._reply = reply
        self._messages = request.messages if request else ()
        body = _object_in(reply.body)
        error = _error_in(body)
        self.has_usage = reply.status < 300 and bool(body.get("usage"))
        self._codes = _codes_in(error)
        labels = " ".join([*self._codes, str(error.get("param") or "")])
        message = error.get("message") or reply.body[:_LONGEST_READ].decode(errors="replace")
        self.message = " ".join(encodable(str(message)[:_LONGEST_READ]).split())
        self.status = reply.status if reply.status >= 300 else self._hidden_status(error)
        may_quote = self._messages if self.status != 429 else ()
        prompt = [message.content for message in may_quote]
        own = _without_quotations(_ECHO.split(self.message)[0][:_LONGEST_MESSAGE], prompt)
        self.text = f"{own} {labels}"
        """The server's own words and codes."""
        details = str(error.get("details") or "")[:_LONGEST_READ]
        self._details = details and _without_quotations(details, prompt)

    @property
    def is_filtered(self) -> bool:
        """Whether a safety system blocked the prompt or the answer."""
        if self.status in (500, 502):
            return bool(_SURELY_BLOCKED.search(self.text))
        if self.status not in (400, 403, 422, 451) or self._advice_on_size:
            return False
        return any(map(_SAFETY_CODE.search, self._codes)) or bool(_SAFETY_WORDS.search(self.text))

    @property
    def is_cut_off(self) -> bool:
        """OpenAI answers so when a model's reasoning has used up the token limit."""
        return self.status == 400 and bool(_WANTS_MORE_TOKENS.search(self.text))

    @property
    def refuses_system_role(self) -> bool:
        return bool(_NO_SYSTEM_ROLE.search(self.text))

    def fault(self, redact: Callable[[str], str]) -> Fault:
        wait = retry_after(self._reply)
        if wait is None and (delay := _DELAY.search(self._details)):
            wait = seconds_until(delay[1])
        kind, cause = self._classify(wait)
        said = f"{cause} (HTTP {self._reply.status}): {redact(self.message)[:_LONGEST_MESSAGE]}"
        if kind == "rejected" and (advice := self._advice_on_size):
            return Fault(kind, f"{said.rstrip('.')}; {advice}", is_too_large=True)
        return Fault(
            kind,
            said,
            wait=wait if wait and wait <= _LONGEST_WAIT else None,
            # A model goes on writing, and is paid for, after a gateway has stopped waiting.
            reached_the_model=self.has_usage or self.status in _GATEWAY_GAVE_UP,
        )

    @property
    def _advice_on_size(self) -> str | None:
        """What would help, if the request is too large ever to pass."""
        if self.status in (413, 429) and (sizes := _LIMIT_AND_REQUEST.search(self.message)):
            return _RAISE_LIMIT if int(sizes[2]) > int(sizes[1]) else None
        if self.status == 429:
            return _RAISE_LIMIT if _TOO_LARGE.search(self.text) or self._exceeds_quota else None
        is_too_long = self.status == 413 or _TOO_LONG.search(self.text)
        return _SHORTEN if is_too_long and self.status in (400, 413, 422, 500) else None

    @property
    def _exceeds_quota(self) -> bool:
        """Anthropic and Azure refuse a prompt over a minute's quota in the words of any 429."""
        stated = _TOKENS_A_MINUTE.search(self.message)
        limits = [stated and stated[1].replace(",", "")]
        limits += map(self._reply.header, _TOKEN_LIMIT_HEADERS)
        fewest = sum(len(each.content) for each in self._messages) // _MOST_CHARACTERS_PER_TOKEN
        return any(0 < float(limit) < fewest for limit in limits if limit and limit.isdecimal())

    def _hidden_status(self, error: dict[str, Any]) -> int:
        if str(code := error.get("code")).isdecimal() and 400 <= int(str(code)) < 600:
            return int(str(code))
        codes = " ".join(self._codes)
        by_type = (status for kind, status in _STATUS_OF_TYPE.items() if kind in codes)
        is_blocked = any(map(_SAFETY_CODE.search, self._codes))
        return next(by_type, 400 if is_blocked else 502 if error else 200)

    def _classify(self, wait: float | None) -> tuple[FaultKind, str]:
        status, text = self.status, f"{self.text} {self._details}"
        if status == 200:
            return "broken", "the reply is not a chat completion"
        if self.is_filtered:
            if _ABOUT_THE_ACCOUNT.search(self.text):
                return "fatal", "the account is blocked"
            return "blocked", "a content policy blocked the request"
        if self._advice_on_size:
            return "rejected", "the request is too large ever to pass"
        is_daily = status in (403, 429) and _DAILY_QUOTA.search(text)
        is_out_of_money = _OUT_OF_MONEY.search(text) and _PER_MINUTE_QUOTA not in text
        if is_daily or is_out_of_money:
            return "fatal", "the quota or credit is used up"
        if status == 402 and wait is None:
            return "unpaid", "payment is required"
        if status in (401, 407) or (status in (400, 403) and _BAD_KEY.search(text)):
            return "unauthorized", "the key was refused"
        if status < 400:
            return "fatal", "the model or the address is unknown"
        if status in (404, 405) or (status < 500 and _BAD_MODEL.search(text)):
            return "unknown", "the model or the address is unknown"
        if status in (402, 429):
            if wait is not None and wait > _LONGEST_WAIT:
                return "fatal", f"the server asks for a pause of {wait:.0f} s"
            return "throttled", "rate limited"
        if status == 403:
            return "forbidden", "the request was forbidden"
        return self._classify_failure()

    def _classify_failure(self) -> tuple[FaultKind, str]:
        status, told = self.status, self._reply.header("x-should-retry")
        if told == "false" or not (told == "true" or status in _WORTH_RETRYING or status >= 500):
            return "rejected", "the request was refused"
        if status == 503 and _STARTING.search(self.text):
            return "starting", "the server is starting"
        return "unavailable" if status in (502, 503, 521, 523, 529) else "busy", "the server failed"


def _codes_in(error: dict[str, Any]) -> list[str]:
    inner = error.get("innererror") or error.get("inner_error")  # Azure
    codes = [error.get(name) for name in ("type", "code", "status")]
    codes.append(inner.get("code") if isinstance(inner, dict) else None)
    return [str(code) for code in codes if code]


def _without_quotations(message: str, prompt: Iterable[str]) -> str:
    """The message less each run of words that is also in the prompt, however it was escaped."""
    words = [word for word in _WORD.finditer(message) if word[1]]
    said = [word[1].lower() for word in words]
    kept = list(message)
    for text in prompt:
        asked = [word.lower() for word in _WORD.findall(text) if word]
        joined, length = f" {' '.join(asked)} ", min(len(asked), _SHORTEST_QUOTATION)
        for first in range(len(said) - length + 1) if length else ():
            if f" {' '.join(said[first : first + length])} " in joined:
                start, end = words[first].start(), words[first + length - 1].end()
                kept[start:end] = " " * (end - start)
    return "".join(kept)


def _object_in(body: bytes | str) -> dict[str, Any]:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    if isinstance(parsed, list) and parsed:  # Gemini
        parsed = parsed[0]
    return parsed if isinstance(parsed, dict) else {}


def _error_in(parsed: dict[str, Any]) -> dict[str, Any]:
    status = parsed.get("base_resp")  # MiniMax
    if isinstance(status, dict) and status.get("status_code"):
        return {"message": status.get("status_msg"), "code": status["status_code"]}
    choices = parsed.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):  # OpenRouter
        parsed = {**choices[0], **parsed}
    is_flat = parsed.get("object") == "error" or isinstance(parsed.get("message"), str)
    error = parsed.get("error") or (parsed if is_flat else {})
    return _with_upstream_cause(error) if isinstance(error, dict) else {"message": error}


def _with_upstream_cause(error: dict[str, Any]) -> dict[str, Any]:
    """OpenRouter says only "Provider returned error", and attaches the provider's own body."""
    metadata = error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    # The provider's 429 or 5xx is about OpenRouter's account there, and another may serve next.
    if not isinstance(raw, str) or error.get("code") not in (400, 403, 413, 422):
        return error
    cause = _error_in(_object_in(raw))
    message = f"{error.get('message')}: {cause.get('message') or raw}"
    return {**error, "message": message, "type": " ".join(_codes_in(cause))}


def retry_after(reply: Reply) -> float | None:
    if (milliseconds := seconds_until(reply.header("retry-after-ms"))) is not None:
        return milliseconds / 1000
    return seconds_until(reply.header("retry-after") or reply.header("x-ratelimit-reset"))


def seconds_until(text: str | None) -> float | None:
    """Read seconds, a duration such as `6m0s`, a Unix time, or an HTTP or RFC 3339 date."""
    for read in (_read_number, _read_duration, _read_date) if text else ():
        try:
            return max(0.0, read(text or ""))
        except (ValueError, OverflowError):
            continue
    return None


def _read_number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    if number > 1e12:
        return number / 1000 - time.time()
    return number - time.time() if number > 1e9 else number


def _read_duration(text: str) -> float:
    if _DURATION_PART.sub("", text):
        raise ValueError(text)
    return sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(text))


def _read_date(text: str) -> float:
    read = datetime.fromisoformat if text[0].isdigit() else parsedate_to_datetime
    return read(text).timestamp() - time.time()
