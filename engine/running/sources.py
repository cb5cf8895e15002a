"""Where a run's items come from: read and checked ahead, or else as they arrive."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import Any, Protocol, cast

import anyio.lowlevel
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from engine.api.contract import as_detail, check_item, fingerprint_of
from engine.api.records import Item, ItemHeader
from engine.datasets.rows import Data, Row
from engine.digests import digest
from engine.errors import InputError
from engine.running.plan import Plan
from engine.running.spool import Entries, Entry, Spool
from engine.storage.folder import Store
from engine.storage.kept import KeptInput, KeptWriter
from engine.storage.log import Log

_PER_TURN = 128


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

    benchmark = plan.benchmark
    return Data(
        benchmark.columns, keep_skipped, config=(benchmark.dataset, benchmark.dataset_config)
    )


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
        self._spool = Spool(plan, is_read_in_order=True)

    async def check(self, selection: Log, inputs: KeptWriter | None) -> None:
        self.data = data = new_data(self._plan, inputs)
        entries = read(self._plan, data, self._plan.benchmark.limit)
        await check_all(entries, data, self._spool.add, selection, inputs)
        self.planned = self._spool.finish()

    def entries(self, store: Store) -> Entries:
        return self._spool.read(range(len(self._spool)))

    def items(self) -> Iterator[Item[Any]]:
        return (entry.item for entry in self._spool.get(range(len(self._spool))))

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
