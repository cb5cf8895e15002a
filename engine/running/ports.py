"""Opens the models, sandbox and CPU pool that a benchmark declares, for every kind of run."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from engine.api.benchmark import Needs
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.models import ChatModel, ChatRequest, Completion, Message
from engine.api.options import inherited, label
from engine.api.sandbox import SandboxSpec
from engine.calls.batches import open_batch_sender
from engine.calls.billing import BudgetReached
from engine.calls.control import Interrupted, ServerAway
from engine.calls.http import connect
from engine.calls.members import Member, has_reward_server
from engine.calls.replicas import Replica
from engine.calls.senders import LocalSender, OwnModel, Record, RetryingSender, Sender
from engine.errors import ItemError, RunStopped
from engine.running.answers import SharedAnswers
from engine.running.evaluation import Evaluator, LocalEvaluator, OpenChat, OpenPorts
from engine.running.replies import RepliesUnusable, ReplyReader
from engine.running.resources import Resources
from engine.running.setup import LoadedModels, RunContext
from engine.scheduling.cpu import CpuQueue, open_cpu_queue
from engine.scheduling.limiter import ModelQuota, RateLimiter
from engine.scheduling.processes import open_process_pool
from engine.storage.journal import Call, Journal
from engine.storage.log import Index

_LEAVE_MODELS_WORKING = (Interrupted, BudgetReached, ServerAway, RepliesUnusable)


class PortBuilder:
    """Builds ports that can only replay. A subclass says what answers the calls that are new."""

    _answers: SharedAnswers | None = None

    def __init__(
        self, needs: Needs, members: Sequence[Member], resources: Resources, planned: int | None
    ) -> None:
        self._needs = needs
        self._members = members
        self._resources = resources
        self._planned = planned

    @asynccontextmanager
    async def open(
        self, journal: Journal, reusable: Index[Call] | None = None
    ) -> AsyncIterator[OpenPorts]:
        needs, opened = self._needs, OpenPorts(journal=journal, reusable=reusable)
        async with AsyncExitStack() as self._stack:
            opened.chat = [
                OpenChat(
                    member.name,
                    member.endpoint,
                    self._sharing(await self._chat(number, member), member),
                    self._reader(member, journal),
                    member.caps,
                    member.extra_body,
                    member.variant,
                )
                for number, member in enumerate(self._members)
            ]
            opened.is_reward_served = has_reward_server(needs, self._members)
            if needs.reward is not None and not opened.is_reward_served:
                opened.reward_name, opened.reward = label(needs.reward), await self._reward()
            if needs.sandbox:
                opened.sandbox = await self._sandbox()
            if needs.compute:
                opened.cpu = await self._cpu()
            ports = [
                *(chat.sender for chat in opened.chat),
                opened.reward,
                opened.sandbox,
                opened.cpu,
            ]
            opened.concurrency = max(1, *(getattr(port, "in_hand", 0) for port in ports))
            yield opened

    async def _chat(self, number: int, member: Member) -> Sender:
        return _Unavailable()

    def _sharing(self, sender: Sender, member: Member) -> Sender:
        return self._answers.around(sender, member) if self._answers else sender

    def _reader(self, member: Member, journal: Journal) -> ReplyReader:
        return ReplyReader(member, journal)

    async def _reward(self) -> Any:
        return _Unavailable()

    async def _sandbox(self) -> Any:
        return _Unavailable()

    async def _cpu(self) -> CpuQueue | None:
        enter = self._stack.enter_async_context
        processes = await enter(self._resources.shared.use("processes", open_process_pool))
        return await enter(open_cpu_queue(processes, self._planned))


class LivePortBuilder(PortBuilder):
    """Builds ports that call real models and start real containers."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._answers = context.answers
        self._setup = setup = context.setup
        self._models: LoadedModels | None = None
        super().__init__(
            setup.needs, setup.members, setup.resources, context.control.progress.planned
        )

    async def _chat(self, number: int, member: Member) -> Sender:
        context = self._context
        if member.local and member.own:
            return LocalSender(member.own)
        if member.local:
            return LocalSender((await self._loaded_models()).chat[number])
        if member.options.batch:
            batches = open_batch_sender(
                member,
                context.billing(member),
                context.journal,
                context.control,
                samples=self._stops_early,
            )
            return await self._stack.enter_async_context(batches)
        return await self._with_retries(number, member)

    def _reader(self, member: Member, journal: Journal) -> ReplyReader:
        return ReplyReader(member, journal, self._context.control, stops=self._stops_early)

    @property
    def _stops_early(self) -> bool:
        """Whether the run stops if most of its first replies are cut off or empty."""
        is_allowed = inherited(self._setup.options, ChatBenchmark, "allow_truncated")
        return self._context.is_command and not is_allowed

    async def _reward(self) -> Any:
        if isinstance(self._needs.reward, str):
            return (await self._loaded_models()).reward
        return self._needs.reward

    async def _sandbox(self) -> Any:
        assert self._setup.sandbox
        spec = SandboxSpec(
            slots=self._stack.enter_context(self._resources.containers.share()),
            gpus=self._resources.gpus,
            held_gpus=self._models.gpus if self._models else (),
            settings={**self._needs.settings, **self._needs.hardware},
            shared=self._resources.shared.use,
        )
        return await self._stack.enter_async_context(self._setup.sandbox(spec))

    async def _connect(self, number: int, member: Member, replica: int) -> ChatModel:
        if member.own:
            return OwnModel(member.own, member.options.timeout)
        api = member.apis[replica]
        transport = await self._stack.enter_async_context(self._resources.transport(api))
        return connect(api, transport, self._quota(member, replica), member.options.timeout)

    async def _with_retries(self, number: int, member: Member) -> RetryingSender:
        context, options = self._context, member.options
        wait = inherited(options, ChatBenchmark, "wait_for_server")
        replicas = [
            Replica(
                member.address(replica),
                await self._connect(number, member, replica),
                self._limiter(member, replica),
                self._resources.wait_for_server if wait is None else wait,
            )
            for replica in range(1 + len(member.replicas))
        ]
        billing = context.billing(member)
        return RetryingSender(member.name, replicas, billing, context.control, options.max_retries)

    def _limiter(self, member: Member, replica: int) -> RateLimiter:
        resources, options = self._resources, member.options
        limits = [resources.limits(member.address(replica), None, options.rpm, options.tpm)]
        if own := resources.providers.get(member.provider):
            limits.append(resources.limits(member.provider, own.n_concurrent, own.rpm, own.tpm))
        quota = self._quota(member, replica)
        return RateLimiter(quota, limits, self._context.share, options.timeout)

    def _quota(self, member: Member, replica: int) -> ModelQuota:
        return self._resources.quotas[member.address(replica), member.name]

    async def _loaded_models(self) -> LoadedModels:
        if self._models is None:
            setup, control = self._setup, self._context.control
            models = self._resources.shared.use(
                setup.models_key, setup.load_models, gpus=setup.gpus, on_failure=control.stop
            )
            self._models = await self._stack.enter_async_context(models)
            self._stack.callback(self._release_models)
        return self._models

    def _release_models(self) -> None:
        """A model whose process has died stops its run, and must not be given to the next one."""
        self._models = None
        cause = self._context.control.cause
        if isinstance(cause, RunStopped) and not isinstance(cause, _LEAVE_MODELS_WORKING):
            self._resources.shared.discard(self._setup.models_key)


class _Unavailable:
    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        raise ItemError("there is no saved reply")

    async def score(self, messages: Sequence[Message]) -> float:
        raise ItemError("there is no saved score")

    def container(self, spec: object) -> Any:
        raise ItemError("no container is started")

    image = container


@asynccontextmanager
async def open_evaluator(context: RunContext) -> AsyncIterator[Evaluator]:
    """Open a live run's ports, here or on its cluster, and set how many items it has at a time."""
    setup = context.setup
    if setup.cluster:
        async with setup.cluster.evaluator(context) as evaluator:
            yield evaluator
    else:
        async with LivePortBuilder(context).open(context.journal, context.reusable) as opened:
            context.control.tasks.size = max(opened.concurrency, setup.resources.requests.capacity)
            yield LocalEvaluator(setup.benchmark, opened)
