"""The items of a grid in full, as each of its runs has them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Protocol

from engine.analysis.describe import Described, describe
from engine.analysis.grid import ABSENT, Column, Grid, records
from engine.analysis.items import spellings_of
from engine.analysis.kept import Inputs, ItemReader, Kept
from engine.api.records import ItemHeader
from engine.storage.lookup import lines_with, spelt_in_json
from engine.storage.results import ITEMS


class Describe(Protocol):
    def __call__(self, column: Column, place: int) -> Described: ...


class Reader:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._inputs: dict[Column, Inputs] = {}
        self._open = ExitStack()

    def close(self) -> None:
        self._open.close()

    def having(self, place: int) -> list[Column]:
        return [column for column in self.grid.columns if column.cells[place] != ABSENT]

    def header(self, place: int) -> ItemHeader:
        return self.having(place)[0].header(place)

    def known_as(self, name: str) -> list[int]:
        """The places of the items that a user would mean by this id."""
        places, spelt = set(), spelt_in_json(name.partition("#")[0])
        for column in self.grid.columns:
            for line in lines_with(column.run.log(ITEMS), b'"' + spelt, b"/" + spelt):
                for _, item in records(line, 0, ItemHeader):
                    if name in spellings_of(item):
                        places.add(self.grid.place_of(column, item))
        return sorted(place for place in places if place is not None)

    def without_calls(self, column: Column, place: int) -> Described:
        kept = self.inputs_of(column).reader.get(result := column.result(place))
        return describe(column.kind, result, Kept(kept.row, kept.data) if kept else Kept())

    @contextmanager
    def in_full(self, places: Sequence[int] | None) -> Iterator[Describe]:
        """For the items at these places, or for any."""
        with ExitStack() as stack:
            readers: dict[Column, ItemReader] = {}

            def described(column: Column, place: int) -> Described:
                if column not in readers:
                    wanted = [column.header(p) for p in places or () if column.cells[p]]
                    reader = ItemReader(column.run, wanted or None, self.inputs_of(column))
                    readers[column] = stack.enter_context(reader)
                return describe(column.kind, r := column.result(place), readers[column].get(r))

            yield described

    def inputs_of(self, column: Column) -> Inputs:
        if column not in self._inputs:
            self._inputs[column] = self._open.enter_context(closing(Inputs(column.run)))
        return self._inputs[column]
