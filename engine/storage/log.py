"""Append-only files of JSON lines that are whole after any kill, and indexes into them."""

import json
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec

from engine.errors import RunStopped
from engine.text import encodable

T = TypeVar("T")

_BLOCK = 2**20
_CACHED_PART = 2**16  # its records are used before they leave the processor's cache
_encode = msgspec.json.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines


def cannot_write(path: object, error: OSError) -> RunStopped:
    return RunStopped(f"cannot write {path}: {error.strerror or error}")


class Log:
    """Each append is one `write`, so it is with the kernel before anything else happens.

    A log with no file and no `path` is empty. It drops what is appended, as one that is only
    being read does.
    """

    def __init__(self, file: BinaryIO | None = None, path: Path | None = None) -> None:
        self.is_kept = file.writable() if file else bool(path)
        self._file = file
        self._fd = file.fileno() if file else -1
        self._path = path
        self._synced = self.size = self._end_of_last_line() if file else 0

    @classmethod
    def for_appending(cls, path: Path, *, create: bool = False) -> "Log":
        """Without `create`, a file that is missing is made by the first write."""
        if not (create or path.exists()):
            return cls(path=path)
        log = cls(path.open("a+b", buffering=0), path)
        os.ftruncate(log._fd, log.size)  # a torn last line
        return log

    @classmethod
    def for_reading(cls, path: Path) -> "Log":
        """Open the lines that are complete now. Later ones are seen only after `catch_up`."""
        log = cls(path=path)
        log.is_kept = False
        log.catch_up()
        return log

    @classmethod
    def temporary(cls, near: Path | None = None) -> "Log":
        """A log with no name. Put a large one `near` its destination, as /tmp may be small."""
        folders = (near, *near.absolute().parents) if near else ()
        folder = next((path for path in folders if os.access(f"{path}/.", os.W_OK)), None)
        return cls(tempfile.TemporaryFile("a+b", buffering=0, dir=folder))

    def catch_up(self) -> None:
        """Let a log that is being read see the lines that were appended since it was opened."""
        if self._file is None and self._path and self._path.exists():
            self._file = self._path.open("rb", buffering=0)
            self._fd = self._file.fileno()
        if self._file:
            self.size = self._end_of_last_line()

    def append(self, record: object) -> None:
        if not self.is_kept:
            return
        try:
            line = _encode(record)
        except UnicodeError:  # half of a character is no reason to lose the rest
            text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False)
            line = _encode(json.loads(encodable(text)))
        self.write(line + b"\n")

    def extend(self, records: Sequence[object]) -> None:
        if not (self.is_kept and records):
            return
        try:
            self.write(_encode_lines(records))
        except UnicodeError:
            for record in records:
                self.append(record)

    def write(self, lines: bytes) -> None:
        try:
            if self._file is None and self._path:
                self._file = self._path.open("a+b", buffering=0)
                self._fd = self._file.fileno()
            written = os.write(self._fd, lines)
            while written < len(lines):
                written += os.write(self._fd, lines[written:])
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._fd, self.size)
            raise cannot_write(self._path or "a temporary file", error) from error
        self.size += written

    def sync(self) -> None:
        size = self.size
        if size != self._synced:
            try:
                os.fsync(self._fd)
            except OSError as error:
                raise cannot_write(self._path or "a temporary file", error) from error
            self._synced = size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._fd, length, offset)

    def line_at(self, offset: int) -> bytes:
        length = 4096
        while b"\n" not in (start := self.read(offset, length)) and len(start) == length:
            length *= 8
        return start.partition(b"\n")[0]

    def blocks(self, first: int = 0) -> Iterable[bytes]:
        size = self.size
        return (self.read(start, min(_BLOCK, size - start)) for start in range(first, size, _BLOCK))

    def records(self, kind: type[T]) -> Iterator[T]:
        """As `scan`, without the offsets, which lets many lines be decoded in one call."""
        decoder, rest = msgspec.json.Decoder(kind), bytearray()
        # The reads stay large. A thread that gives up the GIL every millisecond, only to take it
        # back at once, is never asked to hand it over, and so stalls the event loop.
        for block in self.blocks():
            for start in range(0, len(block), _CACHED_PART):
                part = block[start : start + _CACHED_PART]
                if end := part.rfind(b"\n") + 1:
                    yield from _whole_records(decoder, rest + memoryview(part)[:end])
                    rest.clear()
                rest += part[end:]

    def scan(self, kind: type[T], offset: int = 0) -> Iterator[tuple[T, int, int]]:
        """Each record, with its offset and length.

        A line that a power cut has damaged is passed over, so its work is done again.
        """
        decode = msgspec.json.Decoder(kind).decode
        rest = b""
        for block in self.blocks(offset):
            *lines, rest = (rest + block).split(b"\n")
            for line in lines:
                try:
                    record = decode(line)
                except (msgspec.DecodeError, UnicodeError):
                    pass
                else:
                    yield record, offset, len(line)
                offset += len(line) + 1

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _end_of_last_line(self) -> int:
        end = os.fstat(self._fd).st_size
        while end:
            start = max(0, end - _BLOCK)
            if (newline := self.read(start, end - start).rfind(b"\n")) >= 0:
                return start + newline + 1
            end = start
        return 0


def _whole_records(decoder: "msgspec.json.Decoder[T]", lines: bytearray) -> list[T]:
    with suppress(msgspec.DecodeError, UnicodeError):
        return decoder.decode_lines(lines)
    records = []
    for line in lines.split(b"\n"):
        with suppress(msgspec.DecodeError, UnicodeError):
            records.append(decoder.decode(line))
    return records


def replace_file(path: Path, blocks: Iterable[bytes], *, sync: bool = True) -> None:
    """Write a file so that a reader, or a crash, sees all of the old or all of the new.

    Leave out `sync` for a large file that every resume writes again: a power cut may lose it.
    """
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(blocks)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise cannot_write(path, error) from error


def replace_json(path: Path, value: object) -> None:
    replace_file(path, [msgspec.json.format(_encode(value)), b"\n"])


def scratch_database(table: str) -> sqlite3.Connection:
    """A private SQLite database that keeps 16 MB in memory and the rest in a temporary file."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000; {table}")
    return database


@contextmanager
def filling() -> Iterator[None]:
    """Stop the run if a write to a scratch database finds the disk full."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise cannot_write("a temporary index", OSError(str(error))) from error


class Index(Generic[T]):
    """The last record for each key, among those in the log when this was made or last caught up.

    `key` must work on `head`, a cheap part of a record, and on the whole `kind`.
    """

    def __init__(self, log: Log, kind: type[T], head: type, key: Callable[[Any], str]) -> None:
        self._log, self._head, self._key = log, head, key
        self._decode = msgspec.json.Decoder(kind).decode
        self._indexed = 0
        self._db = scratch_database(
            "CREATE TABLE line (key TEXT PRIMARY KEY, start INT, length INT) WITHOUT ROWID"
        )
        self.catch_up()

    def __len__(self) -> int:
        count: int = self._db.execute("SELECT count(*) FROM line").fetchone()[0]
        return count

    def catch_up(self) -> None:
        if self._indexed < (size := self._log.size):
            lines: Any = self._log.scan(self._head, self._indexed)
            with filling():
                self._db.executemany(
                    "REPLACE INTO line VALUES (?, ?, ?)",
                    ((self._key(record), start, length) for record, start, length in lines),
                )
            self._indexed = size

    def get(self, key: str) -> T | None:
        if not self._indexed:
            return None
        found = self._db.execute("SELECT start, length FROM line WHERE key = ?", (key,)).fetchone()
        return self._decode(self._log.read(*found)) if found else None

    def close(self) -> None:
        self._db.close()
