"""A benchmark's options and its folder, resolved once. Nothing is opened, and nothing is spent."""

import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from engine import plugins
from engine.api import options
from engine.api.benchmark import STOPPING_OPTIONS, Benchmark, Needs
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.records import Usage
from engine.api.sandbox import Sandbox, SandboxSpec
from engine.calls.billing import Budget, EarlierCosts
from engine.calls.members import Member, resolve_chat, resolve_reward
from engine.calls.served import served_weights
from engine.datasets.rows import can_be_read_twice
from engine.digests import digest
from engine.running.provenance import code_digest, files_digest
from engine.running.resources import Resources
from engine.scheduling.gpus import Gpus, GpuShare
from engine.storage.folder import is_run, read_manifest, take_over
from engine.storage.manifest import Manifest, versions

log = logging.getLogger("engine")

_A_VOTE = Usage(input_tokens=1000, output_tokens=200)


class LoadedModels(Struct, frozen=True):
    chat: Mapping[int, Any] = {}
    """By the member's number."""
    reward: Any = None
    gpus: Gpus = ()


class Plan(Struct, frozen=True, kw_only=True):
    benchmark: Benchmark
    needs: Needs
    manifest: Manifest
    resources: Resources
    out: Path | None = None
    members: Sequence[Member] = ()
    """The chat models, then any responder, then any reward model that is behind HTTP."""
    reward: AbstractAsyncContextManager[Any] | None = None
    """Opens a reward model that is in this process."""
    sandbox: Callable[[SandboxSpec], AbstractAsyncContextManager[Sandbox]] | None = None
    cluster: Callable[[Any], AbstractAsyncContextManager[Any]] | None = None
    """The backend that evaluates items on other machines."""
    gpus: GpuShare | None = None
    checkpoint: int | None = None
    """In a suite, the number of a local model under test, which is loaded apart from the rest."""

    @property
    def options(self) -> ChatBenchmark:
        return chat_options(self.benchmark)

    @property
    def has_rule(self) -> bool:
        return any(getattr(self.benchmark, name) is not None for name in STOPPING_OPTIONS)

    @property
    def is_shuffled(self) -> bool:
        return self.benchmark.shuffle or self.has_rule

    @property
    def can_be_read_twice(self) -> bool:
        values = (getattr(self.benchmark, name) for name in self.benchmark.__struct_fields__)
        return all(map(can_be_read_twice, values))

    @property
    def is_reward_served(self) -> bool:
        return len(self.members) > len(self.needs.chat) + bool(self.needs.responder)

    def budgets(self, shared: Budget | None = None, own: Budget | None = None) -> list[Budget]:
        """Also refuses a run whose first request would fail, or would escape a budget."""
        own = own or (Budget(cap) if (cap := self.options.max_cost) else None)
        budgets = [budget for budget in (own, shared) if budget]
        for member in self.members:
            member.check_ready(budgeted=bool(budgets))
        return budgets

    def earlier_costs(self) -> EarlierCosts:
        return EarlierCosts({each.name: (each.price, each.costs) for each in self.members})

    @property
    def loaders(self) -> dict[int, AbstractAsyncContextManager[Any]]:
        others = ((n, m) for n, m in enumerate(self.members) if n != self.checkpoint)
        return {n: m.local for n, m in others if m.local and not m.own}

    @property
    def loads_reward(self) -> bool:
        return bool(self.reward) and isinstance(self.needs.reward, str)

    @asynccontextmanager
    async def load_models(self) -> AsyncIterator[LoadedModels]:
        """All of a run's local models are loaded together, so that it waits for GPUs only once."""
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            chat = {number: await enter(load) for number, load in self.loaders.items()}
            reward = await enter(self.reward) if self.reward and self.loads_reward else None
            yield LoadedModels(chat, reward, self.gpus._held if self.gpus else ())

    @property
    def models_key(self) -> Hashable:
        """Runs with an equal key share one loaded copy of their local models."""
        names = [(n, self.members[n].name, self.members[n].endpoint) for n in self.loaders]
        reward = str(self.needs.reward) if self.loads_reward else None
        settings = {**self.needs.settings, **self.needs.hardware}
        loaded = {reward, *(name for _, name, _ in names)}
        weights = {name: files for name, files in self.manifest.weights.items() if name in loaded}
        described = (settings, self.options.base_url, weights)
        return "models", tuple(names), reward, _ByValue(described)


def make_plan(
    benchmark: Benchmark,
    resources: Resources,
    out: Path | None,
    *,
    draws_by_id: bool = False,
    is_dry: bool = False,
    is_in_suite: bool = False,
) -> Plan:
    """Raises `InputError` for a bad option, or a folder of another run. This blocks."""
    benchmark = options.checked(benchmark)
    needs, gpus = benchmark.needs(), GpuShare(resources.gpus)
    subject = _subject_apart(benchmark, needs, resources) if is_in_suite else None
    members = resolve_chat(chat_options(benchmark), needs, resources.providers, gpus, subject)
    reward = resolve_reward(needs, resources.providers, gpus)
    manifest = _manifest(benchmark, needs, members, reward)
    # Its items must be drawn as those of a run that it is compared with, or takes replies from.
    baseline = benchmark.against if benchmark.against and is_run(benchmark.against) else None
    others = filter(None, (baseline, reuse := chat_options(benchmark).reuse))
    manifest.draws_by_id = any([draws_by_id, *(read_manifest(run).draws_by_id for run in others)])
    if (out or reuse) and not is_dry:
        manifest.served = served_weights(members)
    if reuse:
        manifest.refuse_other_weights(read_manifest(reuse), reuse, "leave out --reuse")
    if out and is_run(out):
        take_over(out, manifest)
    return Plan(
        benchmark=benchmark,
        needs=needs,
        manifest=manifest,
        resources=resources,
        out=out,
        members=members,
        reward=reward,
        sandbox=plugins.load("sandboxes", needs.sandbox) if needs.sandbox else None,
        cluster=_cluster(resources, members),
        gpus=gpus,
        checkpoint=subject if subject is not None and members[subject].local else None,
    )


def _subject_apart(benchmark: Benchmark, needs: Needs, resources: Resources) -> int | None:
    """The number of the chat model under test, if it can answer all items before any is graded."""
    has_rule = any(getattr(benchmark, name) is not None for name in STOPPING_OPTIONS)
    if has_rule or resources.ray_address or not (needs.chat or needs.responder):
        return None
    return len(needs.chat) if needs.responder else 0


def chat_options(benchmark: Benchmark) -> ChatBenchmark:
    return benchmark if isinstance(benchmark, ChatBenchmark) else ChatBenchmark()


def made_by(benchmark: Benchmark, weights: Mapping[str, str]) -> str:
    """Results of one folder with the same digest were made alike. Its other options are fixed."""
    fields = options.fields(type(benchmark)).values()
    given = (getattr(benchmark, field.name) for field in fields if field.option.is_code)
    code = code_digest(type(benchmark), *(each for each in given if callable(each)))
    return digest((code, options.recorded(benchmark, "scoring"), weights))[:16]


def _manifest(
    benchmark: Benchmark, needs: Needs, members: Sequence[Member], reward: object
) -> Manifest:
    kind, variants = type(benchmark), [member.variant for member in members]
    weights = _weights(needs, members, reward)
    return Manifest(
        benchmark=plugins.name_of("benchmarks", kind),
        source=plugins.source_of(kind),
        extends=plugins.installed_base("benchmarks", kind),
        options=options.recorded(benchmark),
        identity=benchmark.identity(),
        made_by=made_by(benchmark, weights),
        models=[member.name for member in members],
        variants=variants if any(variants) else [],
        weights=weights,
        responder=needs.responder.prefix if needs.responder else None,
        endpoints={member.name: [member.endpoint] for member in members},
        cheapest_first=_cheapest_first(members[: len(needs.chat)]),
        versions=versions(),
        started_at=time.time(),
    )


def _weights(needs: Needs, members: Sequence[Member], reward: object) -> dict[str, str]:
    """Each local model's files, and its loader's `version`. A setting may name more files."""
    loaders: dict[str, object] = {m.name: m.local for m in members if m.local and not m.own}
    if isinstance(needs.reward, str):
        loaders[needs.reward] = reward
    settings = [value for value in needs.settings.values() if isinstance(value, str)]
    found = {
        name: files_digest([name, name.partition("/")[2], *settings])
        + getattr(loader, "version", "")
        for name, loader in loaders.items()
    }
    return {name: known for name, known in found.items() if known}


def _cheapest_first(members: Sequence[Member]) -> list[int]:
    """The members' numbers. Those with equal prices keep their order, and unknown ones go last."""

    def cost(number: int) -> float:
        member = members[number]
        return 0.0 if member.local else member.price.of(_A_VOTE) if member.price else math.inf

    return sorted(range(len(members)), key=cost) if len(members) > 1 else []


def _cluster(resources: Resources, members: Sequence[Member]) -> Any:
    if resources.ray_address is None:
        return None
    if any(member.options.batch for member in members):
        log.info("Batches gain nothing from a cluster, so this run stays on this machine.")
        return None
    return plugins.load("clusters", "ray")(resources.ray_address)


class _ByValue(Struct):
    """Lets a setting that cannot be hashed, such as a list, be part of a key."""

    value: object

    def __hash__(self) -> int:
        return 0
