"""An append-only file of JSON lines that is whole after any kill."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from engine.errors import RunStopped
from engine.text import encodable

T = TypeVar("T")

_BLOCK = 2**20
_encode = msgspec.json.Encoder().encode


def cannot_write(path: object, error: OSError) -> RunStopped:
    return RunStopped(f"cannot write {path}: {error.strerror or error}")


class Log:
    """Each append is one `write`, so it is with the kernel before anything else happens."""

    def __init__(self, file: BinaryIO, name: object) -> None:
        self._file = file
        self._fd = file.fileno()
        self._name = name
        self._synced = self.size = self._end_of_last_line()

    @classmethod
    def for_appending(cls, path: Path) -> "Log":
        log = cls(path.open("a+b", buffering=0), path)
        os.ftruncate(log._fd, log.size)  # a torn last line
        return log

    @classmethod
    def for_reading(cls, path: Path) -> "Log":
        """The whole lines as of now, whatever a writer goes on to add."""
        return cls(path.open("rb", buffering=0), path) if path.exists() else cls.nameless()

    @classmethod
    def nameless(cls) -> "Log":
        return cls(tempfile.TemporaryFile("a+b", buffering=0), "a temporary file")

    def append(self, record: object) -> None:
        try:
            line = _encode(record)
        except UnicodeError:  # half of a character is no reason to lose the rest
            text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False)
            line = _encode(json.loads(encodable(text)))
        self.write(line + b"\n")

    def write(self, lines: bytes) -> None:
        try:
            written = os.write(self._fd, lines)
            while written < len(lines):
                written += os.write(self._fd, lines[written:])
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._fd, self.size)
            raise cannot_write(self._name, error) from error
        self.size += written

    def sync(self) -> None:
        size = self.size
        if size != self._synced:
            try:
                os.fsync(self._fd)
            except OSError as error:
                raise cannot_write(self._name, error) from error
            self._synced = size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._fd, length, offset)

    def blocks(self) -> Iterable[bytes]:
        size = self.size
        return (self.read(start, min(_BLOCK, size - start)) for start in range(0, size, _BLOCK))

    def scan(self, kind: type[T]) -> Iterator[tuple[T, int, int]]:
        """Each record, with its offset and length.

        A line that a power cut has damaged is passed over, so its work is done again.
        """
        decode = msgspec.json.Decoder(kind).decode
        offset, rest = 0, b""
        for block in self.blocks():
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
        self._file.close()

    def _end_of_last_line(self) -> int:
        end = os.fstat(self._fd).st_size
        while end:
            start = max(0, end - _BLOCK)
            if (newline := self.read(start, end - start).rfind(b"\n")) >= 0:
                return start + newline + 1
            end = start
        return 0


def replace_file(path: Path, blocks: Iterable[bytes], *, sync: bool = True) -> None:
    """Write a file so that a reader, or a crash, sees all of the old or all of the new.

    A large one that every try makes afresh need not outlast a power cut, and so need not `sync`.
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
