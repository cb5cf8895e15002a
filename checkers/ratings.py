"""The number that a judge's reply ends in."""

import re

_CLOSING = re.compile(
    r"""
    (?<![A-Za-z\d.,/\-\u2212\u2013]) (?<!\d\ to\ ) (?<!\d\ or\ )  # no part of a word or a range
    ([-\u2212]? \d{1,9} (?: \.\d{1,9} | ,\d{1,2} )?)
    (?: [\s*_\])]* (?: / | out\ of ) [\s*_]* (\d{1,9}) )?
    (?: </\w+> | [^\w%] | _ )* \Z
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CHARACTERS_READ = 80


def closing_rating(answer: str, low: float, high: float) -> float | None:
    """`None` unless it is on the scale. `7/10` is 7, if 10 is the top."""
    answer = answer.rstrip()
    found = _CLOSING.search(answer, max(0, len(answer) - _CHARACTERS_READ))
    return on_scale(found[1], found[2], low, high) if found else None


def on_scale(number: str, out_of: str | None, low: float, high: float) -> float | None:
    value = float(number.replace(",", ".").replace("\u2212", "-"))
    return value if low <= value <= high and float(out_of or high) == high else None
