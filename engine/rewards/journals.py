"""Where a reward's results are kept, so that a row that comes again is not paid for again."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from engine.api.benchmark import Benchmark
from engine.api.records import Item, ItemHeader, Result, failed
from engine.datasets.rows import Row
from engine.running.summary import summarize
from engine.storage.folder import Folder, SavedRun
from engine.storage.inputs import INPUTS
from engine.storage.journal import Call, Journal
from engine.storage.log import Log, replace_json
from engine.storage.manifest import Manifest, versions

T = TypeVar("T")

_RECENT_BYTES = 32 * 2**20

_encode = msgspec.json.Encoder().encode


class Entry(NamedTuple):
    item: Item[Any]
    head: ItemHeader
    row: Mapping[str, Any]


class _Recent(Generic[T]):
    """The records that were used last, in bounded memory."""

    def __init__(self, kind: type[T]) -> None:
        self._decode = msgspec.json.Decoder(kind).decode
        self._records: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def get(self, key: str) -> T | None:
        if (encoded := self._records.get(key)) is None:
            return None
        self._records.move_to_end(key)
        return self._decode(encoded)

    def add(self, key: str, record: T) -> None:
        try:
            encoded = _encode(record)
        except UnicodeError:  # a model's reply ends in half of a character
            return
        self._bytes += len(encoded) - len(self._records.pop(key, b""))
        self._records[key] = encoded
        while self._bytes > _RECENT_BYTES:
            self._bytes -= len(self._records.popitem(last=False)[1])


class _CallsOfFailedItems(_Recent[Call]):
    """When a row comes again after a failure or a deadline, only its missing calls are paid for."""

    def __init__(self) -> None:
        super().__init__(Call)
        self._under_way: dict[str | None, list[Call]] = {}

    def add_call(self, call: Call) -> None:
        self._under_way.setdefault(call.id, []).append(call)

    def add_result(self, result: Result) -> None:
        calls = self._under_way.pop(result.id, ())
        if result.status == "error":
            for call in calls:
                self.add(call.key, call)


class RecentResults(Journal):
    """For a reward with no folder."""

    def __init__(self) -> None:
        self._results = _Recent(Result)
        self._replayable = _CallsOfFailedItems()

    def earlier_result(self, item: ItemHeader) -> Result | None:
        return self._results.get(item.id)

    def earlier_call(self, key: str) -> Call | None:
        return self._replayable.get(key)

    def add_call(self, call: Call) -> None:
        self._replayable.add_call(call)

    def record(self, entries: Sequence[Entry], results: Sequence[Result]) -> None:
        for result in results:
            self._replayable.add_result(result)
            if result.status != "error":
                self._results.add(result.id, result)


class RewardFolder(Folder):
    """A run's folder whose items are listed as their results come, across any number of starts.

    Opening it blocks.
    """

    def __init__(self, path: Path, manifest: Manifest, *, keep_inputs: bool) -> None:
        manifest.versions = versions()
        with (
            closing(Log.for_reading(path / "items.jsonl")) as items,
            closing(Log.for_reading(path / INPUTS)) as inputs,
        ):
            super().__init__(path, manifest, items, inputs if keep_inputs else None)
        self._replayable = _CallsOfFailedItems()
        self.unlisted: set[str] = set()
        """The items under way that it does not have yet."""
        self.calls_made = 0
        self.dollars = 0.0
        """What the calls since it was opened cost, as far as their prices are known."""

    def earlier_result(self, item: ItemHeader) -> Result | None:
        """An outdated result counts as a failure, since its item must not be listed again."""
        result = self._earlier.get(item)
        return failed(item, "outdated") if result and result in self._outdated else result

    def earlier_call(self, key: str) -> Call | None:
        return self._replayable.get(key) or super().earlier_call(key)

    def add_call(self, call: Call) -> None:
        super().add_call(call)
        self._replayable.add_call(call)
        self.calls_made += 1
        self.dollars += (call.reply and call.reply.usage.cost) or 0.0

    def record(self, entries: Sequence[Entry], results: Sequence[Result]) -> None:
        """Write the results of these items, with one write to each file."""
        self._list([entry for entry in entries if entry.head.id in self.unlisted])
        for (item, head, _), result in zip(entries, results, strict=True):
            self.keep_requests(item, head)
            self._replayable.add_result(result)
        start = self.results.size
        self.results.extend(results)
        lines = self.results.read(start, self.results.size - start).splitlines(keepends=True)
        self._earlier.note(results, list(map(len, lines)), start)

    def _list(self, entries: Sequence[Entry]) -> None:
        self.selection.extend([entry.head for entry in entries])
        self.unlisted.difference_update([entry.head.id for entry in entries])
        if self._keeps_inputs:
            for item, head, row in entries:
                self._inputs.add(item, head, Row(row, 0, item.origin, _source=row))
            self._inputs.flush()

    def write_summary(self, benchmark: Benchmark) -> None:
        """Summarise the folder as it is now, while results go on being added. This blocks."""
        self.sync()
        with SavedRun(self.path) as snapshot:
            summary = summarize(benchmark, snapshot.manifest, snapshot.results())
        replace_json(self.path / "summary.json", summary)
