"""Marks the part of a prompt that Anthropic should cache.

Writing to the cache costs a quarter more than plain input, and reading costs a tenth. So only a
prefix that different requests share is marked. Identical requests, such as votes, do not count:
they are sent together, and each would write.
"""

from collections.abc import Sequence
from typing import Any

from engine.api.models import Message
from engine.text import shared_opening

_MARK = {"type": "ephemeral"}
_SHORTEST = 2000  # characters: no model caches fewer than 512 tokens
_MISSES_BEFORE_STARTING_OVER = 256

Turn = Message | dict[str, Any]


class CacheMarks:
    """Learns the prefix that one model's requests share, from the requests themselves."""

    def __init__(self) -> None:
        self._first: Sequence[Message] = ()
        self._shared: tuple[int, int] | None = None
        """Where the prefix ends: the number of a turn, and a place in its text."""
        self._misses = 0

    def mark(self, turns: Sequence[Message]) -> Sequence[Turn]:
        """The turns, with a mark after the shared prefix. The first turn is the system prompt."""
        if sum(len(turn.content) for turn in turns) < _SHORTEST:
            return turns
        if (end := self._prefix_end(turns)) is None:
            return turns
        number, place = end
        text = turns[number].content
        blocks = [{"type": "text", "text": text[:place], "cache_control": _MARK}]
        if text[place:]:
            blocks.append({"type": "text", "text": text[place:]})
        marked = {"role": turns[number].role, "content": blocks}
        return [*turns[:number], marked, *turns[number + 1 :]]

    def _prefix_end(self, turns: Sequence[Message]) -> tuple[int, int] | None:
        if not self._first or self._misses > _MISSES_BEFORE_STARTING_OVER:
            self._first, self._shared, self._misses = turns, None, 0
        if turns == self._first:
            # Until there is another request to compare, a system prompt is taken to repeat.
            system = len(turns[0].content)
            return self._shared or ((0, system) if system >= _SHORTEST else None)
        end = _common_end(self._first, turns)
        if end and sum(len(turn.content) for turn in turns[: end[0]]) + end[1] >= _SHORTEST:
            self._shared, self._misses = min(end, self._shared or end), 0
            return self._shared
        self._misses += 1
        return None


def _common_end(ours: Sequence[Message], theirs: Sequence[Message]) -> tuple[int, int] | None:
    """The end of the last whole line that two conversations share."""
    end = None
    for number, (a, b) in enumerate(zip(ours, theirs, strict=False)):
        if a != b:
            shared = shared_opening([a.content, b.content]) if a.role == b.role else ""
            place = shared.rfind("\n") + 1
            # The API refuses a block that is only white space.
            has_two_parts = shared[:place].strip() and b.content[place:].strip()
            return (number, place) if has_two_parts else end
        if a.content.strip():
            end = (number, len(a.content))
    return end
