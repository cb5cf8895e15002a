"""Reads a run's data set again, for a folder that keeps no inputs."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

import anyio

from engine import plugins
from engine.api import options
from engine.api.models import ChatRequest, Completion
from engine.api.records import Item, ItemHeader
from engine.calls.senders import Record
from engine.datasets.rows import Data
from engine.errors import InputError, ItemError
from engine.running import intake
from engine.running.evaluation import LocalEvaluator, OpenChat, OpenPorts
from engine.storage.inputs import InputWriter, RequestWriter, unchanged_data
from engine.storage.journal import Call, Journal, item_key
from engine.storage.log import Log
from engine.storage.manifest import Manifest


class Recovery:
    """Writes what the run would have kept. Raises `InputError` if its data cannot be read.

    `wanted` holds the keys of the only items that matter, so that reading can end early.
    """

    def __init__(self, manifest: Manifest) -> None:
        if "<rows>" in manifest.options.values():
            raise InputError("its rows were given in Python")
        if manifest.source or manifest.benchmark not in plugins.names("benchmarks"):
            raise InputError(f"its benchmark, {manifest.benchmark}, is not installed")
        written = {name: value for name, value in manifest.options.items() if value is not None}
        kind = plugins.load("benchmarks", manifest.benchmark)
        self._benchmark = intake.reading_as(options.build(kind, written), manifest)
        if manifest.decision or written.get("shuffle"):  # its items could be anywhere in the data
            self._benchmark = intake.without_limit(self._benchmark)
        self._models = manifest.models

    def write_inputs(self, log: Log, wanted: Collection[str] | None) -> None:
        async def write() -> None:
            data, writer = Data(), InputWriter(log)
            data._on_skip = writer.add_skipped
            async for item, head in self._items(data, wanted):
                writer.add(item, head, data._last_row)
            writer.flush()

        _run(write)

    def write_requests(
        self, log: Log, wanted: Collection[str] | None, find_call: Callable[[str], Call | None]
    ) -> None:
        """Evaluate the items against their saved replies, to see what they asked."""

        async def write() -> None:
            journal = _Replay(RequestWriter(log), find_call)
            chat = [OpenChat(name, "", journal) for name in self._models]
            opened = OpenPorts(journal=journal, chat=chat)
            evaluator = LocalEvaluator(self._benchmark, opened, quiet=True)
            async for item, head in self._items(Data(), wanted):
                with suppress(InputError):  # it went on to a port that is not open
                    await evaluator.evaluate(item, head)
                journal.keep_requests(item, head)

        if self._models:
            _run(write)

    async def _items(
        self, data: Data, wanted: Collection[str] | None
    ) -> AsyncIterator[tuple[Item[Any], ItemHeader]]:
        found = 0
        async with aclosing(intake.read_items(self._benchmark, data)) as items:
            async for item in items:
                head = intake.header_of(item)
                if wanted is None or item_key(head) in wanted:
                    yield item, head
                    found += 1
                if wanted is not None and found == len(wanted):
                    return


class _Replay(Journal):
    """Keeps a request only if a saved reply has its key, which proves that it is the one sent."""

    def __init__(self, writer: RequestWriter, find_call: Callable[[str], Call | None]) -> None:
        self._writer = writer
        self._find_call = find_call

    def earlier_call(self, key: str) -> Call | None:
        return self._find_call(key)

    def note_request(self, item: ItemHeader, key: str, model: str, request: ChatRequest) -> None:
        if self._find_call(key):
            self._writer.note(item, key, model, request)

    def keep_requests(self, item: Item[Any], head: ItemHeader) -> None:
        self._writer.save(head, unchanged_data(item, head))

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        raise ItemError("there is no saved reply")


def _run(work: Callable[[], Awaitable[None]]) -> None:
    """In a thread of its own, as the caller's may already have an event loop."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(anyio.run, work).result()
