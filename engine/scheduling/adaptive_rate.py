"""Finds the pace that a server accepts from its refusals, by arithmetic on the times given."""

import math
from collections import deque
from typing import NamedTuple

from engine.scheduling.rates import SLACK, Rate

_HEADROOM = 1.04
_SPAN = 100
"""How many accepted requests a rate is measured over."""
_CALM_REQUESTS, _CALM_SECONDS = 150, 3.0
_TRIAL = 30
"""How many requests are sent at once, to tell chance from a quota."""
_LONGEST_LAG = 0.6
_LONGEST_PAUSE = 4.0
_LONGEST_WINDOW = 60.0
_FIRST_BURST, _FIRST_RATE = 64, 4000.0


class _Mark(NamedTuple):
    at: float
    sent: int
    accepted: int


class AdaptiveRate:
    """Finds a quota that nobody announced. It is off until refusals come.

    Between two moments at which a server stops refusing, it has accepted exactly its quota, whether
    it refills a bucket or counts in windows. So each refusal cuts the pace to just above that, and
    it then rises ever faster until the next. Refusals in a row bring a pause, and then one probe.
    Refusals come back at once and answers may take minutes, so "accepted" means not refused.

    Some servers refuse a share of requests at any pace, which would cut it without end. So when
    the pace has halved, a burst is sent. If more passes than a quota would allow, pacing ends.
    """

    def __init__(self) -> None:
        self.ready_at = -math.inf
        self.sent = 0
        self._refused = 0
        self._latest = 0
        """The number of the last request that is known to be refused."""
        self._lag = 0.0
        """How long a refusal takes to come back."""
        self._has_answered = False
        self._starts: deque[_Mark] = deque(maxlen=2)
        """Where to measure from, at the first refusals."""
        self._marks: deque[_Mark] = deque(maxlen=_SPAN + 1)
        self._measured: float | None = None
        self._calm: float = _CALM_REQUESTS
        """After how many requests with no refusal the pace has doubled."""
        self._rate = Rate(1.0)
        self._streak, self._streak_since = 0, -math.inf
        self._is_probe_next = False
        self._highest = 0.0
        """The highest rate that was measured since the last trial."""
        self._trial: _Mark | None = None
        self._trial_seconds = 0.0
        self._chance = 0.0
        """The share of requests that is refused at any pace."""
        self._by_chance_since: _Mark | None = None

    def take(self, now: float) -> None:
        if not self._starts or now - self._starts[-1].at > _LONGEST_WINDOW:
            self._starts.append(self._mark(now))
        if self._trial and self._is_on_trial(self._trial, now):
            return
        self.sent += 1
        if measured := self._measured:
            calm = (self.sent - self._latest) / self._calm
            self._rate.per_second = measured * (_HEADROOM + calm**2)
            self._rate.take(1, now)
            self.ready_at = self._rate.ready_at
            self._measured = measured if calm < 10 else None
        elif not self._has_answered and self.sent >= _FIRST_BURST:
            # Spread out a little, the first burst can be cut short by its refusals.
            interval = 1 / max(_FIRST_RATE, 4 * self.sent)
            self.ready_at = max(self.ready_at, now - SLACK / 10) + interval
        if self._is_probe_next:
            self.ready_at, self._is_probe_next = max(self.ready_at, now + 2 * self._lag), False

    def answered(self) -> None:
        self._has_answered = True

    def refused(self, now: float, number: int, sent_at: float) -> None:
        """`number` is the value of `sent` just after the request was taken."""
        self._refused, self._latest = self._refused + 1, max(number, self._latest)
        self._lag = max(min(now - sent_at, _LONGEST_LAG), 0.9 * self._lag)
        if self._trial or self._is_chance():
            return
        # This is too high while an earlier refusal is on its way, and that one corrects it.
        mark, marks = _Mark(now, self._latest, self._latest - self._refused), self._marks
        if not marks or marks[-1].accepted < mark.accepted:
            self._streak, self._streak_since = 0, now
        self._streak += 1
        while marks and marks[-1].accepted >= mark.accepted:
            marks.pop()
        self._measure(mark)
        self._chance *= 0.99  # there is a quota too, so the trial may have found too large a share
        marks.append(mark)
        if self._streak == 1 and (self._measured or math.inf) < self._highest / 2:
            self._trial, self.ready_at = self._mark(now), now
        elif self._streak > 2:
            pause = min(0.02 + (now - self._streak_since) / 2, _LONGEST_PAUSE)
            self.ready_at = max(self.ready_at, now + pause)
            self._is_probe_next = True

    def _mark(self, now: float) -> _Mark:
        return _Mark(now, self.sent, self.sent - self._refused)

    def _measure(self, end: _Mark) -> None:
        far_enough = (m for m in reversed(self._marks) if end.accepted - m.accepted >= _SPAN)
        start = next(far_enough, (self._marks or self._starts)[0])
        if (accepted := end.accepted - start.accepted) > 0:
            self._measured = accepted / max(end.at - start.at, 1e-3) / (1 - self._chance)
            least = min(2 * max(end.accepted, 10), _CALM_REQUESTS)  # little is known at first
            self._calm = max(least, _CALM_SECONDS * self._measured)
            self._highest = max(self._highest, self._measured)

    def _is_on_trial(self, start: _Mark, now: float) -> bool:
        """Take a request of the burst, or else judge the burst, whose refusals have come."""
        if self.sent < start.sent + _TRIAL:
            self.sent += 1
            self._trial_seconds = now - start.at
            self.ready_at = now + (3 * self._lag if self.sent == start.sent + _TRIAL else 0.0)
            return True
        passed, measured = self._mark(now).accepted - start.accepted, self._measured or 0.0
        self._trial, self._highest, self._chance = None, measured, 0.0
        if passed > 2 + 1.5 * measured * (self._trial_seconds + self._lag + SLACK):
            self._chance, self._measured = 1 - passed / _TRIAL, None
            self._by_chance_since = self._mark(now)
            self._marks.clear()
            self._starts.clear()
            self._starts.append(self._mark(now))
        return False

    def _is_chance(self) -> bool:
        """Whether there are still no more refusals than the last trial found at any pace."""
        if (since := self._by_chance_since) is None:
            return False
        if (refused := self._refused - (since.sent - since.accepted)) >= 2 * _TRIAL:
            most = self._chance + min(0.2, (1 - self._chance) / 2)
            is_more = refused > most * (self._latest - since.sent)
            now = _Mark(since.at, self._latest, self._latest - self._refused)
            self._by_chance_since = None if is_more else now
        return True
