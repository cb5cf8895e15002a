"""Scoring a run's saved replies again, with no request."""

from collections.abc import Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from engine import intake, options, plugins
from engine.benchmark import Benchmark
from engine.calls.senders import Record
from engine.data import Data
from engine.digests import digest
from engine.errors import InputError, ItemError
from engine.evaluator import Evaluator
from engine.models import ChatRequest, Completion, Message
from engine.ports import OpenChat, Outlets
from engine.records import Item, Summary
from engine.scheduling.cpu import open_cpu_pool
from engine.scheduling.window import Window
from engine.storage.folder import Folder
from engine.storage.journal import item_key
from engine.storage.manifest import Manifest, read_manifest
from engine.storage.saved import SavedRun
from engine.summary import conclude


class _Silent:
    """Stands in for every model: whatever reaches it was not saved."""

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        raise ItemError("there is no saved reply")

    async def score(self, messages: Sequence[Message]) -> float:
        raise ItemError("there is no saved score")


class Rescoring:
    """An item whose replies are not all saved, or whose row has changed, keeps what it has."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.changed = self.unavailable = 0

    async def run(self) -> Summary:
        manifest = read_manifest(self._path)
        benchmark = _rebuild(manifest, self._path)
        with (
            closing(Folder(self._path, manifest, selection=None)) as self._folder,
            SavedRun(self._path) as saved,
        ):
            self._selection = saved.selection()
            try:
                await self._replay(benchmark, manifest)
            except InputError as error:
                advice = f"if the data has moved, repeat the run's command with --out {self._path}"
                raise InputError(f"{error}; {advice}") from None
            return await anyio.to_thread.run_sync(conclude, benchmark, manifest, self._folder)

    async def _replay(self, benchmark: Benchmark, manifest: Manifest) -> None:
        async with (
            open_cpu_pool(None) as cpu,
            aclosing(intake.read_items(benchmark, Data())) as items,
        ):
            outlets = Outlets(
                journal=self._folder,
                chat=[OpenChat(name, "", _Silent()) for name in manifest.models],
                reward_name=options.label(benchmark.needs().reward),
                reward=_Silent(),
                cpu=cpu,
            )
            self._evaluator = Evaluator(benchmark, outlets)
            await Window(cpu.in_hand).work_through(items, self._settle)

    async def _settle(self, item: Item[Any]) -> None:
        head = intake.selected(item)
        if self._selection.get(item_key(head)) != head:
            self.unavailable += 1
            return
        earlier = self._folder.earlier_result(head)
        result, _ = await self._evaluator.evaluate(item, head)
        if result.status == "error":
            self.unavailable += 1
            return
        result = replace(result, finished_at=(earlier or result).finished_at)
        if digest(result) != digest(earlier):
            self._folder.add_result(result)
            self.changed += 1


def _rebuild(manifest: Manifest, path: Path) -> Benchmark:
    if "<rows>" in manifest.options.values():
        raise InputError(f"{path} was given its rows in Python, so they cannot be read again")
    kind = plugins.load("benchmarks", manifest.benchmark)
    written = {name: value for name, value in manifest.options.items() if value is not None}
    if "do_not_save" in options.fields(kind):  # the switch by which a benchmark uploads nothing
        written["do_not_save"] = True
    benchmark: Benchmark = options.build(kind, written)
    if benchmark.needs().sandbox:
        raise InputError(f"{path} ran tests in containers, and has no replies to score again")
    now = replace(manifest, identity=benchmark.identity(), endpoints={})
    now.carry_on_from(manifest, path)
    return benchmark
