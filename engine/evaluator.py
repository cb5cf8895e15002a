"""One item, from data to result."""

import logging
import time
from typing import Any

from engine.benchmark import Benchmark
from engine.contract import as_credit, as_detail, check_outcome
from engine.errors import InputError, ItemError, RunStopped, describe
from engine.ports import Outlets, Ports
from engine.records import Artefacts, Item, Outcome, Result, Selected
from engine.tasks import awaitable
from engine.text import encodable

log = logging.getLogger("engine")


class Evaluator:
    def __init__(self, benchmark: Benchmark, outlets: Outlets) -> None:
        self._benchmark = benchmark
        self._outlets = outlets

    async def evaluate(self, item: Item[Any], head: Selected) -> tuple[Result, Artefacts | None]:
        """A failure of the item becomes its result. Only one that concerns the run is raised."""
        ports = Ports(self._outlets, head)
        try:
            evaluating = awaitable(self._benchmark.evaluate(item, ports), "evaluate")
            outcome = check_outcome(await evaluating)
        except (RunStopped, InputError):
            raise
        except Exception as error:
            log.debug("%s failed", item.id, exc_info=not isinstance(error, ItemError))
            message = encodable(describe(error))
            outcome = Outcome(status="error", error=message)
        result = Result(
            head.id,
            head.attempt,
            head.input,
            head.subset,
            head.group,
            outcome.status,
            as_credit(outcome.score) if outcome.status == "scored" else 0.0,
            as_credit(outcome.reference_score),
            ports._usage,
            as_detail(outcome.detail),
            outcome.error,
            round(time.time(), 3),
        )
        return result, outcome.artefacts
