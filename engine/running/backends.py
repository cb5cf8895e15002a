"""What answers the calls that have no saved reply: the real models, or nothing."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine import plugins
from engine.api.models import ChatModel, ChatRequest, Completion, Message
from engine.api.python import Finished, Program, Python
from engine.api.sandbox import Sandbox, SandboxSpec
from engine.calls.batches import open_batch_sender
from engine.calls.billing import BudgetReached
from engine.calls.control import Interrupted, RunControl, ServerAway
from engine.calls.http import connect
from engine.calls.members import Member
from engine.calls.replicas import Replica
from engine.calls.senders import LocalSender, OwnModel, Record, RetryingSender, Sender
from engine.errors import ItemError, RunStopped
from engine.running.context import Context, OpenChat, Services
from engine.running.evaluation import Evaluator
from engine.running.plan import LoadedModels, Plan
from engine.running.ports import NotSaved
from engine.running.replies import RepliesUnusable, ReplyReader
from engine.scheduling.cpu import CpuQueue, open_cpu_queue
from engine.scheduling.limiter import RateLimiter
from engine.scheduling.processes import open_process_pool
from engine.scheduling.slots import Share
from engine.threads import in_thread

Connect = Callable[[int, int], Awaitable[ChatModel]]
"""From the numbers of a member and of its replica, the model that makes one attempt there."""

_LEAVE_MODELS_WORKING = (Interrupted, BudgetReached, ServerAway, RepliesUnusable)


class OnThisMachine(Struct, frozen=True):
    """The ports that need no network, and so are opened wherever items are evaluated."""

    chat: Mapping[int, ChatModel] = {}
    reward: Any = None
    sandbox: Sandbox | None = None
    cpu: CpuQueue | None = None
    python: Python | None = None

    @property
    def in_hand(self) -> int:
        return most_in_hand(*self.chat.values(), self.reward, self.sandbox, self.cpu, self.python)


@asynccontextmanager
async def open_live(
    context: Context, loaded: Mapping[int, ChatModel] | None = None
) -> AsyncIterator[Services]:
    """Real models and real containers, here or on the plan's cluster. Some may be `loaded`."""
    plan = context.plan
    async with AsyncExitStack() as stack:
        if plan.cluster:
            yield await stack.enter_async_context(plan.cluster(context))
            return
        here = await open_on_this_machine(plan, context.control, stack)
        here = replace(here, chat={**here.chat, **(loaded or {})})
        chat = await open_chat(context, here.chat, partial(connect_here, plan, stack), stack)
        senders = (each.sender for each in chat)
        context.control.tasks.size = max(
            most_in_hand(here, *senders), plan.resources.requests.capacity
        )
        evaluate = Evaluator(plan.benchmark).evaluate
        yield Services(
            evaluate=evaluate,
            chat=chat,
            reward=here.reward,
            sandbox=here.sandbox,
            cpu=here.cpu,
            python=here.python,
        )


@asynccontextmanager
async def open_offline(
    context: Context, senders: Sequence[Sender] = (), reward: Any = None, *, quiet: bool = False
) -> AsyncIterator[Services]:
    """Nothing is sent. Without stand-ins, a call with no saved reply fails its item.

    A `quiet` pass is one that the user did not ask for, or only a forecast, so it runs no program.
    """
    plan, absent = context.plan, Unavailable()
    async with AsyncExitStack() as stack:
        cpu = await _open_cpu(plan, context.control, stack)
        python = absent if quiet else await _open_python(plan, stack)
        context.control.tasks.size = most_in_hand(cpu, python)
        yield Services(
            evaluate=Evaluator(plan.benchmark, quiet=quiet).evaluate,
            chat=[
                _opened(context, member, senders[n] if senders else absent, None)
                for n, member in enumerate(plan.members)
            ],
            reward=reward or absent,
            sandbox=absent,
            cpu=cpu,
            python=python,
        )


async def open_on_this_machine(
    plan: Plan, control: RunControl, stack: AsyncExitStack
) -> OnThisMachine:
    needs, resources, models = plan.needs, plan.resources, LoadedModels()
    python = await _open_python(plan, stack)
    if plan.loaders or plan.loads_reward:
        models = await stack.enter_async_context(_shared_models(plan, control))
    sandbox = None
    if plan.sandbox:
        spec = SandboxSpec(
            slots=stack.enter_context(resources.containers.share()),
            gpus=resources.gpus,
            held_gpus=models.gpus,
            settings={**needs.settings, **needs.hardware},
            shared=resources.shared.use,
        )
        sandbox = await stack.enter_async_context(plan.sandbox(spec))
    reward = None if isinstance(needs.reward, str) else needs.reward
    cpu = await _open_cpu(plan, control, stack)
    return OnThisMachine(models.chat, models.reward or reward, sandbox, cpu, python)


async def open_chat(
    context: Context, loaded: Mapping[int, ChatModel], connect: Connect, stack: AsyncExitStack
) -> list[OpenChat]:
    """Each member with its sender. Limits, retries and budgets apply here, whoever connects."""
    plan, control = context.plan, context.control
    targets = [(member.endpoint, member.name) for member in plan.members if not member.local]
    slots = plan.resources.requests
    share = stack.enter_context(slots.share(targets)) if targets else Share(slots)
    opened = []
    for number, member in enumerate(plan.members):
        sender: Sender
        if member.local:
            sender = LocalSender(member.own or loaded[number])
        elif member.options.batch:
            batches = open_batch_sender(
                member,
                context.billing(member),
                context.store.calls,
                control,
                samples=_stops_early(context),
            )
            sender = await stack.enter_async_context(batches)
        else:
            replicas = [
                _replica(plan, member, replica, await connect(number, replica), share)
                for replica in range(1 + len(member.replicas))
            ]
            billing, retries = context.billing(member), member.options.max_retries
            sender = RetryingSender(member.name, replicas, billing, control, retries)
        opened.append(_opened(context, member, sender, control))
    return opened


async def connect_here(plan: Plan, stack: AsyncExitStack, number: int, replica: int) -> ChatModel:
    member = plan.members[number]
    if member.own:
        return OwnModel(member.own, member.options.timeout)
    api, quota = member.apis[replica], plan.resources.quotas[member.address(replica), member.name]
    transport = await stack.enter_async_context(plan.resources.transport(api))
    return connect(api, transport, quota, member.options.timeout)


def _replica(plan: Plan, member: Member, number: int, model: ChatModel, share: Share) -> Replica:
    resources, options, address = plan.resources, member.options, member.address(number)
    limits = [resources.limits(address, None, options.rpm, options.tpm)]
    if own := resources.providers.get(member.provider):
        limits.append(resources.limits(member.provider, own.n_concurrent, own.rpm, own.tpm))
    limiter = RateLimiter(resources.quotas[address, member.name], limits, share, options.timeout)
    wait = options.wait_for_server
    return Replica(address, model, limiter, resources.wait_for_server if wait is None else wait)


def _opened(
    context: Context, member: Member, sender: Sender, control: RunControl | None
) -> OpenChat:
    weights = context.plan.manifest.weights.get(member.name, "")
    return OpenChat(
        member,
        member.name + member.variant + weights,
        context.answers.around(sender, member) if context.answers else sender,
        ReplyReader(member, context.store, control, stops=_stops_early(context)),
    )


def _stops_early(context: Context) -> bool:
    """Whether the run stops if most of its first replies are cut off or empty."""
    return context.is_command and not context.plan.options.allow_truncated


async def _open_cpu(plan: Plan, control: RunControl, stack: AsyncExitStack) -> CpuQueue | None:
    if not plan.needs.compute:
        return None
    enter = stack.enter_async_context
    processes = await enter(plan.resources.shared.use("processes", open_process_pool))
    return await enter(open_cpu_queue(processes, control.progress.planned))


async def _open_python(plan: Plan, stack: AsyncExitStack) -> Python | None:
    if not plan.needs.python:
        return None
    opener = await in_thread(plugins.load, "pythons", "warm")
    python: Python = await stack.enter_async_context(opener(plan.needs.python, plan.resources))
    return python


@asynccontextmanager
async def _shared_models(plan: Plan, control: RunControl) -> AsyncIterator[LoadedModels]:
    shared, key = plan.resources.shared, plan.models_key
    async with shared.use(key, plan.load_models, gpus=plan.gpus, on_failure=control.stop) as models:
        try:
            yield models
        finally:
            # A model whose process has died stops its run, and must not be given to the next.
            cause = control.cause
            if isinstance(cause, RunStopped) and not isinstance(cause, _LEAVE_MODELS_WORKING):
                shared.discard(key)


def most_in_hand(*ports: object) -> int:
    """The largest number of items at a time that any of them asks for."""
    return max(1, *(getattr(port, "in_hand", 0) for port in ports))


class Unavailable:
    in_hand = 0

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        raise NotSaved("there is no saved reply")

    async def score(self, messages: Sequence[Message]) -> float:
        raise NotSaved("there is no saved score")

    def container(self, spec: object) -> Any:
        raise ItemError("no container is started")

    image = container

    async def run(self, program: Program, *, cached: bool = False) -> Finished:
        raise ItemError("no program is run")
