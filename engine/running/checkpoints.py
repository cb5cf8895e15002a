"""A suite's local models under test. Each is loaded once for all its runs, and then makes way."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from copy import copy
from functools import partial

import anyio
from msgspec.structs import replace

from engine.api.models import ChatModel, ChatRequest, Completion
from engine.calls.control import RunControl
from engine.calls.members import Member
from engine.calls.senders import LocalSender, Record, Sender
from engine.digests import digest
from engine.errors import EngineError, InputError, ItemError, RunStopped, describe
from engine.running.backends import Unavailable, open_live, open_offline
from engine.running.context import Context, Services
from engine.running.executor import evaluate_all, unfinished
from engine.running.plan import Plan
from engine.running.spool import Entries


class Checkpoints:
    def __init__(self) -> None:
        self._users = Counter[Hashable]()
        self._cpu = anyio.Lock()
        self._late_runs = defaultdict[str, list[anyio.Event]](list)

    def wait_for_run(self, model: str, has_begun: anyio.Event) -> None:
        """Do not load the model before one more of its runs has begun, so that it loads once."""
        self._late_runs[model].append(has_begun)

    @asynccontextmanager
    async def loaded(self, member: Member, context: Context) -> AsyncIterator[ChatModel]:
        """The model is unloaded when the last run that has asked for it is done."""
        for has_begun in self._late_runs[member.name]:
            await has_begun.wait()
        plan, own = context.plan, member.options
        hardware = own.num_gpus, own.vllm_gpu_util, own.trust_remote_code
        key = member.name, member.endpoint, plan.manifest.weights.get(member.name), hardware
        shared, load = plan.resources.shared, partial(self._load, member, plan)
        self._users[key] += 1
        try:
            async with shared.use(key, load, on_failure=context.control.stop) as model:
                yield model
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                shared.discard(key)

    @asynccontextmanager
    async def _load(self, member: Member, plan: Plan) -> AsyncIterator[ChatModel]:
        """The pool of GPUs gives the turns. Without any, one model is in memory at a time."""
        assert member.local
        async with nullcontext() if plan.resources.gpus.ids else self._cpu, member.local as model:
            yield model


class Answering:
    """One run's use of its checkpoint, which is its member `number`.

    If a judge or a sandbox grades the answers, they are all written first, and then replayed for
    it. So the next checkpoint does not wait for the grader, which may itself need the GPU.
    """

    def __init__(self, checkpoints: Checkpoints, plan: Plan, number: int) -> None:
        self._number = number
        self._loaded = partial(checkpoints.loaded, plan.members[number])
        self._is_ahead = bool(plan.members[1:] or plan.reward or plan.sandbox or plan.needs.python)
        self._unanswered = _Unanswered()

    async def answer_ahead(self, context: Context, entries: Entries) -> None:
        if not self._is_ahead:
            return
        ahead = replace(context, control=RunControl(), saves_errors=False)
        context.control.progress._ahead = ahead.control.progress
        pending = unfinished(ahead, entries, lambda _: None)
        await context.control.until_stopped(
            partial(evaluate_all, ahead, self._without_graders, pending, lambda _: None)
        )
        if ahead.control.cause:
            context.control.stop(ahead.control.cause)

    @asynccontextmanager
    async def backend(self, context: Context) -> AsyncIterator[Services]:
        opener = nullcontext(self._unanswered) if self._is_ahead else self._loaded(context)
        async with opener as model, open_live(context, {self._number: model}) as services:
            yield services

    @asynccontextmanager
    async def _without_graders(self, context: Context) -> AsyncIterator[Services]:
        async with AsyncExitStack() as stack:

            async def load() -> ChatModel:
                model = await stack.enter_async_context(self._loaded(context))
                context.control.tasks.size = getattr(model, "in_hand", 1)
                return model

            senders: list[Sender] = [Unavailable()] * len(context.plan.members)
            senders[self._number] = _WhenAsked(load, self._unanswered)
            async with open_offline(context, senders, quiet=True) as services:
                yield services


class _Unanswered:
    """Stands for a checkpoint that has had its turn. It repeats why an answer is missing."""

    def __init__(self) -> None:
        self.failures: dict[str, ItemError] = {}

    async def complete(self, request: ChatRequest) -> Completion:
        usual = ItemError("the model was needed again after its turn; repeat the command")
        raise copy(self.failures.get(digest(request.messages), usual))


class _WhenAsked:
    """Loads the model at its first call, as a resumed run may lack only verdicts."""

    def __init__(self, load: Callable[[], Awaitable[ChatModel]], unanswered: _Unanswered) -> None:
        self._load, self._unanswered = load, unanswered
        self._loading = anyio.Lock()
        self._sender: Sender | None = None
        self._failure: EngineError | None = None

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        sender = await self._loaded()
        try:
            return await sender.send(key, request, record)
        except (RunStopped, InputError):
            raise
        except Exception as error:
            failure = copy(error) if isinstance(error, ItemError) else ItemError(describe(error))
            self._unanswered.failures[digest(request.messages)] = failure
            raise

    async def _loaded(self) -> Sender:
        """Loading is tried once, and a failure stops the run."""
        async with self._loading:
            if not (self._sender or self._failure):
                try:
                    self._sender = LocalSender(await self._load())
                except (RunStopped, InputError) as error:
                    self._failure = error
                except Exception as error:  # noqa: BLE001 - raised below
                    self._failure = RunStopped(f"the model could not be loaded: {describe(error)}")
        if self._failure:
            raise copy(self._failure)
        assert self._sender
        return self._sender
