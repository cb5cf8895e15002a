"""What a run has selected, paid for and concluded."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from msgspec import Struct

from engine.models import Completion
from engine.records import Artefacts, Result, Selected, Usage, not_run
from engine.storage.index import Index
from engine.storage.log import Log


class Call(Struct, frozen=True, omit_defaults=True):
    """A line of `calls.jsonl`: a chat model's reply, or a reward model's scores."""

    key: str
    model: str
    endpoint: str
    id: str | None = None
    attempt: int | None = None
    reply: Completion | None = None
    scores: list[float] | None = None
    detail: dict[str, Any] = {}


class BatchEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A line of `batches.jsonl`. A batch has three: with its keys, with its id, and closed."""

    tag: str
    model: str
    planned_at: float
    reserved: float
    keys: list[str] = []
    id: str | None = None
    closed: bool = False


class _CallHead(Struct, gc=False):
    key: str


class _ReplyHead(Struct, gc=False):
    usage: Usage


class CallCost(Struct, gc=False):
    model: str
    reply: _ReplyHead | None = None


def item_key(item: Selected) -> str:
    return f"{item.attempt}:{item.id}"


def index_calls(log: Log) -> Index[Call]:
    return Index(log, Call, _CallHead, attrgetter("key"))


class Results:
    """The standing result of each selected item, in order. One with none is `not_run`."""

    def __init__(self, selection: Log, results: Log) -> None:
        self._selection = selection
        self._index = Index(results, Result, Selected, item_key)

    def __iter__(self) -> Iterator[Result]:
        for item, _, _ in self._selection.scan(Selected):
            yield self.get(item) or not_run(item)

    def get(self, item: Selected) -> Result | None:
        """The item's last result, if that was for the same input."""
        result = self._index.get(item_key(item))
        return result if result and result.input == item.input else None

    def close(self) -> None:
        self._index.close()


class Journal:
    """The journal of a stream with no folder, which keeps nothing. The others keep more."""

    def select(self, item: Selected) -> None:
        pass

    def earlier_result(self, item: Selected) -> Result | None:
        return None

    def earlier_call(self, key: str) -> Call | None:
        return None

    def add_call(self, call: Call) -> None:
        pass

    def add_result(self, result: Result) -> None:
        pass

    def add_artefacts(self, artefacts: Artefacts) -> None:
        """Blocks, so call it off the event loop."""

    def add_reservation(self, dollars: float) -> None:
        pass

    def add_batch(self, entry: BatchEntry) -> None:
        pass

    def note_dropped(self, model: str, parameters: tuple[str, ...]) -> None:
        pass

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


class PassingJournal(Journal):
    """Keeps results only until they are summarised, in files that have no name."""

    def __init__(self, selection: Log, results: Log) -> None:
        self.selection = selection
        self.results = results
        self.dropped: dict[str, list[str]] = {}

    def select(self, item: Selected) -> None:
        self.selection.append(item)

    def add_result(self, result: Result) -> None:
        self.results.append(result)

    def note_dropped(self, model: str, parameters: tuple[str, ...]) -> None:
        self.dropped[model] = sorted({*self.dropped.get(model, ()), *parameters})

    def close(self) -> None:
        self.selection.close()
        self.results.close()
