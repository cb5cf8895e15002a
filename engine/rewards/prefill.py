"""Tells from a trainer's batch that its chat template began the reasoning.

A prompt that is a list of messages does not show what the template added. A completion that closes
reasoning which it never opened does, and then those that never close it have no answer.
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from engine.api.reasoning import MARKERS

_OUTWEIGHED_BY = 4
"""A policy that does not reason may write a stray marker, which must not cost the others all."""


class Prefill:
    def __init__(self) -> None:
        self._opening = ""

    def restored(
        self, prompts: Sequence[Any], completions: Sequence[Any], token_ids: Any
    ) -> Sequence[Any]:
        """The completions, with the opening marker before each that is still reasoning."""
        pairs = zip(prompts, completions, strict=True)
        texts = ["" if isinstance(prompt, str) else _text_of(each) for prompt, each in pairs]
        if not (opening := self._opening_in(texts, _lengths(token_ids, len(texts)))):
            return completions
        return [
            _begun(each, opening) if text and MARKERS[opening] not in text else each
            for text, each in zip(texts, completions, strict=True)
        ]

    def _opening_in(self, texts: Sequence[str], lengths: Sequence[int]) -> str:
        signs = Counter(filter(None, map(_closed_unopened, texts)))
        if not signs:  # if the token limit cut them all off, only earlier batches can tell
            return self._opening if len(lengths) > 1 and len(set(lengths)) == 1 else ""
        [(opening, count)] = signs.most_common(1)
        longest = max(lengths, default=0)
        against = sum(
            text.lstrip().startswith(opening) or (length < longest and MARKERS[opening] not in text)
            for text, length in zip(texts, lengths or [0] * len(texts), strict=True)
            if text
        )
        self._opening = opening if against <= _OUTWEIGHED_BY * count else ""
        return self._opening


def _closed_unopened(text: str) -> str | None:
    found = (first for first, last in MARKERS.items() if last in text and first not in text)
    return next(found, None)


def _text_of(completion: object) -> str:
    """That of its last turn, or nothing if the trainer has already set the reasoning apart."""
    if isinstance(completion, list | tuple) and completion and isinstance(completion[-1], Mapping):
        turn = completion[-1]
        completion = "" if turn.get("reasoning_content") else turn.get("content")
    return completion if isinstance(completion, str) else ""


def _begun(completion: Any, opening: str) -> Any:
    if isinstance(completion, str):
        return opening + completion
    *earlier, last = completion
    return [*earlier, {**last, "content": opening + last["content"]}]


def _lengths(token_ids: Any, count: int) -> list[int]:
    is_given = isinstance(token_ids, Sequence) and len(token_ids) == count
    return [len(each) if isinstance(each, Sized) else 0 for each in token_ids] if is_given else []
