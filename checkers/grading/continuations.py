"""Finds where a response leaves its own question. Base models go on to invent further ones."""

import re
from collections.abc import Callable
from itertools import islice

from engine.api.models import Completion, with_answer

# A pattern that begins with a newline is found many times as fast as one with `^`.
_HEADING = re.compile(r"\n[ #*]{0,8}(?:Question|Problem|Q)(?: ?\d+)?\**:")
_HEADINGS_TRIED = 4


def before_next_question(reply: Completion, is_another: Callable[[str, str], bool]) -> Completion:
    """The reply up to a heading of which `is_another(before, after)` holds.

    That part is whole, even if a token limit cut off what came after it.
    """
    text = reply.answer
    for heading in islice(_HEADING.finditer(f"\n{text}"), _HEADINGS_TRIED):
        if is_another(before := text[: heading.start()], text[heading.end() - 1 :]):
            return with_answer(Completion(reply.text), before)
    return reply
