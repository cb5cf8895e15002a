"""From what a benchmark needs to open ports."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager
from typing import Any

import anyio

from engine import plugins
from engine.benchmark import Benchmark
from engine.calls.batch_desk import pick_up
from engine.calls.batches import open_batched
from engine.calls.budget import Budget
from engine.calls.http import HttpChat
from engine.calls.members import Member, check_ready, resolve_chat, resolve_reward
from engine.calls.senders import Local, OwnModel, Paced, Sender, Till
from engine.chat_benchmark import ChatBenchmark
from engine.control import Control
from engine.models import ChatModel
from engine.options import label
from engine.ports import OpenChat, Outlets
from engine.sandbox import Sandbox, SandboxSpec
from engine.scheduling.cpu import open_cpu_pool
from engine.scheduling.gate import Gate
from engine.shared import Shared
from engine.storage.folder import Folder
from engine.storage.journal import Journal
from engine.storage.saved import SavedRun


class Wiring:
    """Making one resolves and checks every port, and blocks. `open` then takes what they need."""

    def __init__(self, benchmark: Benchmark, shared: Shared, resources: ExitStack) -> None:
        self._shared = shared
        self._resources = resources
        self.needs = needs = benchmark.needs()
        self.options = benchmark if isinstance(benchmark, ChatBenchmark) else ChatBenchmark()
        self.members = resolve_chat(self.options, needs, shared)
        self.reward = resolve_reward(needs, shared)
        self._sandbox: Callable[[SandboxSpec], AbstractAsyncContextManager[Sandbox]] | None
        self._sandbox = plugins.load("sandboxes", needs.sandbox) if needs.sandbox else None
        self.reusable = None
        if self.options.reuse:
            self.reusable = resources.enter_context(SavedRun(self.options.reuse)).calls()

    def join(self, budgets: Sequence[Budget]) -> None:
        """Get ready to send, and become one of the runs that slots are shared among."""
        check_ready(self.members, batch=self.options.batch, budgeted=bool(budgets))
        self._budgets = budgets
        if any(not member.local for member in self.members):
            self._share = self._resources.enter_context(self._shared.requests.share())

    @asynccontextmanager
    async def open(
        self, journal: Journal, control: Control, planned: int | None
    ) -> AsyncIterator[Outlets]:
        """Load models and connect, and size the window to what the hungriest port wants."""
        wanted = [self._shared.requests.capacity]
        async with AsyncExitStack() as stack:

            async def enter(port: AbstractAsyncContextManager[Any]) -> Any:
                opened = await stack.enter_async_context(port)
                wanted.append(getattr(opened, "in_hand", 0))
                return opened

            outlets = Outlets(journal=journal, reusable=self.reusable)
            outlets.chat = [
                OpenChat(
                    member.name,
                    member.endpoint,
                    await enter(self._sender(member, journal, control)),
                )
                for member in self.members
            ]
            if self.reward:
                outlets.reward_name = label(self.needs.reward)
                outlets.reward = await enter(self.reward)
            if self._sandbox:
                outlets.sandbox = await enter(self._open_sandbox(stack))
            if self.needs.compute:
                outlets.cpu = await enter(open_cpu_pool(planned))
            control.window.size = max(wanted)
            yield outlets

    async def pick_up_batches(self, folder: Folder) -> None:
        """Collect what earlier tries left with a provider, whether or not this one uses batches."""
        members = {member.name: member for member in self.members}
        if entries := await anyio.to_thread.run_sync(folder.open_batches):
            for entry in entries:
                member = members[entry.model]
                await pick_up(member, entry, self._till(member, folder), folder)
            await anyio.to_thread.run_sync(folder.index_calls)

    async def paced(
        self, member: Member, journal: Journal, control: Control, via: ChatModel | None = None
    ) -> Paced:
        """A remote model under the run's limits. `via` makes each attempt, if it is given."""
        gate, till = self._gate(member), self._till(member, journal)
        model = via or await self._remote(member, gate)
        return Paced(member.name, model, gate, till, control, self.options.max_retries)

    def _till(self, member: Member, journal: Journal) -> Till:
        return Till(member.price, self._budgets, journal.add_reservation)

    @asynccontextmanager
    async def _sender(
        self, member: Member, journal: Journal, control: Control
    ) -> AsyncIterator[Sender]:
        if member.local:
            async with member.local as model:
                yield Local(model)
        elif self.options.batch:
            till = self._till(member, journal)
            async with open_batched(member, till, journal, control) as batched:
                yield batched
        else:
            yield await self.paced(member, journal, control)

    async def _remote(self, member: Member, gate: Gate) -> ChatModel:
        if member.own:
            return OwnModel(member.own, self.options.timeout)
        assert member.api
        transport = await self._shared.transport(member.api)
        return HttpChat(member.api, transport, gate.lane, self.options.timeout)

    def _gate(self, member: Member) -> Gate:
        shared = self._shared
        limits = [shared.limits(member.endpoint, None, self.options.rpm, self.options.tpm)]
        if own := shared.providers.get(member.provider):
            limits.append(shared.limits(member.provider, own.n_concurrent, own.rpm, own.tpm))
        return Gate(shared.lanes[member.endpoint, member.name], limits, self._share)

    def _open_sandbox(self, stack: AsyncExitStack) -> AbstractAsyncContextManager[Sandbox]:
        assert self._sandbox
        share = stack.enter_context(self._shared.containers.share())
        settings = {**self.needs.settings, **self.needs.hardware}
        return self._sandbox(SandboxSpec(slots=share, gpus=self._shared.gpus, settings=settings))
