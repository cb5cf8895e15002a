"""The data that the report's page shows, as one file's content or as replies for `engine view`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from engine.analysis.cells import WORDS, Cell, Said
from engine.analysis.describe import Described
from engine.analysis.grid import ABSENT, Column, Grid, places_of
from engine.analysis.items import description_of, excerpt, name_of, spellings_of
from engine.analysis.overview import Overview, overview_of
from engine.analysis.reading import Describe, Reader
from engine.analysis.search import Found, Search

_ITEM_BYTES = 12_000_000
_MOST_ITEMS = 10_000
_MOST_SEARCHES = 4
_SHORTEST_SHARED = 40
_EXCERPT = 110
_TASK_DIGITS = 6

Filters = tuple[tuple[str, tuple[str, ...]], ...]
"""The filters that let an item through: as a whole, under an empty name, and in each subset."""


class Snapshot(Struct):
    overview: Overview
    outcomes: dict[str, str]
    """The words for each outcome that occurs."""
    kinds: list[Filters]
    columns: list[list[int]]
    """For each run, the number of each item's kind. That of an item which it lacks is 0."""
    disputed: list[int]
    is_reading: bool
    is_live: bool


class Address(Struct, array_like=True):
    """Unlike its place, this stays with an item when the runs change."""

    name: str
    task: str
    """It tells apart the items of different data sets that have the same id."""


class Listed(Struct):
    """An item as the page lists it."""

    place: int
    address: Address
    title: str
    runs: list[tuple[Said, str] | None]
    """What happened in each, with an excerpt."""


class Opened(Struct):
    place: int
    runs: list[Described | None]


class Report:
    """Reads some runs, and serves the page's requests. It is for one thread at a time."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._open = ExitStack()
        self._grid = self._open.enter_context(Grid(paths))
        self._reader = self._open.enter_context(closing(Reader(self._grid)))
        self._searches: dict[str, Search] = {}

    def close(self) -> None:
        for search in self._searches.values():
            search.close()
        self._open.close()

    def read(self, seconds: float = math.inf) -> int:
        """Take in new results, for about that long at most. Returns a number that grows if so."""
        self._grid.read(seconds)
        return self._grid.is_read + sum(column.read_up_to for column in self._grid.columns)

    def snapshot(self) -> Snapshot:
        grid, kinds = self._grid, dict[Filters, int]({(): ABSENT})
        numbers = [ABSENT, *(kinds.setdefault(_filters(c), len(kinds)) for c in grid.cells[1:])]
        occurring = {name for kind in kinds for _, filters in kind for name in filters}
        return Snapshot(
            overview_of(grid),
            {outcome: words for outcome, words in WORDS.items() if outcome in occurring},
            list(kinds),
            [list(map(numbers.__getitem__, column.cells)) for column in grid.columns],
            list(places_of(grid.disputed())) if len(grid.columns) > 1 else [],
            is_reading=not grid.is_read,
            is_live=any(column.summary is None for column in grid.columns),
        )

    def listed(self, places: Sequence[int]) -> list[Listed]:
        return [self._listed(place) for place in places if 0 <= place < len(self._grid)]

    def item(self, name: str, task: str = "") -> Opened | None:
        for place in self._reader.known_as(name):
            if (address := self._address(place)).name == name and address.task.startswith(task):
                with self._reader.in_full([place]) as described:
                    return self._opened(place, described)
        return None

    def search(self, text: str, seconds: float) -> Found:
        """What has been found so far. Asking again goes on with the search."""
        if text not in self._searches:
            if len(self._searches) == _MOST_SEARCHES:
                self._searches.pop(next(iter(self._searches))).close()
            self._searches[text] = Search(self._reader, text)
        return self._searches[text].advance(seconds)

    def embedded(self) -> dict[str, Any]:
        """All that a single file holds: as many items as fit, with each paragraph once."""
        self.read()
        texts, items, places = _Texts(), {}, _most_telling(self._grid)
        with self._reader.in_full(places) as described:
            for place in places:
                opened = self._opened(place, described)
                lines = {line: None for each in opened.runs if each for line in each.lines()}
                headers = (column.header(place) for column in self._reader.having(place))
                items[place] = texts.pack(
                    address=self._address(place),
                    ids=list({name: None for each in headers for name in spellings_of(each)}),
                    shown=list(map(texts.number_of, lines)),
                    listed=self._listed(place),
                    opened=opened,
                )
                if texts.size > _ITEM_BYTES:
                    break
        return {"snapshot": self.snapshot(), "items": items, "texts": list(texts.numbers)}

    def _address(self, place: int) -> Address:
        header = self._reader.header(place)
        return Address(name_of(header), header.task[:_TASK_DIGITS])

    def _listed(self, place: int) -> Listed:
        title = self._reader.without_calls(self._reader.having(place)[0], place).title
        runs = [_in_brief(c, place) if c.cells[place] else None for c in self._grid.columns]
        return Listed(place, self._address(place), title, runs)

    def _opened(self, place: int, described: Describe) -> Opened:
        columns = self._grid.columns
        return Opened(place, [described(c, place) if c.cells[place] else None for c in columns])


def _filters(cell: Cell) -> Filters:
    return (("", cell.filters), *((name, cell.within(name).filters) for name, _ in cell.subsets))


def _in_brief(column: Column, place: int) -> tuple[Said, str]:
    said = description_of(column.kind, result := column.result(place))
    return Said.of(result, said), excerpt(result, said, _EXCERPT)


def _most_telling(grid: Grid) -> list[int]:
    """Failures first, taken in turn from each run, subset and outcome. Then the other items."""
    kinds: defaultdict[tuple[int, Column, int], list[int]] = defaultdict(list)
    tiers = [2 if cell.outcome == "not_run" else int(not cell.has_failed) for cell in grid.cells]
    for column in grid.columns:
        for place, number in enumerate(column.cells):
            if number != ABSENT and len(kind := kinds[tiers[number], column, number]) < _MOST_ITEMS:
                kind.append(place)

    def in_turn(tier: int) -> Iterator[int | None]:
        return chain.from_iterable(zip_longest(*(v for k, v in kinds.items() if k[0] == tier)))

    chosen: dict[int, None] = {}
    for candidate in chain.from_iterable(map(in_turn, range(3))):
        if candidate is not None and len(chosen) < _MOST_ITEMS:
            chosen[candidate] = None
    return list(chosen)


class _Texts:
    """Replaces each long text with the numbers of its lines, as prompts repeat their items'."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.size = 0

    def pack(self, **parts: object) -> msgspec.Raw:
        packed = msgspec.json.encode(self._packed(msgspec.to_builtins(parts)))
        self.size += len(packed)
        return msgspec.Raw(packed)

    def number_of(self, line: str) -> int:
        if line not in self.numbers:
            self.numbers[line] = len(self.numbers)
            self.size += len(line.encode()) + 3
        return self.numbers[line]

    def _packed(self, value: Any) -> Any:
        if isinstance(value, str) and len(value) >= _SHORTEST_SHARED:
            return {"lines": [self.number_of(line) for line in value.split("\n")]}
        if isinstance(value, list | tuple):
            return [self._packed(each) for each in value]
        if isinstance(value, dict):
            return {name: self._packed(each) for name, each in value.items()}
        return value
