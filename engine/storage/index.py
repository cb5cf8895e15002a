"""Finding a record in a log by its key, in memory that does not grow with the log."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import msgspec

from engine.storage.log import Log, cannot_write

T = TypeVar("T")


def scratch_database(table: str) -> sqlite3.Connection:
    """A private one, which keeps 16 MB in memory and spills the rest to a temporary file."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000; {table}")
    return database


@contextmanager
def filling() -> Iterator[None]:
    """For writes to a scratch database, which can find the disk full."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise cannot_write("a temporary index", OSError(str(error))) from error


class Index(Generic[T]):
    """The last record for each key, among those in the log when this was made.

    `key` must work on `head`, a cheap part of a record, and on the whole `kind`.
    """

    def __init__(self, log: Log, kind: type[T], head: type, key: Callable[[Any], str]) -> None:
        self._log = log
        self._decode = msgspec.json.Decoder(kind).decode
        self._is_empty = not log.size
        self._db = scratch_database(
            "CREATE TABLE line (key TEXT PRIMARY KEY, start INT, length INT) WITHOUT ROWID"
        )
        lines: Any = log.scan(head)
        with filling():
            self._db.executemany(
                "REPLACE INTO line VALUES (?, ?, ?)",
                ((key(record), start, length) for record, start, length in lines),
            )

    def __len__(self) -> int:
        count: int = self._db.execute("SELECT count(*) FROM line").fetchone()[0]
        return count

    def get(self, key: str) -> T | None:
        if self._is_empty:
            return None
        found = self._db.execute("SELECT start, length FROM line WHERE key = ?", (key,)).fetchone()
        return self._decode(self._log.read(*found)) if found else None

    def close(self) -> None:
        self._db.close()
