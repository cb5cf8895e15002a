"""An item's row, data, requests and replies, from its run's folder or else from its data set."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache, cached_property
from typing import Any, Self

from msgspec import Struct

from engine.api.models import Completion, Message
from engine.api.records import ItemHeader, Result
from engine.errors import EngineError
from engine.running.recovery import Recovery
from engine.storage.folder import SavedRun
from engine.storage.inputs import (
    INPUTS,
    REQUESTS,
    KeptInput,
    KeptRequests,
    Key,
    data_of,
    key_of,
    messages_of,
    row_of,
)
from engine.storage.journal import Call, item_key
from engine.storage.log import Index, Log
from engine.storage.lookup import Search

_MOST_SEARCHES = 4

_Requests = tuple[Log, Callable[[ItemHeader], KeptRequests | None]]


class Asked(Struct):
    model: str
    messages: list[Message]
    parameters: dict[str, Any]
    reply: Completion | None


class Kept(Struct):
    row: Any = None
    data: Any = None
    asked: list[Asked] = []
    missing: str | None = None
    """Why the input cannot be shown."""


class Inputs:
    """A run's kept inputs. For a run that kept none, they are read from its data set."""

    def __init__(self, run: SavedRun, wanted: Collection[str] | None = None) -> None:
        self.missing = "The item's row has changed, or was not kept."
        self.log = Log.for_reading(run.path / INPUTS)
        if not self.log.size:
            self.log.close()
            self.log = Log.temporary()
            self._recover(run, wanted)

    def close(self) -> None:
        self.log.close()

    def _recover(self, run: SavedRun, wanted: Collection[str] | None) -> None:
        try:
            Recovery(run.manifest).write_inputs(self.log, wanted)
        except EngineError as error:
            self.log.clear()
            self.missing = f"The run kept no inputs, and they cannot be read again: {error}."


class KeptReader:
    """Reads what was kept of the `wanted` items, or of any. A few are found without an index."""

    def __init__(
        self, run: SavedRun, wanted: Sequence[ItemHeader] | None, inputs: Inputs | None = None
    ) -> None:
        self._run = run
        self._wanted = None if wanted is None else set(map(item_key, wanted))
        self._is_few = wanted is not None and len(wanted) <= _MOST_SEARCHES
        self._open = ExitStack()
        self._inputs = inputs or self._open.enter_context(closing(Inputs(run, self._wanted)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def get(self, result: Result, *, with_replies: bool = True) -> Kept:
        if (line := self._find_input(result)) is None:
            return Kept(missing=self._inputs.missing)
        data = data_of(line, self._inputs.log)
        asked = list(self._asked(result, data, with_replies=with_replies))
        return Kept(row_of(line, self._inputs.log), data, asked)

    def _asked(self, result: Result, data: Any, *, with_replies: bool) -> Iterator[Asked]:
        if result.status == "not_run" or not self._run.manifest.models:
            return
        log, find = self._kept_requests
        if not (line := find(result)) and result.status != "error":
            log, find = self._replayed_requests
            line = find(result)
        for request in line.requests if line else ():
            call = self._find_call(request.key) if with_replies else None
            cap = {"max_tokens": call.max_tokens} if call and call.max_tokens else {}
            messages, reply = messages_of(request, data, log), call.reply if call else None
            yield Asked(request.model, messages, request.parameters | cap, reply)

    @cached_property
    def _find_input(self) -> Callable[[ItemHeader], KeptInput | None]:
        return self._finder(self._inputs.log, KeptInput, _first)

    @cached_property
    def _find_call(self) -> Callable[[str], Call | None]:
        if not self._is_few:
            return self._run.calls().get
        search = Search(self._enter(Log.for_reading(self._run.path / "calls.jsonl")), Call)
        return cache(lambda key: _last(search.starting(key=key)))

    @cached_property
    def _kept_requests(self) -> _Requests:
        log = self._enter(Log.for_reading(self._run.path / REQUESTS))
        return log, self._finder(log, KeptRequests, _last)

    @cached_property
    def _replayed_requests(self) -> _Requests:
        """The requests of items that kept none, found by replaying their saved replies."""
        log = self._enter(Log.temporary())
        with suppress(EngineError):
            Recovery(self._run.manifest).write_requests(log, self._wanted, self._find_call)
        return log, self._finder(log, KeptRequests, _last)

    def _finder(
        self, log: Log, kind: type, choose: Callable[[Iterator[Any]], Any]
    ) -> Callable[[ItemHeader], Any]:
        if self._is_few:
            search: Search[Any] = Search(log, kind)
            return lambda item: choose(
                line for line in search.starting(id=item.id) if key_of(line) == key_of(item)
            )
        index: Index[Any] = self._open.enter_context(closing(Index(log, kind, Key, key_of)))
        return lambda item: index.get(key_of(item))

    def _enter(self, log: Log) -> Log:
        return self._open.enter_context(closing(log))


def _first(lines: Iterator[Any]) -> Any:
    return next(lines, None)


def _last(lines: Iterator[Any]) -> Any:
    return [None, *lines][-1]
