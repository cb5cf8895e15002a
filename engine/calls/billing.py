"""Prices, and a cap on spending that holds across kills and resumes."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.api.models import ChatRequest, Completion
from engine.api.records import Usage
from engine.errors import InputError, RunStopped
from engine.storage.calls import Calls, Reserved
from engine.tasks import Notifier

BATCH_DISCOUNT = 0.5
CACHE_WRITE_PREMIUM = 1.25
"""What OpenAI and Anthropic charge to write a token to the cache, against plain input."""

_TOKENS_AROUND_A_MESSAGE = 16
_LONGEST_THINKING = 32_768
_FIRST_CALLS = 8
_PATIENCE = 5.0
_BESIDE_A_SLOW_CALL = 4
_MARGIN = 2.0
_MARGIN_WITHOUT_COUNTS = 4.0
_NO_COUNTS = (
    " (the server gives no token counts and may bill for thinking, so each reply counts as four "
    "times --max-tokens)"
)


class Tier(Struct, frozen=True):
    """Dollars per million tokens, for a prompt longer than `above` tokens."""

    input: float
    output: float
    cached: float
    cache_write: float
    above: int = -1

    def times(self, factor: float) -> "Tier":
        rates = (self.input, self.output, self.cached, self.cache_write)
        prompt, reply, cached, written = (rate * factor for rate in rates)
        return Tier(prompt, reply, cached, written, self.above)


class Price(Struct, frozen=True):
    tiers: Sequence[Tier]
    """In rising order of `above`."""
    given: bool = False
    """The user's own, which overrides even a cost that the provider reports."""

    @classmethod
    def parse(cls, written: str | Sequence[float]) -> "Price":
        try:
            rates = list(map(float, written.split(",") if isinstance(written, str) else written))
        except (TypeError, ValueError):
            rates = []
        if not (2 <= len(rates) <= 4 and all(0 <= rate < math.inf for rate in rates)):
            raise InputError(
                "`price` is IN,OUT in dollars per million tokens, or IN,OUT,CACHED,CACHE_WRITE, "
                f"not {written!r}"
            )
        unless_given = [0.0, 0.0, rates[0], rates[0] * CACHE_WRITE_PREMIUM]
        prompt, reply, cached, cache_write = rates + unless_given[len(rates) :]
        return cls([Tier(prompt, reply, cached, cache_write)], given=True)

    def for_batches(self) -> "Price":
        return self if self.given else Price([tier.times(BATCH_DISCOUNT) for tier in self.tiers])

    def of(self, usage: Usage, cache_writes: int = 0) -> float:
        tier = next(tier for tier in reversed(self.tiers) if usage.input_tokens > tier.above)
        read, written = usage.cached_tokens, cache_writes
        prompt = max(0, usage.input_tokens - read - written) * tier.input
        prompt += read * tier.cached + written * tier.cache_write
        return (prompt + usage.output_tokens * tier.output) / 1e6

    def apply(self, reply: Completion) -> Completion:
        """Fill in the cost. With no token counts it stays as it was, which may be unknown."""
        usage = reply.usage
        is_counted = usage.input_tokens or usage.output_tokens
        if is_counted and (self.given or usage.cost is None):
            cost = self.of(usage, reply.cache_write_tokens)
            return replace(reply, usage=replace(usage, cost=cost))
        return reply


class BudgetReached(RunStopped):
    """The next call's reservation does not fit in what is left."""


class Estimate(Struct, frozen=True, gc=False):
    worst: float
    uncapped: float | None = None
    """The cost if the server ignores the cap on the reply, unless it is known to keep to it."""
    most_at_once: int = 1
    """How many calls may be in flight when the budget has room only for `worst`."""
    reason: str = ""


class Budget:
    """Dollars for one run, or for all the runs of a sweep."""

    def __init__(self, cap: float) -> None:
        self.cap = cap
        self.spent = 0.0
        self.unconfirmed = 0.0
        """The part of `spent` that was reserved for calls whose cost never became known."""
        self._held = 0.0
        self._holds = 0
        self._is_held_up = False
        """No call has ended for a while. One that hangs must not hold up all the others."""
        self._line = anyio.Lock(fast_acquire=True)
        self._settled = Notifier()

    @property
    def left(self) -> float:
        return self.cap - self.spent - self._held

    async def hold(self, estimate: Callable[[], Estimate]) -> float:
        """Wait until a call fits, and return what is held for it."""
        async with self._line:
            while (dollars := self._room_for(call := estimate())) is None:
                if not self._holds:
                    raise self.reached(f"the next call could cost ${call.worst:.4f}{call.reason}")
                with anyio.move_on_after(_PATIENCE) as waiting:
                    await self._settled.wait()
                self._is_held_up |= waiting.cancelled_caught
            self._held += dollars
            self._holds += 1
            return dollars

    def reached(self, reason: str) -> BudgetReached:
        return BudgetReached(
            f"the budget of ${self.cap:g} is reached: {self.describe_spent()}, and {reason}; "
            "raise --max-cost to go on"
        )

    def _room_for(self, call: Estimate) -> float | None:
        left = self.left
        if call.uncapped is None:
            return call.worst if call.worst <= left else None
        # Should none of these replies show its cost, there is still room for one that may.
        if 2 * call.uncapped <= left:
            return call.uncapped
        # Or a small budget could never start.
        most = max(call.most_at_once, _BESIDE_A_SLOW_CALL if self._is_held_up else 1)
        is_free_to_try = call.worst <= left and self._holds < most
        return call.worst if is_free_to_try else None

    def settle(self, held: float, cost: float, *, is_confirmed: bool = True) -> None:
        self._holds -= 1
        self._is_held_up = False
        self._held = self._held - held if self._holds else 0.0
        self.spent += cost
        self.unconfirmed += 0.0 if is_confirmed else cost
        self._settled.notify()

    def add_unconfirmed(self, dollars: float) -> None:
        self.spent += dollars
        self.unconfirmed += dollars

    def describe_spent(self) -> str:
        if self.unconfirmed < 0.00005:
            return f"${self.spent:.4f} is spent"
        return (
            f"${self.spent:.4f} is spent (${self.spent - self.unconfirmed:.4f} is the cost of "
            f"replies, and ${self.unconfirmed:.4f} stays reserved for requests that may have been "
            "billed, but whose cost never came back)"
        )


class Overruns:
    """What one model's replies may cost beyond their cap, going by those so far.

    Some servers bill for thinking that the cap on a reply does not limit. All the sums here leave
    out the prompt.
    """

    def __init__(self) -> None:
        self.replies = 0
        self.first_awaited = self.first_answered = 0
        """Of the first few calls. Later ones that overtake them are cheap, and prove nothing."""
        self.uncounted = 0
        """Replies that came with no token counts. They are not among `replies`."""
        self.dearest = 0.0
        """The most that a reply has cost, of those that cost more than their cap allows."""
        self.unknown = Counter[float]()
        """The calls whose cost never came back, by what a reply at their cap costs."""
        self._surcharge = 0.0

    @property
    def has_no_counts(self) -> bool:
        """One such reply may be a stream, after which whole replies are asked for."""
        return self.uncounted > 1 and not self.replies

    @property
    def is_settled(self) -> bool:
        """Whether waiting for more replies would show nothing new."""
        return self.first_answered >= _FIRST_CALLS or self.has_no_counts

    @property
    def most_at_once(self) -> int:
        """The first call goes alone, and those after the first few wait for these."""
        return max(self.first_answered, 1) if self._is_next_a_first else 1

    @property
    def _is_next_a_first(self) -> bool:
        return self.first_awaited + self.first_answered < _FIRST_CALLS

    def begin(self) -> bool:
        """Call it for each call that is let through. Returns whether it is one of the first."""
        is_first = self._is_next_a_first
        self.first_awaited += is_first
        return is_first

    def add(self, dollars: float, at_cap: float, *, is_first: bool = True) -> None:
        self.replies += 1
        self.first_answered += is_first
        if dollars > at_cap + 1e-12:
            self.dearest = max(self.dearest, dollars)

    def reserve(self, at_cap: float) -> float:
        if self.dearest > at_cap + 1e-12:
            return self.dearest * _MARGIN
        return at_cap * _MARGIN_WITHOUT_COUNTS if self.has_no_counts else at_cap

    def charge_unknown(self, budgets: Sequence[Budget]) -> None:
        """Bring the calls of unknown cost up or down to what would be reserved for them now."""
        surcharge = sum(n * (self.reserve(at_cap) - at_cap) for at_cap, n in self.unknown.items())
        for budget in budgets:
            budget.add_unconfirmed(surcharge - self._surcharge)
        self._surcharge = surcharge


class Reservation:
    """One request's worst case, held against each budget until its real cost is known."""

    def __init__(self, billing: "Billing", price: Price, request: ChatRequest) -> None:
        worst = worst_usage(request)
        self._prompt = price.of(Usage(worst.input_tokens))
        self._reply = price.of(worst) - self._prompt
        self._uncapped = price.of(Usage(worst.input_tokens, _LONGEST_THINKING))
        self._has_default_cap = "max_tokens" in request.optional
        self._billing = billing
        self._held: list[tuple[Budget, float]] = []
        self._sent = self._is_first = False
        self.dollars = self._prompt + billing.overruns.reserve(self._reply)

    async def hold(self, budgets: Sequence[Budget]) -> None:
        for budget in budgets:
            self._held.append((budget, await budget.hold(self._estimate)))
        self._is_first = self._billing.overruns.begin()

    def commit(self) -> None:
        """Call just before sending. From here on, a kill leaves the whole of it spent."""
        self._journal(self._prompt + self._reply)
        self._sent = True

    def close(self, cost: float | None) -> None:
        """Call once, after the reply is in the journal. An unknown cost is the worst case."""
        self.release(cost if self._sent else 0.0)
        if self._sent and cost is not None:
            self._journal(-(self._prompt + self._reply))

    def release(self, cost: float | None) -> None:
        overruns = self._billing.overruns
        overruns.first_awaited -= self._is_first
        if cost is None:
            overruns.unknown[self._reply] += 1
        elif cost:
            overruns.add(cost - self._prompt, self._reply, is_first=self._is_first)
        spent = self._prompt + self._reply if cost is None else cost
        for budget, held in self._held:
            budget.settle(held, spent, is_confirmed=cost is not None)
        if overruns.unknown:
            overruns.charge_unknown(self._billing.budgets)

    def _journal(self, dollars: float) -> None:
        self._billing.journal(Reserved(dollars, self._billing.model, self._reply))

    def _estimate(self) -> Estimate:
        """Asked again after every wait, as the replies that came meanwhile may have raised it."""
        overruns = self._billing.overruns
        self.dollars = worst = self._prompt + overruns.reserve(self._reply)
        if not (overruns.is_settled or self._billing.trusts_caps):
            return Estimate(worst, max(worst, self._uncapped), overruns.most_at_once)
        if not overruns.has_no_counts:
            return Estimate(worst)
        # A default cap is lowered to fit a budget, which does not make unseen thinking shorter.
        worst = max(worst, self._uncapped) if self._has_default_cap else worst
        return Estimate(worst, reason=_NO_COUNTS)


def most_input_tokens(request: ChatRequest) -> int:
    """A bound for any tokenizer, since no token is shorter than a byte."""
    schema = len(msgspec.json.encode(request.json_schema)) if request.json_schema else 0
    sizes = (len(message.content.encode()) for message in request.messages)
    return schema + sum(size + _TOKENS_AROUND_A_MESSAGE for size in sizes)


def worst_usage(request: ChatRequest) -> Usage:
    if request.max_tokens is None:
        raise InputError(
            "`max_cost` needs a token limit, and this request has none: add --max-tokens"
        )
    return Usage(most_input_tokens(request), request.max_tokens)


class Billing(Struct, frozen=True):
    """One model's price, and the budgets that its calls are charged to."""

    model: str
    price: Price | None
    budgets: Sequence[Budget]
    journal: Callable[[Reserved], None]
    overruns: Overruns
    trusts_caps: bool = False
    """Make no small start. With batches, each round of calls can take a day."""
    price_of: Callable[[str], Price | None] | None = None
    """The list price of whichever model answers."""

    def reservation(self, request: ChatRequest) -> Reservation | None:
        return Reservation(self, self.price, request) if self.budgets and self.price else None

    def charge(self, dollars: float) -> None:
        for budget in self.budgets:
            budget.spent += dollars

    def release_earlier(self, reserved: float) -> None:
        """Give back what an earlier try reserved, now that the real cost has been charged."""
        for budget in self.budgets:
            budget.add_unconfirmed(-reserved)

    def keep_reserved(self, dollars: float) -> None:
        """Charge for a reply from an earlier try's batch whose cost is not known."""
        self.journal(Reserved(dollars))
        for budget in self.budgets:
            budget.add_unconfirmed(dollars)

    def priced(self, completion: Completion) -> Completion:
        if self.price is None:
            return completion
        listed = self.price_of(completion.model) if self.price_of and completion.model else None
        completion = (listed or self.price).apply(completion)
        # An error that stands for a blocked reply never has counts.
        if completion.usage.cost is None and completion.finish != "refusal":
            self.overruns.uncounted += 1
        return completion


class EarlierCosts:
    """Adds up the calls that a folder has recorded, and learns from them what to reserve."""

    def __init__(self, models: Mapping[str, tuple[Price | None, Overruns]]) -> None:
        self._models = models
        self._replies = 0.0

    def spent_in(self, calls: Calls) -> float:
        """What the folder has paid, or reserved and never accounted for. This blocks."""
        for line in calls.reservations():
            if line.model in self._models:
                unknown = self._models[line.model][1].unknown
                unknown[line.reply] += 1 if line.dollars > 0 else -1
                if not unknown[line.reply]:
                    del unknown[line.reply]
        return calls.spent(self._add)

    def charge(self, budgets: Sequence[Budget], spent: float) -> None:
        """`spent` is what `spent_in` found."""
        for budget in budgets:
            budget.spent += spent
            budget.unconfirmed += spent - self._replies
        for _, overruns in self._models.values():
            overruns.charge_unknown(budgets)

    def _add(self, model: str, usage: Usage) -> float:
        """A recorded call's cost. One that was made with no price is priced now, if it can be."""
        price, overruns = self._models.get(model, (None, None))
        cost = usage.cost if usage.cost is not None else price.of(usage) if price else 0.0
        if price and overruns and cost:
            overruns.add(cost - price.of(replace(usage, output_tokens=0)), 0.0)
        elif overruns and usage == Usage():
            overruns.uncounted += 1
        self._replies += cost
        return cost
