"""Carrying out a sweep from the command line: the loop, signals and the exit status."""

import gc
import os
import resource
import signal
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import anyio
from msgspec import Struct

from engine.calls.budget import Budget
from engine.cli import tables
from engine.cli.display import show_notices, show_progress
from engine.cli.terminal import print_json, say
from engine.core import shared_by
from engine.dry_run import Forecast, forecast
from engine.errors import EngineError, InputError, RunStopped
from engine.records import Summary
from engine.run import Run
from engine.sweep import Planned, Sweep
from engine.tasks import task_group


class Ended(Struct):
    title: str
    out: Path
    summary: Summary | None = None
    stopped: str | None = None


class Session:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._engine = sweep.settings.engine(sweep.providers)
        self._running: list[Run] = []
        self.signal: int | None = None
        self.found_bad_input = False

    async def forecast(self) -> list[Forecast]:
        return [
            await forecast(planned.benchmark, shared_by(self._engine), planned.out)
            for planned in self._sweep.runs
        ]

    async def run(self) -> list[Ended]:
        ended = [Ended(planned.title, planned.out) for planned in self._sweep.runs]
        async with self._engine, task_group() as background:
            await background.start(self._handle_signals)
            with ExitStack() as stack:
                # All are checked before any starts, so that bad input costs nothing.
                cap = self._sweep.settings.max_cost
                budget = Budget(cap) if cap else None
                runs = [await self._prepare(each, budget, stack) for each in self._sweep.runs]
                _collect_garbage_rarely()
                self._running = runs
                progress = [(end.title, run.progress) for end, run in zip(ended, runs, strict=True)]
                async with show_progress(progress), task_group() as group:
                    for run, end in zip(runs, ended, strict=True):
                        group.start_soon(self._execute, run, end)
            background.cancel_scope.cancel()
        return ended

    async def _prepare(self, planned: Planned, budget: Budget | None, stack: ExitStack) -> Run:
        run = stack.enter_context(
            closing(Run(planned.benchmark, shared_by(self._engine), planned.out))
        )
        try:
            await run.prepare(budget)
        except InputError as error:
            if len(self._sweep.runs) > 1:
                raise InputError(f"{planned.title}: {error}") from None
            raise
        return run

    async def _execute(self, run: Run, end: Ended) -> None:
        with closing(run):
            try:
                end.summary = await run.execute()
            except EngineError as error:
                end.summary, end.stopped = getattr(error, "summary", None), str(error)
                self.found_bad_input |= isinstance(error, InputError)

    async def _handle_signals(self, task_status: anyio.abc.TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            graces = [5.0, 0.0]
            async for received in signals:
                self.signal = self.signal or received
                if not (self._running and graces):
                    # Nothing has been sent yet, or the user insists. The journal survives either.
                    say("Interrupted. Repeat the same command to go on.")
                    os._exit(128 + received)
                grace = graces.pop(0)
                if grace and any(run.control.in_flight for run in self._running):
                    say(
                        f"Waiting up to {grace:g} s for calls in flight; Ctrl-C again to drop them."
                    )
                for run in self._running:
                    run.control.stop(RunStopped("interrupted"), grace)


def run_sweep(sweep: Sweep, *, alone: bool, as_json: bool, dry: bool) -> int:
    _allow_many_sockets()
    show_notices()
    session = Session(sweep)
    if dry:
        forecasts = anyio.run(session.forecast, backend_options={"use_uvloop": True})
        if as_json:
            print_json(forecasts[0] if alone else forecasts)
        else:
            tables.print_forecasts([run.title for run in sweep.runs], forecasts)
        return 0
    ended = anyio.run(session.run, backend_options={"use_uvloop": True})
    _print(ended, alone=alone, as_json=as_json)
    if all(not end.stopped and end.summary and end.summary.complete for end in ended):
        return 0
    _explain(ended)
    return 128 + session.signal if session.signal else 2 if session.found_bad_input else 3


def _print(ended: list[Ended], *, alone: bool, as_json: bool) -> None:
    if as_json:
        print_json(ended[0].summary if alone else ended)
    elif len(ended) > 1:
        tables.print_ranking([(end.title, end.out, end.summary) for end in ended])
    elif summary := ended[0].summary:
        tables.print_summary(ended[0].title, ended[0].out, summary)


def _explain(ended: list[Ended]) -> None:
    for end in ended:
        prefix = f"engine: {end.title}:" if len(ended) > 1 else "engine:"
        if end.stopped:
            say(f"{prefix} stopped: {end.stopped}")
        for message, count in end.summary.errors.items() if end.summary else ():
            say(f"{prefix} {count} item(s) failed: {message}")
    say("What was finished is saved. Repeat the same command to go on.")


def _collect_garbage_rarely() -> None:
    """What is loaded by now lasts, and nearly all that an item allocates dies with it."""
    gc.freeze()
    gc.set_threshold(50_000)


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
