"""Compares what a program printed with what it should have."""

import re
from decimal import Decimal

from checkers.code.inside.equality import is_close

_NUMBER = re.compile(r"[+-]?(?:0|[1-9]\d*)(?P<fraction>\.\d*)?(?P<exponent>[eE][+-]?\d{1,3})?")


def is_same_output(actual: str, expected: str) -> bool:
    """Every line counts, but not the space around it. Only a float that is expected may be near."""
    ours, theirs = _lines(actual), _lines(expected)
    return ours == theirs or (len(ours) == len(theirs) and all(map(_is_same_line, ours, theirs)))


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().split("\n")]


def _is_same_line(actual: str, expected: str) -> bool:
    if actual == expected:
        return True
    ours, theirs = actual.split(), expected.split()
    is_drawing = not any(map(_NUMBER.fullmatch, theirs))  # in which spaces may matter
    return not is_drawing and len(ours) == len(theirs) and all(map(_is_same_word, ours, theirs))


def _is_same_word(actual: str, expected: str) -> bool:
    if actual == expected:
        return True
    if not (_NUMBER.fullmatch(actual) and (number := _NUMBER.fullmatch(expected))):
        return False
    if number["fraction"] or number["exponent"]:
        return is_close(float(actual), float(expected))
    return Decimal(actual) == Decimal(expected)
