"""The copy that a run keeps of its rows and requests.

An item's data repeats the texts of its row, and a request those of the requests before it. So
records are compressed in blocks, and each line of these logs is one block.
"""

import json
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from engine.api.models import ChatRequest
from engine.api.records import Item, ItemHeader
from engine.datasets.rows import Row, as_json_values, as_plain
from engine.errors import RunStopped
from engine.storage.log import Log, filling, scratch_database
from engine.text import encodable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

INPUTS, REQUESTS = "inputs.jsonl", "requests.jsonl"

T = TypeVar("T")

log = logging.getLogger("engine")

_BLOCK_BYTES = 2**18
_BLOCKS_UNDER_WAY = 4
_BLOCKS_CACHED = 16
_encode_json = msgspec.json.Encoder(enc_hook=as_plain).encode
_encode_into = msgspec.msgpack.Encoder(enc_hook=as_plain).encode_into


class KeptInput(Struct, array_like=True, gc=False):
    """An item with its row, or a row that was skipped. Both are kept as JSON."""

    id: str | None = None
    attempt: int = 1
    input: str = ""
    number: int = 0
    """The row's place in its data set, or 0 if the item was not made from one row."""
    row_json: str | None = None
    data_json: bytes = b"null"
    skipped: str | None = None

    @classmethod
    def of(cls, item: Item[Any], head: ItemHeader, row: Row[Any] | None) -> "KeptInput":
        """`row` is the one last read, which is the item's unless their origins differ."""
        number, text = 0, None
        if row and (item.origin or row.origin).startswith(row.origin):
            number, text = row.number, _as_json(row.source)
        return cls(head.id, head.attempt, head.input, number, text, _encode_json(item.data))

    @classmethod
    def of_skipped(cls, row: Row[Any], reason: str) -> "KeptInput":
        return cls(number=row.number, row_json=_as_json(row.source), skipped=reason)

    @property
    def row(self) -> Any:
        """In strict JSON's values, so NaN is `None` and half of a character is `?`."""
        try:
            return self.row_json and msgspec.json.decode(self.row_json)
        except (msgspec.DecodeError, UnicodeError):
            loose = json.loads(self.row_json or "null", parse_constant=lambda _: None)
            return json.loads(encodable(json.dumps(loose, ensure_ascii=False)))

    @property
    def data(self) -> Any:
        return msgspec.json.decode(self.data_json)


class KeptRequest(Struct, array_like=True):
    key: str
    """That of its line in `calls.jsonl`, if it got a reply."""
    model: str
    request: Any

    @classmethod
    def of(cls, key: str, model: str, request: ChatRequest) -> "KeptRequest":
        """Encoded at once, as a benchmark may go on to add turns to the same list."""
        return cls(key, model, _encode_json(request))

    @property
    def fields(self) -> dict[str, Any]:
        return msgspec.json.decode(self.request, type=dict[str, Any])


class KeptRequests(Struct, array_like=True):
    """What was asked in one evaluation of an item."""

    id: str
    attempt: int
    input: str
    requests: list[KeptRequest]


class Block(Struct):
    keys: list[str]
    """The `key_of` each record."""
    records: bytes
    """A list in MessagePack, compressed with Zstandard."""

    @property
    def content(self) -> bytes:
        return zstd.decompress(self.records)

    def unpacked(self, kind: type[T]) -> list[T]:
        return msgspec.msgpack.decode(self.content, type=list[kind])  # type: ignore[valid-type]


class _Keys(Struct):
    keys: list[str]


def key_of(record: Any) -> str:
    return f"{record.attempt}:{record.input}"


class KeptWriter:
    """Call `flush` at the end. A disk with no room for these may still have room for results."""

    def __init__(self, into: Log) -> None:
        self._log = into
        self._keys: list[str] = []
        self._records = bytearray()
        self._has_room = True
        # Compressing releases the GIL. The thread starts with the first block, and ends with this.
        self._thread = ThreadPoolExecutor(1, "engine-compress")
        self._compressing: deque[Future[Block]] = deque()

    def add(self, record: KeptInput | KeptRequests) -> None:
        self._keys.append(key_of(record))
        _encode_into(record, self._records, -1)
        if len(self._records) > _BLOCK_BYTES:
            self._compressing.append(self._thread.submit(_packed, *self._take()))
            if len(self._compressing) > _BLOCKS_UNDER_WAY:
                self._append(self._compressing.popleft().result())

    def flush(self) -> None:
        while self._compressing:
            self._append(self._compressing.popleft().result())
        if self._keys:
            self._append(_packed(*self._take()))

    def _take(self) -> tuple[list[str], bytearray]:
        taken, self._keys, self._records = (self._keys, self._records), [], bytearray()
        return taken

    def _append(self, block: Block) -> None:
        try:
            if self._has_room:
                self._log.append(block)
        except RunStopped as error:
            self._has_room = False
            warn_not_kept(error)


def _packed(keys: list[str], records: bytearray) -> Block:
    array_header = b"\xdd" + len(keys).to_bytes(4)
    return Block(keys, zstd.compress(array_header + records, level=1))


def warn_not_kept(error: RunStopped) -> None:
    log.warning("The run goes on without a copy of its inputs: %s.", error)


class KeptReader(Generic[T]):
    """The records of one log, in order or by their items."""

    def __init__(self, source: Log, kind: type[T]) -> None:
        self._log = source
        self._kind = kind
        self._db = scratch_database("CREATE TABLE record (key PRIMARY KEY, start, length, place)")
        self._indexed = 0
        self._unindexed = source.scan(_Keys)
        self._block = lru_cache(_BLOCKS_CACHED)(self._read_block)

    def __bool__(self) -> bool:
        return bool(self._log.size)

    def __iter__(self) -> Iterator[T]:
        for block in self._log.records(Block):
            yield from block.unpacked(self._kind)

    def index(self, wanted: Iterable[ItemHeader] | None = None) -> None:
        """Find the last record of each of these items, or of all."""
        keys = None if wanted is None else set(map(key_of, wanted))
        for block, start, length in self._unindexed:
            if keys is None or not keys.isdisjoint(block.keys):
                self._add(block, start, length)

    def get(self, item: ItemHeader) -> T | None:
        """Without `index`, this reads only as far as the item's first record."""
        query, key = "SELECT start, length, place FROM record WHERE key = ?", key_of(item)
        while not (found := self._db.execute(query, (key,)).fetchone()):
            if not (line := next(self._unindexed, None)):
                return None
            self._add(*line)
        return self._block(*found[:2])[int(found[2])]

    def catch_up(self) -> None:
        """Go on to the blocks that were appended since the log was opened."""
        self._log.catch_up()
        self._unindexed = self._log.scan(_Keys, self._indexed)

    def close(self) -> None:
        self._db.close()

    def _add(self, block: _Keys, start: int, length: int) -> None:
        self._indexed = start + length + 1
        lines = ((key, start, length, place) for place, key in enumerate(block.keys))
        with filling():
            self._db.executemany("REPLACE INTO record VALUES (?, ?, ?, ?)", lines)

    def _read_block(self, start: int, length: int) -> list[T]:
        return msgspec.json.decode(self._log.read(start, length), type=Block).unpacked(self._kind)


def _as_json(source: str | Mapping[str, Any]) -> str:
    if isinstance(source, str):
        return source if source.isascii() else encodable(source)
    try:
        return _encode_json(source).decode()
    except (ValueError, TypeError, OverflowError):  # in a column that the benchmark does not read
        return json.dumps(as_json_values(source))
