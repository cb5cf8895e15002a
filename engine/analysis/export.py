"""Results, or the user's own rows with their verdicts, as a table for a spreadsheet or a frame."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import msgspec
from msgspec import Struct

from engine.analysis.items import description_of, detail_text, kind_of, score_shown
from engine.analysis.kept import Inputs, ItemReader, Kept
from engine.api.descriptions import Description, as_text
from engine.api.records import Result, not_run
from engine.errors import InputError
from engine.storage.folder import SavedRun
from engine.storage.log import Log
from engine.text import as_cell

if TYPE_CHECKING:
    import pyarrow

Row = dict[str, Any]

_RESULT_COLUMNS = {
    "run": "string",
    "id": "string",
    "attempt": "int64",
    "subset": "string",
    "group": "string",
    "status": "string",
    "score": "double",
    "reference_score": "double",
    "input_tokens": "int64",
    "output_tokens": "int64",
    "cost": "double",
    "error": "string",
    "reply": "string",
    "detail": "string",
    "verdict": "string",
    "input": "string",
    "prompt": "string",
}
_ADDED_COLUMNS = ("engine_status", "engine_verdict", "engine_score", "engine_reply")
_ITEM_COLUMNS = ("engine_id", "engine_attempt")
_ROWS_PER_GROUP = 2048
_MOST_EXACT = 2**53
"""A column of floats cannot hold a greater integer."""

_encode = msgspec.json.Encoder().encode


class Export(Struct):
    columns: Sequence[str]
    rows: Callable[[], Iterator[Row]]
    """May be called more than once. A row can lack some of the columns."""
    types: Mapping[str, str] = {}
    """Arrow's names for the types that need not be inferred."""


def of_results(runs: Sequence[SavedRun]) -> Export:
    def rows() -> Iterator[Row]:
        for run in runs:
            with ItemReader(run, None) as kept:
                for result in run.results:
                    cells = _cells(run, result, kept.get(result, with_replies=False))
                    yield dict(zip(_RESULT_COLUMNS, cells, strict=True))

    return Export(list(_RESULT_COLUMNS), rows, _RESULT_COLUMNS)


def _cells(run: SavedRun, r: Result, kept: Kept) -> tuple[object, ...]:
    item = (str(run.path), r.id, r.attempt, r.subset, r.group)
    usage = (r.usage.input_tokens, r.usage.output_tokens, r.usage.cost)
    said = description_of(kind_of(run.manifest), r)
    prompts = [asked.messages for asked in kept.asked] or None
    texts = (None if v is None else as_text(v) for v in (said.verdict, kept.data, prompts))
    outcome = (r.status, score_shown(r, said), r.reference_score)
    return (*item, *outcome, *usage, r.error, said.reply, detail_text(r), *texts)


def of_rows(run: SavedRun, spool: Log) -> Export:
    """The user's rows with our columns. They wait in `spool` until all columns are known."""
    own: dict[str, None] = {}
    added = dict.fromkeys(_ADDED_COLUMNS)
    has_repeats = False
    with closing(Inputs(run)) as inputs:
        for row, is_repeat, columns in _labelled(run, inputs):
            own |= dict.fromkeys(row)
            added |= dict.fromkeys(columns)
            has_repeats |= is_repeat
            spool.append((row, columns))
    ours = [name for name in added if has_repeats or name not in _ITEM_COLUMNS]
    renamed = {name: _free_name(name, {*own, *ours}) for name in own if name in ours}

    def rows() -> Iterator[Row]:
        for row, columns in spool.records(tuple[Row, Row]):
            theirs = {renamed.get(name, name): v for name, v in row.items()} if renamed else row
            yield theirs | {name: columns.get(name) for name in ours}

    names = [*(renamed.get(name, name) for name in own), *ours]
    return Export(names, rows, {"engine_score": "double", "engine_reply": "string"})


def _free_name(name: str, taken: set[str]) -> str:
    """The name, with `earlier_` before it if it is taken, as in rows that are labelled again."""
    return _free_name(f"earlier_{name}", taken) if name in taken else name


def _labelled(run: SavedRun, inputs: Inputs) -> Iterator[tuple[Row, bool, Row]]:
    """Each row, whether it is the same as the last, and the columns to add to it."""
    selection, results = run.results.selected, run.results
    found = last_number = 0
    kind = kind_of(run.manifest)
    for line in inputs.reader:
        columns: Row = {"engine_status": "not_run" if line.skipped is None else "skipped"}
        item = None if line.id is None else selection.get(f"{line.attempt}:{line.id}")
        if item and item.input == line.input:
            found += 1
            result = results.get(item) or not_run(item)
            columns = _added(result, description_of(kind, result, line.data))
        columns |= dict(zip(_ITEM_COLUMNS, (line.id, line.id and line.attempt), strict=True))
        row = line.row
        if not row:  # the item stands for its row, less what we add anyway
            row = line.data
            if isinstance(row, dict):
                row = {name: row[name] for name in row if f"engine_{name}" not in columns}
        is_repeat, last_number = line.number in (0, last_number), line.number
        yield row if isinstance(row, dict) else {"input": row}, is_repeat, columns
    if found < len(selection):
        lack = f"{len(selection) - found:,} of its {len(selection):,} items have no row"
        raise InputError(f"{run.path}: {lack}. {inputs.missing}")


def _added(result: Result, said: Description) -> Row:
    values = (result.status, said.verdict, score_shown(result, said), said.reply or None)
    others = {f"engine_{name}": value for name, value in said.columns.items()}
    if (finish := result.detail.get("finish")) in ("length", "refusal"):
        others["engine_finish"] = finish  # so that whatever grades the file knows it
    return dict(zip(_ADDED_COLUMNS, values, strict=True)) | others


def write_jsonl(export: Export, file: TextIO) -> None:
    file.writelines(f"{_encode(row).decode()}\n" for row in export.rows())


def write_csv(export: Export, file: TextIO) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(as_cell, export.columns))
    writer.writerows([_cell(row.get(name)) for name in export.columns] for row in export.rows())


def _cell(value: object) -> object:
    """The value as CSV holds it. A negative number that is text is not escaped as a formula."""
    if isinstance(value, str) and value[:1] == "-" and value[1:].replace(".", "", 1).isdecimal():
        return value
    return as_text(value) if isinstance(value, list | dict) else as_cell(value)


def write_parquet(export: Export, path: Path) -> None:
    import pyarrow.parquet

    batches = _batches_of(export)
    with pyarrow.parquet.ParquetWriter(path, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def load_rows(run: str | PathLike[str]) -> "pyarrow.Table":
    """A run's own rows with their verdicts, as `engine export --rows` writes them.

    For a frame, call `.to_pandas()` on the table, or give it to `polars.from_arrow`.
    """
    with SavedRun(Path(run).expanduser()) as saved, closing(Log.temporary()) as spool:
        return _batches_of(of_rows(saved, spool)).read_all()


def _batches_of(export: Export) -> "pyarrow.RecordBatchReader":
    """A column whose values have no one type holds their JSON, as text."""
    import pyarrow

    types = _arrow_types(export)
    schema = pyarrow.schema([(name, types[name] or pyarrow.string()) for name in export.columns])

    def column(name: str, group: list[Row]) -> list[Any]:
        values = [row.get(name) for row in group]
        return (
            values
            if types[name] is not None
            else [None if v is None else as_text(v) for v in values]
        )

    batches = (
        pyarrow.record_batch([column(name, group) for name in export.columns], schema=schema)
        for group in _groups(export.rows())
    )
    return pyarrow.RecordBatchReader.from_batches(schema, batches)


def _arrow_types(export: Export) -> dict[str, Any]:
    import pyarrow

    types = {
        name: pyarrow.type_for_alias(export.types.get(name, "null")) for name in export.columns
    }
    inferred = [name for name in export.columns if name not in export.types]
    inexact = set()
    for group in _groups(export.rows()) if inferred else ():
        for name in inferred:
            if types[name] is not None:
                types[name] = _widened(types[name], values := [row.get(name) for row in group])
                if any(type(each) is int and abs(each) > _MOST_EXACT for each in values):
                    inexact.add(name)
    types |= {name: None for name in inexact if str(types[name]) == "double"}
    # Parquet cannot hold an object with no fields.
    return {name: None if "struct<>" in str(kind) else kind for name, kind in types.items()}


def _widened(known: Any, values: list[Any]) -> Any:
    import pyarrow

    try:
        kinds = (known, pyarrow.array(values).type)
        schemas = [pyarrow.schema([("column", kind)]) for kind in kinds]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, OverflowError):
        return None


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    while group := list(islice(remaining, _ROWS_PER_GROUP)):
        yield group
