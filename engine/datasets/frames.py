"""Data frames, Arrow tables and Hugging Face data sets as rows, by way of Arrow's interface."""

import sys
from collections.abc import Iterator, Sized
from typing import Any

from engine.errors import InputError

_ROWS_PER_BATCH = 1024
_UNNAMED_INDEX = "__index_level_"


class Frame:
    """A table's rows, which can be read again and again."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not _is_data_set(self._table):
            return _rows_in(self._table.to_batches(_ROWS_PER_BATCH))
        if self._table.format["type"] == "custom":  # its table lacks what `with_transform` does
            return map(dict, self._table)
        # It may be a shuffled part of a table that is on disk.
        return _rows_in(self._table.with_format("arrow").iter(_ROWS_PER_BATCH))


def is_frame(value: object) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") or _is_data_set(value)


def as_rows(value: Any) -> Any:
    """A frame as an iterable of rows, and any other value as it is. This may block."""
    if not is_frame(value):
        return value
    if _is_data_set(value):
        return Frame(value)
    import pyarrow

    try:
        if isinstance(value, Sized):
            return Frame(pyarrow.table(value))
        return _rows_in(pyarrow.RecordBatchReader.from_stream(value))
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise InputError(
            f"the frame cannot be read as a table: {cause}. Give each column one type and one "
            'name, or give its rows instead, such as `frame.to_dict("records")`'
        ) from None


def _is_data_set(value: object) -> bool:
    """`datasets` is slow to import, and whoever has one of its sets has imported it."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _rows_in(batches: Any) -> Iterator[dict[str, Any]]:
    for batch in batches:
        # pandas adds the positions that the rows had before they were filtered.
        own = [name for name in batch.schema.names if not name.startswith(_UNNAMED_INDEX)]
        yield from batch.select(own).to_pylist()
