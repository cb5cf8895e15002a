"""A rate that a user set, and a quota that a server announces.

Both are pure arithmetic on the times that they are given.
"""

import math

# Timers fire late, so a schedule may run this far behind the clock and then catch up.
SLACK = 0.05


class Rate:
    """Spreads requests or tokens evenly over time."""

    def __init__(self, per_second: float) -> None:
        self.per_second = per_second
        self.ready_at = -math.inf

    def take(self, amount: float, now: float) -> None:
        start = now if now - self.ready_at > SLACK else self.ready_at
        self.ready_at = start + amount / self.per_second

    def give_back(self, amount: float) -> None:
        self.ready_at -= amount / self.per_second


class AnnouncedQuota:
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
