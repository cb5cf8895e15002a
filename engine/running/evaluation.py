"""Calls a benchmark's own `evaluate`, and contains whatever goes wrong in it."""

import asyncio
import logging
import traceback
from typing import Any

from engine.api.benchmark import Benchmark
from engine.api.contract import checked_outcome
from engine.api.ports import Ports
from engine.api.records import Item, Outcome
from engine.errors import InputError, ItemError, RunStopped, describe
from engine.tasks import awaitable, is_being_cancelled, most_serious
from engine.text import encodable

log = logging.getLogger("engine")

_MOST_TRACEBACKS = 5


class Evaluator:
    def __init__(self, benchmark: Benchmark, *, quiet: bool = False) -> None:
        self._benchmark = benchmark
        self._quiet = quiet
        self._shown: set[tuple[object, ...]] = set()

    async def evaluate(self, item: Item[Any], ports: Ports) -> Outcome:
        """A failure of the item becomes its outcome. Only one that concerns the run is raised."""
        try:
            outcome = await awaitable(self._benchmark.evaluate(item, ports), "evaluate")
        except asyncio.CancelledError as error:
            if is_being_cancelled():
                raise
            outcome = self._failed(item, error)
        except Exception as error:  # noqa: BLE001 - it becomes the item's result
            outcome = self._failed(item, most_serious([error]))
        return checked_outcome(outcome)

    def _failed(self, item: Item[Any], error: BaseException) -> Outcome:
        if isinstance(error, RunStopped | InputError):
            raise error
        if not (isinstance(error, ItemError) or self._quiet):
            self._show_once(item, error)
        return Outcome(status="error", error=encodable(describe(error)))

    def _show_once(self, item: Item[Any], error: BaseException) -> None:
        """Log the traceback of a bug the first time that it is raised at its place."""
        frames = traceback.walk_tb(error.__traceback__)
        place = (type(error), *((frame.f_code, line) for frame, line in frames))
        if place not in self._shown and len(self._shown) < _MOST_TRACEBACKS:
            self._shown.add(place)
            log.warning("`evaluate` raised an exception on the item %s:", item.id, exc_info=error)
