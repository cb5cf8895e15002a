"""What a worker is told about a run."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine.api import options
from engine.api.benchmark import Benchmark, Needs
from engine.api.options import label
from engine.calls.members import Member
from engine.calls.wire import Api
from engine.errors import InputError, describe
from engine.running.context import Context
from engine.scheduling.pickling import pack, unpack

Server = tuple[int, int]
"""The number of a chat model, and that of one of its replicas."""


class Plan(Struct, frozen=True, kw_only=True):
    """It holds keys, so it goes straight to each worker, and never through Ray's head."""

    benchmark: Benchmark
    derived: dict[str, bytes]
    """The benchmark's cached properties, which may come from files that only the driver has."""
    needs: Needs
    """The ports that a worker opens for itself."""
    members: list[str]
    """Every chat model's name, in order."""
    cheapest_first: list[int]
    apis: dict[Server, Api]
    """Those of them that a worker reaches over HTTP."""
    timeout: float
    planned: int | None
    holders_per_gpu: int
    directory: Path

    def restored_benchmark(self) -> Benchmark:
        for name, value in self.derived.items():
            vars(self.benchmark)[name] = unpack(value)
        return self.benchmark


def stays_on_driver(member: Member, context: Context) -> bool:
    """Whether its calls go through an object of the caller's: a model, or a client."""
    if member.api:
        return member.api.client is not None or context.plan.resources.http_client is not None
    return member.endpoint == "own"


def needs_of_workers(context: Context) -> Needs:
    needs, members = context.plan.needs, context.plan.members
    is_loaded = context.plan.loads_reward
    return replace(
        needs,
        chat=[member.name for member in members if member.local and member.endpoint != "own"],
        own_options={},
        responder=None,
        reward=needs.reward if is_loaded else None,
    )


def packed_plan(context: Context) -> bytes:
    """Pickle the run's plan for its workers. This blocks."""
    members, left = (
        context.plan.members,
        {id(own): label(own) for own in _callers_objects(context)},
    )
    plan = Plan(
        benchmark=context.plan.benchmark,
        derived=_derived(context.plan.benchmark, left),
        needs=needs_of_workers(context),
        members=[member.name for member in members],
        cheapest_first=context.plan.manifest.cheapest_first
        or [*range(len(context.plan.needs.chat))],
        apis={
            (number, replica): replace(api, batches=None)
            for number, member in enumerate(members)
            if not stays_on_driver(member, context)
            for replica, api in enumerate(member.apis)
        },
        timeout=context.plan.options.timeout,
        planned=context.control.progress.planned,
        holders_per_gpu=context.plan.resources.gpus.holders_per_gpu,
        directory=Path.cwd(),
    )
    try:
        return pack(plan, left)
    except Exception as error:
        raise InputError(f"the benchmark cannot be sent by Ray: {describe(error)}") from error


def _callers_objects(context: Context) -> Iterable[object]:
    needs = context.plan.needs
    models = (*needs.chat, needs.responder and needs.responder.options.model, needs.reward)
    yield from (model for model in models if not isinstance(model, str | None))
    for name, recorded in options.recorded(context.plan.benchmark, "input").items():
        if recorded == options.ROWS:
            yield getattr(context.plan.benchmark, name)


def _derived(benchmark: Benchmark, left: Mapping[int, str]) -> dict[str, bytes]:
    packed = {}
    for name, value in vars(benchmark).items():
        with suppress(Exception):  # the worker computes for itself what cannot be pickled
            packed[name] = pack(value, left)
    return packed
