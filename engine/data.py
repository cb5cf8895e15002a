"""Rows from a file, the Hub or the caller, checked on entry and named by where they came from."""

import json
import math
import re
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import anyio
import anyio.lowlevel
import msgspec
from msgspec import Struct

from engine import plugins
from engine.errors import InputError
from engine.files import not_utf8

T = TypeVar("T")

Dataset: TypeAlias = (
    str | PathLike[str] | Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]
)
RawRow: TypeAlias = tuple[str, str | Mapping[str, Any]]
"""What a source yields: where the row is, and its JSON text or its fields."""

MAX_LINE = 32 * 2**20

_COMPRESSED = {".gz", ".bz2", ".xz", ".zst"}
_FORMATS = {"jsonl": "json", "ndjson": "json", "tsv": "csv", "pq": "parquet"}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_ROWS_PER_HOP = 1024
_TEXT_PER_HOP = 4 * 2**20


class Location(Struct, kw_only=True):
    """What a source is asked to read. It fills in the two fields that only it can know."""

    name: str
    split: str | None = None
    file: str | None = None
    """One file of a Hub set, to be read instead of its splits."""
    revision: str | None = None
    token: str | bool | None = None
    endpoint: str | None = None
    commit: str | None = None
    all_text: bool = False
    """The format has no types, so numbers and booleans arrive spelt out."""


class Row(Struct, Generic[T], frozen=True):
    value: T
    number: int
    """From 1, not counting blank lines."""
    origin: str

    def name(self, written: int | float | str | None) -> str:
        """The row's id as text, or its number if it has none. Tables turn 7 into 7.0."""
        if isinstance(written, float) and written.is_integer():
            written = int(written)
        is_blank = written in (None, "") or (isinstance(written, float) and math.isnan(written))
        return str(self.number if is_blank else written)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {problem}")


class Data:
    """What `Benchmark.items` reads through. Each pass over the items gets a new one."""

    def __init__(self) -> None:
        self.revisions: dict[str, str] = {}
        self.skipped: Counter[str] = Counter()

    def skip(self, reason: str) -> None:
        """Count a row that will not become an item. The summary shows each reason's count."""
        self.skipped[reason] += 1

    def rows(self, dataset: Dataset, kind: type[T], **hub: Any) -> AsyncIterator[Row[T]]:
        """Read rows as `kind`. A Hub set takes `split`, `revision`, `token` and `endpoint`."""
        if isinstance(dataset, str | PathLike):
            return self._stored_rows(Location(name=fspath(dataset), **hub), kind)
        if isinstance(dataset, Mapping) or not isinstance(dataset, Iterable | AsyncIterable):
            raise InputError("a data set is a path, a Hub id, or an iterable of rows")
        return _given_rows(dataset, kind)

    async def _stored_rows(self, location: Location, kind: type[T]) -> AsyncIterator[Row[T]]:
        with closing(_chunks(location, kind)) as chunks:
            while chunk := await anyio.to_thread.run_sync(next, chunks, None):
                if location.commit:
                    self.revisions[location.name] = location.commit
                for row in chunk:
                    yield row


def read_rows(dataset: str | PathLike[str], kind: type[T], **hub: Any) -> Iterator[Row[T]]:
    """As `Data.rows`, for code that has no event loop. It blocks."""
    for chunk in _chunks(Location(name=fspath(dataset), **hub), kind):
        yield from chunk


async def _given_rows(
    rows: Iterable[Any] | AsyncIterable[Any], kind: type[T]
) -> AsyncIterator[Row[T]]:
    number = 0
    async for fields in rows if isinstance(rows, AsyncIterable) else _as_async(rows):
        number += 1
        origin = f"row {number}"
        yield Row(_convert(fields, kind, origin, strict=True), number, origin)
        if number % 32 == 0:
            await anyio.lowlevel.checkpoint()


async def _as_async(rows: Iterable[T]) -> AsyncIterator[T]:
    for row in rows:
        yield row


def _chunks(location: Location, kind: type[T]) -> Generator[list[Row[T]], None, None]:
    """Decoded rows, as many at a time as make a hop to a thread worth its cost."""
    decoder = msgspec.json.Decoder(kind)
    chunk: list[Row[T]] = []
    size = 0
    for number, (origin, raw) in enumerate(_raw_rows(location), 1):
        if isinstance(raw, str):
            value, size = _decode(raw, decoder, kind, origin), size + len(raw)
        else:
            value = _convert(raw, kind, origin, strict=not location.all_text)
        chunk.append(Row(value, number, origin))
        if len(chunk) == _ROWS_PER_HOP or size > _TEXT_PER_HOP:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _raw_rows(location: Location) -> Iterator[RawRow]:
    try:
        yield from plugins.load("sources", _source_of(location))(location)
    except (OSError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{location.name}: cannot be read: {reason}") from error


def _source_of(location: Location) -> str:
    path = Path(location.name).expanduser()
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix
    extension = suffix.lower().lstrip(".")
    source = _FORMATS.get(extension, extension)
    is_known = source in plugins.names("sources")
    if not path.exists():
        if is_known or not _HUB_ID.fullmatch(location.name):
            raise InputError(f"{location.name}: no such file")
        return "hub"
    location.name = str(path)
    if path.is_dir():
        return "hub"
    if not path.is_file():
        raise InputError(f"{path}: is a pipe, and input is read twice; save it to a file first")
    return source if is_known else "json"


def _decode(text: str, decoder: "msgspec.json.Decoder[T]", kind: type[T], origin: str) -> T:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {error}") from None
    except UnicodeError:
        raise not_utf8(origin) from None
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        fields = json.loads(text)  # Python and pandas write NaN, which strict JSON lacks
    except (ValueError, RecursionError) as error:
        problem = re.sub(r"line \d+ (column \d+).*", r"\1", str(error))
        raise InputError(f"{origin}: not one JSON object on one line ({problem})") from None
    return _convert(fields, kind, origin, strict=True)


def _convert(fields: object, kind: type[T], origin: str, *, strict: bool) -> T:
    try:
        return msgspec.convert(fields, kind, strict=strict)
    except msgspec.ValidationError as error:
        present = fields_present(fields) if isinstance(fields, Mapping) else ""
        raise InputError(f"{origin}: {error}{present}") from None
    except UnicodeError:
        raise not_utf8(origin) from None


def as_json_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A row with whatever Parquet or the Hub put in it made fit to be digested and recorded."""
    plain: dict[str, Any] = msgspec.to_builtins(fields, str_keys=True, enc_hook=_plain)
    return plain


def _plain(value: Any) -> Any:
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    return f"<{type(value).__name__}>"  # an image, say: its text could vary from try to try


def fields_present(fields: Mapping[str, object]) -> str:
    """The end of a message about a field, which shows up a misspelt name or a misplaced header."""
    return f"; the row has: {', '.join(repr(name)[:40] for name in islice(fields, 12))}"
