"""Keeps a tight budget from splitting a run into many rounds of batches, each up to a day long.

A round holds as many requests as the budget can reserve for, and a reservation is often many times
what its reply then costs.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from engine.api.models import ChatRequest, Completion
from engine.calls.billing import Billing

_REPLIES_TO_JUDGE_BY = 8
_LOWEST_CAP = 256
_ROUNDS_FOR_A_RUN_THAT_CANNOT_END = 6


class BatchBudget:
    def __init__(self, billing: Billing) -> None:
        self.waiting = 0
        """The requests that have no reservation yet."""
        self._billing = billing
        self._line = anyio.Lock(fast_acquire=True)
        self._replies = self._longest = self._short_rounds = 0
        self._cost = 0.0

    @asynccontextmanager
    async def turn(self, is_idle: Callable[[], bool]) -> AsyncIterator[None]:
        """Requests reserve one by one, so that each is fitted to the replies that came before."""
        self.waiting += 1
        try:
            async with self._line:
                if self._short_rounds >= _ROUNDS_FOR_A_RUN_THAT_CANNOT_END and is_idle():
                    self._stop_if_too_small()
                yield
        finally:
            self.waiting -= 1

    def lower_cap(self, request: ChatRequest) -> int | None:
        """A cap in place of a default one, if the budget has been too small for a whole round."""
        cap = max(2 * self._longest, _LOWEST_CAP)
        is_lower = "max_tokens" in request.optional and cap < (request.max_tokens or 0)
        is_needed = self._short_rounds and self._replies >= _REPLIES_TO_JUDGE_BY
        return cap if is_lower and is_needed else None

    def note_batch(self) -> None:
        self._short_rounds += bool(self.waiting)

    def add(self, reply: Completion) -> None:
        if reply.usage.output_tokens:
            self._replies += 1
            self._longest = max(self._longest, reply.usage.output_tokens)
            self._cost += reply.usage.cost or 0.0

    def _stop_if_too_small(self) -> None:
        """Ever smaller rounds would use up the rest of the budget, and the run would still stop."""
        likely = self.waiting * self._cost / max(self._replies, 1)
        for budget in self._billing.budgets:
            if likely > budget.cap - budget.spent:
                raise budget.reached(f"the requests that are left would cost about ${likely:.4f}")
