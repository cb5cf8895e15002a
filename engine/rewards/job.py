"""Turns a trainer's rows into rewards, with a scorer that evaluates each distinct row once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from engine.api.benchmark import Benchmark
from engine.api.records import Result, failed
from engine.calls.billing import Budget, BudgetReached
from engine.calls.control import ServerAway
from engine.datasets.nesting import check_nesting
from engine.datasets.rows import as_json_values, is_null
from engine.errors import InputError
from engine.running.resources import Resources
from engine.running.scorer import Fields, ScorerJob, Wanted, unscored

NOT_FOR_THE_ROW = "skipped: this reward does not apply to the row"

_STAND_IN = "An answer."
_STAND_IN_TURN = {"role": "assistant", "content": _STAND_IN}


class Rewarded(NamedTuple):
    """A reward is `None` wherever its result says that the row was not scored."""

    rewards: list[float | None]
    results: list[Result]


class Source(Protocol):
    """A reward in this process, a served one, or a mix."""

    async def read(self, rows: Sequence[Fields]) -> Sequence[Any]:
        """Makes no call. Raises `InputError` for a bad row."""

    async def rewards_of(self, read: Sequence[Any], deadline: float | None) -> Rewarded:
        """Rows that are not done within `deadline` seconds fail, and the others keep their reward.

        Raises `RunStopped` if a key, quota or budget gives out.
        """


def reason_of(result: Result) -> str:
    """Why a row has no reward."""
    if result.detail.get("applies") is False:
        return NOT_FOR_THE_ROW
    said = result.detail.get("reason") if result.status == "scored" else None
    return result.error or said or f"the reply was {result.status}"


class Reward:
    """Call `job.start` before anything else."""

    def __init__(
        self,
        benchmark: Benchmark,
        resources: Resources,
        out: Path | None = None,
        shared_budget: Budget | None = None,
        own_budget: Budget | None = None,
    ) -> None:
        budgets = {"shared_budget": shared_budget, "own_budget": own_budget}
        self.job = ScorerJob(benchmark, resources, out, remembers=True, **budgets)
        self.is_out_of_budget = False
        self._has_scored = False

    async def read(self, rows: Sequence[Fields]) -> list[Wanted | Result]:
        return [await self._read(row, number) for number, row in enumerate(rows, 1)]

    async def rewards_of(self, read: Sequence[Any], deadline: float | None) -> Rewarded:
        ended = await self.job.evaluate(read, deadline)
        if any(isinstance(each, BudgetReached) for each in ended):
            self.is_out_of_budget = True
        self._has_scored = self._has_scored or any(
            isinstance(each, Result) and each.status != "error" for each in ended
        )
        results = list(map(self._result, read, ended))
        return Rewarded(list(map(self.job.plan.benchmark.reward_of, results)), results)

    def _result(self, row: Wanted | Result, ended: Result | Exception) -> Result:
        if isinstance(ended, Result):
            return ended
        # An outage before any score is more likely a wrong address, which would not mend.
        if isinstance(ended, ServerAway) and self._has_scored and isinstance(row, Wanted):
            return failed(row.entry.head, str(ended))
        raise ended

    async def _read(self, row: Fields, number: int) -> Wanted | Result:
        """The row's item, or an error result if it cannot be scored."""
        if not isinstance(row, Mapping):
            raise InputError(f"row {number}: must be an object with `prompt` and `response`")
        if is_null(response := row.get("response", "")):
            return unscored(number, "the response is null")
        try:
            return await self._read_adapted(row, number)
        except InputError as error:
            if "response" not in row or not isinstance(response, str | list):
                raise
            # Nothing that a policy writes may end its training. A mistake would raise again here.
            stand_in = _STAND_IN if isinstance(response, str) else [_STAND_IN_TURN]
            await self._read_adapted({**row, "response": stand_in}, number)
            return unscored(number, str(error).removeprefix(f"row {number}: "))

    async def _read_adapted(self, row: Fields, number: int) -> Wanted | Result:
        check_nesting(row, f"row {number}")
        try:
            adapted = self.job.plan.benchmark.reward_row(row := as_json_values(row))
        except InputError as error:
            raise InputError(f"row {number}: {error}") from None
        if adapted is None:
            return unscored(number, NOT_FOR_THE_ROW)
        return await self.job.read(adapted, number, row)
