"""Turns a trainer's rows into rewards, with a scorer that evaluates each distinct row once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from engine.api.benchmark import Benchmark
from engine.api.records import Result, failed
from engine.calls.billing import Budget
from engine.calls.control import ServerAway
from engine.datasets.rows import as_json_values, is_null
from engine.errors import InputError
from engine.running.resources import Resources
from engine.running.scorer import Fields, ScorerJob, Wanted, unscored

_STAND_IN = "An answer."
_STAND_IN_TURN = {"role": "assistant", "content": _STAND_IN}


class Rewarded(NamedTuple):
    """A reward is `None` wherever its result says that the row was not scored."""

    rewards: list[float | None]
    results: list[Result]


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
        self._has_scored = False

    async def rewards(self, rows: Sequence[Fields], deadline: float | None = None) -> Rewarded:
        """Rows that are not done within `deadline` seconds fail, and the others keep their reward.

        Raises `InputError` for a bad row before any call is made, and `RunStopped` if a key, quota
        or budget gives out.
        """
        wanted = [await self._read(row, number) for number, row in enumerate(rows, 1)]
        ended = await self.job.evaluate(wanted, deadline)
        self._has_scored = self._has_scored or any(
            isinstance(each, Result) and each.status != "error" for each in ended
        )
        results = list(map(self._result, wanted, ended))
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
        try:
            adapted = self.job.plan.benchmark.reward_row(row := as_json_values(row))
        except InputError as error:
            raise InputError(f"row {number}: {error}") from None
        if adapted is None:
            return unscored(number, "skipped: this reward does not apply to the row")
        return await self.job.read(adapted, number, row)
