"""A rating in a judge's reply. Each reader gives `None` unless it is on the scale."""

import re

# A comma is a decimal one only before a 5, as "1,2" is more likely a list.
_RATING = r"""
    ([-\u2212]? \d{1,9} (?: \.\d{1,9} | ,5 )?)
    (?: [\s*_\]()]* (?: / | out\ of ) [\s*_]* (\d{1,9}) )?
"""
_OPENING = re.compile(
    _RATING + r"(?! [\d/] | [.,]\d | \ ?(?:-|\u2013|to|or)\ ?\d )", re.IGNORECASE | re.VERBOSE
)
_CLOSING = re.compile(
    r"(?<![A-Za-z\d/\-\u2212\u2013]) (?<!\d\ to\ ) (?<!\d\ or\ )"  # not in a word or a range
    r"(?<![\d\s]\.) (?<!^\.) (?<!\d,)"  # nor the end of another number
    + _RATING
    + r"(?: </\w+> | [^\w%?？;；,，:：] | _ )* \Z",  # nor in a question or an unfinished sentence
    re.IGNORECASE | re.VERBOSE,
)
_CHARACTERS_READ = 80


def opening_rating(text: str, low: float, high: float) -> float | None:
    return _on_scale(_OPENING.match(text), low, high)


def closing_rating(text: str, low: float, high: float) -> float | None:
    text = text.rstrip()
    return _on_scale(_CLOSING.search(text, max(0, len(text) - _CHARACTERS_READ)), low, high)


def _on_scale(found: re.Match[str] | None, low: float, high: float) -> float | None:
    """`7/10` is 7, if 10 is the top."""
    if not found or float(found[2] or high) != high:
        return None
    value = float(found[1].replace(",", ".").replace("\u2212", "-"))
    return value if low <= value <= high else None
