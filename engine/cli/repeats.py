"""Whether a repeated command resumes its runs, or begins new ones in folders such as `NAME.2`."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.chat_benchmark import ChatBenchmark
from engine.calls.members import resolve_chat
from engine.cli.planned import Planned
from engine.cli.sweep import Sweep
from engine.errors import InputError
from engine.running.plan import chat_options
from engine.scheduling.gpus import GpuPool, GpuShare
from engine.storage.folder import SavedRun, is_run

log = logging.getLogger("engine")

_HOW_TO_CALL = tuple(
    name
    for name, field in options.fields(ChatBenchmark).items()
    if field.option.role == "operation" and name not in options.fields(Benchmark)
)
"""An address, rates, a price and the like. A second model's have a prefix."""


def in_present_folders(sweep: Sweep, *, fresh: bool) -> Sweep:
    """A server of one's own may hold other weights by now, and need not say so.

    In a suite, a name stands for one checkpoint, whose results are kept from night to night.
    """
    latest = [run if run.is_exact else replace(run, out=_latest(run.out)) for run in sweep.runs]
    is_repeat = not (fresh or sweep.layout) and all(map(_is_finished, latest))
    runs = []
    for run, now in zip(sweep.runs, latest, strict=True):
        is_stale = is_repeat and not run.is_named and _uses_own_server(run, sweep)
        if is_stale or (fresh and is_run(now.out)):
            runs.append(replace(run, out=_numbered(run.out, _count(run.out) + 1)))
            log.info(_AGAIN if is_stale else _FRESH, runs[-1].out, now.out)
        else:
            runs.append(now)
    moved = {before.out: now for before, now in zip(sweep.runs, runs, strict=True)}
    runs = [_against(run, moved[run.rival.out]) if run.rival else run for run in runs]
    return replace(sweep, runs=runs, is_fresh=fresh)


def _against(run: Planned, rival: Planned) -> Planned:
    answers = {options.label(chat_options(rival.benchmark).model): str(rival.out)}
    return replace(run, benchmark=replace(run.benchmark, answers=answers), rival=rival)


_FRESH = "The new run goes to %s, beside %s."
_AGAIN = "The server's model may have changed, so this is a new run, in %s. The last one is %s."


def _numbered(folder: Path, number: int) -> Path:
    return folder if number < 2 else Path(f"{folder if folder.name else folder.resolve()}.{number}")


def _count(folder: Path) -> int:
    return next(number for number in count(1) if not is_run(_numbered(folder, number + 1)))


def _latest(folder: Path) -> Path:
    return _numbered(folder, _count(folder))


def _is_finished(run: Planned) -> bool:
    """With the same options. A change, such as labels or a higher limit, builds on the old run."""
    with suppress(InputError), SavedRun(run.out) as saved:
        now = msgspec.json.decode(msgspec.json.encode(options.recorded(run.benchmark)))
        before = saved.manifest.options
        changed = (name for name, value in now.items() if before.get(name, value) != value)
        is_same = all(name.endswith(_HOW_TO_CALL) for name in changed)
        return is_same and saved.summary().complete and not saved.manifest.stopped
    return False


def _uses_own_server(run: Planned, sweep: Sweep) -> bool:
    benchmark, gpus = run.benchmark, GpuShare(GpuPool(()))
    members = resolve_chat(chat_options(benchmark), benchmark.needs(), sweep.providers, gpus)
    return any(member.is_own_server for member in members)
