"""An item's row, data, requests and replies, from its run's folder or else from its data set."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, Self

import msgspec
from msgspec import Struct

from engine.api.descriptions import as_text
from engine.api.models import Completion, Message
from engine.api.records import ItemHeader, Result
from engine.errors import EngineError
from engine.running.replay import recover_inputs, recover_requests
from engine.storage.calls import CALLS, Call
from engine.storage.folder import SavedRun
from engine.storage.kept import INPUTS, REQUESTS, KeptInput, KeptReader, KeptRequests
from engine.storage.log import Index, Log
from engine.storage.lookup import Search
from engine.storage.results import item_key

_MOST_SEARCHES = 4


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
        self._log = run.open_log(INPUTS)
        if not self._log.size:
            self._log.close()
            self._log = Log.temporary()
            try:
                recover_inputs(run, self._log, wanted)
            except EngineError as error:
                self._log.close()
                self._log = Log()
                self.missing = f"The run kept no inputs, and they cannot be read again: {error}."
        self.reader = KeptReader(self._log, KeptInput)

    def close(self) -> None:
        self.reader.close()
        self._log.close()


class ItemReader:
    """Reads what was kept of the `wanted` items, or of any. A few are found without an index."""

    def __init__(
        self, run: SavedRun, wanted: Sequence[ItemHeader] | None, inputs: Inputs | None = None
    ) -> None:
        self._run, self._wanted = run, wanted
        self._keys = None if wanted is None else set(map(item_key, wanted))
        self._open = ExitStack()
        self._inputs = inputs or self._open.enter_context(closing(Inputs(run, self._keys)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def get(self, result: Result, *, with_replies: bool = True) -> Kept:
        if (kept := self._inputs.reader.get(result)) is None:
            return Kept(missing=self._inputs.missing)
        return Kept(kept.row, kept.data, list(self._asked(result, with_replies=with_replies)))

    def _asked(self, result: Result, *, with_replies: bool) -> Iterator[Asked]:
        if result.status == "not_run" or not self._run.manifest.models:
            return
        kept = self._kept_requests.get(result)
        if is_replayed := not kept and result.status != "error":
            kept = self._replayed_requests.get(result)
        for request in kept.requests if kept else ():
            call = self._find_call(request.key) if with_replies or is_replayed else None
            # Only a saved reply proves that a replayed request is the one that was sent.
            if call or not is_replayed:
                fields = request.fields
                messages = list(map(_message, fields.pop("messages")))
                cap = {"max_tokens": call.max_tokens} if call and call.max_tokens else {}
                yield Asked(request.model, messages, fields | cap, call.reply if call else None)

    @cached_property
    def _find_call(self) -> Callable[[str], Call | None]:
        log = self._enter(self._run.open_log(CALLS))
        if self._wanted is None or len(self._wanted) > _MOST_SEARCHES:
            index = Index(log, Call, _Key, attrgetter("key"))
            return self._open.enter_context(closing(index)).get
        search = Search(log, Call)
        return cache(lambda key: [None, *search.starting(key=key)][-1])

    @cached_property
    def _kept_requests(self) -> KeptReader[KeptRequests]:
        return self._requests_in(self._enter(self._run.open_log(REQUESTS)))

    @cached_property
    def _replayed_requests(self) -> KeptReader[KeptRequests]:
        """The requests of items that kept none, found by replaying their saved replies."""
        log = self._enter(Log.temporary())
        with suppress(EngineError):
            recover_requests(self._run, log, self._keys)
        return self._requests_in(log)

    def _requests_in(self, log: Log) -> KeptReader[KeptRequests]:
        reader = self._open.enter_context(closing(KeptReader(log, KeptRequests)))
        reader.index(self._wanted)
        return reader

    def _enter(self, log: Log) -> Log:
        return self._open.enter_context(closing(log))


class _Key(Struct, gc=False):
    key: str


def _message(written: Any) -> Message:
    """A benchmark may send its own model anything."""
    try:
        return msgspec.convert(written, Message)
    except msgspec.ValidationError:
        return Message("message", as_text(written))
