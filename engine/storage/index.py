"""Finding a record in a log by its key, in memory that does not grow with the log."""

import sqlite3
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from engine.storage.log import Log, cannot_write

T = TypeVar("T")


class Index(Generic[T]):
    """The last record for each key, among those in the log when this was made.

    `key` must work on `head`, a cheap part of a record, and on the whole `kind`.
    """

    def __init__(self, log: Log, kind: type[T], head: type, key: Callable[[Any], str]) -> None:
        self._log = log
        self._decode = msgspec.json.Decoder(kind).decode
        self._is_empty = not log.size
        # The empty name makes a private database that spills to a temporary file.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000;"
            "CREATE TABLE line (key TEXT PRIMARY KEY, start INT, length INT) WITHOUT ROWID"
        )
        lines: Any = log.scan(head)
        try:
            self._db.executemany(
                "REPLACE INTO line VALUES (?, ?, ?)",
                ((key(record), start, length) for record, start, length in lines),
            )
        except sqlite3.OperationalError as error:
            raise cannot_write("a temporary index", OSError(str(error))) from error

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
