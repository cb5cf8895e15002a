"""All that `Benchmark.evaluate` may touch. A call is replayed if it can be, and else recorded."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from engine.calls.senders import Sender
from engine.digests import digest
from engine.errors import InputError, ItemError
from engine.models import (
    Assessment,
    ChatRequest,
    Completion,
    Conversations,
    JointRewardModel,
    Message,
    RewardModel,
)
from engine.records import FREE, Selected
from engine.sandbox import Sandbox
from engine.scheduling.cpu import CpuPool
from engine.storage.index import Index
from engine.storage.journal import Call, Journal
from engine.tasks import awaitable, gather

T = TypeVar("T")


class OpenChat(Struct, frozen=True):
    name: str
    endpoint: str
    sender: Sender


class Outlets(Struct, kw_only=True):
    """A run's open models and services, behind every item's ports."""

    journal: Journal
    reusable: Index[Call] | None = None
    chat: Sequence[OpenChat] = ()
    reward_name: str = ""
    reward: RewardModel | JointRewardModel | None = None
    sandbox: Sandbox | None = None
    cpu: CpuPool | None = None


class Ports:
    """One item's way out. A port that the benchmark's `needs` did not name is not there."""

    __slots__ = ("_asked", "_item", "_outlets", "_usage")

    def __init__(self, outlets: Outlets, item: Selected) -> None:
        self._outlets = outlets
        self._item = item
        self._asked: dict[str, int] = {}
        self._usage = FREE

    async def complete(self, request: ChatRequest, member: int = 0) -> Completion:
        """Ask one of the chat models. Asking the same again is a new, independent call."""
        chat = _there(self._outlets.chat or None, "chat=[…]")[member]
        item, journal = self._item, self._outlets.journal
        key = self._key(chat.name, request)

        def record(reply: Completion) -> None:
            journal.add_call(Call(key, chat.name, chat.endpoint, item.id, item.attempt, reply))

        if (earlier := journal.earlier_call(key)) and earlier.reply:
            completion = earlier.reply
        elif reused := self._reusable(key, chat.endpoint):
            record(completion := reused)
        else:
            completion = await chat.sender.send(key, request, record)
        if completion.dropped:
            journal.note_dropped(chat.name, completion.dropped)
        self._usage = completion.usage if self._usage is FREE else self._usage + completion.usage
        return completion

    async def score(self, conversations: Conversations) -> list[float]:
        """The reward model's score for each of this item's candidates."""
        return (await self._assess(conversations)).scores

    async def _assess(self, conversations: Conversations) -> Assessment:
        """As `score`, with whatever else the model reports."""
        outlets, item, name = self._outlets, self._item, self._outlets.reward_name
        key = self._key(name, conversations)
        if (earlier := outlets.journal.earlier_call(key)) and earlier.scores is not None:
            return Assessment(earlier.scores, earlier.detail)
        found = await _ask(_there(outlets.reward, "reward=…"), conversations)
        if not all(map(math.isfinite, found.scores)):
            raise ItemError(f"{name} gave a score that is not a number: {found.scores}")
        call = Call(key, name, "local", item.id, item.attempt, None, found.scores, found.detail)
        outlets.journal.add_call(call)
        return found

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a pure, CPU-bound function without holding up the event loop."""
        return await _there(self._outlets.cpu, "compute=True").compute(function, *arguments)

    @property
    def sandbox(self) -> Sandbox:
        return _there(self._outlets.sandbox, 'sandbox="docker"')

    def _key(self, model: str, request: object) -> str:
        key = digest((model, request, self._item.id, self._item.attempt))
        ordinal = self._asked[key] = self._asked.get(key, -1) + 1
        return f"{key}-{ordinal}"

    def _reusable(self, key: str, endpoint: str) -> Completion | None:
        call = self._outlets.reusable.get(key) if self._outlets.reusable is not None else None
        if call and call.reply and call.endpoint == endpoint:
            return replace(call.reply, usage=replace(call.reply.usage, cost=0.0))
        return None


async def _ask(model: Any, conversations: Conversations) -> Assessment:
    if together := getattr(model, "score_together", None):
        found = await awaitable(together(conversations), "score_together")
    else:
        found = await gather([_score(model, messages) for messages in conversations])
    return found if isinstance(found, Assessment) else Assessment(list(map(float, found)))


async def _score(model: RewardModel, messages: Sequence[Message]) -> float:
    return await awaitable(model.score(messages), "score")


def _there(port: T | None, need: str) -> T:
    if port is None:
        raise InputError(f"to use this port, the benchmark's `needs` must return Needs({need})")
    return port
