"""Runs a sweep from the command line: the loop, signals and the exit status."""

import gc
import logging
import os
import re
import resource
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from engine.analysis.suites import read_suite
from engine.api.chat_benchmark import WAIT_FOR_SERVER
from engine.calls.billing import Budget, BudgetReached
from engine.calls.control import GRACE, Interrupted
from engine.cli import tables
from engine.cli.advice import Ended, explain, report_gates, report_unread
from engine.cli.display import show_notices, show_progress
from engine.cli.grid import print_suite
from engine.cli.planned import Planned
from engine.cli.repeats import in_present_folders
from engine.cli.sweep import Sweep
from engine.cli.terminal import print_json, say
from engine.core import resources_of
from engine.errors import EngineError, InputError, ItemError, RunStopped, describe
from engine.running.forecast import Forecast, forecast
from engine.running.plan import chat_options
from engine.running.replies import RepliesUnusable
from engine.running.run import Group, RunJob
from engine.storage.folder import is_run
from engine.storage.manifest import SUMMARY
from engine.storage.suite import Membership, Place, save_membership
from engine.tasks import gather, task_group

if TYPE_CHECKING:
    from engine.running.stopping.race import Race

log = logging.getLogger("engine")


class Session:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._engine = sweep.settings.engine(sweep.providers)
        self._resources = resources_of(self._engine)
        self._resources.wait_for_server = WAIT_FOR_SERVER
        self._running: list[RunJob] = []
        self._layout = sweep.layout
        self._has_begun = dict[Path, anyio.Event]()
        """For each run that waits for a rival."""
        self._races: dict[int, Race] = {}
        self.signal: int | None = None
        self.found_mistake = False
        self.needs_change = False
        """A run has stopped in a way that repeating the command would not get past."""

    async def forecast(self) -> list[Forecast]:
        group = self._group()
        with closing(group.answers):
            async with self._engine:
                return [
                    await forecast(run.benchmark, self._resources, run.out, group)
                    for run in self._sweep.runs
                ]

    async def run(self) -> list[Ended]:
        planned, cap = self._sweep.runs, self._sweep.settings.max_cost
        async with task_group() as background:
            await background.start(self._handle_signals)
            async with self._engine, AsyncExitStack() as stack:
                # All are checked before any begins, so that bad input costs nothing.
                group = self._group(Budget(cap) if cap else None)
                stack.callback(group.answers.close)
                self._running = [await self._start(run, group, stack) for run in planned]
                self._expect_challengers(group)
                self._record_suite(())
                collect_garbage_rarely()
                group.all_checked.set()
                runs = list(zip(planned, self._running, strict=True))
                async with show_progress([(run.title, job.control.progress) for run, job in runs]):
                    ended = await gather(self._wait(run, job) for run, job in runs)
            background.cancel_scope.cancel()
        self._record_suite(ended)
        return ended

    def _expect_challengers(self, group: Group) -> None:
        """A model that is itself a rival is not held back, as two could wait for each other."""
        runs = self._sweep.runs
        rivals = {chat_options(run.rival.benchmark).model for run in runs if run.rival}
        for run in runs:
            if run.rival and run.place and group.checkpoints:
                self._has_begun[run.out] = anyio.Event()
                if run.place.model not in rivals:
                    group.checkpoints.wait_for_run(run.place.model, self._has_begun[run.out])

    def _record_suite(self, ended: Sequence[Ended]) -> None:
        """Tell each run's folder its place in the grid, for reports and exports."""
        if not self._layout:
            return
        failures = [
            (r.place, e.stopped)
            for r, e in zip(self._sweep.runs, ended, strict=False)
            if r.place and e.stopped
        ]
        self._layout = replace(self._layout, failures=failures)
        for place, folder in self._suites_folders().items():
            with suppress(RunStopped):  # a full disk has stopped the run itself too
                save_membership(folder, Membership(place, self._layout))

    def _suites_folders(self) -> dict[Place, Path]:
        return {run.place: run.out for run in self._sweep.runs if run.place and is_run(run.out)}

    def _group(self, budget: Budget | None = None) -> Group:
        folders, is_fresh = [run.out for run in self._sweep.runs], self._sweep.is_fresh
        return Group(folders, budget, is_fresh=is_fresh, is_suite=bool(self._layout))

    async def _start(self, run: Planned, group: Group, stack: AsyncExitStack) -> RunJob:
        job = self._job_for(run, group)
        try:
            return job if run.rival else await stack.enter_async_context(job)
        except EngineError as error:
            if self._layout:  # the other cells go on, and waiting for this one raises it again
                log.warning("%s cannot begin: %s", run.title, error)
                return job
            if isinstance(error, InputError) and len(self._sweep.runs) > 1:
                raise InputError(f"{run.title}: {error}") from None
            raise

    def _job_for(self, run: Planned, group: Group) -> RunJob:
        if run.race is None:
            return RunJob(run.benchmark, self._resources, run.out, group=group)
        from engine.running.stopping.race import Race
        from engine.running.stopping.stopper import Cell

        if run.race not in self._races:
            cells = [each.benchmark for each in self._sweep.runs if each.race == run.race]
            self._races[run.race] = Race(cells)
        cell = Cell(self._races[run.race], run.title)
        return RunJob(run.benchmark, self._resources, run.out, group=group, cell=cell)

    def print_tables(self, ended: list[Ended]) -> None:
        """Each race has a table of its own, as its runs' scores are on different items."""
        if self._layout:
            suite = read_suite(self._layout, self._suites_folders())
            print_suite(suite, [end.summary for end in ended if end.summary])
            return
        runs = list(zip(self._sweep.runs, self._running, ended, strict=True))
        if others := [end for run, _, end in runs if run.race is None]:
            _print(others)
        for count, number in enumerate(self._races):
            from engine.cli.races import Cell, print_race

            if others or count:
                print()
            print_race(
                [
                    Cell(end.title, end.out, end.summary, job.control.progress)
                    for run, job, end in runs
                    if run.race == number
                ]
            )

    async def _wait(self, run: Planned, job: RunJob) -> Ended:
        try:
            await (self._after(run, run.rival, job) if run.rival else job.wait())
        except Exception as error:  # one run's bug must not end the others
            if not isinstance(error, EngineError):
                log.exception("%s raised an exception:", run.title)
            self.found_mistake |= not isinstance(error, RunStopped | ItemError)
            self.needs_change |= isinstance(error, BudgetReached | RepliesUnusable)
            return Ended(run.title, run.out, job.summary, describe(error))
        return Ended(run.title, run.out, job.summary)

    async def _after(self, run: Planned, rival: Planned, job: RunJob) -> None:
        first = self._running[[each.out for each in self._sweep.runs].index(rival.out)]
        has_begun = self._has_begun[run.out]
        try:
            await first.task.wait()
            if not first.summary or first.summary.counts.not_run:
                raise RunStopped("the baseline has not answered all the prompts")
            async with job:
                has_begun.set()
                await job.wait()
        finally:
            has_begun.set()

    async def _handle_signals(self, task_status: anyio.abc.TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            graces = [GRACE, 0.0]
            async for received in signals:
                self.signal = self.signal or received
                if not (self._running and graces):
                    # Nothing has been sent yet, or the user insists. The journal survives either.
                    say("Interrupted. Repeat the same command to go on.")
                    os._exit(128 + received)
                grace = graces.pop(0)
                if grace and any(run.control.progress.in_flight for run in self._running):
                    say(
                        f"Waiting up to {grace:g} s for calls in flight; Ctrl-C again to drop them."
                    )
                for run in self._running:
                    run.control.stop(Interrupted("interrupted"), grace)


def run_sweep(sweep: Sweep, *, alone: bool, as_json: bool, dry: bool, fresh: bool) -> int:
    allow_many_sockets()
    show_notices()
    collect_garbage_rarely()
    sweep = in_present_folders(sweep, fresh=fresh)
    session = Session(sweep := _foreseeable(sweep) if dry else sweep)
    if dry:
        forecasts = anyio.run(session.forecast, backend_options={"use_uvloop": True})
        if as_json:
            print_json(forecasts[0] if alone else forecasts)
        else:
            tables.print_forecasts([run.title for run in sweep.runs], forecasts)
        return 0
    ended = anyio.run(session.run, backend_options={"use_uvloop": True})
    if as_json:
        print_json(ended[0].summary if alone else ended)
    else:
        session.print_tables(ended)
        if any(re.search(r"\bsimulated/", end.title) for end in ended):
            print("Simulated models are scripts, not language models, and their costs are made up.")
    has_failed_gate = report_gates(ended, is_printed=len(ended) == 1 and not as_json)
    if all(not end.stopped and end.summary and end.summary.complete for end in ended):
        return 3 if report_unread(ended) else int(has_failed_gate)
    explain(ended, found_mistake=session.found_mistake, needs_change=session.needs_change)
    if fresh:
        named = "".join(f", and make {run.out} its `out`" for run in sweep.runs if run.is_exact)
        say(f"When you do, leave out --fresh{named}.")
    return 128 + session.signal if session.signal else 2 if session.found_mistake else 3


def _foreseeable(sweep: Sweep) -> Sweep:
    runs = [run for run in sweep.runs if not run.rival or (run.rival.out / SUMMARY).exists()]
    if unknown := len(sweep.runs) - len(runs):
        say(f"{unknown:,} run(s) are not counted, as their baseline has still to answer.")
    return replace(sweep, runs=runs)


def _print(ended: list[Ended]) -> None:
    if len(ended) > 1:
        tables.print_ranking([(end.title, end.out, end.summary) for end in ended])
    elif summary := ended[0].summary:
        tables.print_summary(ended[0].title, ended[0].out, summary)


def collect_garbage_rarely() -> None:
    """What is loaded by now lasts, and nearly all that an item allocates dies with it."""
    gc.freeze()
    gc.set_threshold(50_000)


def allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
