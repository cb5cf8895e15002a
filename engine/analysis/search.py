"""Finds the items that show some text, a little at a time, while their runs go on."""

import json
import re
import time
import unicodedata
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec
from msgspec import Struct

from engine.analysis.describe import Described
from engine.analysis.grid import Column, places_of, records
from engine.analysis.reading import Reader
from engine.storage.calls import CALLS
from engine.storage.kept import INPUTS, REQUESTS, Block, KeptInput, KeptRequests
from engine.storage.lookup import whole_lines
from engine.storage.results import RESULTS

_MOST_READ_IN_FULL = 20_000
"""With more results than this, only the items whose saved texts hold the search are looked at."""


class Found(Struct):
    places: list[int]
    """Those with that very id come first."""
    is_done: bool


class _Line(Struct, gc=False):
    """A result or a call, without its hashes, times and counts."""

    input: str = ""
    attempt: int | None = None
    id: msgspec.Raw = msgspec.Raw()
    error: msgspec.Raw = msgspec.Raw()
    detail: msgspec.Raw = msgspec.Raw()
    reply: msgspec.Raw = msgspec.Raw()


def folded(text: str) -> str:
    """As the page's own `folded`, for a report in a file."""
    return unicodedata.normalize("NFC", text).lower()


class Search:
    def __init__(self, reader: Reader, text: str) -> None:
        self.text = text
        self._reader, self._grid, self._wanted = reader, reader.grid, folded(text)
        self._named = reader.known_as(text)
        self._found: set[int] = set()
        self._saved = _SavedTexts(self._wanted)
        self._seen: dict[Column, int] = {}
        """How much of each run's results the search has been through."""
        self._round: Generator[None, None, None] | None = None

    def advance(self, seconds: float) -> Found:
        deadline = time.monotonic() + seconds
        self._round = self._round or self._look()
        if all(time.monotonic() < deadline for _ in self._round):
            self._round = None
        others = sorted(self._found.difference(self._named))
        return Found([*self._named, *others], self._round is None)

    def close(self) -> None:
        if self._round:
            self._round.close()

    def _look(self) -> Generator[None, None, None]:
        """Look at what is new since the last round. It yields wherever it can be paused."""
        is_small = sum(c.selected.bit_count() for c in self._grid.columns) <= _MOST_READ_IN_FULL
        for column in self._grid.columns:
            seen, self._seen[column] = self._seen.get(column), column.read_up_to
            if seen == column.read_up_to:
                continue
            new = _new_places(column, seen) if is_small else None
            with self._reader.in_full(new) as in_full:
                for place in self._candidates(column) if new is None else new:
                    if place is not None and place not in self._found:
                        ways = (self._reader.without_calls, in_full)
                        if any(self._is_in(described(column, place)) for described in ways):
                            self._found.add(place)
                    yield

    def _candidates(self, column: Column) -> Iterator[int | None]:
        for item in self._saved.holders(column):
            place = item and self._grid.place_of(column, item)
            yield place if place is not None and column.cells[place] else None

    def _is_in(self, item: Described) -> bool:
        return self._wanted in folded("\n".join(item.lines()))


def _new_places(column: Column, seen: int | None) -> Sequence[int]:
    places = places_of(column.selected)
    return places if seen is None else [p for p in places if column.result_offsets[p] > seen]


class _SavedTexts:
    """Searches the bytes of runs' files, and goes on from where it was."""

    def __init__(self, wanted: str) -> None:
        # A row is kept with the escapes that its file had.
        spellings = {json.dumps(wanted, ensure_ascii=escapes)[1:-1] for escapes in (False, True)}
        self._spellings = [each.encode(errors="replace") for each in spellings]
        self._value = re.compile(rb'(%b)(?!\w*":)' % b"|".join(map(re.escape, self._spellings)))
        self._is_ascii = wanted.isascii()
        self._offsets: dict[tuple[Column, str], int] = {}

    def holders(self, column: Column) -> Iterator[Any]:
        """The records that hold the text outside a field's name, and `None` after each block."""
        readers: dict[str, Callable[[bytes], Iterator[Any]]] = {
            RESULTS: self._lines,
            INPUTS: self._inputs,
            CALLS: self._lines,
            REQUESTS: self._requests,
        }
        for name, read in readers.items():
            with closing(column.run.open_log(name)) as log:
                for start, block in whole_lines(log, self._offsets.get((column, name), 0)):
                    yield from read(block)
                    self._offsets[column, name] = start + len(block)
                    yield None

    def _holds(self, *parts: Any) -> bool:
        raw = b" ".join(parts)
        text = raw.lower() if self._is_ascii else folded(raw.decode(errors="ignore")).encode()
        return any(each in text for each in self._spellings) and bool(self._value.search(text))

    def _lines(self, block: bytes) -> Iterator[_Line]:
        for _, line in records(block, 0, _Line) if self._holds(block) else ():
            if self._holds(line.id, line.error, line.detail, line.reply):
                yield line

    def _inputs(self, block: bytes) -> Iterator[KeptInput]:
        for kept in self._unpacked(block, KeptInput):
            if kept.id and self._holds(kept.data_json, (kept.row_json or "").encode()):
                yield kept

    def _requests(self, block: bytes) -> Iterator[KeptRequests]:
        for kept in self._unpacked(block, KeptRequests):
            if self._holds(*(each.request for each in kept.requests)):
                yield kept

    def _unpacked(self, block: bytes, kind: type) -> Iterator[Any]:
        for _, packed in records(block, 0, Block):
            if self._holds(packed.content):
                yield from packed.unpacked(kind)
