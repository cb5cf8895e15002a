"""Decides when a request may be sent to one model at one address."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

import anyio

from engine.scheduling.adaptive_rate import AdaptiveRate
from engine.scheduling.concurrency import ConcurrencyLimit
from engine.scheduling.rates import AnnouncedQuota, Rate
from engine.scheduling.slots import Share
from engine.tasks import Notifier

# A reply can bring the next turn forward, so the first in line looks again this often.
_LONGEST_SLEEP = 0.1
_REPLIES_TO_ESTIMATE_BY = 16


class Limits:
    """The limits that a user set for an endpoint, whichever model or run is calling it."""

    def __init__(self, n_concurrent: int | None, rpm: float | None, tpm: float | None) -> None:
        self.in_flight = anyio.Semaphore(n_concurrent, fast_acquire=True) if n_concurrent else None
        self.requests = Rate(rpm / 60) if rpm else None
        self.tokens = Rate(tpm / 60) if tpm else None


class ModelQuota:
    """What all runs have learnt about one model's quota and capacity at one address."""

    def __init__(self) -> None:
        self.adaptive = AdaptiveRate()
        self.requests = AnnouncedQuota()
        self.tokens = AnnouncedQuota()
        self.concurrency = ConcurrencyLimit()
        self.in_flight = 0
        self.has_answered = False
        self.line = anyio.Lock(fast_acquire=True)
        self.is_held_up = False
        self.left = Notifier()

    def ready_at(self, tokens: int) -> float:
        return max(self.adaptive.ready_at, self.requests.ready_at(1), self.tokens.ready_at(tokens))


class RateLimiter:
    """Applies every limit to one run's requests. A request that waits for a rate holds no slot."""

    def __init__(
        self, quota: ModelQuota, limits: Sequence[Limits], share: Share, timeout: float
    ) -> None:
        self.quota = quota
        self.share = share
        self._timeout = timeout
        self._caps = [each.in_flight for each in limits if each.in_flight]
        self._request_rates = [each.requests for each in limits if each.requests]
        self._token_rates = [each.tokens for each in limits if each.tokens]
        self._rates = self._request_rates + self._token_rates
        self._line = anyio.Lock(fast_acquire=True)
        self.is_held_up = False
        self._share_used = 1.0
        """How much of their `tokens` recent calls used. Replies seldom come near a large cap."""
        self._replies = 0

    def enter_at_once(self, tokens: int) -> float | None:
        """As `enter`, but `None` where that might wait. Most requests need nothing more."""
        if self._caps or self.is_held_up or self.quota.is_held_up:
            return None
        if not (self._is_ready(tokens, now := monotonic()) and self.share.try_acquire()):
            return None
        self._take(tokens, now)
        return now

    async def enter(self, tokens: int) -> float:
        """Wait for a turn and a slot, and return the time. Call `leave` afterwards."""
        quota = self.quota
        # Only while a limit holds the line up must a request join it. Otherwise a line that had
        # once formed would never clear, as it admits one request for each turn of the loop.
        if not (self.is_held_up or quota.is_held_up) and (now := await self._try(tokens)):
            return now
        # The run's own rates are awaited in its own line, where they hold up no other run.
        async with self._line:
            while True:
                with _holding_up(self):
                    await _sleep_until(self._rates_ready_at)
                async with quota.line:
                    with _holding_up(quota):
                        while quota.in_flight >= quota.concurrency.limit:
                            await quota.left.wait()
                        await _sleep_until(lambda: quota.ready_at(tokens))
                if now := await self._try(tokens):
                    return now

    def answered(self, sent_at: float, now: float) -> None:
        """Record that a request was answered. Call it before `leave`."""
        quota = self.quota
        if not (self.share.proven and quota.has_answered):
            self.share.proven = quota.has_answered = True
            quota.adaptive.answered()
        quota.concurrency.answered(now - sent_at, now, quota.in_flight, self._timeout)

    def timed_out(self, sent_at: float, now: float) -> bool:
        """Whether the request was sent with more in flight than the server has since been given."""
        return self.quota.concurrency.timed_out(sent_at, now, self.quota.in_flight, self._timeout)

    def leave(self) -> None:
        self.quota.in_flight -= 1
        self.quota.left.notify()
        self._release()

    def estimate(self, tokens: int) -> float:
        """What the user's rates are charged for a request that enters now."""
        return tokens * self._share_used

    def correct(self, tokens: int, estimate: float, used: int) -> None:
        """Replace a request's estimate with what it used, which is 0 if it failed unread."""
        for rate in self._token_rates:
            rate.give_back(estimate - used)
        if used and self._token_rates:
            self._replies = min(self._replies + 1, _REPLIES_TO_ESTIMATE_BY)
            self._share_used += (used / tokens - self._share_used) / self._replies

    async def _try(self, tokens: int) -> float | None:
        if not self._is_ready(tokens, monotonic()):
            return None
        await self._occupy()
        if not self._is_ready(tokens, now := monotonic()):  # a rate was used up meanwhile
            self._release()
            return None
        self._take(tokens, now)
        return now

    def _release(self) -> None:
        self.share.release()
        for cap in self._caps:
            cap.release()

    async def _occupy(self) -> None:
        held = []
        try:
            for cap in self._caps:
                await cap.acquire()
                held.append(cap)
            await self.share.acquire()
        except BaseException:
            for cap in held:
                cap.release()
            raise

    def _is_ready(self, tokens: int, now: float) -> bool:
        quota = self.quota
        has_room = quota.in_flight < quota.concurrency.limit
        return has_room and quota.ready_at(tokens) <= now and self._rates_ready_at() <= now

    def _rates_ready_at(self) -> float:
        return max(rate.ready_at for rate in self._rates) if self._rates else -math.inf

    def _take(self, tokens: int, now: float) -> None:
        self.quota.in_flight += 1
        self.quota.adaptive.take(now)
        self.quota.requests.taken += 1
        self.quota.tokens.taken += tokens
        for rate in self._request_rates:
            rate.take(1, now)
        for rate in self._token_rates:
            rate.take(self.estimate(tokens), now)


@contextmanager
def _holding_up(owner: RateLimiter | ModelQuota) -> Iterator[None]:
    owner.is_held_up = True
    try:
        yield
    finally:
        owner.is_held_up = False


async def _sleep_until(moment: Callable[[], float]) -> None:
    while (wait := moment() - monotonic()) > 0:  # noqa: ASYNC110 - it waits for a time
        await anyio.sleep(min(max(wait, 0.001), _LONGEST_SLEEP))
