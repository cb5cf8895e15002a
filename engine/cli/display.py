"""Progress and notices, on stderr."""

import logging
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from time import monotonic

import anyio

from engine.api.records import Progress
from engine.cli.terminal import plain, say
from engine.tasks import task_group
from engine.text import without_credentials

Titled = Sequence[tuple[str, Progress]]

_REDRAW_EVERY = 0.25
_LINE_EVERY = 5.0
_MOST_RUNS_SHOWN = 20


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(without_credentials(self.format(record)) if record.exc_info else record.getMessage())


def show_notices() -> None:
    log = logging.getLogger("engine")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)


@asynccontextmanager
async def show_progress(runs: Titled) -> AsyncIterator[None]:
    is_live = sys.stderr.isatty()
    with (_total if len(runs) > _MOST_RUNS_SHOWN else _bars if is_live else _lines)(runs) as draw:
        async with task_group() as group:
            group.start_soon(
                _repeat,
                draw,
                _REDRAW_EVERY if is_live and len(runs) <= _MOST_RUNS_SHOWN else _LINE_EVERY,
            )
            yield
            group.cancel_scope.cancel()
        draw()


async def _repeat(draw: Callable[[], None], interval: float) -> None:
    while True:
        await anyio.sleep(interval)
        draw()


def status_line(progress: Progress) -> str:
    done = f"{progress.done:,}" + (f"/{progress.planned:,}" if progress.planned else "")
    rate = progress._rate
    left = (progress.planned - progress.done) / rate if progress.planned and rate else None
    written = progress._ahead._calls if progress._ahead else 0
    parts = [
        f"{done} done",
        f"{written:,} answers written" if written else "",
        f"{rate:,.1f}/s",
        f"{timedelta(seconds=round(left))} left" if left else "",
        f"{progress.errors:,} errors",
        f"{progress.tokens:,} tokens",
        *(
            f"waiting {max(until - monotonic(), 0):.0f} s more for {model}"
            for model, until in progress._waits.items()
        ),
    ]
    return ", ".join(filter(None, parts))


@contextmanager
def _lines(runs: Titled) -> Iterator[Callable[[], None]]:
    last: dict[int, str] = {}

    def draw() -> None:
        for number, (title, progress) in enumerate(runs):
            if (line := status_line(progress)) != last.get(number):
                say(f"{title}: {line}")
                last[number] = line

    yield draw


@contextmanager
def _total(runs: Titled) -> Iterator[Callable[[], None]]:
    def draw() -> None:
        counters = [progress for _, progress in runs]
        finished = sum(each.done == each.planned for each in counters)
        done, planned = sum(p.done for p in counters), sum(p.planned or 0 for p in counters)
        errors = sum(each.errors for each in counters)
        say(f"{finished:,}/{len(runs):,} runs, {done:,}/{planned:,} items done, {errors:,} errors")

    yield draw


@contextmanager
def _bars(runs: Titled) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bars

    title, status = (TextColumn(f"{{task.fields[{n}]}}", markup=False) for n in ("title", "status"))
    bars = Bars(
        title,
        BarColumn(20),
        status,
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
    )
    rows = [bars.add_task("", total=p.planned, title=plain(t)[:48], status="") for t, p in runs]

    def draw() -> None:
        for row, (_, progress) in zip(rows, runs, strict=True):
            bars.update(row, completed=progress.done, status=status_line(progress))
        bars.refresh()

    with bars:
        yield draw
