"""A run's paid work: its replies, which are found by content, and its reservations and batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from engine.api.models import ChatRequest, Completion
from engine.api.records import ItemHeader, Usage
from engine.digests import digest
from engine.storage.log import Log, filling, scratch_database

CALLS, MOVES = "calls.jsonl", "moves.jsonl"
RESERVATIONS, BATCHES = "reservations.jsonl", "batches.jsonl"


class Call(Struct, frozen=True, omit_defaults=True):
    """A line of `calls.jsonl`: a chat model's reply, or a reward model's scores."""

    key: str
    model: str
    endpoint: str
    id: str | None = None
    attempt: int | None = None
    reply: Completion | None = None
    scores: list[float] | None = None
    detail: dict[str, Any] = {}
    max_tokens: int | None = None
    """The token limit that the reply was asked for with."""
    input: str = ""
    at: float | None = None

    def suits(self, cap: int | None) -> bool:
        """Whether a request with this token limit could have had the reply."""
        if self.reply is None or self.max_tokens == cap:
            return True
        is_within = (self.max_tokens or 0) <= (cap or math.inf)
        fits = is_within or 0 < self.reply.usage.output_tokens <= (cap or math.inf)
        return fits and self.reply.finish != "length"


class Claim(Struct, frozen=True, gc=False):
    """Which item a call belongs to. As a line of `moves.jsonl`, it takes over other calls."""

    key: str
    id: str | None = None
    attempt: int | None = None
    input: str = ""
    was: str = ""
    """The key of the calls that it takes over."""
    before: int = 0
    """The size of `calls.jsonl` at the time. A later call under the old key is not taken."""


class Reserved(Struct, frozen=True, omit_defaults=True, gc=False):
    """A line of `reservations.jsonl`. A negative one gives back what an earlier one took."""

    dollars: float
    model: str = ""
    reply: float = 0.0
    """What a reply at the call's token limit costs."""


class BatchEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A line of `batches.jsonl`. A batch has three: with its keys, with its id, and closed."""

    tag: str
    model: str
    planned_at: float
    reserved: float
    keys: list[str] = []
    caps: list[int | None] = []
    """The token limit that each key's reply was asked for with."""
    id: str | None = None
    closed: bool = False


class _ReplyHead(Struct, gc=False):
    usage: Usage


class _Cost(Struct, gc=False):
    model: str
    reply: _ReplyHead | None = None


def content_of(model: str, request: object) -> str:
    """A digest of what is asked. The token limit is left out, as a reply may suit many."""
    if isinstance(request, ChatRequest) and request.max_tokens is not None:
        optional = tuple([name for name in request.optional if name != "max_tokens"])
        request = replace(request, max_tokens=None, optional=optional)
    return digest((model, request))


def key_of(content: str, item: ItemHeader | Claim, ordinal: int) -> str:
    """A call's key: what is asked, and then by which item and for which time."""
    asker = f"{ordinal}:{item.attempt}:{item.id}".encode(errors="replace")
    return f"{content}-{xxh3_64_hexdigest(asker)}"


class Asked(Struct, frozen=True, gc=False):
    """A call that an item wants."""

    key: str
    item: ItemHeader
    model: str
    request: object
    ordinal: int
    cap: int | None


class Renamed(NamedTuple):
    """How to find calls that were saved under other keys, and what they left unrecorded."""

    keys: Callable[[Asked], Iterable[str]] = lambda _: ()
    completed: Callable[[Call, int | None], Call] = lambda call, _: call


class Calls:
    """Appends to a run's logs of paid work, and finds the calls that they held when indexed."""

    def __init__(self, log: Callable[[str], Log], renamed: Renamed | None = None) -> None:
        self._log = log
        self._renamed = renamed or Renamed()
        self._db: Any = None
        self._decode = msgspec.json.Decoder(Call).decode

    @cached_property
    def _calls(self) -> Log:
        return self._log(CALLS)

    @property
    def is_empty(self) -> bool:
        return not (self._calls.size or self._log(BATCHES).size)

    def index(self) -> None:
        """Make the calls saved so far findable. This blocks."""
        self.close()
        if not self._calls.size:
            return
        db = scratch_database("CREATE TABLE call (key, id, attempt, input, taken, start, length)")
        lines = ((c.key, c.id, c.attempt, c.input, *at) for c, *at in self._calls.scan(Claim))
        with filling():
            db.executemany("INSERT INTO call VALUES (?, ?, ?, ?, 0, ?, ?)", lines)
            db.execute("CREATE INDEX by_key ON call (key)")
            db.executemany(_MOVE, (_moved(move, 0) for move in self._log(MOVES).records(Claim)))
        self._db = db

    def __bool__(self) -> bool:
        """Whether there is anything to find."""
        return self._db is not None

    def find(
        self,
        asked: Asked,
        suits: Callable[[Call], bool],
        is_selected: Callable[[Claim], bool],
        withdraw: Callable[[Claim], None] = lambda _: None,
    ) -> Call | None:
        """The item's own reply, or else one to the same request whose item is gone or changed.

        No reply goes to two items, so rows that ask the same stay independent samples.
        """
        for claim, saved in self._candidates(asked, is_selected) if self else ():
            if suits(call := self._renamed.completed(saved, asked.cap)):
                item = asked.item
                if (claim.key, claim.input) != (asked.key, item.input):
                    owner = item.id, item.attempt, item.input
                    move = Claim(asked.key, *owner, claim.key, self._calls.size)
                    withdraw(claim)
                    self._log(MOVES).append(move)
                    self._db.execute(_MOVE, _moved(move, 1))
                return call
        return None

    def get(self, key: str) -> Call | None:
        """The last call that belongs to the key."""
        return next((call for _, call in self._lines("key = ?", key)), None) if self else None

    def with_present_keys(self) -> Iterator[Call]:
        for claim, *place in reversed(self._claims("1")) if self else ():
            yield replace(self._read(*place), key=claim.key)

    def scan(self) -> Iterator[Call]:
        return self._calls.records(Call)

    def add(self, call: Call) -> None:
        self._calls.append(call)

    def add_reservation(self, line: Reserved) -> None:
        self._log(RESERVATIONS).append(line)

    def add_batch(self, entry: BatchEntry) -> None:
        self._log(BATCHES).append(entry)

    def open_batches(self) -> list[BatchEntry]:
        """The batches that were submitted, or may have been, and never collected."""
        batches: dict[str, BatchEntry] = {}
        for entry in self._log(BATCHES).records(BatchEntry):
            earlier = batches.pop(entry.tag, entry)
            if not entry.closed:
                batches[entry.tag] = replace(entry, keys=earlier.keys, caps=earlier.caps)
        return list(batches.values())

    def reservations(self) -> Iterator[Reserved]:
        return self._log(RESERVATIONS).records(Reserved)

    def reserved(self) -> float:
        """Dollars that were reserved for single calls, and never accounted for."""
        return max(0.0, math.fsum(line.dollars for line in self.reservations()))

    def spent(self, cost_of: Callable[[str, Usage], float]) -> float:
        """Dollars that the run has paid so far, or reserved and never accounted for."""
        costs = (cost_of(c.model, c.reply.usage) for c in self._calls.records(_Cost) if c.reply)
        in_batches = math.fsum(batch.reserved for batch in self.open_batches())
        return math.fsum(costs) + in_batches + self.reserved()

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _candidates(
        self, asked: Asked, is_selected: Callable[[Claim], bool]
    ) -> Iterator[tuple[Claim, Call]]:
        yield from self._lines("key = ?", asked.key)
        for key in self._renamed.keys(asked):
            yield from self._lines("key = ?", key)
        content = asked.key.partition("-")[0]
        others = self._claims("key > ? AND key < ? AND NOT taken", f"{content}-", f"{content}.")
        # In the order of saving, so that repeated votes come back in theirs.
        for claim, *place in reversed(others):
            if not is_selected(claim):
                yield claim, self._read(*place)
            else:
                self._db.execute("UPDATE call SET taken = 1 WHERE key = ?", (claim.key,))

    def _lines(self, condition: str, *values: str) -> Iterator[tuple[Claim, Call]]:
        return ((claim, self._read(*place)) for claim, *place in self._claims(condition, *values))

    def _claims(self, condition: str, *values: str) -> list[tuple[Claim, int, int]]:
        query = f"SELECT key, id, attempt, input, start, length FROM call WHERE {condition}"
        found = self._db.execute(f"{query} ORDER BY start DESC", values)
        return [(Claim(*claim), start, length) for *claim, start, length in found]

    def _read(self, start: int, length: int) -> Call:
        return self._decode(self._calls.read(start, length))


_MOVE = """UPDATE call SET key = ?, id = ?, attempt = ?, input = ?, taken = ?
    WHERE key = ? AND start < ?"""


def _moved(move: Claim, taken: int) -> Sequence[object]:
    return move.key, move.id, move.attempt, move.input, taken, move.was, move.before
