"""The report: its data, and the page that shows it, as one file or for `engine view`."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from importlib.resources import files
from itertools import chain, zip_longest
from pathlib import Path
from string import Template
from typing import Any

import msgspec
from msgspec import Struct

from engine.analysis.describe import Described, describe, question_of
from engine.analysis.grid import ABSENT, Cell, Column, Grid, records
from engine.analysis.items import excerpt, name_of
from engine.analysis.kept import Inputs, ItemReader, Kept
from engine.analysis.overview import Overview, overview_of
from engine.api.records import ItemHeader
from engine.storage.folder import SavedRun
from engine.storage.lookup import lines_with

_ITEM_BYTES = 12_000_000
_MOST_ITEMS = 10_000
_SHORTEST_SHARED = 40
_QUESTION, _EXCERPT = 200, 110
_SCRIPTS = ("dom.js", "sources.js", "overview.js", "items.js", "main.js")


class Snapshot(Struct):
    overview: Overview
    cells: list[Cell]
    columns: list[list[int]]
    """For each run, the number of each item's cell."""
    is_reading: bool
    is_live: bool


class Listed(Struct, array_like=True):
    """An item as the page lists it."""

    place: int
    name: str
    question: str
    excerpts: list[str]


class Report:
    """Reads some runs, and serves the page's requests. It is for one thread at a time."""

    def __init__(self, paths: Sequence[Path]) -> None:
        with ExitStack() as self._open:
            runs = [self._open.enter_context(SavedRun(path)) for path in paths]
            self._grid = self._open.enter_context(closing(Grid(runs)))
            self._inputs: dict[int, Inputs] = {}
            self._overview: tuple[list[int], Overview] | None = None
            self._open = self._open.pop_all()

    def close(self) -> None:
        self._open.close()

    def snapshot(self, seconds: float = math.inf) -> Snapshot:
        """Read the results that are new, for about that long at most."""
        grid = self._grid
        is_read = grid.read(seconds)
        progress = [is_read, *(column.read_up_to for column in grid.columns)]
        if not self._overview or self._overview[0] != progress:
            self._overview = progress, overview_of(grid, is_read=is_read)
        columns = [column.cells.tolist() for column in grid.columns]
        is_live = any(column.summary is None for column in grid.columns)
        return Snapshot(self._overview[1], grid.cells, columns, not is_read, is_live)

    def listed(self, places: Sequence[int]) -> list[Listed]:
        return [self._listed(place) for place in places if 0 <= place < len(self._grid)]

    def item(self, place: int) -> list[Described | None]:
        """The item as each run has it."""
        if not 0 <= place < len(self._grid):
            return []
        with ExitStack() as stack:
            return self._described(place, self._readers([place], stack))

    def search(self, text: str) -> list[int]:
        """The places of the items whose input or result holds the text."""
        # Case is ignored only in ASCII, and a row is kept with the escapes that its file had.
        quoted = (json.dumps(text, ensure_ascii=escape)[1:-1] for escape in (False, True))
        spellings = {each.encode(errors="replace").lower() for each in quoted}
        found: set[int | None] = set()
        for number, column in enumerate(self._grid.columns):
            for line in lines_with(column.results, *spellings, any_case=True):
                found.update(self._grid.place_of(key) for _, key in records(line, 0, ItemHeader))
            for kept in self._inputs_of(number).reader:
                texts = (kept.row_json or "").encode().lower(), kept.data_json.lower()
                if kept.id and any(each in text for each in spellings for text in texts):
                    found.add(self._grid.place_of(kept))
        return sorted(place for place in found if place is not None)

    def embedded(self) -> dict[str, Any]:
        """All that a single file holds: as many items as fit, with each paragraph once."""
        snapshot, texts, items = self.snapshot(), _Texts(), {}
        places = _most_telling(self._grid)
        with ExitStack() as stack:
            readers = self._readers(places, stack)
            for place in places:
                items[place] = texts.pack([self._listed(place), self._described(place, readers)])
                if texts.size > _ITEM_BYTES:
                    break
        return {"snapshot": snapshot, "items": items, "texts": list(texts.numbers)}

    def _listed(self, place: int) -> Listed:
        columns = self._grid.columns
        first = next(n for n, column in enumerate(columns) if column.cells[place] != ABSENT)
        return Listed(
            place,
            name_of(columns[first].header(place)),
            _opening(self._question(first, place)),
            [
                excerpt(c.kind, c.result(place), _EXCERPT) if c.cells[place] != ABSENT else ""
                for c in columns
            ],
        )

    def _readers(self, places: Sequence[int], stack: ExitStack) -> list[ItemReader]:
        readers = []
        for number, column in enumerate(self._grid.columns):
            wanted = [column.header(place) for place in places if column.cells[place] != ABSENT]
            inputs = self._inputs_of(number)
            readers.append(stack.enter_context(ItemReader(column.run, wanted, inputs)))
        return readers

    def _described(self, place: int, readers: Sequence[ItemReader]) -> list[Described | None]:
        return [
            describe(column.kind, result := column.result(place), reader.get(result))
            if column.cells[place] != ABSENT
            else None
            for column, reader in zip(self._grid.columns, readers, strict=True)
        ]

    def _question(self, number: int, place: int) -> str:
        column = self._grid.columns[number]
        kept = self._inputs_of(number).reader.get(result := column.result(place))
        return question_of(column.kind, result, Kept(data=kept.data)) if kept else ""

    def _inputs_of(self, number: int) -> Inputs:
        if number not in self._inputs:
            inputs = Inputs(self._grid.columns[number].run)
            self._inputs[number] = self._open.enter_context(closing(inputs))
        return self._inputs[number]


def _opening(text: str) -> str:
    line = " ".join(text[: 2 * _QUESTION].split())
    return line if len(line) <= _QUESTION else f"{line[:_QUESTION]}…"


def _most_telling(grid: Grid) -> list[int]:
    """Failures first, taken in turn from each run, subset and outcome. Then the other items."""
    kinds: defaultdict[tuple[int, Column, int], list[int]] = defaultdict(list)
    tiers = [2 if cell.outcome == "not_run" else int(_is_fine(cell)) for cell in grid.cells]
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


def _is_fine(cell: Cell) -> bool:
    return cell.outcome in ("right", "scored") and cell.score in (None, 1)


class _Texts:
    """Replaces each long text with the numbers of its lines, as prompts repeat their items'."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.size = 0

    def pack(self, value: object) -> msgspec.Raw:
        packed = msgspec.json.encode(self._packed(msgspec.to_builtins(value)))
        self.size += len(packed)
        return msgspec.Raw(packed)

    def _packed(self, value: Any) -> Any:
        if isinstance(value, str) and len(value) >= _SHORTEST_SHARED:
            return {"lines": [self._number_of(line) for line in value.split("\n")]}
        if isinstance(value, list | tuple):
            return [self._packed(each) for each in value]
        if isinstance(value, dict):
            return {name: self._packed(each) for name, each in value.items()}
        return value

    def _number_of(self, line: str) -> int:
        if line not in self.numbers:
            self.numbers[line] = len(self.numbers)
            self.size += len(line.encode()) + 3
        return self.numbers[line]


def page(embedded: object = None) -> bytes:
    """With no data of its own, the page asks the server that it came from."""
    parts = {
        "policy": content_policy(is_served=embedded is None),
        "style": _asset("page.css"),
        "script": _script(),
    }
    before, after = (
        Template(half).substitute(parts).encode() for half in _asset("page.html").split("$data")
    )
    return b"".join([before, msgspec.json.encode(embedded).replace(b"<", b"\\u003c"), after])


def content_policy(*, is_served: bool) -> str:
    """Only our own script and style may apply, whatever the texts on the page hold."""
    script, style = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for text in (_script(), _asset("page.css"))
    )
    policy = f"default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'"
    return f"{policy}; img-src data:; base-uri 'none'" + ("; connect-src 'self'" * is_served)


def _script() -> str:
    return "\n".join(map(_asset, _SCRIPTS))


@cache
def _asset(name: str) -> str:
    return (files("engine.analysis") / "page" / name).read_text(encoding="utf-8")
