"""The ways that a call which the journal does not have gets its reply."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.calls.budget import Budget, Reservation, with_firm_cap, worst_usage
from engine.calls.prices import Price
from engine.calls.retries import Health, Retries
from engine.calls.wire import Fault
from engine.control import Control
from engine.data import as_plain
from engine.errors import EngineError, InputError, ItemError, RunStopped, describe
from engine.models import ChatModel, ChatRequest, Completion
from engine.scheduling.gate import Gate
from engine.tasks import awaitable

Record = Callable[[Completion], None]


class Sender(Protocol):
    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        """Pass the reply to `record` the moment it arrives, then return it."""


class Till(Struct, frozen=True):
    """One model's price, and the budgets that its calls are charged to."""

    price: Price | None
    budgets: Sequence[Budget]
    journal: Callable[[float], None]

    def reservation(self, request: ChatRequest) -> Reservation | None:
        if not (self.budgets and self.price):
            return None
        return Reservation(self.price.of(worst_usage(request)), self.journal)

    def charge(self, dollars: float) -> None:
        for budget in self.budgets:
            budget.spent += dollars

    def priced(self, completion: Completion) -> Completion:
        if self.price is None:
            return completion
        return replace(completion, usage=self.price.apply(completion.usage))


class Paced:
    """Sends through the gate, and tries again. All retrying in the engine happens here."""

    def __init__(
        self, name: str, model: ChatModel, gate: Gate, till: Till, control: Control, retries: int
    ) -> None:
        self._name = name
        self._model = model
        self._gate = gate
        self._till = till
        self._control = control
        self._max_retries = retries
        self._health = Health()

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        attempt = self._attempt_within_budget if self._till.budgets else self._attempt
        request = with_firm_cap(request) if self._till.budgets else request
        retries = None
        while True:
            try:
                return await attempt(request, record)
            except Fault as fault:
                retries = retries or Retries(self._max_retries)
                wait, request = self._wait_after(fault, retries), fault.instead or request
            await self._control.window.rest(wait)

    async def _attempt_within_budget(self, request: ChatRequest, record: Record) -> Completion:
        reservation = self._till.reservation(request)
        assert reservation, "a budget without a price is refused before the run starts"
        cost = None
        try:
            await reservation.hold(self._till.budgets)
            completion = await self._attempt(request, record, reservation)
            cost = completion.usage.cost
            return completion
        except Fault as fault:
            cost = None if fault.may_be_billed else 0.0
            raise
        finally:
            reservation.close(cost)

    async def _attempt(
        self, request: ChatRequest, record: Record, reservation: Reservation | None = None
    ) -> Completion:
        gate, control, health = self._gate, self._control, self._health
        tokens = expected_tokens(request)
        await gate.enter(tokens)
        control.in_flight += 1
        health.in_flight += 1
        try:
            control.check()
            if reservation:
                reservation.commit()
            completion = self._till.priced(await self._model.complete(request))
            record(completion)
            gate.share.proven = True
        except Fault as fault:
            self._learn_from(fault, tokens)
            raise
        finally:
            health.in_flight -= 1
            control.landed()
            gate.leave()
        health.answered()
        gate.lane.pace.answered()
        if used := completion.usage.input_tokens + completion.usage.output_tokens:
            gate.refund(tokens - used)
        return completion

    def _learn_from(self, fault: Fault, tokens: int) -> None:
        if fault.kind == "throttled":
            self._gate.lane.pace.refused(monotonic())
        if not fault.may_be_billed:
            self._gate.refund(tokens)

    def _wait_after(self, fault: Fault, retries: Retries) -> float:
        if fault.kind == "fatal":
            raise self._stop(f"{self._name}: {fault}")
        if self._health.is_dead_after(fault, monotonic()):
            raise self._stop(f"{self._name} is failing every request: {fault}")
        if (wait := retries.wait_after(fault)) is None:
            raise ItemError(f"{self._name}: {fault}")
        return wait

    def _stop(self, cause: str) -> RunStopped:
        # At once, because the item may still be waiting for its other calls.
        self._control.stop(stopped := RunStopped(cause))
        return stopped


def expected_tokens(request: ChatRequest) -> int:
    """What a provider charges to its token limit on arrival."""
    characters = 0
    for message in request.messages:
        characters += len(message.content)
    return characters // 4 + (request.max_tokens or 256)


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


class Local:
    """A model in this process, which does its own queueing and costs no dollars."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self.in_hand: int = getattr(model, "in_hand", 0)

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        completion = await _ask(self._model, request)
        completion = replace(completion, usage=replace(completion.usage, cost=0.0))
        record(completion)
        return completion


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
