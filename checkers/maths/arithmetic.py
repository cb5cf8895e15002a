"""Works out answers that are only arithmetic: one value, or a list of values and tuples.

It takes microseconds where a full parser takes milliseconds, and gives up at anything that could
be read in two ways.
"""

import math
import re
from collections import deque
from typing import NamedTuple

_LONGEST = 400
_DECORATION = re.compile(r"\\left|\\right|\\[,; ]|\^\{\\circ\}|\^\\circ|(?<!\\)\$")
_TOKEN = re.compile(r"\d+(?:\.\d+)?|\\[a-zA-Z]+|\S", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"\d,\d{3}(?!\d)")


class Member(NamedTuple):
    tokens: str
    values: tuple[float, ...]
    """Several, if it is a tuple."""


def members_of(text: str) -> list[Member] | None:
    if len(text) > _LONGEST or _MAY_BE_THOUSANDS.search(text):
        return None
    tokens = _TOKEN.findall(_DECORATION.sub(" ", text).replace(r"\dfrac", r"\frac"))
    try:
        return [_member(each) for each in _between_commas(tokens)]
    except (ValueError, IndexError, ArithmeticError, RecursionError):
        return None


def _member(tokens: list[str]) -> Member:
    is_tuple = "," in tokens and (tokens[0], tokens[-1]) == ("(", ")")
    parts = _between_commas(tokens[1:-1]) if is_tuple else [tokens]
    return Member(" ".join(tokens), tuple(_Reader(each).whole() for each in parts))


def _between_commas(tokens: list[str]) -> list[list[str]]:
    parts, depth = [list[str]()], 0
    for token in tokens:
        depth += (token in "({") - (token in ")}")
        if token == "," and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


class _Reader:
    def __init__(self, tokens: list[str]) -> None:
        self._tokens = deque([*tokens, "end"])

    def whole(self) -> float:
        if not math.isfinite(value := self._sum("end")):
            raise OverflowError
        return value

    def _sum(self, closing: str) -> float:
        terms = [] if self._tokens[0] in ("+", "-") else [self._product()]
        while sign := self._take("+", "-"):
            terms.append(-self._product() if sign == "-" else self._product())
        self._expect(closing)
        if len(terms) > 1 and max(map(abs, terms)) > 1e6 * abs(math.fsum(terms)):
            raise ArithmeticError  # the terms cancel, and what is left may be rounding
        return math.fsum(terms)

    def _product(self) -> float:
        value = self._power()
        while self._take(r"\cdot", r"\times") or self._tokens[0] in (r"\sqrt", r"\pi"):
            value *= self._power()
        return value / self._power() if self._take("/") else value

    def _power(self) -> float:
        base = self._atom()
        if not self._take("^"):
            return base
        digit = self._take(*"0123456789")
        return math.pow(base, float(digit) if digit else self._braced())

    def _atom(self) -> float:
        match token := self._tokens.popleft():
            case "(":
                return self._sum(")")
            case r"\frac":
                return self._braced() / self._braced()
            case r"\sqrt":
                return math.sqrt(self._braced())
            case r"\pi":
                return math.pi
        return float(token)

    def _braced(self) -> float:
        self._expect("{")
        return self._sum("}")

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.popleft() if self._tokens[0] in wanted else None

    def _expect(self, wanted: str) -> None:
        if not self._take(wanted):
            raise ValueError
