"""The cap on a reply: its default, and fitting it to what a server accepts."""

import re

from msgspec.structs import replace

from engine.api.models import DEFAULT_CAP, ChatRequest

SMALLER_CAP = "smaller max_tokens"
"""Stands among a reply's dropped parameters if the server has refused the default cap."""

_SMALLEST = 16
_SMALLEST_LIMIT = 256  # a smaller number in a refusal is no model's limit on replies
_BYTES_PER_TOKEN = 3  # few, as an estimate that is too high only leaves a little room unused

_NUMBER = re.compile(r"(?<![\w.-])\d+(?![\w-]|\.\d)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_NAMES_THE_CAP = re.compile(
    r"max(?:imum)?[_ ]?(?:completion|output|new|gen)?[_ ]?(?:tokens|len\b)|or completion"
    r"|(?:in|for) the (?:completion|output)|(?:output|completion) tokens|model token limit",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(r"unsupported|not supported|unrecognized|unknown|not permitted", re.I)
_WINDOW = re.compile(
    r"context (?:length|window|size|limit)(?: is| of)?(?: only)?\W{1,3}(\d+)(?! ?\+|\d)"
    r"|\+ ?\d+ ?> ?(\d+)|\+ \W?max_new_tokens\W? must (?:be <=|not exceed) (\d+)"
    r"|max_(?:model|seq)_len\D{1,20}(\d+)|model token limit\W{1,3}(\d+)",
    re.IGNORECASE,
)
_PROMPT = re.compile(
    r"(\d+) (?:tokens )?(?:in|from|of) (?:the |your )?(?:messages|prompt|input|text input)"
    r"|(?<!least )(?<!\d)(\d+) \W?inputs?\W? tokens|(\d+) ?\+ ?\d+ ?>",
    re.IGNORECASE,
)
_PER_MINUTE = re.compile(r"too large.*limit:? (\d+), requested:? (\d+)", re.IGNORECASE)


def with_default_cap(request: ChatRequest) -> ChatRequest:
    """The default is only a preference, which a server or a budget may lower."""
    if request.max_tokens is not None:
        return request
    return replace(request, max_tokens=DEFAULT_CAP, optional=(*request.optional, "max_tokens"))


class CapFitter:
    """Lowers default caps to what one model's server accepts, as its refusals reveal that."""

    def __init__(self) -> None:
        self.has_learnt = False
        self._longest_reply: int | None = None
        self._window: int | None = None
        """The most tokens that a prompt and its cap may have together."""
        self._unseen = 0
        """What estimates of prompts have missed, such as a system prompt that the server adds."""

    def fit(self, request: ChatRequest) -> ChatRequest:
        cap = request.max_tokens
        if cap is None or "max_tokens" not in request.optional:
            return request
        cap = min(cap, self._longest_reply or cap)
        if self._window:
            # Where little is left, an estimate is too rough: a refusal will give the exact size.
            room = self._window - _estimate(request) - self._unseen
            cap = min(cap, max(room, self._window // 4))
        return replace(request, max_tokens=cap)

    def after_refusal(self, request: ChatRequest, message: str) -> int | None:
        """A smaller cap that may pass, or `None` if the refusal is not for the size of this one."""
        cap, message = request.max_tokens, _THOUSANDS.sub("", message)
        if cap is None or "max_tokens" not in request.optional:
            return None
        smaller = self._learn(request, cap, message)
        if smaller is None or not _SMALLEST <= smaller < cap:
            return None
        self.has_learnt = True
        return smaller

    def _learn(self, request: ChatRequest, cap: int, message: str) -> int | None:
        if quota := _PER_MINUTE.search(message):
            return self._learn_quota(cap, *map(int, quota.groups()))
        if not _is_about_cap(message, cap):
            return None
        if window := _first_number(_WINDOW, message):
            return self._learn_window(request, cap, window, _first_number(_PROMPT, message))
        if "context" in message or "or completion" in message:
            return cap // 4 if cap >= 4 * _SMALLEST_LIMIT else None
        return self._learn_longest_reply(cap, message)

    def _learn_quota(self, cap: int, limit: int, requested: int) -> int | None:
        """The cap counts toward the tokens of a minute, which one request should not use up."""
        if (room := cap - (requested - limit)) < _SMALLEST_LIMIT or room >= cap:
            return None
        self._longest_reply = max(limit // 4, _SMALLEST_LIMIT)
        return min(room, self._longest_reply)

    def _learn_window(self, request: ChatRequest, cap: int, window: int, prompt: int | None) -> int:
        estimate = _estimate(request)
        guesses = (window - estimate, window - estimate // 2)
        guess = next((room for room in guesses if _SMALLEST <= room < cap), None)
        if guess is None and cap > _SMALLEST_LIMIT and window > estimate // 2:
            guess = cap * 2 // 3
        room = window - prompt if prompt else guess or 0
        self._window = window
        if room >= _SMALLEST:
            self._unseen = min(max(self._unseen, window - estimate - room), window // 3)
        return room

    def _learn_longest_reply(self, cap: int, message: str) -> int | None:
        if limits := [n for n in map(int, _NUMBER.findall(message)) if _SMALLEST_LIMIT <= n < cap]:
            self._longest_reply = max(limits) - ("exclusive" in message)
        elif cap >= 4 * _SMALLEST_LIMIT and not _UNSUPPORTED.search(message):
            self._longest_reply = cap // 2
        else:
            return None
        return self._longest_reply


def _is_about_cap(message: str, cap: int) -> bool:
    """Whether a refusal counts the cap, and not only the prompt, among its causes."""
    is_in_a_sum = "context" in message and str(cap) in _NUMBER.findall(_WINDOW.sub("", message))
    return is_in_a_sum or bool(_NAMES_THE_CAP.search(message))


def _first_number(pattern: re.Pattern[str], message: str) -> int | None:
    found = pattern.search(message)
    return int(next(filter(None, found.groups()))) if found else None


def _estimate(request: ChatRequest) -> int:
    return sum(len(m.content.encode()) // _BYTES_PER_TOKEN + _SMALLEST for m in request.messages)
