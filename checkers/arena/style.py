"""What an answer looks like, apart from what it says."""

import re
from typing import NamedTuple

_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
# A pattern that begins with a newline is found many times as fast as one with `^`.
_HEADER = re.compile(r"\n {0,3}#{1,6}[ \t]")
_LIST_ITEM = re.compile(r"\n[ \t]*(?:[-*+]|\d{1,9}[.)])[ \t]")
_BOLD = re.compile(r"\*\*[^*\n]+\*\*|__[^_\n]+__")


class Style(NamedTuple):
    length: int
    """In characters."""
    headers: int
    list_items: int
    bold: int


def style_of(answer: str) -> Style:
    """Markdown is counted outside code fences."""
    prose = "\n" + _FENCED.sub("", answer)
    bold = _BOLD.findall(prose) if "*" in prose or "_" in prose else ()
    return Style(
        len(answer), len(_HEADER.findall(prose)), len(_LIST_ITEM.findall(prose)), len(bold)
    )
