"""CSV with a header line, separated by commas, semicolons or tabs."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from adapters.sources.table import LOOKED_AT, Line, rows_under_header
from adapters.sources.text import lines, open_text
from engine.datasets.sources import MAX_LINE, Location, RawRow
from engine.errors import InputError
from engine.files import not_utf8

_SEPARATORS = "\t;,"  # where two fit, the rarer in prose is meant


def read(location: Location) -> Iterator[RawRow]:
    path, location.all_text = location.name, True
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    with open_text(path) as file:
        yield from rows_under_header(_lines(lines(file, path), path))


def _lines(text: Iterator[str], path: str) -> Iterator[Line]:
    top = list(islice(text, LOOKED_AT))
    if top and top[0].lower().startswith("sep="):  # Excel's own line
        top[0] = "\n"
    separator = max(_SEPARATORS, key=lambda each: _fit(top, each))
    is_spaced = f"{separator} " in next((line for line in top if separator in line), "")
    reader = csv.reader(
        chain(top, text), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    origin = f"{path}:1"
    try:
        for cells in reader:
            "".join(cells).encode()
            yield origin, cells
            origin = f"{path}:{reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{origin}: not valid CSV: {error}") from None
    except UnicodeError:
        raise not_utf8(origin) from None


def _fit(top: list[str], separator: str) -> tuple[bool, int]:
    """Whether it splits the first line, and how many lines it gives one number of cells."""
    widths = [len(cells) for cells in csv.reader(top, delimiter=separator) if cells]
    counts = Counter(width for width in widths if width > 1)
    is_even = bool(widths) and counts[widths[0]] >= len(widths) - 1 and widths[0] > 1
    return is_even, max(counts.values(), default=0)
