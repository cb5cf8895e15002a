"""Sends the calls that the journal does not have: to an API, a local model or an object."""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Protocol

import anyio
import msgspec
from msgspec.structs import replace

from engine.api.models import ChatModel, ChatRequest, Completion, Message
from engine.calls.billing import Billing, Reservation
from engine.calls.blocks import Blocks, refusal_for
from engine.calls.control import RunControl, item_traffic
from engine.calls.replicas import Replica, Replicas
from engine.calls.retries import Retries
from engine.calls.wire import Fault
from engine.datasets.rows import as_plain
from engine.errors import EngineError, InputError, ItemError, RequestRefused, RunStopped, describe
from engine.scheduling.limiter import RateLimiter
from engine.storage.calls import Reserved
from engine.tasks import awaitable

_TO_ANOTHER_REPLICA = 0.5
_NOTHING_MORE_COMES = 0.5
_HARMLESS = ChatRequest([Message("user", "Say OK.")], max_tokens=16)


class Record(Protocol):
    def __call__(self, reply: Completion, lower: int | None = None) -> Completion:
        """Save a reply, and return it as it was saved. `lower`: a budget lowered its limit."""


class Sender(Protocol):
    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        """Pass the reply to `record` the moment it arrives, and return what that does."""


class RetryingSender:
    """Sends under the rate limits and the budget, and retries the attempts that fail."""

    def __init__(
        self,
        name: str,
        replicas: Sequence[Replica],
        billing: Billing,
        control: RunControl,
        retries: int,
    ) -> None:
        self._name = name
        self._replicas = Replicas(name, replicas, control)
        self._billing = billing
        self._control = control
        self._max_retries = retries
        self._blocks = Blocks(control, self._try_harmless)
        self.in_hand = replicas[0].limiter.share.capacity

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        attempt = self._attempt_within_budget if self._billing.budgets else self._attempt
        retries = failed = None
        was_blocked = False
        while True:
            if (replica := self._replicas.only) is None or replica.health.is_away:
                replica = await self._replicas.choose(failed)
            replica.calls += 1
            try:
                return await attempt(replica, request, record)
            except Fault as error:
                fault = error
            finally:
                replica.calls -= 1
            if fault.kind == "blocked":
                if request.messages is _HARMLESS.messages:
                    raise fault
                if not await self._blocks.was_in_doubt(replica) or was_blocked:
                    return record(refusal_for(fault))
                was_blocked = True
                continue
            retries = retries or Retries(self._max_retries)
            await self._wait_after(fault, replica, retries)
            request = fault.instead or request
            failed = None if fault.kind == "adapted" else replica

    async def _try_harmless(self) -> None:
        """Stops the run if even a request that no policy could object to is blocked."""

        def charge(reply: Completion, lower: int | None = None) -> Completion:
            if self._billing.budgets and reply.usage.cost:
                self._billing.journal(Reserved(reply.usage.cost))
            return reply

        try:
            await self.send("", _HARMLESS, charge)
        except Fault as fault:
            cause = f"the account is blocked, as no request is let in: {fault}"
            self._control.stop(RunStopped(f"{self._name}: {cause}"))
        except RequestRefused:
            pass  # for another cause, so it has passed the policy

    async def _attempt_within_budget(
        self, replica: Replica, request: ChatRequest, record: Record
    ) -> Completion:
        reservation = self._billing.reservation(request)
        assert reservation, "a budget without a price is refused before the run starts"
        reply, lower, may_be_billed = None, None, True
        try:
            if lower := await reservation.hold():
                sent, record = replace(request, max_tokens=lower), partial(record, lower=lower)
            reply = await self._attempt(replica, sent if lower else request, record, reservation)
        except Fault as fault:
            may_be_billed = fault.may_be_billed
            if fault.instead and lower and fault.instead.max_tokens == lower:
                fault.instead = replace(fault.instead, max_tokens=request.max_tokens)
            raise
        finally:
            reservation.close(reply, may_be_billed=may_be_billed)
        if lower and reply.finish == "length":  # a larger budget will ask again
            tightest = min(self._billing.budgets, key=lambda budget: budget.left)
            raise tightest.reached("the rest was too little for a whole reply")
        return reply

    async def _attempt(
        self,
        replica: Replica,
        request: ChatRequest,
        record: Record,
        reservation: Reservation | None = None,
    ) -> Completion:
        limiter, control, health = replica.limiter, self._control, replica.health
        tokens = expected_tokens(request)
        sent_at = limiter.enter_at_once(tokens) or await limiter.enter(tokens)
        number, estimate = limiter.quota.adaptive.sent, limiter.estimate(tokens)
        control.progress.in_flight += 1
        health.in_flight += 1
        try:
            control.check()
            with item_traffic.get():
                if reservation:
                    reservation.commit()
                completion = record(self._billing.priced(await replica.model.complete(request)))
        except Fault as fault:
            self._learn_from(fault, limiter, number, sent_at)
            if not fault.may_be_billed:
                limiter.correct(tokens, estimate, 0)
            raise
        else:
            limiter.answered(sent_at, now := monotonic())
        finally:
            health.in_flight -= 1
            control.call_ended()
            limiter.leave()
        health.answered(sent_at, now)
        if replica.noticed_at is not None:
            self._replicas.report(replica, now)
        if used := completion.usage.input_tokens + completion.usage.output_tokens:
            limiter.correct(tokens, estimate, used)
        return completion

    def _learn_from(self, fault: Fault, limiter: RateLimiter, number: int, sent_at: float) -> None:
        if fault.kind == "throttled":
            self._control.progress.throttled += 1
            limiter.quota.adaptive.refused(monotonic(), number, sent_at)
        elif fault.kind == "timeout" and limiter.timed_out(sent_at, monotonic()):
            fault.kind = "queued"

    async def _wait_after(self, fault: Fault, replica: Replica, retries: Retries) -> None:
        """Return when the call may be tried again, or raise what its failure means."""
        health, control, now = replica.health, self._control, monotonic()
        control.check()  # a scorer goes on after a stop, and this failure is from before it
        health.is_known |= replica.limiter.quota.has_answered
        health.failed(fault, retries, now, known_refusals=control.refused_before)
        self._replicas.report(replica, now)
        self._replicas.stop_if_given_up()
        if fault.policy.if_others_pass:
            await self._wait_for_evidence(fault, replica, now)
        elif fault.policy.is_refusal:
            raise RequestRefused(f"{self._name}: {fault}")
        is_free = fault.kind == "queued" or (health.is_away and fault.kind != "unusable")
        if (wait := 0.0 if is_free else retries.wait_after(fault)) is None:
            raise ItemError(f"{self._name}: {fault}")
        control.progress.retries += 1
        await control.tasks.back_off(
            min(wait, _TO_ANOTHER_REPLICA) if self._replicas.has_other(replica) else wait
        )

    async def _wait_for_evidence(self, fault: Fault, replica: Replica, failed_at: float) -> None:
        """The fault is the account's or the row's. Raise if later calls show it to be the row's."""
        health, progress = replica.health, self._control.progress
        while health.answered_as_of < failed_at:
            self._replicas.stop_if_given_up()
            if health.is_given_up and not health.in_flight:
                return
            if not replica.calls and monotonic() - health.failed_at > _NOTHING_MORE_COMES:
                has_worked = progress.done > progress.errors or self._control.refused_before
                if health.is_known or (has_worked and self._replicas.is_last(replica)):
                    break
                health.give_up(fault, monotonic())
            await self._control.tasks.back_off(0.05)
        advice = f"other requests are let in, so {fault.policy.if_others_pass}"
        raise RequestRefused(f"{self._name}: {fault}; {advice}")


def expected_tokens(request: ChatRequest) -> int:
    """What a provider charges to its token limit on arrival."""
    return characters_in(request) // 4 + (request.max_tokens or 256)


def characters_in(request: ChatRequest) -> int:
    characters = 0
    for message in request.messages:  # several times as fast as `sum` over a few
        characters += len(message.content)
    return characters


class OwnModel:
    """The caller's own object, held to the timeout. Its failures are its own to retry."""

    def __init__(self, model: ChatModel, timeout: float) -> None:
        self._model = model
        self._timeout = timeout

    async def complete(self, request: ChatRequest) -> Completion:
        try:
            with anyio.fail_after(self._timeout):
                return await _ask(self._model, request)
        except EngineError:
            raise
        except Exception as error:
            raise Fault("unusable", describe(error)) from error


class LocalSender:
    """A model in this process, which does its own queueing and costs no dollars."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self.in_hand: int = getattr(model, "in_hand", 0)

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        completion = await _ask(self._model, request)
        return record(replace(completion, usage=replace(completion.usage, cost=0.0)))


async def _ask(model: ChatModel, request: ChatRequest) -> Completion:
    """A reply from code that is not ours, in a form that the journal can read back."""
    reply = await awaitable(model.complete(request), "complete")
    if not isinstance(reply, Completion):
        raise InputError(f"`complete` must return a Completion, not {type(reply).__name__}")
    if not isinstance(reply.text, str):
        raise ItemError(f"the model's reply has no text, but {reply.text!r}")
    try:
        return msgspec.convert(msgspec.to_builtins(reply, enc_hook=as_plain), Completion)
    except msgspec.ValidationError as error:
        raise InputError(f"`complete` returned a Completion that is not valid: {error}") from None
