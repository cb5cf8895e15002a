"""A spreadsheet's one sheet, with the cells that it would have if it were saved as CSV."""

from collections.abc import Iterator

from python_calamine import CalamineError, CalamineWorkbook

from adapters.sources.table import rows_under_header
from engine.datasets.rows import as_whole
from engine.datasets.sources import Location, RawRow
from engine.errors import InputError


def read(location: Location) -> Iterator[RawRow]:
    path, location.all_text = location.name, True
    try:
        with CalamineWorkbook.from_path(path) as book:
            every = (book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names)
            sheets = [sheet for sheet in every if sheet.height]
    except CalamineError as error:
        raise InputError(f"{path}: cannot be read as a workbook: {error}") from None
    if len(sheets) > 1:
        names = ", ".join(repr(sheet.name) for sheet in sheets)
        raise InputError(f"{path}: has several sheets ({names}); save the one to read by itself")
    for sheet in sheets:
        first = sheet.start[0] + 1 if sheet.start else 1
        yield from rows_under_header(
            (f"{path}: row {number}", list(map(_text, cells)))
            for number, cells in enumerate(sheet.to_python(), first)
        )


def _text(cell: object) -> str:
    """A workbook holds every number as a float."""
    return as_whole(cell) if isinstance(cell, float) else str(cell)
