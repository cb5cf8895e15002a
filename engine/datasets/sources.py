"""The source port: which plug-in reads a data set, and what it yields."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from msgspec import Struct, field

from engine import plugins
from engine.errors import InputError
from engine.files import BACKSLASH_ADVICE

RawRow: TypeAlias = tuple[str, str | Mapping[str, Any]]
"""Where the row is, and its JSON text or its fields."""

MAX_LINE = 32 * 2**20

_COMPRESSED = {".gz", ".bz2", ".xz", ".zst"}
_FORMATS = {"jsonl": "json", "ndjson": "json", "tsv": "csv", "pq": "parquet"}
_FORMATS |= dict.fromkeys(("xlsx", "xlsm", "xlsb", "xls", "ods"), "workbook")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class Location(Struct, kw_only=True):
    """What a source is asked to read. It fills in the last four fields, which only it can know."""

    name: str
    columns: Collection[str] = ()
    """The names that the reader knows. A table's header may write them in another case."""
    keyed: tuple[str, str] | None = None
    """Lets the file be one object of rows by id. It names the id's field, and a bare text's."""
    config: str | None = None
    split: str | None = None
    """By default, the one that is meant for evaluation. It may also be `all`."""
    file: str | None = None
    """One file of a Hub set, to be read instead of its splits."""
    revision: str | None = None
    token: str | bool | None = None
    endpoint: str | None = None
    commit: str | None = None
    layout: str | None = None
    """Which part it chose to read, if the user named none."""
    all_text: bool = False
    """The format has no types, so numbers and booleans arrive spelt out."""
    skipped: Counter[str] = field(default_factory=Counter)
    """What it passed over, by reason."""


def raw_rows(location: Location) -> Iterator[RawRow]:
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
    if source == "numbers":
        raise InputError(f"{path}: a file of Numbers cannot be read; export it to Excel or CSV")
    if not path.exists():
        if is_known or not _HUB_ID.fullmatch(location.name):
            raise _no_such_file(location.name)
        return "hub"
    location.name = str(path)
    if path.is_dir():
        return "run" if _holds_runs(path) else "hub"
    if not path.is_file():
        raise InputError(f"{path}: is a pipe, and input is read twice; save it to a file first")
    return source if is_known else "json"


def is_run_folder(path: Path) -> bool:
    return all((path / name).expanduser().is_file() for name in ("run.json", "items.jsonl"))


def _holds_runs(folder: Path) -> bool:
    """Whether the folder holds runs, whose JSON files must not be read as one data set."""
    return any(map(is_run_folder, (folder, *(path.parent for path in folder.glob("*/run.json")))))


def _no_such_file(name: str) -> InputError:
    if name.isprintable():
        return InputError(f"{name}: no such file")
    return InputError(f"{name!r}: no such file; {BACKSLASH_ADVICE}")
