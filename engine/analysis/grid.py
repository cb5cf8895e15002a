"""Several runs' results side by side, in a few bytes for each item of each run."""

import inspect
import math
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.analysis.compare import summary_of, unfinished_in
from engine.analysis.items import description_of, kind_of
from engine.api.benchmark import Benchmark
from engine.api.descriptions import as_text
from engine.api.records import Estimate, ItemHeader, Result, not_run
from engine.api.stats import Sample, clipped, cluster_of
from engine.storage.folder import SavedRun
from engine.storage.log import Log
from engine.storage.lookup import whole_lines

T = TypeVar("T")

ABSENT = 0
"""The cell of an item that a run did not select."""

_LONGEST_VERDICT = 40


class Cell(Struct, frozen=True, gc=False, array_like=True):
    """What a run made of an item. Most items share theirs with many others."""

    outcome: str
    score: float | None
    """As it enters the headline, so a checklist's may be below 0."""
    verdict: str | None
    has_split_votes: bool
    subsets: tuple[tuple[str, float | None], ...]


class Column:
    """One run. Each array has an entry for every item of the grid."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self.summary = summary_of(run)
        self.no_score = unfinished_in(self.summary)
        self.kind = kind_of(run.manifest)
        self.selection = Log.for_reading(run.path / "items.jsonl")
        self.results = Log.for_reading(run.path / "results.jsonl")
        self.cells = array("i")
        self.inputs = array("q")
        """A hash of each item's `input`."""
        self.header_offsets = array("q")
        self.result_offsets = array("q")
        """One more than the offset, or 0 for an item that has no result."""
        self.costs = array("d")
        """Dollars, or NaN where they are unknown."""
        self.labelled: set[int] = set()
        """The places of the few items with a label, which may be newer than their results."""
        self.read_up_to = 0

    def resize(self, size: int) -> None:
        numbers = (self.cells, self.inputs, self.header_offsets, self.result_offsets)
        for values in (*numbers, self.costs):
            del values[size:]
            values.frombytes(bytes(values.itemsize * (size - len(values))))

    def header(self, place: int) -> ItemHeader:
        line = self.selection.line_at(self.header_offsets[place])
        return msgspec.json.decode(line, type=ItemHeader)

    def result(self, place: int) -> Result:
        item = self.header(place)
        if offset := self.result_offsets[place]:
            result = msgspec.json.decode(self.results.line_at(offset - 1), type=Result)
            return replace(result, metadata=item.metadata)
        return not_run(item)

    def reopen_results(self) -> None:
        """Make visible the results that were written since the log was opened."""
        self.results.close()
        self.results = Log.for_reading(self.run.path / "results.jsonl")

    def close(self) -> None:
        self.selection.close()
        self.results.close()


class Grid:
    """The runs' results by item. An item has one place, whichever runs have it. Call `read`."""

    def __init__(self, runs: Sequence[SavedRun]) -> None:
        self.cells = [Cell("absent", None, None, False, ())]
        self.columns: list[Column] = []
        self._numbers: dict[Cell, int] = {}
        self._places: dict[int, int] = {}
        self._clusters = array("q")
        for run in runs:
            self.columns.append(column := Column(run))
            self._select(column)
        for column in self.columns:
            column.resize(len(self))

    def __len__(self) -> int:
        return len(self._clusters)

    def close(self) -> None:
        for column in self.columns:
            column.close()

    def place_of(self, item: Any) -> int | None:
        return self._places.get(hash((item.input[:16], item.attempt)))

    def read(self, seconds: float = math.inf) -> bool:
        """Take in the results that are new. Returns whether all were read in the time."""
        deadline = time.monotonic() + seconds
        for column in self.columns:
            column.reopen_results()
            for start, block in whole_lines(column.results, column.read_up_to):
                if time.monotonic() > deadline:
                    return False
                self._take(column, records(block, start, Result))
                column.read_up_to = start + len(block)
        return True

    def outcomes(self, column: Column) -> Counter[str]:
        counts: Counter[str] = Counter()
        for number, count in Counter(column.cells).items():
            counts[self.cells[number].outcome] += count * (number != ABSENT)
        return +counts

    def scored_by_all(self, columns: Sequence[Column]) -> "array[int]":
        """The places of the items that each of these runs has given a score."""
        places = array("i", range(len(self)))
        for column in columns:
            has_score = [_counts(cell, column) for cell in self.cells]
            flags = map(has_score.__getitem__, map(column.cells.__getitem__, places))
            places = array("i", compress(places, flags))
        return places

    def scores(self, column: Column, places: Sequence[int], less: Column | None = None) -> Sample:
        """The run's scores at these places, or how far they are above another run's."""
        of_cell, sample = [cell.score or 0.0 for cell in self.cells], Sample()
        ours, theirs = column.cells, less.cells if less else [ABSENT] * len(self)
        sample.values.extend(of_cell[ours[place]] - of_cell[theirs[place]] for place in places)
        sample.clusters.extend(map(self._clusters.__getitem__, places))
        return sample

    def subsets(self, column: Column, places: Sequence[int]) -> dict[str, Estimate]:
        samples: defaultdict[str, Sample] = defaultdict(Sample)
        for place in places:
            for name, score in self.cells[column.cells[place]].subsets:
                if score is not None:
                    samples[name].values.append(min(score, 1))
                    samples[name].clusters.append(self._clusters[place])
        return {name: clipped(sample) for name, sample in samples.items()}

    def _select(self, column: Column) -> None:
        waiting: dict[str | None, int] = {}
        is_plain = (
            inspect.getattr_static(column.kind, "subsets_of") is vars(Benchmark)["subsets_of"]
        )
        for start, block in whole_lines(column.selection):
            column.resize(len(self) + block.count(b"\n"))
            for offset, item in records(block, start, ItemHeader):
                key = hash((item.input[:16], item.attempt))
                if (place := self._places.get(key)) is None:
                    place = self._places[key] = len(self._clusters)
                    self._clusters.append(cluster_of(item.group))
                column.inputs[place], column.header_offsets[place] = hash(item.input), offset
                if item.metadata.get("label") is not None:
                    column.labelled.add(place)
                if not (number := waiting.get(item.subset)):
                    number = self._number_of(not_run(item), column)
                    waiting[item.subset] = number if is_plain else 0
                column.cells[place] = number

    def _take(self, column: Column, results: Iterator[tuple[int, Result]]) -> None:
        for offset, result in results:
            place = self.place_of(result)
            if place is not None and column.inputs[place] == hash(result.input):
                if place in column.labelled or result.metadata.get("label") is not None:
                    result = replace(result, metadata=column.header(place).metadata)
                column.cells[place] = self._number_of(result, column)
                column.result_offsets[place] = offset + 1
                cost = result.usage.cost
                column.costs[place] = math.nan if cost is None else cost

    def _number_of(self, result: Result, column: Column) -> int:
        said = description_of(column.kind, result)
        verdict = said.verdict
        cell = Cell(
            said.mark or result.status,
            column.kind.score_of(result) if result.status == "scored" else result.score,
            None if verdict is None else as_text(verdict)[:_LONGEST_VERDICT],
            said.is_split,
            tuple(column.kind.subsets_of(result).items()),
        )
        if (number := self._numbers.get(cell)) is None:
            number = self._numbers[cell] = len(self.cells)
            self.cells.append(cell)
        return number


def _counts(cell: Cell, column: Column) -> bool:
    return cell.score is not None and cell.outcome not in column.no_score


def records(block: bytes, start: int, kind: type[T]) -> Iterator[tuple[int, T]]:
    """Each line of a block that is of the kind, with its offset."""
    decode = msgspec.json.Decoder(kind).decode
    for line in block.split(b"\n")[:-1]:
        try:
            record = decode(line)
        except (msgspec.DecodeError, UnicodeError):
            pass
        else:
            yield start, record
        start += len(line) + 1
