"""The engine: the owner of runs, and of the limits, connections and models that they share."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from engine.api.benchmark import Benchmark
from engine.api.models import Provider
from engine.api.records import Result, Summary
from engine.calls.control import GRACE
from engine.errors import InputError, ItemError
from engine.running.resources import Resources
from engine.running.run import Group, Run, RunJob, Unread
from engine.running.scorer import Scorer, ScorerJob
from engine.scheduling.gpus import GpuPool
from engine.storage.folder import inside
from engine.tasks import gather

if TYPE_CHECKING:
    import httpx


class Engine:
    """Open one with `async with`, for the life of a service, and give it any number of runs.

    Leaving the block stops the runs that are still going, and frees models and connections.
    Without `async with`, those are freed whenever the engine has no work.
    """

    def __init__(
        self,
        n_concurrent: int = 64,
        *,
        n_containers: int | None = None,
        gpu_ids: Sequence[str | int] | None = None,
        holders_per_gpu: int = 1,
        providers: Mapping[str, Provider] | None = None,
        http_client: "httpx.AsyncClient | None" = None,
        ray_address: str | None = None,
    ) -> None:
        _at_least_one(n_concurrent=n_concurrent, holders_per_gpu=holders_per_gpu)
        if n_containers is not None:
            _at_least_one(n_containers=n_containers)
        for name, provider in (providers or {}).items():
            if not isinstance(provider, Provider):
                raise InputError(f"`providers[{name!r}]` must be a Provider(base_url=…)")
        if ray_address is not None:
            if gpu_ids is not None:
                raise InputError("on a cluster Ray chooses the GPUs, so leave out `gpu_ids`")
            gpu_ids = ()  # this machine's say nothing of what the workers have
        self._resources = Resources(
            n_concurrent,
            n_containers,
            GpuPool(None if gpu_ids is None else [str(gpu) for gpu in gpu_ids], holders_per_gpu),
            providers=providers or {},
            http_client=http_client,
            ray_address=ray_address,
        )

    async def __aenter__(self) -> Self:
        self._resources.open()
        return self

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        is_cancelled = kind is not None and not issubclass(kind, Exception)
        await self._resources.close(0.0 if is_cancelled else GRACE)

    async def start(self, benchmark: Benchmark, out: str | PathLike[str] | None = None) -> Run:
        """Check the options and rows, start the run in the background, and return its handle.

        Raises `InputError` for bad options or rows.
        """
        job = RunJob(benchmark, self._resources, _folder(out))
        await job.start()
        return Run(job)

    async def run(self, benchmark: Benchmark, out: str | PathLike[str] | None = None) -> Summary:
        """Evaluate every item, or with `out` every item that the folder lacks.

        Items that failed are counted in the summary. Raises `InputError` for bad options or rows,
        and `RunStopped`, which carries the summary so far, if the run cannot go on.
        """
        async with RunJob(benchmark, self._resources, _folder(out)) as job:
            return await Run(job).wait()

    async def race(
        self, cells: Mapping[str, Benchmark], out: str | PathLike[str]
    ) -> dict[str, Summary]:
        """Run the cells on the same items, and drop each once another is surely better.

        Each has the folder `out/NAME`, and its summary's `decision` says how it ended. If a cell
        cannot go on, this raises as `run` does, once the others have ended.
        """
        from engine.running.stopping.race import Race
        from engine.running.stopping.stopper import Cell

        folders = _folders_of(cells, _folder(out) or Path())
        race, group = Race(list(cells.values())), Group(list(folders.values()))
        async with AsyncExitStack() as stack:
            stack.callback(group.answers.close)
            jobs = [
                await stack.enter_async_context(
                    RunJob(each, self._resources, folders[name], group=group, cell=Cell(race, name))
                )
                for name, each in cells.items()
            ]
            group.all_checked.set()
            return dict(zip(cells, await gather(Run(job).wait() for job in jobs), strict=True))

    @asynccontextmanager
    async def stream(
        self, benchmark: Benchmark, out: str | PathLike[str] | None = None
    ) -> AsyncIterator[AsyncIterator[Result]]:
        """Give each result as it arrives. A slow reader slows the run, and leaving ends it."""
        unread = Unread()
        async with RunJob(benchmark, self._resources, _folder(out), unread=unread) as job:
            yield unread.read(job)

    @asynccontextmanager
    async def scorer(
        self, benchmark: Benchmark, out: str | PathLike[str] | None = None
    ) -> AsyncIterator[Scorer]:
        """Keep a benchmark's models open, to score rows as they come. It takes no `dataset`.

        With `out`, a row that comes again is not paid for again, and the budget outlasts a restart.
        """
        async with ScorerJob(benchmark, self._resources, _folder(out)) as job:
            yield Scorer(job)


def resources_of(engine: Engine) -> Resources:
    """For the command line, whose sweeps share a budget and whose dry runs send nothing."""
    return engine._resources


def _folder(out: str | PathLike[str] | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


def _at_least_one(**limits: int) -> None:
    for name, limit in limits.items():
        if not isinstance(limit, int) or limit < 1:
            raise InputError(f"`{name}` must be a whole number of at least 1, not {limit!r}")


def _folders_of(cells: Mapping[str, Benchmark], out: Path) -> dict[str, Path]:
    if not (isinstance(cells, Mapping) and all(isinstance(c, Benchmark) for c in cells.values())):
        raise InputError("a race is a mapping from each run's name to its benchmark")
    try:
        return {name: inside(out, name) for name in cells}
    except (ItemError, TypeError) as error:
        raise InputError(f"a run's name must be fit for its folder: {error}") from None
