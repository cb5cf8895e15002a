"""Several runs' results side by side, in a few bytes for each item of each run."""

import inspect
import math
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import compress, groupby
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from engine.analysis.cells import Cell
from engine.analysis.items import description_of, kind_of, summary_of
from engine.api.benchmark import Benchmark
from engine.api.descriptions import RunDescription, as_text
from engine.api.records import ItemHeader, Result, not_run
from engine.api.stats import Sample, cluster_of
from engine.running.stopping.shuffle import order_key
from engine.storage import upgrade
from engine.storage.folder import SavedRun
from engine.storage.lookup import whole_lines
from engine.storage.results import ITEMS, RESULTS

T = TypeVar("T")

Items = int
"""A set of a grid's items, with a byte of 0 or 1 for each place. Use `&` and `bit_count`."""

ABSENT = 0
"""The cell of an item that a run did not select."""


class Column:
    """One run. Each array has an entry for every item of the grid."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self.summary = summary_of(run)
        self.decision = self.summary.decision if self.summary else None
        self.no_score = upgrade.statuses_left_out(self.summary)
        self.kind = kind_of(run.manifest)
        self.said = self.kind.describe_run(self.summary) if self.summary else RunDescription()
        self.cells = array("i")
        self.inputs = array("q")
        """A hash of each item's `input`."""
        self.verdicts = array("q")
        """A hash of each item's score and verdict, or 0 if it has no result."""
        self.header_offsets = array("q")
        self.result_offsets = array("q")
        """One more than the offset, or 0 for an item that has no result."""
        self.costs = array("d")
        """Dollars, or NaN where they are unknown."""
        self.labelled: set[int] = set()
        """The places of the few items with a label, which may be newer than their results."""
        self.moved: dict[int, int] = {}
        """The places of items whose id and task have another place in an earlier run."""
        self.read_up_to = 0

    @cached_property
    def selected(self) -> Items:
        return int.from_bytes(bytes(map(bool, self.cells)), "little")

    @cached_property
    def shuffled(self) -> list[tuple[int, int]]:
        """Each item's group and place, in the order in which a shuffled run takes them."""
        seed = self.run.manifest.options.get("seed", 0)
        return sorted((order_key(self.header(p), seed), p) for p in places_of(self.selected))

    def resize(self, size: int) -> None:
        numbers = (self.cells, self.inputs, self.verdicts, self.header_offsets, self.result_offsets)
        for values in (*numbers, self.costs):
            del values[size:]
            values.frombytes(bytes(values.itemsize * (size - len(values))))

    def header(self, place: int) -> ItemHeader:
        line = self.run.log(ITEMS).line_at(self.header_offsets[place])
        return msgspec.json.decode(line, type=ItemHeader)

    def result(self, place: int) -> Result:
        item = self.header(place)
        if offset := self.result_offsets[place]:
            line = self.run.log(RESULTS).line_at(offset - 1)
            result = msgspec.json.decode(line, type=Result)
            return replace(result, metadata=item.metadata)
        return not_run(item)


class Grid:
    """The runs' results by item. An item has one place, whichever runs have it. Call `read`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.cells = [Cell("absent")]
        self.columns: list[Column] = []
        self.is_read = False
        self._numbers: dict[Cell, int] = {}
        self._places: dict[int, int] = {}
        self._clusters = array("q")
        with ExitStack() as until_open:
            until_open.enter_context(self)
            by_content: dict[int, int] | None = {} if len(paths) > 1 else None
            for path in paths:
                self.columns.append(column := Column(SavedRun(path)))
                self._select(column, by_content)
            until_open.pop_all()
        for column in self.columns:
            column.resize(len(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for column in self.columns:
            column.run.close()

    def __len__(self) -> int:
        return len(self._clusters)

    def place_of(self, column: Column, item: Any) -> int | None:
        name = hash((item.input[:16], item.attempt))
        return column.moved[name] if name in column.moved else self._places.get(name)

    def read(self, seconds: float = math.inf) -> None:
        """Take in the results that are new. `is_read` says whether the time was enough."""
        deadline, self.is_read = time.monotonic() + seconds, False
        for column in self.columns:
            for start, block in _blocks(column, RESULTS, column.read_up_to):
                if time.monotonic() > deadline:
                    return
                self._take(column, records(block, start, Result))
                column.read_up_to = start + len(block)
        self.is_read = True

    def read_once(self) -> None:
        """Read all the results, and free the memory that `read` and `place_of` need."""
        self.read()
        self._places.clear()

    def outcomes(self, column: Column) -> Counter[str]:
        counts: Counter[str] = Counter()
        for number, count in Counter(column.cells).items():
            counts[self.cells[number].outcome] += count * (number != ABSENT)
        return +counts

    def where(self, column: Column, test: Callable[[Cell], bool]) -> Items:
        """The run's items whose cells pass the test."""
        passes = [False, *map(test, self.cells[1:])]
        return int.from_bytes(bytes(map(passes.__getitem__, column.cells)), "little")

    def scored(self, column: Column) -> Items:
        return self.where(column, lambda cell: cell.score is not None)

    def disputed(self) -> Items:
        """The items to which the runs gave different scores or verdicts."""
        rows = zip(*(column.verdicts for column in self.columns), strict=True)
        return int.from_bytes(bytes(len({0, *row}) > 2 for row in rows), "little")

    def sampled(self, column: Column, whole: Column) -> Items:
        """As much of the start of `whole`'s shuffled order as the run has been through."""
        flags = bytearray(len(self))
        for _, group in groupby(whole.shuffled, lambda each: each[0]):
            places = [place for _, place in group]
            if any(self.cells[column.cells[p]].outcome in ("absent", "not_run") for p in places):
                break
            for place in places:
                flags[place] = 1
        return int.from_bytes(flags, "little")

    def scores(self, column: Column, items: Items, less: Column | None = None) -> Sample:
        """The run's scores on these items, or how far they are above another run's."""
        of_cell, sample, places = (
            [cell.score or 0.0 for cell in self.cells],
            Sample(),
            places_of(items),
        )
        ours, theirs = column.cells, less.cells if less else bytes(len(self))
        sample.values.extend(of_cell[ours[place]] - of_cell[theirs[place]] for place in places)
        sample.clusters.extend(map(self._clusters.__getitem__, places))
        return sample

    def subsets(
        self, column: Column, items: Items, less: Column | None = None
    ) -> dict[str, Sample]:
        """As `scores`, for each subset."""
        of_cell = [{k: v for k, v in cell.subsets if v is not None} for cell in self.cells]
        samples: defaultdict[str, Sample] = defaultdict(Sample)
        for place in places_of(items):
            for name, score in of_cell[column.cells[place]].items():
                if (theirs := of_cell[less.cells[place]].get(name) if less else 0.0) is not None:
                    samples[name].values.append(score - theirs)
                    samples[name].clusters.append(self._clusters[place])
        return dict(sorted(samples.items()))

    def _select(self, column: Column, by_content: dict[int, int] | None) -> None:
        waiting: dict[str | None, int] = {}
        is_plain = (
            inspect.getattr_static(column.kind, "subsets_of") is vars(Benchmark)["subsets_of"]
        )
        for start, block in _blocks(column, ITEMS):
            column.resize(len(self) + block.count(b"\n"))
            for offset, item in records(block, start, ItemHeader):
                place = self._place_for(item, column, by_content)
                column.inputs[place], column.header_offsets[place] = hash(item.input), offset
                if item.metadata.get("label") is not None:
                    column.labelled.add(place)
                if not (number := waiting.get(item.subset)):
                    number = self._described(not_run(item), column)[0]
                    waiting[item.subset] = number if is_plain else 0
                column.cells[place] = number

    def _place_for(
        self, item: ItemHeader, column: Column, by_content: dict[int, int] | None
    ) -> int:
        """A row without an id of its own is known by its content, wherever it has moved to."""
        name, content = hash((item.input[:16], item.attempt)), None
        place = self._places.get(name)
        # A scorer puts a row's own id in `key`, and at the start of the item's id.
        if by_content is not None and item.key and not item.id.startswith(f"{item.key}/"):
            content = hash((item.key, item.subset, item.attempt))
            if (same := by_content.get(content)) is not None and column.cells[same] == ABSENT:
                place = same
        if place is None or column.cells[place] != ABSENT:
            place = len(self._clusters)
            self._clusters.append(cluster_of(item.group))
        if self._places.setdefault(name, place) != place:
            column.moved[name] = place
        if by_content is not None and content is not None:
            by_content.setdefault(content, place)
        return place

    def _take(self, column: Column, results: Iterator[tuple[int, Result]]) -> None:
        for offset, result in results:
            place = self.place_of(column, result)
            if place is not None and column.inputs[place] == hash(result.input):
                if place in column.labelled or result.metadata.get("label") is not None:
                    result = replace(result, metadata=column.header(place).metadata)
                column.cells[place], column.verdicts[place] = self._described(result, column)
                column.result_offsets[place] = offset + 1
                cost = result.usage.cost
                column.costs[place] = math.nan if cost is None else cost

    def _described(self, result: Result, column: Column) -> tuple[int, int]:
        """The number of the result's cell, and its entry in `verdicts`."""
        said = description_of(column.kind, result)
        cell = Cell.of(column.kind, result, said)
        if result.status in column.no_score:
            cell = replace(cell, score=None)
        if (number := self._numbers.get(cell)) is None:
            number = self._numbers[cell] = len(self.cells)
            self.cells.append(cell)
        is_judged = result.status == "scored" or cell.score is not None
        return number, hash((cell.score, as_text(said.verdict))) if is_judged else 0


def _blocks(column: Column, name: str, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """The file is closed again, as a sweep may have more runs than a process can have files."""
    with closing(column.run.open_log(name)) as log:
        yield from whole_lines(log, start)


def places_of(items: Items) -> Sequence[int]:
    flags = items.to_bytes((items.bit_length() + 7) // 8, "little")
    return array("i", compress(range(len(flags)), flags))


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
