"""The record of a run's items, calls and results."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.api.models import ChatRequest, Completion
from engine.api.records import Artefacts, Item, ItemHeader, Result, Usage, not_run
from engine.datasets.rows import Row
from engine.storage.log import Index, Log
from engine.storage.manifest import Manifest, Observed

_MOST_EARLY = 8192
"""How many results may be held in memory while one that was slower is looked for."""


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
    max_tokens: int | None = None
    """The cap that the reply was asked for with."""


class Reserved(Struct, frozen=True, omit_defaults=True, gc=False):
    """A line of `reservations.jsonl`. A negative one gives back what an earlier one took."""

    dollars: float
    model: str = ""
    reply: float = 0.0
    """What a reply at the call's cap costs. Release 0.1 recorded only `dollars`."""


class BatchEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A line of `batches.jsonl`. A batch has three: with its keys, with its id, and closed."""

    tag: str
    model: str
    planned_at: float
    reserved: float
    keys: list[str] = []
    caps: list[int | None] = []
    """The cap that each key's reply was asked for with. Release 0.1 recorded none."""
    id: str | None = None
    closed: bool = False


class _CallHead(Struct, gc=False):
    key: str


class _ReplyHead(Struct, gc=False):
    usage: Usage


class CallCost(Struct, gc=False):
    model: str
    reply: _ReplyHead | None = None


def item_key(item: ItemHeader) -> str:
    return f"{item.attempt}:{item.id}"


def index_calls(log: Log) -> Index[Call]:
    return Index(log, Call, _CallHead, attrgetter("key"))


class Results:
    """The latest result of each selected item, in order. One with none is `not_run`."""

    def __init__(self, selection: Log, results: Log) -> None:
        self._selection = selection
        self._index = Index(results, Result, ItemHeader, item_key)

    def __iter__(self) -> Iterator[Result]:
        for item in self._selection.records(ItemHeader):
            yield self.get(item) or not_run(item)

    def note(self, results: Iterable[Result], lengths: Sequence[int], start: int) -> None:
        """Take in results that were appended since this was made, from the offset `start`."""
        starts = accumulate(lengths, initial=start)
        self._index.extend(zip(map(item_key, results), starts, lengths, strict=False))

    def get(self, item: ItemHeader) -> Result | None:
        """The item's last result, if that was for the same input."""
        result = self._index.get(item_key(item))
        if result is None or result.input != item.input:
            return None
        return (
            result if result.metadata == item.metadata else replace(result, metadata=item.metadata)
        )

    def close(self) -> None:
        self._index.close()


class FreshResults:
    """As `Results`, where no item has two. It needs no index while they are nearly in order."""

    def __init__(self, selection: Log, results: Log) -> None:
        self._selection = selection
        self._results = results
        self._indexed: Results | None = None

    def __iter__(self) -> Iterator[Result]:
        lines, early = self._results.records(Result), dict[tuple[str, int], Result]()
        for item in self._selection.records(ItemHeader):
            key = (item.id, item.attempt)
            while key not in early and len(early) < _MOST_EARLY and (line := next(lines, None)):
                early[line.id, line.attempt] = line
            result = early.pop(key, None)
            if result is None and len(early) >= _MOST_EARLY:
                self._indexed = self._indexed or Results(self._selection, self._results)
                result = self._indexed.get(item)
            yield result if result and result.input == item.input else not_run(item)

    def close(self) -> None:
        if self._indexed:
            self._indexed.close()


class Outdated:
    """The results that a raised cap or another `reasoning_end` calls for evaluating again."""

    def __init__(self, manifest: Manifest, calls: Log) -> None:
        self._raised_at = manifest.cap_raised_at or -1.0
        self._marker_changed_at = manifest.marker_changed_at or -1.0
        self._cut_off = {
            (call.id, call.attempt)
            for call in (calls.records(Call) if manifest.cap_raised_at else ())
            if call.reply and (call.reply.finish == "length" or not call.reply.answer)
        }

    def __contains__(self, result: Result) -> bool:
        finished_at = result.finished_at or 0.0
        # A reply collected from a batch that was submitted before a resume does not name its item.
        may_be_cut_off = not self._cut_off.isdisjoint([(result.id, result.attempt), (None, None)])
        is_cap_lower = may_be_cut_off and finished_at <= self._raised_at
        return is_cap_lower or finished_at <= self._marker_changed_at


class Journal:
    """Where calls and results are recorded. This base class keeps nothing; subclasses keep more."""

    def select(self, item: ItemHeader) -> None:
        pass

    def earlier_result(self, item: ItemHeader) -> Result | None:
        return None

    def earlier_call(self, key: str) -> Call | None:
        return None

    def keep_input(self, item: Item[Any], head: ItemHeader, row: Row[Any] | None) -> None:
        """Keep the input of an item that was not planned. `row` is the row that was read last."""

    def keep_skipped(self, row: Row[Any], reason: str) -> None:
        pass

    def note_request(self, item: ItemHeader, key: str, model: str, request: ChatRequest) -> None:
        pass

    def keep_requests(self, item: Item[Any], head: ItemHeader) -> None:
        """Write the requests that were noted for the item, once it has been evaluated."""

    def add_call(self, call: Call) -> None:
        pass

    def add_result(self, result: Result) -> None:
        pass

    def add_results(self, results: Sequence[Result]) -> None:
        pass

    def add_artefacts(self, artefacts: Artefacts) -> None:
        """Save an item's files. This blocks, so call it off the event loop."""

    def add_reservation(self, line: Reserved) -> None:
        pass

    def add_batch(self, entry: BatchEntry) -> None:
        pass

    def note_dropped(self, model: str, parameters: tuple[str, ...]) -> None:
        pass

    def observed(self, model: str) -> Observed:
        """The record of what the model's replies show. Call `save_observed` after changing it."""
        return Observed()

    def save_observed(self) -> None:
        pass

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


class TemporaryJournal(Journal):
    """Keeps results only until they are summarised, in files that have no name."""

    def __init__(self, selection: Log, results: Log) -> None:
        self.selection = selection
        self.results = results
        self.began_empty = not results.size
        self.dropped: dict[str, list[str]] = {}
        self.observations: dict[str, Observed] = {}

    def select(self, item: ItemHeader) -> None:
        self.selection.append(item)

    def narrow(self, selection: Log) -> None:
        """Take a part of the selection in its place. The journal will close it."""
        self.selection.close()
        self.selection = selection

    def add_result(self, result: Result) -> None:
        self.results.append(result)

    def add_results(self, results: Sequence[Result]) -> None:
        self.results.extend(results)

    def note_dropped(self, model: str, parameters: tuple[str, ...]) -> None:
        self.dropped[model] = sorted({*self.dropped.get(model, ()), *parameters})

    def observed(self, model: str) -> Observed:
        return self.observations.setdefault(model, Observed())

    def close(self) -> None:
        self.selection.close()
        self.results.close()
