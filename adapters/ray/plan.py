"""What a worker is told about a run."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine import options
from engine.benchmark import Benchmark, Needs
from engine.calls.members import Member
from engine.calls.wire import Api
from engine.cluster import Job
from engine.errors import InputError, describe
from engine.pickling import pack, unpack


class Plan(Struct, frozen=True, kw_only=True):
    """It holds keys, so it goes straight to each worker, and never through Ray's head."""

    benchmark: Benchmark
    derived: dict[str, bytes]
    """The benchmark's cached properties, which may come from files that only the driver has."""
    needs: Needs
    """The ports that a worker opens for itself."""
    members: list[str]
    """Every chat model's name, in order."""
    apis: dict[int, Api]
    """Those of them that a worker reaches over HTTP."""
    timeout: float
    planned: int | None
    holders_per_gpu: int
    directory: Path

    def restored_benchmark(self) -> Benchmark:
        for name, value in self.derived.items():
            vars(self.benchmark)[name] = unpack(value)
        return self.benchmark


def stays_on_driver(member: Member, job: Job) -> bool:
    """Whether its calls go through an object of the caller's: a model, or a client."""
    if member.api:
        return member.api.client is not None or job.shared.http_client is not None
    return member.endpoint == "own"


def needs_of_workers(job: Job) -> Needs:
    needs, members = job.wiring.needs, job.wiring.members
    return replace(
        needs,
        chat=[member.name for member in members if member.local and member.endpoint != "own"],
        reward=needs.reward if isinstance(needs.reward, str) else None,
    )


def packed_plan(job: Job) -> bytes:
    """Blocks."""
    members, left = job.wiring.members, list(_callers_objects(job))
    plan = Plan(
        benchmark=job.benchmark,
        derived=_derived(job.benchmark, left),
        needs=needs_of_workers(job),
        members=[member.name for member in members],
        apis={
            number: replace(member.api, batches=None)
            for number, member in enumerate(members)
            if member.api and not stays_on_driver(member, job)
        },
        timeout=job.wiring.options.timeout,
        planned=job.planned,
        holders_per_gpu=job.shared.gpus.holders_per_gpu,
        directory=Path.cwd(),
    )
    try:
        return pack(plan, left)
    except Exception as error:
        raise InputError(f"the benchmark cannot be sent by Ray: {describe(error)}") from error


def _callers_objects(job: Job) -> Iterable[object]:
    needs = job.wiring.needs
    yield from (model for model in (*needs.chat, needs.reward) if not isinstance(model, str | None))
    for name, recorded in options.recorded(job.benchmark, "input").items():
        if recorded == "<rows>":
            yield getattr(job.benchmark, name)


def _derived(benchmark: Benchmark, left: list[object]) -> dict[str, bytes]:
    packed = {}
    for name, value in vars(benchmark).items():
        with suppress(Exception):  # the worker computes for itself what cannot be pickled
            packed[name] = pack(value, left)
    return packed
