"""Turns rows into rewards: each distinct row is evaluated once, however many callers want it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext, suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.records import ItemHeader, Result, failed
from engine.calls.billing import Budget
from engine.calls.control import ServerAway
from engine.datasets.rows import as_json_values, is_null
from engine.digests import digest
from engine.errors import InputError, RunStopped, describe
from engine.rewards.journals import Entry, RecentResults, RewardFolder
from engine.running import intake
from engine.running.resources import Resources
from engine.running.scorer import Row, ScorerJob
from engine.running.setup import Setup
from engine.storage.journal import Journal
from engine.storage.manifest import Manifest
from engine.tasks import Notifier, task_group
from engine.threads import in_thread

log = logging.getLogger("engine")

_STAND_IN = "An answer."
_STAND_IN_TURN = {"role": "assistant", "content": _STAND_IN}
_RECORDED_TOGETHER = 8
"""Results in one turn of the loop. Fewer cost more to write. With many more, callers that are
answered together come back together, and one burst never disperses."""
_LONGEST_WAIT_FOR_OTHERS = 0.004
_MOST_IDLE_WORKERS = 256
_SYNC_EVERY = 1.0
_SHARE_OF_TIME_FOR_SUMMARIES = 0.01
_LONGEST_WAIT_FOR_A_PAUSE = 300.0


class Rewarded(NamedTuple):
    """A reward is `None` wherever its result says that the row was not scored."""

    rewards: list[float | None]
    results: list[Result]


class _Evaluation:
    """One row's work, which goes on for as long as any caller waits for it."""

    worker: "_Worker"

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.waiters = 0
        self.result: Result | None = None
        self.failure: Exception | None = None
        self.has_ended = False
        """It has failed, or its result has been recorded."""
        self.ended = Notifier()
        self.is_claimed = False
        """A caller has been given the result, so for any other it cost nothing."""


class _Worker:
    """A task that goes from row to row, which costs less than a task for each, until one fails."""

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.evaluation: _Evaluation | None = None
        self.given = Notifier()


class RewardJob(ScorerJob):
    """A scorer that remembers its results, in memory or in the folder `out`."""

    _journal: RecentResults | RewardFolder

    def __init__(
        self,
        benchmark: Benchmark,
        resources: Resources,
        out: Path | None = None,
        shared_budget: Budget | None = None,
    ) -> None:
        super().__init__(benchmark, resources, shared_budget)
        self.folder: RewardFolder | None = None
        self._out = out
        self._has_scored = False
        self._under_way: dict[str, _Evaluation] = {}
        self._unrecorded: list[_Evaluation] = []
        self._recording: asyncio.Handle | None = None
        self._idle: list[_Worker] = []

    async def rewards(self, rows: Sequence[Row], deadline: float | None = None) -> Rewarded:
        """Rows that are not done within `deadline` seconds fail, and the others keep their reward.

        Raises `InputError` for a bad row before any call is made, and `RunStopped` if a key, quota
        or budget gives out.
        """
        ends_at = None if deadline is None else asyncio.get_running_loop().time() + deadline
        entries = [await self._read_as_reward(row, number) for number, row in enumerate(rows, 1)]
        if not self._is_open:
            raise RunStopped("the reward was closed")
        pending = [entry if isinstance(entry, Result) else self._join(entry) for entry in entries]
        evaluations = [each for each in pending if isinstance(each, _Evaluation)]
        try:
            async with asyncio.timeout_at(ends_at) if ends_at else nullcontext():
                for evaluation in evaluations:
                    if not evaluation.has_ended:
                        await evaluation.ended.wait()
        except TimeoutError:
            pass
        finally:
            for evaluation in evaluations:
                self._leave(evaluation)
        results = [
            each if isinstance(each, Result) else _result_of(each, deadline) for each in pending
        ]
        return Rewarded(list(map(self._benchmark._reward_of, results)), results)

    async def _read_as_reward(self, row: Row, number: int) -> Entry | Result:
        """The row's item, named by its content; or an error result, if it cannot be scored."""
        if not isinstance(row, Mapping):
            raise InputError(f"row {number}: must be an object with `prompt` and `response`")
        if is_null(response := row.get("response", "")):
            return _unscored(number, "the response is null")
        try:
            return await self._entry(row, number)
        except InputError as error:
            if "response" not in row or not isinstance(response, str | list):
                raise
            # Nothing that a policy writes may end its training. A mistake would raise again here.
            stand_in = _STAND_IN if isinstance(response, str) else [_STAND_IN_TURN]
            await self._entry({**row, "response": stand_in}, number)
            return _unscored(number, str(error).removeprefix(f"row {number}: "))

    async def _entry(self, row: Row, number: int) -> Entry | Result:
        try:
            adapted = self._benchmark._reward_row(row := as_json_values(row))
        except InputError as error:
            raise InputError(f"row {number}: {error}") from None
        if adapted is None:
            return _unscored(number, "skipped: this reward does not apply to the row")
        if isinstance(item := await self._read(adapted, number), Result):
            return item
        name = digest((item.data, item.subset, item.group), item.origin)[:20]
        if isinstance(own := row.get("id"), str | int):
            name = f"{own}/{name}"
        item = replace(item, id=name)
        return Entry(item, intake.header_of(item), row)

    def _join(self, entry: Entry) -> _Evaluation | Result:
        head = entry.head
        if (evaluation := self._under_way.get(head.id)) is None:
            earlier = self._journal.earlier_result(head)
            if earlier and earlier.status != "error" and self._benchmark._is_reusable(earlier):
                return replace(earlier, resumed=True)
            if earlier is None and self.folder:
                self.folder.unlisted.add(head.id)
            evaluation = self._under_way[head.id] = _Evaluation(entry)
            self._start(evaluation)
        evaluation.waiters += 1
        return evaluation

    def _start(self, evaluation: _Evaluation) -> None:
        if self._idle and not self.control.cause:
            worker = self._idle.pop()
        else:  # after a stop, a new one waits until calls can be tried again
            worker = _Worker()
            worker.task = asyncio.create_task(self._run(worker))
        worker.evaluation, evaluation.worker = evaluation, worker
        worker.given.notify()

    def _leave(self, evaluation: _Evaluation) -> None:
        evaluation.waiters -= 1
        if not (evaluation.waiters or evaluation.result or evaluation.has_ended):
            self._forget(evaluation)
            evaluation.worker.scope.cancel()

    def _forget(self, evaluation: _Evaluation) -> None:
        if self._under_way.get(name := evaluation.entry.head.id) is evaluation:
            del self._under_way[name]

    def _end(self, evaluation: _Evaluation) -> None:
        self._forget(evaluation)
        evaluation.has_ended = True
        evaluation.ended.notify()

    async def _run(self, worker: _Worker) -> None:
        failure: Exception = RunStopped("the reward was closed")
        try:
            await self._call(worker.scope, self._evaluate_each, worker)
        except Exception as error:  # noqa: BLE001 - raised to those who wait
            failure = error
        finally:
            if evaluation := worker.evaluation:
                # An outage before any score is more likely a wrong address, which would not mend.
                if isinstance(failure, ServerAway) and self._has_scored:
                    evaluation.result = failed(evaluation.entry.head, str(failure))
                else:
                    evaluation.failure = failure
                self._end(evaluation)
            elif worker in self._idle:  # its task was cancelled from outside
                self._idle.remove(worker)

    async def _evaluate_each(self, worker: _Worker) -> None:
        while worker.evaluation:
            await self._evaluate_and_record(worker.evaluation)
            worker.evaluation = None
            if len(self._idle) < _MOST_IDLE_WORKERS and not worker.scope.cancel_called:
                self._idle.append(worker)
                await worker.given.wait()

    async def _evaluate_and_record(self, evaluation: _Evaluation) -> None:
        entry = evaluation.entry
        try:
            evaluation.result = await self._evaluate(entry.item, entry.head)
        except BaseException as error:
            cause = error if isinstance(error, Exception) else self.control.cause
            reason = describe(cause) if cause else "the deadline passed, or the caller left"
            with suppress(RunStopped):  # a full disk must not hide a cancellation
                self._journal.record([entry], [failed(entry.head, reason)])
            raise
        self._has_scored |= evaluation.result.status != "error"
        self._unrecorded.append(evaluation)
        if len(self._unrecorded) in (1, _RECORDED_TOGETHER, len(self._under_way)):
            self._plan_recording()

    def _plan_recording(self) -> None:
        if self._recording:
            self._recording.cancel()
        loop = asyncio.get_running_loop()
        if len(self._unrecorded) >= min(_RECORDED_TOGETHER, len(self._under_way)):
            self._recording = loop.call_soon(self._record)
        else:
            self._recording = loop.call_later(_LONGEST_WAIT_FOR_OTHERS, self._record)

    def _record(self) -> None:
        """Callers are answered only once their results are in the journal."""
        if not (evaluations := self._unrecorded[:_RECORDED_TOGETHER]):
            return
        del self._unrecorded[:_RECORDED_TOGETHER]
        try:
            results = [each.result for each in evaluations if each.result]
            self._journal.record([each.entry for each in evaluations], results)
        except Exception as failure:  # noqa: BLE001 - raised to those who wait
            for evaluation in evaluations:
                evaluation.failure = failure
        for evaluation in evaluations:
            self._end(evaluation)
        if self._unrecorded:
            self._plan_recording()

    def _has_rows_in_hand(self) -> bool:
        return bool(self._under_way)

    async def _end_calls(self) -> None:
        self._idle.clear()
        await super()._end_calls()
        while self._unrecorded:
            self._record()

    @asynccontextmanager
    async def _open_journal(
        self, setup: Setup, manifest: Manifest, budgets: list[Budget]
    ) -> AsyncIterator[Journal]:
        if any(member.options.batch for member in setup.members):
            raise InputError(
                "a batch can take a day, so a reward cannot use one: leave out `batch`"
            )
        if self._out is None:
            yield RecentResults()
            return
        with ExitStack() as stack:
            folder = self.folder = await in_thread(self._open_folder, manifest, stack)
            if budgets:
                costs = setup.earlier_costs()
                costs.charge(budgets, await in_thread(costs.spent_in, folder))
            try:
                async with task_group() as group:
                    group.start_soon(self._save_regularly, folder)
                    yield folder
                    group.cancel_scope.cancel()
            finally:
                with anyio.CancelScope(shield=True):
                    await self._summarise(folder)

    def _open_folder(self, manifest: Manifest, stack: ExitStack) -> RewardFolder:
        assert self._out
        keep = options.inherited(self._benchmark, Benchmark, "keep_inputs")
        return stack.enter_context(closing(RewardFolder(self._out, manifest, keep_inputs=keep)))

    async def _save_regularly(self, folder: RewardFolder) -> None:
        """A training job is more often killed than closed, and is looked at while it runs.

        A summary reads every result, and would slow the rows in hand, so it waits for a pause.
        """
        summarised, due, overdue = 0, 0.0, 0.0
        while True:
            await anyio.sleep(_SYNC_EVERY)
            with suppress(RunStopped):  # the next write fails too, and tells its caller
                await in_thread(folder.sync)
            began = monotonic()
            if folder.results.size != summarised and began >= (overdue if self._under_way else due):
                summarised = folder.results.size
                await self._summarise(folder)
                due = began + (monotonic() - began) / _SHARE_OF_TIME_FOR_SUMMARIES
                overdue = due + _LONGEST_WAIT_FOR_A_PAUSE

    async def _summarise(self, folder: RewardFolder) -> None:
        if not folder.selection.size:
            return
        try:
            threads = self.resources.summary_threads
            await in_thread(folder.write_summary, self._benchmark, limiter=threads)
        except Exception as error:  # noqa: BLE001 - no reason to end a training job
            log.warning("The summary of %s cannot be written: %s", folder.path, describe(error))


def _unscored(number: int, reason: str) -> Result:
    return failed(ItemHeader(str(number), 1, "", None, None), reason)


def _result_of(evaluation: _Evaluation, deadline: float | None) -> Result:
    if evaluation.failure:
        raise evaluation.failure
    if evaluation.result is None:
        reason = f"not done within the deadline of {deadline or 0:g} s"
        return failed(evaluation.entry.head, reason)
    was_claimed, evaluation.is_claimed = evaluation.is_claimed, True
    return replace(evaluation.result, resumed=True) if was_claimed else evaluation.result
