"""Where a run's items come from: read and checked ahead, or else as they arrive."""

import pickle
from array import array
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Protocol, cast

import anyio.lowlevel
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from engine.api.benchmark import Benchmark
from engine.api.contract import as_detail, check_item, fingerprint_of
from engine.api.records import Item, ItemHeader
from engine.datasets.rows import Data, Row
from engine.digests import digest
from engine.errors import InputError
from engine.running.plan import Plan
from engine.storage.folder import Store
from engine.storage.kept import KeptInput, KeptWriter
from engine.storage.log import Log

_PER_TURN = 128
_BYTES_BESIDE_AN_ITEMS_JSON = 1024
_SPOOLED_TOGETHER = 2**18


class Entry(Struct, frozen=True, gc=False):
    item: Item[Any]
    head: ItemHeader
    size: int = 0
    """About how many bytes the item takes."""


Entries = AsyncGenerator[Entry, None]


class Source(Protocol):
    data: Data
    """What the last pass over the rows found out about them."""
    planned: int | None
    rows_left: bool

    async def check(self, selection: Log, inputs: KeptWriter | None) -> None:
        """Read the items before anything is spent, if that can be done, and list them."""

    def entries(self, store: Store) -> Entries:
        """The items in the order of evaluation."""

    def items(self) -> Iterator[Item[Any]]:
        """The selected items in the order of the data set."""

    def close(self) -> None: ...


def source_for(plan: Plan, *, is_shuffled: bool = False, seed: int | None = None) -> Source:
    if is_shuffled or plan.is_shuffled:
        from engine.running.stopping.shuffle import Shuffled

        return Shuffled(plan, plan.benchmark.seed if seed is None else seed)
    return InOrder(plan) if plan.can_be_read_twice else Arriving(plan)


def new_data(plan: Plan, inputs: KeptWriter | None) -> Data:
    """With `inputs`, the rows that are skipped are kept too, each once."""
    last: Row[Any] | None = None

    def keep_skipped(row: Row[Any], reason: str) -> None:
        nonlocal last
        if inputs and row is not last:
            inputs.add(KeptInput.of_skipped(last := row, reason))

    return Data(plan.benchmark.columns, keep_skipped)


async def read(plan: Plan, data: Data, limit: int | None) -> Entries:
    items = plan.benchmark.items(data)
    limited = plan.benchmark.first_items(items, limit) if limit else items
    copies: dict[int, int] = {}

    def told_apart(item: Item[Any]) -> Item[Any]:
        """Equal rows get draws of their own, unless the rows may be endless."""
        if not (item.key and (plan.can_be_read_twice or plan.out)):
            return item
        same = xxh3_64_intdigest(item.key.encode(errors="replace"), item.attempt)
        copy = copies[same] = copies.get(same, -1) + 1
        return replace(item, key=f"{item.key}.{copy}") if copy else item

    async with aclosing(cast("AsyncGenerator[Item[Any], None]", items)):
        count = 0
        async for item in limited:
            yield entry_of(told_apart(keyed(item, data.row, plan)))
            if not (count := count + 1) % _PER_TURN:  # one row can make thousands
                await anyio.lowlevel.checkpoint()


def keyed(item: Item[Any], row: Row[Any] | None, plan: Plan) -> Item[Any]:
    """The item, known by its task if its id is only the number of its row."""
    check_item(item)
    if plan.manifest.draws_by_id:
        return replace(item, key="")
    if item.key or not (row and row.is_numbered):
        return item
    return replace(
        item, key=digest(item.data if item.task is None else item.task, item.origin)[:16]
    )


def entry_of(item: Item[Any]) -> Entry:
    fingerprint, size = fingerprint_of(item)
    metadata = as_detail(item.metadata, "an Item's `metadata`") if item.metadata else {}
    names = item.id, item.attempt, fingerprint, item.subset, item.group
    size += len(repr(metadata)) if metadata else 0
    return Entry(item, ItemHeader(*names, metadata=metadata, key=item.key), size)


async def check_all(
    entries: Entries,
    data: Data,
    take: Callable[[Entry], bool],
    selection: Log,
    inputs: KeptWriter | None,
) -> None:
    """Refuse duplicates and empty data, and list the entries for which `take` returns true."""
    seen, lines = SeenIds(), list[ItemHeader]()
    async with aclosing(entries):
        async for entry in entries:
            seen.add(entry.item)
            if take(entry):
                lines.append(entry.head)
                if inputs:
                    inputs.add(KeptInput.of(entry.item, entry.head, data.row))
                if len(lines) == _PER_TURN:
                    selection.extend(lines)
                    lines.clear()
    selection.extend(lines)
    seen.refuse_if_empty(data)


class InOrder:
    """Rows that can be read ahead, from a file or a list."""

    rows_left = False

    def __init__(self, plan: Plan) -> None:
        self.planned: int | None = None
        self._plan = plan
        self._spool = Spool(plan)

    async def check(self, selection: Log, inputs: KeptWriter | None) -> None:
        self.data = data = new_data(self._plan, inputs)
        entries = read(self._plan, data, self._plan.benchmark.limit)
        await check_all(entries, data, self._spool.add, selection, inputs)
        self.planned = len(self._spool)

    def entries(self, store: Store) -> Entries:
        return self._spool.read(range(len(self._spool)))

    def items(self) -> Iterator[Item[Any]]:
        return (self._spool[place].item for place in range(len(self._spool)))

    def close(self) -> None:
        self._spool.close()


class Arriving:
    """Rows from an iterator. Each is checked and listed when its turn comes."""

    planned: int | None = None

    def __init__(self, plan: Plan) -> None:
        self.data = Data()
        self.rows_left = True
        self._plan = plan

    async def check(self, selection: Log, inputs: KeptWriter | None) -> None:
        pass

    async def entries(self, store: Store) -> Entries:
        self.data = data = new_data(self._plan, store.inputs)
        # Where nothing is kept, ids need not differ, and the rows may be endless.
        seen = SeenIds() if store.results.selection.is_kept else None
        async with aclosing(read(self._plan, data, self._plan.benchmark.limit)) as entries:
            async for entry in entries:
                if seen:
                    seen.add(entry.item)
                    store.results.selection.append(entry.head)
                if store.inputs:
                    store.inputs.add(KeptInput.of(entry.item, entry.head, data.row))
                yield entry
        self.rows_left = False
        if seen:
            seen.refuse_if_empty(data)

    def items(self) -> Iterator[Item[Any]]:
        return iter(())

    def close(self) -> None:
        pass


class SeenIds:
    """Finds duplicate ids. It keeps a hash of each, which is smaller than the id."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def add(self, item: Item[Any]) -> None:
        number = xxh3_128_intdigest(item.id.encode(errors="replace"), item.attempt)
        if number in self._seen:
            attempt = f" (attempt {item.attempt})" if item.attempt > 1 else ""
            raise InputError(f"{item.origin}: duplicate `id` {item.id!r}{attempt}")
        self._seen.add(number)

    def refuse_if_empty(self, data: Data) -> None:
        """Call it after a whole pass. It also refuses a name in `columns` that no row had."""
        if not self._seen:
            reasons = "".join(f"; skipped {count}: {why}" for why, count in data.skipped.items())
            raise InputError(f"there is nothing to evaluate{reasons or ': the data has no rows'}")
        if data.renaming:
            data.renaming.check()


class Spool:
    """Checked items, so that the data is read only once. Those beyond an allowance go to disk."""

    def __init__(self, plan: Plan) -> None:
        self._allowance, self._near = plan.resources.item_memory, plan.out
        # `write_files` must get the items as they were read, whatever `evaluate` does to them.
        self._needs_copies = type(plan.benchmark).write_files is not Benchmark.write_files
        self._held: dict[int, Entry] = {}
        self._held_bytes = 0
        self._ends = array("q", [0])
        self._file = Log()
        self._unwritten = bytearray()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, place: int) -> Entry:
        if entry := self._held.get(place):
            return entry
        self._write()
        start, end = self._ends[place : place + 2]
        return cast("Entry", pickle.loads(self._file.read(start, end - start)))

    def add(self, entry: Entry) -> bool:
        size = entry.size + _BYTES_BESIDE_AN_ITEMS_JSON
        data = entry.item.data
        is_safe = not self._needs_copies or (
            isinstance(data, Struct) and data.__struct_config__.frozen
        )
        if (is_safe and size <= self._allowance.left) or not self._spill(entry):
            self._held[len(self)] = entry
            self._held_bytes += size
            self._allowance.left -= size
        self._ends.append(self._file.size + len(self._unwritten))
        return True

    async def read(self, places: Iterable[int]) -> Entries:
        for count, place in enumerate(places, 1):
            yield self[place]
            if not count % _PER_TURN:
                await anyio.lowlevel.checkpoint()

    def close(self) -> None:
        self._allowance.left += self._held_bytes
        self._held, self._held_bytes = {}, 0
        self._file.close()

    def _spill(self, entry: Entry) -> bool:
        try:
            self._unwritten += pickle.dumps(entry, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError):  # a class within a function
            return False
        if len(self._unwritten) > _SPOOLED_TOGETHER:
            self._write()
        return True

    def _write(self) -> None:
        if self._unwritten:
            self._file = self._file if self._file.is_kept else Log.temporary(self._near)
            self._file.write(bytes(self._unwritten))
            self._unwritten.clear()
