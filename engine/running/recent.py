"""A cache of records whose size in bytes is bounded."""

from collections import OrderedDict
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

_MOST_BYTES = 32 * 2**20


class Recent(Generic[T]):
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

    def discard(self, key: str) -> None:
        if (encoded := self._records.pop(key, None)) is not None:
            self._bytes -= len(key) + len(encoded)

    def add(self, key: str, record: T) -> None:
        try:
            encoded = msgspec.json.encode(record)
        except UnicodeError:  # a model's reply ends in half of a character
            return
        self._bytes += len(key) + len(encoded) if key not in self._records else 0
        self._bytes += len(encoded) - len(self._records.pop(key, encoded))
        self._records[key] = encoded
        while self._bytes > _MOST_BYTES:
            self._bytes -= sum(map(len, self._records.popitem(last=False)))
