"""What CSV files and workbooks share: a header, perhaps under a title, and rows of text."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from engine.datasets.sources import RawRow
from engine.errors import InputError

Line = tuple[str, list[str]]
"""Where the line is, and its cells."""

LOOKED_AT = 12
"""The lines at the top, by which a table's shape is told."""


def rows_under_header(lines: Iterable[Line]) -> Iterator[RawRow]:
    filled = (line for line in lines if "".join(line[1]).strip())
    top = list(islice(filled, LOOKED_AT))
    # A title has only its first cell, and stands above a line with more.
    titles = next((n for n, (_, cells) in enumerate(top) if "".join(cells[1:]).strip()), 0)
    rows = chain(top[titles:], filled)
    origin, header = next(rows, ("", []))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{origin}: two columns are called `{repeated[0]}`")
    for origin, cells in rows:
        if len(cells) != len(names):
            raise InputError(f"{origin}: has {len(cells)} cells, and the header {len(names)}")
        yield origin, dict(zip(names, cells, strict=True))
