"""Resolves the models, sandbox and cluster that a benchmark declares, without opening any."""

import logging
import math
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    suppress,
)
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from engine import plugins
from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.records import Usage
from engine.api.sandbox import Sandbox, SandboxSpec
from engine.calls.billing import Billing, Budget, EarlierCosts
from engine.calls.caps import DEFAULT_CAP
from engine.calls.control import RunControl
from engine.calls.members import Member, resolve_chat, resolve_reward
from engine.errors import InputError
from engine.running.answers import SharedAnswers
from engine.running.evaluation import Evaluator
from engine.running.resources import Resources
from engine.scheduling.gpus import Gpus, GpuShare
from engine.scheduling.slots import Share
from engine.storage.folder import SavedRun
from engine.storage.journal import Call, Journal
from engine.storage.log import Index
from engine.storage.manifest import Manifest

log = logging.getLogger("engine")

_A_VOTE = Usage(input_tokens=1000, output_tokens=200)


class Cluster(Protocol):
    """Evaluates items on other machines, while the journal and the limits stay on this one."""

    def evaluator(self, context: "RunContext") -> AbstractAsyncContextManager[Evaluator]:
        """Entered only if there is work. It sets how many items the run evaluates at a time."""


class LoadedModels(Struct, frozen=True):
    chat: Mapping[int, Any]
    """By the member's number."""
    reward: Any
    gpus: Gpus


class Setup:
    """A benchmark with its options and ports checked. Making one imports plug-ins, and blocks."""

    def __init__(self, benchmark: Benchmark, resources: Resources) -> None:
        if not isinstance(benchmark, Benchmark):
            raise InputError(f"expected a benchmark with its options, not {benchmark!r}")
        self.benchmark = benchmark = options.checked(benchmark)
        self.resources = resources
        self.needs = needs = benchmark.needs()
        self.options = benchmark if isinstance(benchmark, ChatBenchmark) else ChatBenchmark()
        self.gpus = GpuShare(resources.gpus)
        self.members = resolve_chat(self.options, needs, resources.providers, self.gpus)
        self.cheapest_first = _cheapest_first(self.members)
        vars(benchmark)["_cheapest_first"] = self.cheapest_first  # Ray's workers get it from here
        self.reward = resolve_reward(needs, resources.providers, self.gpus)
        self.sandbox: Callable[[SandboxSpec], AbstractAsyncContextManager[Sandbox]] | None
        self.sandbox = plugins.load("sandboxes", needs.sandbox) if needs.sandbox else None
        self.cluster = self._find_cluster()
        self.models_key = self._key_of_models()
        """Runs with an equal key share one loaded copy of their local models."""

    def manifest(self) -> Manifest:
        kind, variants = type(self.benchmark), [member.variant for member in self.members]
        return Manifest(
            benchmark=plugins.name_of("benchmarks", kind),
            source=plugins.source_of(kind),
            options=options.recorded(self.benchmark),
            identity=self.benchmark.identity(),
            cheapest_first=self.cheapest_first,
            models=[member.name for member in self.members],
            endpoints={member.name: [member.endpoint] for member in self.members},
            extra_bodies=variants if any(variants) else [],
            default_cap=DEFAULT_CAP,
            reads_whole_rows=True,
        )

    def budgets(self, of_sweep: Budget | None = None) -> list[Budget]:
        """Also refuses a run whose first request would fail, or would escape a budget."""
        cap = self.options.max_cost
        budgets = [budget for budget in (Budget(cap) if cap else None, of_sweep) if budget]
        for member in self.members:
            member.check_ready(budgeted=bool(budgets))
        return budgets

    def earlier_costs(self) -> EarlierCosts:
        return EarlierCosts({each.name: (each.price, each.overruns) for each in self.members})

    def open_reusable(self, stack: ExitStack) -> Index[Call] | None:
        """The calls of the run that `reuse` names. This blocks."""
        return stack.enter_context(SavedRun(path)).calls() if (path := self.options.reuse) else None

    def join_requests(self, stack: ExitStack) -> Share:
        """Become one of the runs among which the engine divides its requests in flight."""
        targets = [(member.endpoint, member.name) for member in self.members if not member.local]
        slots = self.resources.requests
        return stack.enter_context(slots.share(targets)) if targets else Share(slots)

    @asynccontextmanager
    async def load_models(self) -> AsyncIterator[LoadedModels]:
        """All of a run's local models are loaded together, so that it waits for GPUs only once."""
        async with AsyncExitStack() as stack:
            chat = {n: await stack.enter_async_context(load) for n, load in self._loaders.items()}
            is_named = self.reward and isinstance(self.needs.reward, str)
            reward = (
                await stack.enter_async_context(self.reward) if self.reward and is_named else None
            )
            yield LoadedModels(chat, reward, self.gpus._held)

    @property
    def loads_models(self) -> bool:
        return bool(self._loaders) or isinstance(self.needs.reward, str)

    @property
    def _loaders(self) -> dict[int, AbstractAsyncContextManager[Any]]:
        return {n: m.local for n, m in enumerate(self.members) if m.local and not m.own}

    def _key_of_models(self) -> Hashable:
        names = [(n, self.members[n].name, self.members[n].endpoint) for n in self._loaders]
        if isinstance(self.needs.reward, str):
            names.append((-1, self.needs.reward, ""))
        settings = {**self.needs.settings, **self.needs.hardware}
        written = [name for _, name, _ in names] + [name.partition("/")[2] for _, name, _ in names]
        written += [value for value in settings.values() if isinstance(value, str)]
        described = [(name, _ByValue(value)) for name, value in sorted(settings.items())]
        return (
            "models",
            *names,
            *described,
            _ByValue(self.options.base_url),
            *map(_files_in, written),
        )

    def _find_cluster(self) -> Cluster | None:
        if (address := self.resources.ray_address) is None:
            return None
        if any(member.options.batch for member in self.members):
            log.info("Batches gain nothing from a cluster, so this run stays on this machine.")
            return None
        cluster: Cluster = plugins.load("clusters", "ray")(address)
        return cluster


class RunContext(Struct, frozen=True, kw_only=True):
    """What a run or a scorer has open by the time that it evaluates items."""

    setup: Setup
    control: RunControl
    journal: Journal
    share: Share
    budgets: Sequence[Budget] = ()
    reusable: Index[Call] | None = None
    answers: SharedAnswers | None = None
    is_command: bool = False

    def billing(self, member: Member) -> Billing:
        return Billing(
            member.name,
            member.price,
            self.budgets,
            self.journal.add_reservation,
            member.overruns,
            trusts_caps=member.options.batch,
            price_of=member.price_of,
        )


class _ByValue(Struct):
    """Lets a setting that cannot be hashed, such as a list, be part of a key."""

    value: object

    def __hash__(self) -> int:
        return 0


def _cheapest_first(members: Sequence[Member]) -> list[int]:
    """The members' numbers. Those with equal prices keep their order, and unknown ones go last."""

    def cost(number: int) -> float:
        member = members[number]
        return 0.0 if member.local else member.price.of(_A_VOTE) if member.price else math.inf

    return sorted(range(len(members)), key=cost) if len(members) > 1 else []


def _files_in(name: str) -> Hashable:
    """A checkpoint that is saved again under the same name must be loaded again."""
    with suppress(OSError, ValueError, RuntimeError):
        if name and (path := Path(name).expanduser().resolve()).exists():
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            return tuple((file, file.stat().st_mtime_ns) for file in files if file.is_file())
    return None
