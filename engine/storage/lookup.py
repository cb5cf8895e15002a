"""Finds lines in a run's files by searching their bytes, which needs no index."""

from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from engine.storage.log import Log
from engine.text import encodable

T = TypeVar("T")

_BLOCK = 2**20


def whole_lines(log: Log, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """The log from a line's start, in blocks that end with a line, each with its offset."""
    length = _BLOCK
    while start < log.size:
        wanted = min(length, log.size - start)
        block = log.read(start, wanted)
        if end := block.rfind(b"\n") + 1:
            yield start, block[:end]
            start, length = start + end, _BLOCK
        elif len(block) < length:  # the file has been cut short since it was opened
            return
        else:
            length *= 8


def spelt_in_json(text: str) -> bytes:
    return msgspec.json.encode(encodable(text))[1:-1]


def lines_with(log: Log, *texts: bytes) -> Iterator[bytes]:
    """The lines that hold one of the texts, once for each text."""
    for _, block in whole_lines(log):
        for text in texts:
            end = 0
            while (found := block.find(text, end)) >= 0:
                start, end = block.rfind(b"\n", 0, found) + 1, block.index(b"\n", found) + 1
                yield block[start:end]


class Search(Generic[T]):
    """Finds the records whose first field has some value. For many lookups, make an `Index`."""

    def __init__(self, log: Log, kind: type[T]) -> None:
        self._log = log
        self._decode = msgspec.json.Decoder(kind).decode

    def starting(self, **fields: object) -> Iterator[T]:
        """The records whose lines begin with these fields, in the order of the file."""
        opening = msgspec.json.encode(fields)[:-1] + b","
        for line in lines_with(self._log, opening):
            try:
                if line.startswith(opening):
                    yield self._decode(line)
            except (msgspec.DecodeError, UnicodeError):
                continue
