"""Three reasons to hold a request back: a set rate, an announced quota and a hidden one.

All are pure arithmetic on the times that they are given.
"""

import math

# Timers fire late, so a schedule may run this far behind the clock and then catch up.
_SLACK = 0.05


class Rate:
    """Spreads requests or tokens evenly over time."""

    def __init__(self, per_second: float) -> None:
        self.per_second = per_second
        self.ready_at = -math.inf

    def take(self, amount: float, now: float) -> None:
        start = now if now - self.ready_at > _SLACK else self.ready_at
        self.ready_at = start + amount / self.per_second

    def give_back(self, amount: float) -> None:
        self.ready_at -= amount / self.per_second


class Allowance:
    """What rate-limit headers say is left, less all that was sent after the request they answer."""

    def __init__(self) -> None:
        self.taken = 0.0
        self._known_as_of = -1.0
        self._ceiling = math.inf
        self._resets_at = -math.inf

    def ready_at(self, amount: float) -> float:
        return self._resets_at if self.taken + amount > self._ceiling else -math.inf

    def announce(self, remaining: float, resets_at: float, taken_then: float) -> None:
        if taken_then > self._known_as_of:
            self._known_as_of = taken_then
            self._ceiling = taken_then + remaining
            self._resets_at = resets_at


class AdaptivePace:
    """Finds a quota that nobody announced, from the share of requests refused.

    It is off until refusals come. Then, about once a second, it sets the rate just above what the
    server accepted, and speeds up ever faster while nothing is refused. Refusals come back at once
    and answers may take minutes, so "accepted" means sent and not refused.
    """

    _PERIOD = 1.0
    _HEADROOM = 1.04
    _SLOWEST = 0.1
    _TOO_MANY = 3

    def __init__(self) -> None:
        self._rate: Rate | None = None
        self._started = -math.inf
        self._sent = self._refused = 0
        self._growth = 0.0
        self._recovering = False
        self._background = 0.0
        self._vain_cuts = 0
        self._last = (0.0, 0.0)  # the last period's accepted rate and refused share

    @property
    def ready_at(self) -> float:
        return self._rate.ready_at if self._rate else -math.inf

    def take(self, now: float) -> None:
        if now - self._started >= self._PERIOD:
            self._review(now)
        self._sent += 1
        if self._rate:
            self._rate.take(1, now)

    def refused(self, now: float) -> None:
        self._refused += 1
        self._recovering = False
        if self._rate is None and self._refused >= max(self._TOO_MANY, self._sent / 50):
            # Sit out the period: the burst's other refusals are still on their way.
            self._rate = Rate(math.inf)
            self._rate.ready_at = max(self._started + self._PERIOD, now + self._PERIOD / 4)

    def answered(self) -> None:
        if self._recovering and self._rate:
            self._rate.give_back(1 / 3)
            self._rate.per_second *= 1.5

    def _review(self, now: float) -> None:
        if self._rate and self._sent:
            self._rate.per_second = max(self._SLOWEST, self._next_rate(self._rate, now))
        self._started, self._sent, self._refused = now, 0, 0

    def _next_rate(self, rate: Rate, now: float) -> float:
        # Time in which nothing was waiting to be sent says nothing about the server.
        span = max(self._PERIOD, min(now, rate.ready_at + self._PERIOD) - self._started)
        accepted = max(self._sent - self._refused, 0.5) / span
        self._estimate_background(accepted, min(self._refused / self._sent, 1.0))
        if self._refused:
            self._growth = self._HEADROOM - 1
            self._recovering = self._refused >= max(self._sent, self._TOO_MANY)
            return accepted * self._HEADROOM / (1 - self._background)
        self._growth = min(2 * self._growth, 1.0)
        is_binding = self._sent / span > rate.per_second / 2
        return rate.per_second * (1 + self._growth) if is_binding else rate.per_second

    def _estimate_background(self, accepted: float, share: float) -> None:
        """Refusals that slowing down does not reduce are not about our pace, so discount them."""
        last_accepted, last_share = self._last
        self._last = (accepted, share)
        in_vain = accepted < 0.97 * last_accepted and last_share / 2 < share < 0.5
        self._vain_cuts = self._vain_cuts + 1 if in_vain else 0
        if self._vain_cuts >= 2:
            self._background = max(share, last_share) * 1.25 if last_share < 0.5 else share
        else:
            self._background *= 0.95
