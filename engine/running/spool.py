"""Checked items, kept so that the data is read only once."""

import pickle
from array import array
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any

import anyio.lowlevel
from msgspec import Struct

from engine.api.benchmark import Benchmark
from engine.api.records import Item, ItemHeader
from engine.running.plan import Plan
from engine.storage.log import Log

_PER_TURN = 128
_BYTES_BESIDE_AN_ITEMS_JSON = 1024
_PER_BLOCK = 32


class Entry(Struct, frozen=True, gc=False):
    item: Item[Any]
    head: ItemHeader
    size: int = 0
    """About how many bytes the item takes."""


Entries = AsyncGenerator[Entry, None]


class Spool:
    """Items go to disk unless all fit in the engine's allowance. Call `finish` before reading."""

    def __init__(self, plan: Plan, *, is_read_in_order: bool) -> None:
        self._allowance, self._near = plan.resources.item_memory, plan.out
        # `write_files` must get the items as they were read, whatever `evaluate` does to them.
        self._needs_copies = type(plan.benchmark).write_files is not Benchmark.write_files
        # Pickling is several times as fast in blocks, as each names its classes once.
        self._per_block = _PER_BLOCK if is_read_in_order else 1
        self._fits = True
        self._held_bytes = 0
        self._unwritten: list[Entry] = []
        self._unpicklable: dict[int, list[Entry]] = {}
        self._count = 0
        self._ends = array("q", [0])
        self._file = Log()

    def __len__(self) -> int:
        return self._count

    def add(self, entry: Entry) -> bool:
        self._unwritten.append(entry)
        self._count += 1
        if self._fits:
            size, data = entry.size + _BYTES_BESIDE_AN_ITEMS_JSON, entry.item.data
            is_frozen = isinstance(data, Struct) and data.__struct_config__.frozen
            self._fits = size <= self._allowance.left and (is_frozen or not self._needs_copies)
            self._take(size if self._fits else -self._held_bytes)
        if not self._fits and not self._count % self._per_block:
            self._write()
        return True

    def finish(self) -> int:
        """Returns the number of items."""
        if not self._fits:
            self._write()
        return self._count

    def get(self, places: Iterable[int]) -> Iterator[Entry]:
        last, block = -1, self._unwritten
        for place in places:
            number, within = (-1, place) if self._fits else divmod(place, self._per_block)
            if number != last:
                last, block = number, self._unpicklable.get(number) or self._read(number)
            yield block[within]

    async def read(self, places: Iterable[int]) -> Entries:
        for count, entry in enumerate(self.get(places), 1):
            yield entry
            if not count % _PER_TURN:
                await anyio.lowlevel.checkpoint()

    def close(self) -> None:
        self._take(-self._held_bytes)
        self._unwritten, self._unpicklable = [], {}
        self._file.close()

    def _take(self, size: int) -> None:
        self._held_bytes += size
        self._allowance.left -= size

    def _write(self) -> None:
        entries, self._unwritten = self._unwritten, []
        self._file = self._file if self._file.is_kept else Log.temporary(self._near)
        for start in range(0, len(entries), self._per_block):
            block = entries[start : start + self._per_block]
            try:
                self._file.write(pickle.dumps(block, pickle.HIGHEST_PROTOCOL))
            except (pickle.PicklingError, AttributeError, TypeError):  # a class within a function
                self._unpicklable[len(self._ends) - 1] = block
            self._ends.append(self._file.size)

    def _read(self, number: int) -> list[Entry]:
        start, end = self._ends[number : number + 2]
        block: list[Entry] = pickle.loads(self._file.read(start, end - start))
        return block
