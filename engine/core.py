"""The engine: limits that many runs share."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from engine.benchmark import Benchmark
from engine.errors import InputError
from engine.models import Provider
from engine.records import Result, Summary
from engine.run import Run
from engine.scheduling.gpus import GpuPool
from engine.scheduling.slots import Slots
from engine.shared import Shared
from engine.tasks import task_group

if TYPE_CHECKING:
    import httpx


class Engine:
    """Open one with `async with`, for the life of a service, and give it any number of runs."""

    def __init__(
        self,
        n_concurrent: int = 64,
        *,
        n_containers: int = 4,
        gpu_ids: Sequence[str | int] | None = None,
        holders_per_gpu: int = 1,
        providers: Mapping[str, Provider] | None = None,
        http_client: "httpx.AsyncClient | None" = None,
        ray_address: str | None = None,
    ) -> None:
        _at_least_one(
            n_concurrent=n_concurrent, n_containers=n_containers, holders_per_gpu=holders_per_gpu
        )
        for name, provider in (providers or {}).items():
            if not isinstance(provider, Provider):
                raise InputError(f"`providers[{name!r}]` must be a Provider(base_url=…)")
        if ray_address is not None:
            if gpu_ids is not None:
                raise InputError("on a cluster Ray chooses the GPUs, so leave out `gpu_ids`")
            gpu_ids = ()  # this machine's say nothing of what the workers have
        gpus = GpuPool(None if gpu_ids is None else [str(gpu) for gpu in gpu_ids], holders_per_gpu)
        slots = Slots(n_concurrent), Slots(n_containers)
        self._shared = Shared(*slots, gpus, dict(providers or {}), http_client, ray_address)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shared.aclose()

    async def run(self, benchmark: Benchmark, out: str | PathLike[str] | None = None) -> Summary:
        """Evaluate every item, or with `out` every item that the folder lacks.

        Items that failed are counted in the summary. Raises `InputError` for bad options or rows,
        and `RunStopped`, which carries the summary so far, if the run cannot go on.
        """
        with closing(Run(benchmark, self._shared, _folder(out))) as run:
            await run.prepare()
            summary = await run.execute()
        assert summary
        return summary

    @asynccontextmanager
    async def stream(
        self, benchmark: Benchmark, out: str | PathLike[str] | None = None
    ) -> AsyncIterator[AsyncIterator[Result]]:
        """Give each result as it lands. A slow reader slows intake, and leaving ends the run."""
        sender, receiver = anyio.create_memory_object_stream[Result]()
        run = Run(benchmark, self._shared, _folder(out), sender.send)
        failures: list[Exception] = []

        async def results() -> AsyncIterator[Result]:
            async for result in receiver:
                yield result
            if failures:
                raise failures[0]

        with sender, receiver, closing(run):
            await run.prepare()
            async with task_group() as group:
                group.start_soon(_produce, run, sender, failures)
                yield results()
                group.cancel_scope.cancel()


def shared_by(engine: Engine) -> Shared:
    """For the command line, which drives runs itself in order to show and to stop them."""
    return engine._shared


async def _produce(
    run: Run, sender: MemoryObjectSendStream[Result], failures: list[Exception]
) -> None:
    with sender:
        try:
            await run.execute()
        except Exception as failure:  # noqa: BLE001 - raised to the reader, after the results
            failures.append(failure)


def _folder(out: str | PathLike[str] | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


def _at_least_one(**limits: int) -> None:
    for name, limit in limits.items():
        if not isinstance(limit, int) or limit < 1:
            raise InputError(f"`{name}` must be a whole number of at least 1, not {limit!r}")
