"""A cap on spending that holds across kills and resumes: each call reserves its worst case."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.api.models import ChatRequest, Completion
from engine.api.records import Usage
from engine.calls.prices import Price
from engine.errors import InputError, RunStopped
from engine.storage.calls import Calls, Reserved
from engine.tasks import Notifier

_TOKENS_AROUND_A_MESSAGE = 16
_LONGEST_REPLY = 131_072  # the largest limit that a hosted model has
_SHORTEST_LIMIT = 16
_FIRST_REPLY = 256  # tokens that the first call needs room for
_NEARLY_USED_UP = 0.1
_NO_COUNTS = (
    " (the server gives no token counts and may bill for thinking, so each reply counts as "
    f"{_LONGEST_REPLY:,} tokens)"
)


class BudgetReached(RunStopped):
    """The next call's reservation does not fit in what is left."""


class Budget:
    """Dollars for one run, or for all the runs of a sweep."""

    def __init__(self, cap: float) -> None:
        self.cap = cap
        self.spent = 0.0
        self.unconfirmed = 0.0
        """The part of `spent` that was reserved for calls whose cost never became known."""
        self._held = 0.0
        self._holds = 0
        self._line = anyio.Lock(fast_acquire=True)
        self._settled = Notifier()

    @property
    def left(self) -> float:
        return self.cap - self.spent - self._held

    async def hold(self, worst: Callable[[], float]) -> float:
        """Wait until a call's worst case fits, and return what is held for it.

        If it will never fit, the call waits until it is alone, and gets all that is left.
        """
        async with self._line:
            while (dollars := worst()) > self.left and self._holds:
                await self._settled.wait()
            dollars = min(dollars, max(self.left, 0.0))
            self._held += dollars
            self._holds += 1
            return dollars

    def reached(self, reason: str) -> BudgetReached:
        return BudgetReached(
            f"the budget of ${self.cap:g} is reached: {self.describe_spent()}, and {reason}; "
            "raise --max-cost to go on"
        )

    def settle(self, held: float, cost: float, *, is_confirmed: bool = True) -> None:
        self._holds -= 1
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


class ReplyCosts:
    """What one model's replies have cost so far. All the sums here leave out the prompt."""

    def __init__(self, *, keeps_limit: bool = False) -> None:
        self.keeps_limit = keeps_limit
        """The provider promises that the token limit covers reasoning. Others may bill past it."""
        self.replies = 0
        self.total = self.dearest = 0.0
        self.uncounted = 0
        """Replies that came with no token counts. They are not among `replies`."""
        self.unknown = Counter[float]()
        """The calls whose cost never came back, by what a reply at their limit costs."""
        self.longest_possible = 0.0
        self._surcharge = 0.0

    @property
    def is_blind(self) -> bool:
        """One reply without counts may be a stream, after which whole replies are asked for."""
        return self.uncounted > 1 and not (self.replies or self.keeps_limit)

    def add(self, dollars: float) -> None:
        self.replies += 1
        self.total += dollars
        self.dearest = max(self.dearest, dollars)

    def charge_unknown(self, budgets: Sequence[Budget]) -> None:
        """Calls of unknown cost count as the dearest reply, also if that came after them."""
        each = self.longest_possible if self.is_blind else self.dearest
        surcharge = sum(n * max(each - at_limit, 0.0) for at_limit, n in self.unknown.items())
        for budget in budgets:
            budget.add_unconfirmed(surcharge - self._surcharge)
        self._surcharge = surcharge


class Reservation:
    """One request's worst case, held against each budget until its real cost is known."""

    def __init__(self, billing: "Billing", price: Price, request: ChatRequest) -> None:
        worst, costs = worst_usage(request), billing.costs
        self._billing, self._limit = billing, worst.output_tokens
        self._prompt = price.at_most(Usage(worst.input_tokens))
        self._reply = price.at_most(worst) - self._prompt
        self._per_token = self._reply / max(self._limit, 1)
        self._most = self._reply if costs.keeps_limit else self._per_token * _LONGEST_REPLY
        self._held: list[tuple[Budget, float]] = []
        self._sent = False
        if costs.longest_possible < self._most:
            costs.longest_possible = self._most
            costs.charge_unknown(billing.budgets)

    def dollars(self) -> float:
        return self._prompt + max(self._reply, self._most, self._billing.costs.dearest)

    async def hold(self, *, may_lower: bool = True) -> int | None:
        """Returns a lower token limit, if the budget has room only for that."""
        for budget in self._billing.budgets:
            self._held.append((budget, await budget.hold(self.dollars)))
        limit = self._limit
        for budget, held in self._held:
            if held < self.dollars():
                needed = self._likely(budget) if may_lower else self.dollars()
                if held < needed:
                    why = _NO_COUNTS if self._billing.costs.is_blind else ""
                    raise budget.reached(f"the next call could cost ${needed:.4f}{why}")
                if held < self._prompt + self._reply:
                    limit = min(limit, int((held - self._prompt) / self._per_token))
        if limit == self._limit:
            return None
        self._reply = limit * self._per_token
        return limit

    def commit(self) -> None:
        """Call just before sending. From here on, a kill leaves the whole of it spent."""
        self._journal(self._prompt + self._reply)
        self._sent = True

    def close(self, reply: Completion | None, *, may_be_billed: bool) -> None:
        """Call once, after any reply is in the journal."""
        self.release(reply, may_be_billed=may_be_billed and self._sent)
        if self._sent and (reply.usage.cost is not None if reply else not may_be_billed):
            self._journal(-(self._prompt + self._reply))

    def release(self, reply: Completion | None, *, may_be_billed: bool) -> None:
        costs = self._billing.costs
        cost = reply.usage.cost if reply else None if may_be_billed else 0.0
        if cost is None:
            costs.unknown[self._reply] += 1
        elif reply and cost and self._billing.price:
            costs.add(_without_prompt(cost, reply.usage, self._billing.price))
        spent = self._prompt + self._reply if cost is None else cost
        for budget, held in self._held:
            budget.settle(held, spent, is_confirmed=cost is not None)
        if costs.unknown:
            costs.charge_unknown(self._billing.budgets)

    def _likely(self, budget: Budget) -> float:
        """What a call that goes alone needs. A reply that is cut off would be paid for in vain."""
        costs = self._billing.costs
        if costs.is_blind:
            return self.dollars()
        reply = min(_FIRST_REPLY * self._per_token, self._reply)
        if costs.replies:
            is_nearly_used = budget.cap - budget.spent < _NEARLY_USED_UP * budget.cap
            reply = 1.25 * costs.dearest if is_nearly_used else costs.total / costs.replies
            reply = max(reply, _SHORTEST_LIMIT * self._per_token)
        keeps_limit = costs.keeps_limit or costs.dearest <= self._reply + 1e-12
        return self._prompt + (min(reply, self._reply) if keeps_limit else reply)

    def _journal(self, dollars: float) -> None:
        self._billing.journal(Reserved(dollars, self._billing.model, self._reply))


def _without_prompt(cost: float, usage: Usage, price: Price) -> float:
    """The reply's share of a cost, at whichever tier that was charged."""
    whole = price.of(usage)
    return cost * (1 - price.of(replace(usage, output_tokens=0)) / whole) if whole else cost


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
    costs: ReplyCosts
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
            self.costs.uncounted += 1
        return completion


class EarlierCosts:
    """Adds up the calls that a folder has recorded, and learns from them what to reserve."""

    def __init__(self, models: Mapping[str, tuple[Price | None, ReplyCosts]]) -> None:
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
        for _, costs in self._models.values():
            costs.charge_unknown(budgets)

    def _add(self, model: str, usage: Usage) -> float:
        """A recorded call's cost. One that was made with no price is priced now, if it can be."""
        price, costs = self._models.get(model, (None, None))
        cost = usage.cost if usage.cost is not None else price.of(usage) if price else 0.0
        if price and costs and cost:
            costs.add(_without_prompt(cost, usage, price))
        elif costs and usage == Usage():
            costs.uncounted += 1
        self._replies += cost
        return cost
