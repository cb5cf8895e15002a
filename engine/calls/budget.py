"""A cap on spending that holds across kills and resumes."""

from collections.abc import Callable, Sequence

import anyio
import msgspec

from engine.errors import InputError, RunStopped
from engine.models import ChatRequest
from engine.records import Usage
from engine.tasks import Signal

_TOKENS_AROUND_A_MESSAGE = 16


class Budget:
    """Dollars for one run, or for all the runs of a sweep."""

    def __init__(self, cap: float) -> None:
        self.cap = cap
        self.spent = 0.0
        self._held = 0.0
        self._holds = 0
        self._line = anyio.Lock(fast_acquire=True)
        self._settled = Signal()

    async def hold(self, dollars: float) -> None:
        """Wait until `dollars` fits. Calls in flight usually cost less than they hold."""
        async with self._line:
            while self.spent + self._held + dollars > self.cap:
                if not self._holds:
                    raise RunStopped(
                        f"the budget of ${self.cap:g} is reached: ${self.spent:.4f} is spent, and "
                        f"the next call could cost ${dollars:.4f}; raise --max-cost to go on"
                    )
                await self._settled.wait()
            self._held += dollars
            self._holds += 1

    def settle(self, held: float, cost: float) -> None:
        self._holds -= 1
        self._held = self._held - held if self._holds else 0.0
        self.spent += cost
        self._settled.notify()


class Reservation:
    """One request's worst case, held against each budget until its real cost is known."""

    def __init__(self, dollars: float, journal: Callable[[float], None]) -> None:
        self.dollars = dollars
        self._journal = journal
        self._budgets: list[Budget] = []
        self._sent = False

    async def hold(self, budgets: Sequence[Budget]) -> None:
        for budget in budgets:
            await budget.hold(self.dollars)
            self._budgets.append(budget)

    def commit(self) -> None:
        """Call just before sending. From here on, a kill leaves the whole of it spent."""
        self._journal(self.dollars)
        self._sent = True

    def close(self, cost: float | None) -> None:
        """Call once, after the reply is in the journal. An unknown cost is the worst case."""
        self.release(cost if self._sent else 0.0)
        if self._sent and cost is not None:
            self._journal(-self.dollars)

    def release(self, cost: float | None) -> None:
        for budget in self._budgets:
            budget.settle(self.dollars, self.dollars if cost is None else cost)


def most_input_tokens(request: ChatRequest) -> int:
    """A bound for any tokenizer, since no token is shorter than a byte."""
    schema = len(msgspec.json.encode(request.json_schema)) if request.json_schema else 0
    sizes = (len(message.content.encode()) for message in request.messages)
    return schema + sum(size + _TOKENS_AROUND_A_MESSAGE for size in sizes)


def worst_usage(request: ChatRequest) -> Usage:
    if request.max_tokens is None:
        raise InputError("`max_cost` needs a cap on each reply: add --max-tokens")
    return Usage(most_input_tokens(request), request.max_tokens)


def with_firm_cap(request: ChatRequest) -> ChatRequest:
    """Under a budget the cap on a reply is no mere preference."""
    optional = tuple(name for name in request.optional if name != "max_tokens")
    return msgspec.structs.replace(request, optional=optional)
