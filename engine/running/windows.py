"""Finds a server that cuts prompts to fit its context, as Ollama does. Only its counts show it."""

from engine.api.models import ChatRequest
from engine.api.records import ItemHeader
from engine.calls.senders import characters_in

SMALLEST_WINDOW = 500
_MOST_CHARACTERS_PER_TOKEN = 7  # English has 4 or 5
_FEWEST_BYTES_PER_TOKEN = 2.5
_MOST_REMEMBERED = 10_000


class Window:
    """A window caps the count of a prompt's tokens, so only the largest count can be one."""

    def __init__(self, known: list[int]) -> None:
        self.known = known
        """The counts that have been found to be windows, also before a resume."""
        self._tokens = 0
        self._sizes: set[int] = set()
        self._passed: list[ItemHeader] = []
        self._is_meaningless = False

    def was_cut(self, request: ChatRequest, tokens: int, item: ItemHeader) -> list[ItemHeader]:
        """If the prompt was cut, its item, after any whose prompts only now prove to have been."""
        if tokens < self._tokens:
            return []
        if tokens > self._tokens:
            self._tokens, self._sizes, self._passed = tokens, set(), []
            self._is_meaningless = False
        if len(self._passed) < _MOST_REMEMBERED:
            self._passed.append(item)
            self._sizes.add(characters_in(request))
        text = "\n".join(message.content for message in request.messages)
        # A prompt that is too short to reach the count has it too, so the server gives it to any.
        self._is_meaningless |= len(text.encode()) < tokens * _FEWEST_BYTES_PER_TOKEN
        if self._is_meaningless or not (tokens in self.known or self._is_window(text)):
            return []
        if tokens not in self.known:
            self.known.append(tokens)
        cut, self._passed = self._passed, []
        return cut

    def _is_window(self, text: str) -> bool:
        tokens, sizes = self._tokens, self._sizes
        # Runs of spaces or dashes make few tokens, but every word makes at least one.
        if len(text) > tokens * _MOST_CHARACTERS_PER_TOKEN and len(text.split()) > 1.1 * tokens:
            return True
        # Two prompts may have one count by chance, though seldom a round one.
        is_round = (tokens + 8) % 512 <= 16
        return len(sizes) + is_round >= 3 and min(sizes) < 0.8 * max(sizes)
