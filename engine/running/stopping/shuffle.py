"""A benchmark's items in a seeded random order of their groups."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from xxhash import xxh3_64_intdigest

from engine.api.records import Item, ItemHeader
from engine.errors import InputError
from engine.running.plan import Plan
from engine.running.sources import check_all, new_data, read
from engine.running.spool import Entries, Entry, Spool
from engine.storage.folder import Store
from engine.storage.kept import KeptWriter
from engine.storage.log import Log
from engine.threads import in_thread

_LAST = 2**63 - 1
"""No group has a larger key."""


def order_key(item: ItemHeader, seed: int) -> int:
    if item.key and item.group in (None, item.id):
        name = f"item {item.key}"
    else:
        name = f"item {item.id}" if item.group is None else f"group {item.group}"
    return xxh3_64_intdigest(f"{seed} {name}".encode()) >> 1


class Shuffled:
    """Groups go in the order of their keys, which are hashes of their names and the seed.

    So the order is the same however the rows are sorted, and a sample is the start of every larger
    one. An item with no group is grouped with its other attempts.
    """

    rows_left = False

    def __init__(self, plan: Plan, seed: int) -> None:
        self.planned: int | None = None
        self.last = _LAST
        """The key of the last group that is selected."""
        self._plan, self._seed = plan, seed
        # Of the whole data set, in its own order:
        self._keys, self._is_first = array("q"), bytearray()
        self._subsets: list[str | None] = []
        self._names: dict[str | None, str | None] = {}
        # Of the items within the limit:
        self._spool = Spool(plan, is_read_in_order=False)
        self._spooled_keys = array("q")

    def key_of(self, item: ItemHeader) -> int:
        return order_key(item, self._seed)

    async def check(self, selection: Log, inputs: KeptWriter | None) -> None:
        """All the data is read. With a limit it is read twice, and only the sample is kept."""
        plan = self._plan
        if not plan.can_be_read_twice:
            raise InputError(
                "`shuffle` and the stopping rules need all the rows first: give a list or a file, "
                "not an iterator"
            )
        if limit := plan.benchmark.limit:
            data = new_data(plan, None)
            await check_all(read(plan, data, None), data, self._note, Log(), None)
            self.last = await in_thread(self._key_at, limit)
        self.data = data = new_data(plan, inputs)
        await check_all(read(plan, data, None), data, self._take, selection, inputs)
        self._order = await in_thread(_in_order, self._spooled_keys)
        self.planned = self._spool.finish()

    def entries(self, store: Store | None = None, after: int = -1) -> Entries:
        """The selected items whose groups come after a key."""
        start = bisect_right(self._order, after, key=self._spooled_keys.__getitem__)
        return self._spool.read(self._order[start:])

    def items(self) -> Iterator[Item[Any]]:
        return (entry.item for entry in self.selected())

    def selected(self) -> Iterator[Entry]:
        """In the order of the data set."""
        keys = enumerate(self._spooled_keys)
        return self._spool.get(place for place, key in keys if key <= self.last)

    def shuffled_headers(self) -> Iterator[ItemHeader]:
        return (entry.head for entry in self._spool.get(self._order))

    def subsets(self) -> dict[str | None, int]:
        """How many items of each subset the whole data set has."""
        return Counter(self._subsets)

    def subsets_by_group(self) -> Iterator[tuple[int, list[str | None]]]:
        for key, places in groupby(_in_order(self._keys), self._keys.__getitem__):
            yield key, [self._subsets[place] for place in places]

    def close(self) -> None:
        self._spool.close()

    def _note(self, entry: Entry) -> bool:
        head = entry.head
        self._keys.append(self.key_of(head))
        self._is_first.append(head.attempt == 1)
        self._subsets.append(self._names.setdefault(head.subset, head.subset))
        return False

    def _take(self, entry: Entry) -> bool:
        if not self._plan.benchmark.limit:
            self._note(entry)
        if (key := self.key_of(entry.head)) > self.last:
            return False
        self._spooled_keys.append(key)
        return self._spool.add(entry)

    def _key_at(self, count: int) -> int:
        """The key of the group that brings the number of ids up to `count`."""
        for place in _in_order(self._keys):
            if (count := count - self._is_first[place]) <= 0:
                return self._keys[place]
        return _LAST


def _in_order(keys: "array[int]") -> "array[int]":
    return array("q", sorted(range(len(keys)), key=keys.__getitem__))
