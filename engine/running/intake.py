"""Reads a benchmark's items, applies its limit, and checks the items for duplicates."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Sized
from contextlib import aclosing
from itertools import islice
from typing import Any, cast

import anyio.from_thread
import anyio.lowlevel
import msgspec
from xxhash import xxh3_128_intdigest

from engine.api import options
from engine.api.benchmark import STOPPING_OPTIONS, Benchmark
from engine.api.contract import as_detail, check_benchmark, check_item, fingerprint_of
from engine.api.records import Item, ItemHeader, Result
from engine.datasets.rows import Data
from engine.errors import InputError
from engine.running.resources import Allowance
from engine.storage.inputs import InputWriter
from engine.storage.journal import Journal
from engine.storage.log import Log
from engine.storage.manifest import Manifest

Entry = tuple[Item[Any], ItemHeader]

_LINES_PER_HOP = 128
_BYTES_BESIDE_AN_ITEMS_JSON = 1024
_encode_lines = msgspec.json.Encoder().encode_lines


def can_be_read_twice(benchmark: Benchmark) -> bool:
    values = (getattr(benchmark, name) for name in options.fields(type(benchmark)))
    return not any(
        isinstance(value, Iterable | AsyncIterable) and not isinstance(value, Sized)
        for value in values
    )


def has_rule(benchmark: Benchmark) -> bool:
    return any(
        options.inherited(benchmark, Benchmark, name) is not None for name in STOPPING_OPTIONS
    )


def is_shuffled(benchmark: Benchmark) -> bool:
    return options.inherited(benchmark, Benchmark, "shuffle") or has_rule(benchmark)


def without_limit(benchmark: Benchmark) -> Benchmark:
    """A shuffled run applies the limit itself, once it has read every item."""
    if not benchmark.limit:
        return benchmark
    whole = msgspec.structs.replace(benchmark, limit=None)
    vars(whole).update(vars(benchmark))  # its cached properties, which may have read files
    return whole


def reading_as(benchmark: Benchmark, manifest: Manifest) -> Benchmark:
    """The benchmark, or a copy that reads rows as the release that began its folder did."""
    if manifest.reads_whole_rows or not benchmark._reads_more_than_released:
        return benchmark
    if options.inherited(benchmark, Benchmark, "columns"):  # which asks for another reading
        return benchmark
    copy = msgspec.structs.replace(benchmark)
    vars(copy).update(vars(benchmark), _as_released=True)
    return copy


def read_items(benchmark: Benchmark, data: Data) -> AsyncGenerator[Item[Any], None]:
    check_benchmark(benchmark)
    data._rename(options.inherited(benchmark, Benchmark, "columns"))
    data._as_released = "_as_released" in vars(benchmark)
    items = benchmark.items(data)
    if benchmark.limit:
        items = benchmark._limited(items, benchmark.limit)
    return cast("AsyncGenerator[Item[Any], None]", items)


def header_of(item: Item[Any]) -> ItemHeader:
    return _header_and_size(item)[0]


def _header_and_size(item: Item[Any]) -> tuple[ItemHeader, int]:
    check_item(item)
    fingerprint, size = fingerprint_of(item)
    metadata = as_detail(item.metadata, "an Item's `metadata`") if item.metadata else {}
    size += len(repr(metadata)) if metadata else 0
    head = ItemHeader(
        item.id, item.attempt, fingerprint, item.subset, item.group, metadata=metadata
    )
    return head, size


def usable_result(item: Item[Any], head: ItemHeader, journal: Journal) -> Result | None:
    """The earlier result that makes it needless to evaluate the item."""
    earlier = None if item.redo else journal.earlier_result(head)
    return earlier if earlier and earlier.status != "error" else None


def duplicate(item: Item[Any]) -> InputError:
    attempt = f" (attempt {item.attempt})" if item.attempt > 1 else ""
    return InputError(f"{item.origin}: duplicate `id` {item.id!r}{attempt}")


class SeenIds:
    """Finds duplicate ids. It keeps a hash of each, which is smaller than the id."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, item: Item[Any]) -> None:
        number = xxh3_128_intdigest(item.id.encode(errors="replace"), item.attempt)
        if number in self._seen:
            raise duplicate(item)
        self._seen.add(number)

    def refuse_if_empty(self, data: Data) -> None:
        """Call it after a whole pass. It also refuses a name in `columns` that no row had."""
        if not self._seen:
            reasons = "".join(f"; skipped {count}: {why}" for why, count in data.skipped.items())
            raise InputError(f"there is nothing to evaluate{reasons or ': the data has no rows'}")
        data._check_columns()


class HeldItems:
    """A run's checked items, so that its data is read only once, if they all fit in memory."""

    def __init__(self, allowance: Allowance) -> None:
        self.entries: list[Entry] = []
        self._allowance: Allowance | None = allowance
        self._size = 0

    def add(self, entry: Entry, json_size: int) -> None:
        if self._allowance:
            self._size += (size := json_size + _BYTES_BESIDE_AN_ITEMS_JSON)
            self._allowance.left -= size
            self.entries.append(entry)
            if self._allowance.left < 0:
                self.close()

    async def read(self) -> AsyncGenerator[Entry, None]:
        for number, entry in enumerate(self.entries, 1):
            yield entry
            if not number % _LINES_PER_HOP:
                await anyio.lowlevel.checkpoint()

    def items(self) -> Iterator[Item[Any]]:
        return (item for item, _ in self.entries)

    def close(self) -> None:
        if self._allowance:
            self._allowance.left += self._size
        self.entries, self._allowance = [], None


async def with_headers(items: AsyncGenerator[Item[Any], None]) -> AsyncGenerator[Entry, None]:
    async with aclosing(items):
        async for item in items:
            yield item, header_of(item)


async def plan(
    benchmark: Benchmark, data: Data, selection: Log | None, inputs: Log | None, held: HeldItems
) -> int:
    """Read and check every item before anything is spent, and list them. Return their number."""
    seen = SeenIds()
    lines: list[ItemHeader] = []
    if kept := inputs and InputWriter(inputs):
        data._on_skip = kept.add_skipped
    async with aclosing(read_items(benchmark, data)) as items:
        async for item in items:
            head, size = _header_and_size(item)
            lines.append(head)
            seen.add(item)
            held.add((item, head), size)
            if kept:
                kept.add(item, head, data._last_row)
            if len(lines) == _LINES_PER_HOP:
                _flush(lines, selection)
    _flush(lines, selection)
    if kept:
        kept.flush()
    seen.refuse_if_empty(data)
    return len(seen)


def _flush(lines: list[ItemHeader], selection: Log | None) -> None:
    if selection:
        selection.write(_encode_lines(lines))
    lines.clear()


def sampled_in_thread(benchmark: Benchmark, selection: Log) -> Iterator[Item[Any]]:
    """As `items_in_thread`, for a shuffled run, whose selection may leave out any of them."""
    items = items_in_thread(without_limit(benchmark))
    for head in selection.records(ItemHeader):
        yield from islice((i for i in items if (i.id, i.attempt) == (head.id, head.attempt)), 1)


def items_in_thread(benchmark: Benchmark) -> Iterator[Item[Any]]:
    """Read the items again, from a worker thread."""
    if not can_be_read_twice(benchmark):
        return
    items = read_items(benchmark, Data())

    async def next_few() -> list[Item[Any]]:
        few: list[Item[Any]] = []
        while len(few) < _LINES_PER_HOP and (item := await anext(items, None)):
            few.append(item)
        return few

    while few := anyio.from_thread.run(next_few):
        yield from few
