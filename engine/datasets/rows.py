"""Rows from a file, the Hub or the caller, checked on entry and named by where they came from."""

import json
import math
import re
from collections import Counter
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from contextlib import closing
from functools import partial
from itertools import islice
from os import PathLike, fspath
from typing import Any, Generic, TypeAlias, TypeVar

import anyio
import anyio.lowlevel
import msgspec
from msgspec import Struct

from engine.datasets.columns import Columns, Renaming, folded
from engine.datasets.frames import as_rows
from engine.datasets.nesting import check_nesting
from engine.datasets.sources import Location, raw_rows
from engine.errors import InputError
from engine.files import not_utf8
from engine.threads import in_thread

T = TypeVar("T")

Dataset: TypeAlias = (
    str | PathLike[str] | Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]
)

_Rename: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
_FIELDS = msgspec.json.Decoder(dict)
_ROWS_PER_HOP = 1024
_TEXT_PER_HOP = 2**18  # so that rows are used before they leave the processor's cache


def can_be_read_twice(value: object) -> bool:
    """False for a stream of rows, such as a generator, which reading uses up."""
    return isinstance(value, Sized) or not isinstance(value, Iterable | AsyncIterable)


class Row(Struct, Generic[T]):
    value: T
    number: int
    """From 1, not counting blank lines."""
    origin: str
    all_text: bool = False
    """It is from a table that has no types, such as CSV."""
    source: str | Mapping[str, Any] = ""
    """The whole row as it was read, in JSON or as its fields."""
    is_numbered: bool = False
    """`name` has had to give it its number, which changes when rows are added or moved."""

    def name(self, written: int | float | str | None) -> str:
        """An id for the row's items: the one that is written, or else the row's number."""
        if (name := self.written(written)) is None:
            self.is_numbered = True
        return name or str(self.number)

    def written(self, name: int | float | str | None) -> str | None:
        """An id as text, or `None` if it is blank. Tables turn 7 into 7.0."""
        if type(name) is int:
            return str(name)
        if isinstance(name, str):
            return (self.all_text and as_whole(name)) or name or None
        return None if is_null(name) else as_whole(name)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {problem}")


def as_whole(value: object) -> str:
    """The value as text, with 7.0 as 7."""
    return found[1] if (found := _WHOLE_NUMBER.fullmatch(text := str(value))) else text


def is_null(value: object) -> bool:
    """Whether it is `None`, or the NaN that data frames write for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


class Data:
    """What `Benchmark.items` reads through. Each pass over the items gets a new one."""

    def __init__(
        self,
        columns: Columns | None = None,
        on_skip: Callable[[Row[Any], str], None] | None = None,
        first_row: int = 1,
        config: tuple[Dataset | None, str | None] = (None, None),
    ) -> None:
        """`config` is the run's data set, or `None` for its default one, and its Hub config."""
        self.row: Row[Any] | None = None
        """The row that was read last, which the run keeps with each item that is yielded."""
        self.revisions: dict[str, str] = {}
        self.skipped: Counter[str] = Counter()
        self.layouts: dict[str, None] = {}
        self.renaming = Renaming(columns) if columns else None
        self._on_skip = on_skip
        self._first_row = first_row
        self._config = config

    def skip(self, reason: str) -> None:
        """Count a row that will not become an item. The summary shows each reason's count."""
        self.skipped[reason] += 1
        if self._on_skip and self.row:
            self._on_skip(self.row, reason)

    def aside(self) -> "Data":
        """For a look ahead at the rows, which leaves no trace in the run."""
        other = Data(first_row=self._first_row, config=self._config)
        other.renaming = self.renaming
        return other

    def renamed(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """Apply `columns` to an object that is nested inside a row, and is a row of its own."""
        return self.renaming.apply_within(fields) if self.renaming else fields

    def note_layout(self, layout: str | None) -> None:
        """Record how rows were understood. The summary says "The rows were read as" this."""
        if layout:
            self.layouts[layout] = None

    def rows(
        self,
        dataset: Dataset | None,
        kind: type[T],
        *,
        columns: Collection[str] = (),
        **where: Any,
    ) -> AsyncIterator[Row[T]]:
        """Read rows as `kind`. If that is `dict`, `columns` lists the names that you look for.

        The other keywords are those of `Location`, such as a Hub set's `split` and `revision`.
        """
        if dataset is None:
            raise InputError("`dataset` is required: a file, a Hub id or an iterable of rows")
        known, rename = columns or _fields_of(kind), None
        if renaming := self.renaming:
            rename = partial(renaming.apply, names=renaming.for_reader(known), keep=not known)
            known = (*renaming.sources, *known)
        if isinstance(dataset, str | PathLike):
            if self._config[1] and self._config[0] in (None, dataset):
                where["config"] = self._config[1]
            location = Location(name=fspath(dataset), columns=known, skipped=self.skipped, **where)
            return self._stored_rows(location, kind, rename)
        dataset = as_rows(dataset)
        if isinstance(dataset, Mapping) or not isinstance(dataset, Iterable | AsyncIterable):
            raise InputError(
                "a data set is a path, a Hub id, a frame or an iterable of rows, "
                f"not {type(dataset).__name__}"
            )
        return self._given_rows(dataset, kind, rename)

    async def _stored_rows(
        self, location: Location, kind: type[T], rename: _Rename | None
    ) -> AsyncIterator[Row[T]]:
        with closing(_chunks(location, kind, rename)) as chunks:
            while chunk := await in_thread(next, chunks, None):
                if location.commit:
                    self.revisions[location.name] = location.commit
                self.note_layout(location.layout)
                for row in chunk:
                    self.row = row
                    yield row
        self.row = None

    async def _given_rows(
        self, rows: Iterable[Any] | AsyncIterable[Any], kind: type[T], rename: _Rename | None
    ) -> AsyncIterator[Row[T]]:
        number = self._first_row - 1
        async for source in rows if isinstance(rows, AsyncIterable) else _as_async(rows):
            number += 1
            origin, fields = f"row {number}", source
            check_nesting(source, origin)
            if rename:
                fields = rename(_convert(fields, dict[str, Any], origin, strict=True))
            value = _convert(fields, kind, origin, strict=True)
            self.row = row = Row(value, number, origin, source=source)
            yield row
            if number % 32 == 0:
                await anyio.lowlevel.checkpoint()
        self.row = None


def read_rows(dataset: str | PathLike[str], kind: type[T], **where: Any) -> Iterator[Row[T]]:
    """As `Data.rows`, for code that has no event loop. It blocks."""
    for chunk in _chunks(
        Location(name=fspath(dataset), **{"columns": _fields_of(kind), **where}), kind
    ):
        yield from chunk


async def _as_async(rows: Iterable[T]) -> AsyncIterator[T]:
    for row in rows:
        yield row


def _fields_of(kind: type) -> tuple[str, ...]:
    return getattr(kind, "__struct_encode_fields__", ())


def _chunks(
    location: Location, kind: type[T], rename: _Rename | None = None
) -> Generator[list[Row[T]], None, None]:
    """Decoded rows, in chunks that are large enough to be worth a call to a thread."""
    decoder = msgspec.json.Decoder(kind)
    chunk: list[Row[T]] = []
    size = 0
    header: dict[str, str] = {}
    for number, (origin, raw) in enumerate(raw_rows(location), 1):
        check_nesting(raw, origin)
        size += _size_of(source := raw)
        if location.all_text and not isinstance(raw, str):
            header = _header(raw, location) if number == 1 else header
            raw = {header.get(name, name): cell for name, cell in raw.items()} if header else raw
        if rename:
            raw = rename(_decode(raw, _FIELDS, dict, origin) if isinstance(raw, str) else raw)
        if isinstance(raw, str):
            value = _decode(raw, decoder, kind, origin)
        else:
            value = _convert(raw, kind, origin, strict=not location.all_text)
        chunk.append(Row(value, number, origin, location.all_text, source))
        if len(chunk) == _ROWS_PER_HOP or size > _TEXT_PER_HOP:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _size_of(raw: str | Mapping[str, Any]) -> int:
    if isinstance(raw, str):
        return len(raw)
    return sum([len(value) for value in raw.values() if isinstance(value, str)])


def _header(first: Mapping[str, Any], location: Location) -> dict[str, str]:
    """Match headers such as `ID` or `Response A` to known names. An exact match comes first."""
    known = list(location.columns)
    absent = {folded(name): name for name in reversed(known) if name not in first}
    meant = {
        name: absent[folded(name)] for name in first if name not in known and folded(name) in absent
    }
    if len(set(meant.values())) < len(meant):
        [(repeated, _)] = Counter(meant.values()).most_common(1)
        raise InputError(f"{location.name}:1: two columns are called `{repeated}`")
    if known and not meant and first.keys().isdisjoint(known):
        raise InputError(
            f"{location.name}: the first line must be the header, with names that are known or "
            f"given in --columns{fields_present(first)}"
        )
    return meant


def _decode(text: str, decoder: "msgspec.json.Decoder[T]", kind: type[T], origin: str) -> T:
    try:
        return decoder.decode(text)
    except UnicodeError:
        raise not_utf8(origin) from None
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        fields = json.loads(text)  # Python and pandas write NaN, which strict JSON lacks
    except (ValueError, RecursionError) as error:
        problem = re.sub(r"line \d+ (column \d+).*", r"\1", str(error))
        is_meant_as_json = "{" in text or ".json" in origin
        advice = "" if is_meant_as_json else "; a table's name must end in .csv or .tsv"
        raise InputError(f"{origin}: not one JSON object on one line ({problem}){advice}") from None
    return _convert(fields, kind, origin, strict=True)


def _convert(fields: object, kind: type[T], origin: str, *, strict: bool) -> T:
    try:
        return msgspec.convert(fields, kind, strict=strict)
    except msgspec.ValidationError as error:
        if not isinstance(fields, Mapping):
            raise InputError(f"{origin}: {error}") from None
        if gaps := _gaps_in(fields, kind, strict=strict):
            given = {name: value for name, value in fields.items() if name not in gaps}
            return _convert(given, kind, origin, strict=strict)
        raise InputError(f"{origin}: {error}{fields_present(fields)}") from None
    except UnicodeError:
        raise not_utf8(origin) from None


def _gaps_in(fields: Mapping[str, Any], kind: type, *, strict: bool) -> set[str]:
    """The optional fields that stand for no value, as a table cannot leave one out of a row."""
    gaps = set()
    for field in msgspec.structs.fields(kind) if _fields_of(kind) else ():
        value = fields.get(field.encode_name, msgspec.UNSET)
        if not field.required and (is_null(value) or (not strict and value == "")):
            try:
                msgspec.convert(value, field.type, strict=strict)
            except msgspec.ValidationError:
                gaps.add(field.encode_name)
    return gaps


def as_json_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a row's values, such as Parquet's arrays and dates, to JSON's types."""
    plain: dict[str, Any] = msgspec.to_builtins(fields, str_keys=True, enc_hook=as_plain)
    return plain


def as_plain(value: Any) -> Any:
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    return f"<{type(value).__name__}>"  # such as an image, whose repr may differ on a resume


def fields_present(fields: Mapping[str, object]) -> str:
    """List a row's fields for an error message, so that a misspelt name can be seen."""
    if not fields:
        return ""
    if all(isinstance(value, Mapping) for value in fields.values()):
        return '; if this is a whole data frame, save it with orient="records"'
    return f"; the row has: {', '.join(repr(name)[:40] for name in islice(fields, 12))}"
