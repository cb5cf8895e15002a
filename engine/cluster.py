"""The cluster port: somewhere else to evaluate items, while the journal and limits stay here."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from msgspec import Struct

from engine.benchmark import Benchmark
from engine.control import Control
from engine.records import Artefacts, Item, Result, Selected
from engine.shared import Shared
from engine.storage.journal import Journal
from engine.wiring import Wiring


class Job(Struct, frozen=True):
    """One try of a run, checked and ready to be evaluated."""

    benchmark: Benchmark
    wiring: Wiring
    shared: Shared
    journal: Journal
    control: Control
    planned: int | None


class Evaluates(Protocol):
    async def evaluate(
        self, item: Item[Any], head: Selected
    ) -> tuple[Result, Artefacts | None]: ...


class Cluster(Protocol):
    """What a cluster plug-in makes of an address, which it checks without connecting."""

    def evaluator(self, job: Job) -> AbstractAsyncContextManager[Evaluates]:
        """Entered only if there is work. It sizes the job's window."""
