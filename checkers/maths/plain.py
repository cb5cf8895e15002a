"""Compares plain numbers, which most answers are, with no parser and no other process."""

import re
from decimal import Decimal
from typing import NamedTuple

_NUMBER = re.compile(
    r"(?:\\?\$)?(-?(?:[1-9]\d{0,2}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?)\$?", re.ASCII
)
_SURELY_APART = Decimal("0.00001")  # Math-Verify rounds to six places


class Comparison(NamedTuple):
    is_equal: bool | None
    """`None` if the gold cannot be parsed."""
    value: str
    """The same for most ways of writing one answer, so that samples can vote."""


def number_in(text: str) -> Decimal | None:
    return Decimal(found[1].replace(",", "")) if (found := _NUMBER.fullmatch(text)) else None


def compare(gold: str, answer: str) -> Comparison | None:
    """`None` if it takes Math-Verify to tell."""
    expected, given = number_in(gold), number_in(answer)
    if expected is None or given is None or 0 < abs(expected - given) < _SURELY_APART:
        return None
    return Comparison(expected == given, value_of(float(given)))


def value_of(number: float) -> str:
    return f"{number + 0.0:.6g}" if abs(number) < 1 else f"{round(number, 6):.15g}"
