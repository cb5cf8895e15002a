"""Finds a server that cuts prompts to fit its context, as Ollama does. Only its counts show it."""

import math

from engine.api.models import ChatRequest
from engine.api.records import ItemHeader
from engine.calls.senders import characters_in

_SMALLEST = 500
_CHARACTERS_PER_TOKEN = 5  # English has 4 or 5
_FEWEST_BYTES_PER_TOKEN = 2.5
_MOST_REMEMBERED = 10_000


class Window:
    """A window caps the count of a prompt's tokens, so only the largest count can be one."""

    def __init__(self, known: list[int]) -> None:
        self.known = known
        """The counts that have been found to be windows, also before a resume."""
        self._counts_differ = False
        self._begin(0)

    def _begin(self, tokens: int) -> None:
        self._tokens = tokens
        self._passed: list[ItemHeader] = []
        self._shortest, self._longest, self._words = math.inf, 0, 0
        self._is_made_up = False

    def was_cut(self, request: ChatRequest, tokens: int, item: ItemHeader) -> list[ItemHeader]:
        """If the prompt was cut, its item, after any whose prompts only now prove to have been."""
        if tokens != self._tokens:
            self._counts_differ |= bool(tokens and self._tokens)
            if tokens < self._tokens:
                return []
            self._begin(tokens)
        if tokens < _SMALLEST:
            return []
        if len(self._passed) < _MOST_REMEMBERED:
            self._passed.append(item)
        if not self._shortest <= (size := characters_in(request)) <= self._longest:
            self._measure(request, size)
        if self._is_made_up or not (tokens in self.known or self._is_window()):
            return []
        if tokens not in self.known:
            self.known.append(tokens)
        cut, self._passed = self._passed, []
        return cut

    def _measure(self, request: ChatRequest, size: int) -> None:
        text = "\n".join(message.content for message in request.messages)
        self._shortest, self._longest = min(self._shortest, size), max(self._longest, size)
        self._words = max(self._words, len(text.split()))
        # A prompt that is too short to reach the count has it too, so the server gives it to any.
        self._is_made_up |= len(text.encode()) < self._tokens * _FEWEST_BYTES_PER_TOKEN

    def _is_window(self) -> bool:
        tokens = self._tokens
        is_round = (tokens + 8) % 512 <= 16
        # Runs of spaces or dashes make few tokens, but every word makes at least one.
        if self._words > 1.1 * tokens:
            return is_round or self._counts_differ or tokens >= 2 * _SMALLEST
        if self._shortest >= 0.8 * self._longest:
            return False
        # Two unlike prompts may have one count by chance, though seldom a round one.
        is_too_long = self._longest > tokens * _CHARACTERS_PER_TOKEN
        return is_round or (self._counts_differ and is_too_long and len(self._passed) > 2)
