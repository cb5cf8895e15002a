"""One item's ports. Each call is replayed if its reply is saved, and else is made and saved."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from engine.api.extra_body import merged
from engine.api.models import (
    Assessment,
    ChatRequest,
    Completion,
    Conversations,
    Message,
    RewardModel,
)
from engine.api.options import label
from engine.api.ports import Ports
from engine.api.python import Python
from engine.api.records import FREE, ItemHeader
from engine.api.sandbox import Sandbox
from engine.calls.caps import with_default_cap
from engine.calls.control import Traffic, item_traffic
from engine.errors import InputError, ItemError, RequestRefused, RunStopped
from engine.running.context import Context, OpenChat, Services
from engine.running.replies import with_true_finish
from engine.storage.calls import Asked, Call, content_of, key_of
from engine.storage.kept import KeptRequest
from engine.tasks import awaitable, gather

T = TypeVar("T")


class NotSaved(ItemError):
    """A call has no saved reply, and none may be sent."""


class ItemPorts(Ports):
    """`calls` holds the item's replies by their keys, and may come from an earlier try of it."""

    __slots__ = (
        *("_calls", "_context", "_item", "_services", "_times", "has_asked", "replayed_at"),
        *("requests", "lacks", "stopped", "traffic", "usage", "was_refused"),
    )

    def __init__(
        self, context: Context, services: Services, item: ItemHeader, calls: dict[str, Call]
    ) -> None:
        self._context, self._services, self._item, self._calls = context, services, item, calls
        self.traffic = Traffic()
        self.has_asked = False
        """A call was not replayed."""
        self.stopped: RunStopped | None = None
        self.lacks: NotSaved | None = None
        self.start_again()

    def start_again(self) -> None:
        """Have the item's next calls count as its first ones, and so be replayed."""
        self._times: dict[str, int] = {}
        self.requests: list[KeptRequest] = []
        self.usage = FREE
        self.replayed_at = 0.0
        """When the latest of the replayed replies came."""
        self.was_refused = False

    async def complete(self, request: ChatRequest, member: int = 0) -> Completion:
        chat = declared(self._services.chat or None, "chat=[…]")[member]
        sent = with_default_cap(request)
        asked = self._ask(chat.known_as, request, sent.max_tokens)
        call = self._saved(asked, chat, sent)
        if self._context.store.requests:
            key = call.key if call else asked.key
            self.requests.append(KeptRequest.of(key, chat.member.name, sent))
        try:
            reply = call.reply if call else await self._send(chat, asked.key, sent)
            assert reply
            self.usage = reply.usage if self.usage is FREE else self.usage + reply.usage
            return await chat.reader.read(sent, reply, self._item, is_new=not call)
        except RunStopped as stopped:
            self.stopped = stopped
            raise
        except NotSaved as error:
            self.lacks = error
            raise
        except RequestRefused:
            self.was_refused = True
            raise

    @property
    def cheapest_first(self) -> Sequence[int]:
        plan = self._context.plan
        return plan.manifest.cheapest_first or range(len(plan.needs.chat))

    async def assess(self, conversations: Conversations) -> Assessment:
        plan = self._context.plan
        if plan.is_reward_served:
            # The cap is for budgets and limits on tokens, which would else allow for a reply.
            requests = [ChatRequest(messages, max_tokens=1) for messages in conversations]
            return _joined(await gather([self.complete(request, -1) for request in requests]))
        model, name = declared(self._services.reward, "reward=…"), label(plan.needs.reward)
        asked = self._ask(name + plan.manifest.weights.get(name, ""), conversations, None)
        if (call := self._saved(asked)) and call.scores is not None:
            return Assessment(call.scores, call.detail)
        self.has_asked = True
        try:
            found = await assess_with(model, conversations)
        except RunStopped as stopped:
            self.stopped = stopped
            raise
        except NotSaved as error:
            self.lacks = error
            raise
        if not all(map(math.isfinite, found.scores)):
            raise ItemError(f"{name} gave a score that is not a number: {found.scores}")
        self._save(asked.key, name, "local", scores=found.scores, detail=found.detail)
        return found

    async def compute(
        self, function: Callable[..., T], *arguments: Any, timeout: float | None = None
    ) -> T:
        cpu = declared(self._services.cpu, "compute=True")
        return await cpu.compute(function, *arguments, timeout=timeout)

    @property
    def sandbox(self) -> Sandbox:
        return declared(self._services.sandbox, 'sandbox="docker"')

    @property
    def python(self) -> Python:
        return declared(self._services.python, "python=PythonSpec()")

    def _ask(self, model: str, request: object, cap: int | None) -> Asked:
        content = content_of(model, request)
        ordinal = self._times[content] = self._times.get(content, -1) + 1
        return Asked(key_of(content, self._item, ordinal), self._item, model, request, ordinal, cap)

    def _saved(
        self, asked: Asked, chat: OpenChat | None = None, sent: ChatRequest | None = None
    ) -> Call | None:
        """The reply that this run has, or else the one in the run that it reuses."""
        store, reusable = self._context.store, self._context.reusable
        if not (self._calls or store.calls or reusable):
            return None

        def suits(call: Call) -> bool:
            is_whole = chat and sent and chat.reader.is_whole(sent, call)
            return call.suits(asked.cap) and bool(is_whole or not chat)

        call = self._calls.get(asked.key)
        if not (call and suits(call)):
            call = store.calls.find(asked, suits, store.results.is_selected, store.results.withdraw)
        if not call and reusable and chat:
            addresses = set(chat.member.endpoint.split())
            call = reusable.find(
                asked,
                lambda call: suits(call) and not addresses.isdisjoint(call.endpoint.split()),
                store.results.is_selected,
            )
            if call and call.reply:
                free = replace(call.reply, usage=replace(call.reply.usage, cost=0.0))
                names = asked.key, call.model, chat.member.endpoint
                call = self._save(*names, call.at, reply=free, max_tokens=call.max_tokens)
        if call:
            self.replayed_at = max(self.replayed_at, call.at or 0.0)
        return call

    async def _send(self, chat: OpenChat, key: str, request: ChatRequest) -> Completion:
        self.has_asked = True
        item_traffic.set(self.traffic)
        record = partial(self._record, chat, key, request.max_tokens)
        if extra := chat.member.extra_body:
            request = replace(request, extra_body=merged(request.extra_body or {}, extra))
        with chat.reader:
            return await chat.sender.send(key, request, record)

    def _record(
        self, chat: OpenChat, key: str, cap: int | None, reply: Completion, lower: int | None = None
    ) -> Completion:
        member, reply = chat.member, with_true_finish(reply, cap := lower or cap)
        self._save(key, member.name, member.endpoint, reply=reply, max_tokens=cap)
        return reply

    def _save(
        self, key: str, model: str, endpoint: str, at: float | None = None, **answer: Any
    ) -> Call:
        item = self._item
        call = self._calls[key] = Call(
            key, model, endpoint, item.id, item.attempt, input=item.input, at=at or now(), **answer
        )
        self._context.store.calls.add(call)
        self._context.control.progress._add_call(call.reply.usage.cost if call.reply else None)
        return call


def now() -> float:
    """The time in milliseconds, rounded up. Rounding to digits would go by way of text."""
    return math.ceil(time.time() * 1000) / 1000


async def assess_with(model: Any, conversations: Conversations) -> Assessment:
    if together := getattr(model, "score_together", None):
        found = await awaitable(together(conversations), "score_together")
    else:
        found = await gather([_score(model, messages) for messages in conversations])
    return found if isinstance(found, Assessment) else Assessment(list(map(float, found)))


def declared(port: T | None, need: str) -> T:
    if port is None:
        raise InputError(f"to use this port, the benchmark's `needs` must return Needs({need})")
    return port


def _joined(replies: Sequence[Completion]) -> Assessment:
    """A reward server's replies, each of which is the assessment of one conversation."""
    try:
        parts = [msgspec.json.decode(reply.text, type=Assessment) for reply in replies]
    except msgspec.DecodeError:
        raise ItemError("the reward server gave no score") from None
    detail = {name: value for part in parts for name, value in part.detail.items()}
    return Assessment([score for part in parts for score in part.scores], detail)


async def _score(model: RewardModel, messages: Sequence[Message]) -> float:
    return await awaitable(model.score(messages), "score")
