"""A run's selected items, and the result of each."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from engine.api.records import ItemHeader, Result, failed, not_run
from engine.storage.log import Index, Log

ITEMS, RESULTS = "items.jsonl", "results.jsonl"

_MOST_EARLY = 8192
"""How many results may be held in memory while one that was slower is looked for."""


def item_key(item: Any) -> str:
    return f"{item.attempt}:{item.id}"


def retracted(result: Result, error: str) -> Result:
    """What it cost still counts."""
    return replace(failed(result, error), usage=result.usage)


class Results:
    """The latest result of each selected item, in order. One with none is `not_run`.

    Lookups see the lines that the logs held at the first one, or at the last `catch_up`.
    """

    def __init__(self, selection: Log, log: Log) -> None:
        self.selection = selection
        self.log = log
        self._began_empty = not log.size

    @cached_property
    def index(self) -> Index[Result]:
        return Index(self.log, Result, ItemHeader, item_key)

    @cached_property
    def selected(self) -> Index[ItemHeader]:
        return Index(self.selection, ItemHeader, ItemHeader, item_key)

    def __iter__(self) -> Iterator[Result]:
        for item in self.selection.records(ItemHeader):
            yield self.get(item) or not_run(item)

    def get(self, item: ItemHeader) -> Result | None:
        """The item's last result, if that was for the same input."""
        result = self.index.get(item_key(item))
        if result is None or result.input != item.input:
            return None
        if result.metadata == item.metadata and result.key == item.key:
            return result
        return replace(result, metadata=item.metadata, key=item.key)

    def is_selected(self, item: Any) -> bool:
        """Whether the selection has this id and attempt, with the same input."""
        self.selected.catch_up()
        found = self.selected.get(item_key(item))
        return found is not None and found.input == item.input

    def withdraw(self, item: Any) -> None:
        """Void the result of an item that is not selected, as its reply goes to another."""
        self.selected.catch_up()
        if self.selected.get(key := item_key(item)) is None and (result := self.index.get(key)):
            self.log.append(failed(result, "its reply went to another row"))
            self.index.catch_up()

    def retract(self, items: Iterable[ItemHeader], error: str) -> None:
        """Make the items' results errors."""
        self._began_empty = False
        self.index.catch_up()
        for item in items:
            if result := self.get(item):
                self.log.append(retracted(result, error))

    def retract_all(self, error: str) -> None:
        self.retract(self.selection.records(ItemHeader), error)

    def in_order(self) -> Iterator[Result]:
        """As iterating, for a run that has evaluated no item twice since this was made."""
        if not self._began_empty:
            self.index.catch_up()
            yield from self
            return
        # These are nearly in order already, so they seldom need the index.
        lines, early = self.log.records(Result), dict[tuple[str, int], Result]()
        for item in self.selection.records(ItemHeader):
            key = (item.id, item.attempt)
            while key not in early and len(early) < _MOST_EARLY and (line := next(lines, None)):
                early[line.id, line.attempt] = line
            result = early.pop(key, None)
            if result is None and len(early) >= _MOST_EARLY:
                self.index.catch_up()
                result = self.get(item)
            yield result if result and result.input == item.input else not_run(item)

    def close(self) -> None:
        for name in ("index", "selected"):
            if name in vars(self):
                vars(self)[name].close()
