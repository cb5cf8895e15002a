"""Evaluates one item. Each of its calls is replayed from the journal, or else made and recorded."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.api.benchmark import Benchmark
from engine.api.contract import as_credit, as_detail, check_outcome
from engine.api.extra_body import merged
from engine.api.models import (
    Assessment,
    ChatRequest,
    Completion,
    Conversations,
    JointRewardModel,
    Message,
    RewardModel,
)
from engine.api.ports import Ports
from engine.api.records import FREE, Artefacts, Item, ItemHeader, Outcome, Result
from engine.api.sandbox import Sandbox
from engine.calls.billing import BudgetReached
from engine.calls.caps import Caps
from engine.calls.replicas import Replica, replicas_of_item
from engine.calls.senders import Sender
from engine.digests import digest
from engine.errors import InputError, ItemError, RequestRefused, RunStopped, describe
from engine.running.replies import ReplyReader, with_true_finish
from engine.scheduling.cpu import CpuQueue
from engine.storage.journal import Call, Journal
from engine.storage.log import Index
from engine.tasks import awaitable, gather, is_being_cancelled, most_serious
from engine.text import encodable

T = TypeVar("T")

Evaluated = tuple[Result, Artefacts | None]

log = logging.getLogger("engine")

_MOST_TRACEBACKS = 5
_CAP_ON_A_SHORT_BUDGET = 2048


class OpenChat(Struct, frozen=True):
    name: str
    endpoint: str
    sender: Sender
    reader: ReplyReader | None = None
    """Unset on a Ray worker, as are the fields below, because the driver applies them."""
    caps: Caps = Caps(default=None)
    extra_body: Mapping[str, Any] = {}
    variant: str = ""


class OpenPorts(Struct, kw_only=True):
    """A run's open models and services, which every item's `Ports` call."""

    journal: Journal
    reusable: Index[Call] | None = None
    chat: Sequence[OpenChat] = ()
    reward_name: str = ""
    reward: RewardModel | JointRewardModel | None = None
    is_reward_served: bool = False
    """The reward model is behind HTTP, and is called as the last of `chat`."""
    sandbox: Sandbox | None = None
    cpu: CpuQueue | None = None
    concurrency: int = 1
    """The largest number of items at a time that any of them asks for."""


class ItemPorts(Ports):
    __slots__ = ("_asked", "_item", "_opened", "_replicas", "_stopped", "_usage")

    def __init__(self, opened: OpenPorts, item: ItemHeader) -> None:
        self._opened = opened
        self._item = item
        self._asked: dict[str, int] = {}
        self._replicas: dict[object, Replica] = {}
        self._usage = FREE
        self._stopped: RunStopped | None = None

    async def complete(self, request: ChatRequest, member: int = 0) -> Completion:
        chat = _declared(self._opened.chat or None, "chat=[…]")[member]
        journal = self._opened.journal
        key, cap_in_key = self._key(chat.name + chat.variant, request), request.max_tokens
        request = chat.caps.apply(request)
        journal.note_request(self._item, key, chat.name, request)
        try:
            earlier = self._earlier_reply(chat, key, request, cap_in_key)
            try:
                reply = earlier or await self._send(chat, key, request)
            except BudgetReached:
                if not (short := await self._send_with_smaller_cap(chat, key, request, cap_in_key)):
                    raise
                reply = short
        except RunStopped as stopped:
            self._stopped = stopped
            raise
        if reply.dropped:
            journal.note_dropped(chat.name, reply.dropped)
        self._usage = reply.usage if self._usage is FREE else self._usage + reply.usage
        return await chat.reader.read(request, reply, is_new=not earlier) if chat.reader else reply

    def _earlier_reply(
        self, chat: OpenChat, key: str, request: ChatRequest, cap_in_key: int | None
    ) -> Completion | None:
        """The reply that this run has recorded, or else the one in the run that it reuses."""
        opened = self._opened
        call = opened.journal.earlier_call(key)
        if call and call.reply and not _was_cut_short(chat, call, request, cap_in_key):
            return with_true_finish(call.reply, call.max_tokens)
        call = opened.reusable.get(key) if opened.reusable is not None else None
        if not (call and call.reply) or _was_cut_short(chat, call, request, cap_in_key):
            return None
        cap = request.max_tokens or math.inf
        is_too_long = min(call.reply.usage.output_tokens, call.max_tokens or 0) > cap
        if is_too_long or set(call.endpoint.split()).isdisjoint(chat.endpoint.split()):
            return None
        reply = replace(call.reply, usage=replace(call.reply.usage, cost=0.0))
        self._record(chat, key, request, reply)
        return reply

    async def _send_with_smaller_cap(
        self, chat: OpenChat, key: str, request: ChatRequest, cap_in_key: int | None
    ) -> Completion | None:
        """For a budget with no room for a default cap: use one that fits the replies so far."""
        cut_off = self._opened.journal.earlier_call(key)
        longest = chat.reader.longest if chat.reader else 0
        longest = max(longest, (cut_off and cut_off.max_tokens) or 0)
        smaller = max(cap_in_key or _CAP_ON_A_SHORT_BUDGET, 2 * longest)
        if "max_tokens" not in request.optional or smaller >= (request.max_tokens or 0):
            return None
        reply = await self._send(chat, key, replace(request, max_tokens=smaller))
        return None if reply.finish == "length" else reply  # a larger budget will ask again

    async def _send(self, chat: OpenChat, key: str, request: ChatRequest) -> Completion:
        record = partial(self._record, chat, key, request)
        if chat.extra_body:
            request = replace(request, extra_body=merged(request.extra_body or {}, chat.extra_body))
        replicas_of_item.set(self._replicas)
        with chat.reader or nullcontext():
            reply = await chat.sender.send(key, request, record)
        return with_true_finish(reply, request.max_tokens) if chat.reader else reply

    def _record(self, chat: OpenChat, key: str, request: ChatRequest, reply: Completion) -> None:
        item, cap = self._item, request.max_tokens
        reply = with_true_finish(reply, cap)
        call = Call(key, chat.name, chat.endpoint, item.id, item.attempt, reply, max_tokens=cap)
        self._opened.journal.add_call(call)

    async def _assess(self, conversations: Conversations) -> Assessment:
        opened, item, name = self._opened, self._item, self._opened.reward_name
        if opened.is_reward_served:
            # The cap is for budgets and limits on tokens, which would else allow for a reply.
            requests = [ChatRequest(messages, max_tokens=1) for messages in conversations]
            return _joined(await gather([self.complete(request, -1) for request in requests]))
        key = self._key(name, conversations)
        if (earlier := opened.journal.earlier_call(key)) and earlier.scores is not None:
            return Assessment(earlier.scores, earlier.detail)
        replicas_of_item.set(self._replicas)
        try:
            found = await _ask(_declared(opened.reward, "reward=…"), conversations)
        except RunStopped as stopped:
            self._stopped = stopped
            raise
        if not all(map(math.isfinite, found.scores)):
            raise ItemError(f"{name} gave a score that is not a number: {found.scores}")
        call = Call(key, name, "local", item.id, item.attempt, None, found.scores, found.detail)
        opened.journal.add_call(call)
        return found

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        return await _declared(self._opened.cpu, "compute=True").compute(function, *arguments)

    @property
    def sandbox(self) -> Sandbox:
        return _declared(self._opened.sandbox, 'sandbox="docker"')

    def _key(self, model: str, request: object) -> str:
        key = digest((model, request, self._item.id, self._item.attempt))
        ordinal = self._asked[key] = self._asked.get(key, -1) + 1
        return f"{key}-{ordinal}"


def _was_cut_short(
    chat: OpenChat, call: Call, request: ChatRequest, cap_in_key: int | None
) -> bool:
    """Whether the reply was cut off by a lower cap than the request now has."""
    assert call.reply
    had = call.max_tokens or max(cap_in_key or 0, call.reply.usage.output_tokens)
    if had >= (request.max_tokens or 0):
        return False
    if with_true_finish(call.reply, call.max_tokens or cap_in_key).finish == "length":
        return True
    return bool(chat.reader and chat.reader.ends_in_reasoning(request, call.reply))


class Evaluator(Protocol):
    async def evaluate(self, item: Item[Any], head: ItemHeader) -> Evaluated:
        """A failure of the item becomes its result. Only one that concerns the run is raised."""


class LocalEvaluator:
    """Calls the benchmark's `evaluate` in this process."""

    def __init__(self, benchmark: Benchmark, opened: OpenPorts, *, quiet: bool = False) -> None:
        self._benchmark = benchmark
        self._opened = opened
        self._quiet = quiet
        self._shown: set[tuple[object, ...]] = set()

    async def evaluate(
        self, item: Item[Any], head: ItemHeader, opened: OpenPorts | None = None
    ) -> Evaluated:
        ports = ItemPorts(opened or self._opened, head)
        is_refused = False
        try:
            outcome = check_outcome(
                await awaitable(self._benchmark.evaluate(item, ports), "evaluate")
            )
        except asyncio.CancelledError as error:
            if is_being_cancelled():
                raise
            outcome = self._failed(item, error)
        except Exception as error:  # noqa: BLE001 - it becomes the item's result
            outcome = self._failed(item, failure := most_serious([error]))
            is_refused = isinstance(failure, RequestRefused)
        if ports._stopped:  # the benchmark caught it, so its outcome lacks a reply
            raise ports._stopped
        result = Result(
            head.id,
            head.attempt,
            head.input,
            head.subset,
            head.group,
            outcome.status,
            as_credit(outcome.score) if outcome.status == "scored" else 0.0,
            as_credit(outcome.reference_score),
            ports._usage,
            as_detail(outcome.detail),
            outcome.error,
            round(time.time() * 1000) / 1000,  # rounding to digits goes by way of text
            metadata=head.metadata,
            refused=is_refused,
        )
        return result, outcome.artefacts

    def _failed(self, item: Item[Any], error: BaseException) -> Outcome:
        if isinstance(error, RunStopped | InputError):
            raise error
        if not (isinstance(error, ItemError) or self._quiet):
            self._show_once(item, error)
        return Outcome(status="error", error=encodable(describe(error)))

    def _show_once(self, item: Item[Any], error: BaseException) -> None:
        """Log the traceback of a bug the first time that it is raised at its place."""
        frames = traceback.walk_tb(error.__traceback__)
        place = (type(error), *((frame.f_code, line) for frame, line in frames))
        if place not in self._shown and len(self._shown) < _MOST_TRACEBACKS:
            self._shown.add(place)
            log.warning("`evaluate` raised an exception on the item %s:", item.id, exc_info=error)


async def _ask(model: Any, conversations: Conversations) -> Assessment:
    if together := getattr(model, "score_together", None):
        found = await awaitable(together(conversations), "score_together")
    else:
        found = await gather([_score(model, messages) for messages in conversations])
    return found if isinstance(found, Assessment) else Assessment(list(map(float, found)))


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


def _declared(port: T | None, need: str) -> T:
    if port is None:
        raise InputError(f"to use this port, the benchmark's `needs` must return Needs({need})")
    return port
