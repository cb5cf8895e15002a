"""Settles the clear cases among numbers and arithmetic, which most are, with no other process."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from checkers.maths.arithmetic import Member, members_of

_NUMBER = re.compile(
    r"(?:\\?\$)?(-?(?:[1-9]\d{0,2}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?)\$?", re.ASCII
)
_WORD = re.compile(r"\\text\{ ?([A-Za-z]{2,})\}|([A-Za-z]{4,}|(?i:yes|no|odd))")
_ANY_WORD = re.compile(r"(?:\\text\{ ?)?([A-Za-z]{2,})\}?")
SURELY_APART = 1e-4  # Math-Verify rounds to six places


class Comparison(NamedTuple):
    is_equal: bool | None
    """`None` if the gold cannot be parsed."""
    value: str
    """The same for most ways of writing one answer, so that samples can vote."""


def is_plain(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or members_of(text))


def compare(gold: str, answer: str) -> Comparison | None:
    """`None` if it takes Math-Verify to tell."""
    if (first := _NUMBER.fullmatch(gold)) and (second := _NUMBER.fullmatch(answer)):
        a, b = (Decimal(each[1].replace(",", "")) for each in (first, second))
        return None if 0 < abs(a - b) < SURELY_APART else Comparison(a == b, value_of(float(b)))
    if (word := _WORD.fullmatch(gold)) and (said := _ANY_WORD.fullmatch(answer)):
        # As products of letters, `seat` would equal `east`.
        return Comparison((word[1] or word[2]).casefold() == said[1].casefold(), said[1].casefold())
    if not ((expected := members_of(gold)) and (given := members_of(answer))):
        return None
    is_same = sorted(expected) == sorted(given)
    if not (is_same or _has_a_stray(expected, given) or _has_a_stray(given, expected)):
        return None
    spelt = (" ".join(map(value_of, member.values)) for member in given)
    return Comparison(is_same, ", ".join(sorted(spelt)))


def _has_a_stray(members: Sequence[Member], others: Sequence[Member]) -> bool:
    """Whether one of their values is far from all of the others'."""
    theirs = [value for member in others for value in member.values]
    return not all(
        any(math.isclose(value, each, rel_tol=1e-7, abs_tol=SURELY_APART) for each in theirs)
        for member in members
        for value in member.values
    )


def value_of(number: float) -> str:
    return f"{number + 0.0:.6g}" if abs(number) < 1 else f"{round(number, 6):.15g}"
