"""Finds the pace that a server accepts from its refusals, by arithmetic on the times given."""

import heapq
import math
from collections import deque
from typing import NamedTuple

from engine.scheduling.background import BackgroundShare, BurstCheck
from engine.scheduling.rates import SLACK, Rate


class _Mark(NamedTuple):
    """A moment at which the quota was used up: the last refusal before requests passed again."""

    at: float
    accepted: int
    pause: float = 0.0
    """The time until the next request. The quota came back somewhere within it."""


class AdaptiveRate:
    """Finds a quota that nobody announced. It is off until refusals come.

    Between two moments at which a server stops refusing, it has accepted exactly its quota, whether
    it refills a bucket or counts in windows. The pace is kept just above that, and rises ever
    faster while nothing is refused. When refusals come in a row, only rare probes are sent.
    Refusals come back at once and answers may take minutes, so "accepted" means not refused.
    """

    _HEADROOM = 1.02
    _SLOWEST = 0.02
    _ENOUGH = 40  # requests, to measure a rate by
    _LONGEST_PAUSE = 4.0
    _LONGEST_LAG = 0.6
    _LONGEST_WINDOW = 60.0
    _QUICK_PROBES = 16
    _LOW_PACE = 15.0
    _FIRST_BURST = 64
    _FIRST_RATE = 4000.0

    def __init__(self) -> None:
        self.ready_at = -math.inf
        self.sent = 0
        self._refused = 0
        self._lag = 0.0  # how long a refusal takes to come back
        self._unread: list[tuple[int, float]] = []
        self._latest = 0  # the number of the last request that is known to be refused
        self._is_starting = True
        self._review_at = -math.inf
        self._block = (0, 0)  # `sent` and `_refused` at the start of the requests being judged
        self._history: deque[_Mark] = deque(maxlen=60)  # by the second, while there is no pace
        self._background = BackgroundShare()
        self._check: BurstCheck | None = None

        self._rate: Rate | None = None
        self._marks: deque[_Mark] = deque(maxlen=64)
        self._measured = math.inf
        self._growth = 0.0
        self._window = 1.0
        self._last_window: _Mark | None = None

        self._streak = 0
        self._streak_since = self._refused_at = -math.inf
        self._accepted = -1  # before the latest refusal
        self._is_closed = False
        self._probe: _Mark | None = None
        self._probe_was_refused = False
        self._probes = 0

    def take(self, now: float) -> None:
        if self._unread:
            self._read_refusals(now)
        if self._is_closed or self._check:
            if self._send_out_of_turn(now):
                return
        elif now >= self._review_at:
            self._review(now)
        self.sent += 1
        if self._rate:
            self._rate.take(1, now)
            self.ready_at = self._rate.ready_at
        elif self._is_starting and self.sent >= self._FIRST_BURST:
            # Spread out a little, the first burst can be cut short by its refusals.
            is_small = self.sent < 4 * self._FIRST_BURST
            interval = 1 / (self._FIRST_RATE if is_small else 4 * self.sent)
            self.ready_at = max(self.ready_at, now - SLACK / 10) + interval

    def answered(self) -> None:
        self._is_starting = False

    def refused(self, now: float, number: int | None = None, sent_at: float | None = None) -> None:
        """`number` is the value of `sent` just after the request was taken."""
        sent_at = now if sent_at is None else sent_at
        lag = min(now - sent_at, self._LONGEST_LAG)
        self._lag = max(lag, self._lag + (lag - self._lag) / 10)
        heapq.heappush(self._unread, (number or self.sent, sent_at))
        self._read_refusals(now)

    def _read_refusals(self, now: float) -> None:
        """In the order of sending, so each waits for those that it may have overtaken."""
        unread = self._unread
        while unread and (unread[0][0] == self._latest + 1 or unread[0][1] + self._lag <= now):
            self._read_refusal(*heapq.heappop(unread), now)

    def _read_refusal(self, number: int, sent_at: float, now: float) -> None:
        self._refused, self._latest = self._refused + 1, max(number, self._latest)
        self._refused_at = max(sent_at, self._refused_at)
        accepted, before = number - self._refused, self._accepted
        self._accepted = max(accepted, before)  # a very late one is out of order
        if self._check:
            self._check.refuse(number)
            return
        if accepted > before and not self._is_closed:
            self._streak, self._streak_since, self._probe_was_refused = 0, now, False
            self._background.note_pass(number, self._refused)
        self._probe_was_refused |= bool(self._probe) and number == self.sent
        self._streak += 1
        if self._is_closed or self._streak >= self._longest_streak():
            self._close(now)
        elif not self._rate:
            self._judge_block(now)
        elif self._background.is_suspected(self._measured, self.sent, self._refused):
            self._check, self.ready_at = BurstCheck(self.sent, self._rate.per_second), now
        else:
            self._measure(_Mark(self._refused_at, self._accepted), now)

    def _send_out_of_turn(self, now: float) -> bool:
        """Take a probe or a part of a check. If those have had their time, act on them instead."""
        check, wait = self._check, 2 * self._lag
        if check and check.goes_on:
            self.sent += 1
            self.ready_at = now + (wait if check.take(now) else 0.0)
        elif check:
            self._conclude(check, now)
            return False
        elif self._probe:
            self._reopen(self._probe, now)
            return bool(self._check) and self._send_out_of_turn(now)
        else:
            self._probe = _Mark(self._refused_at, self.sent - self._refused, now - self._refused_at)
            self.sent += 1
            self.ready_at = now + max(wait, min(1 / self._rate.per_second, 1) if self._rate else 0)
        return True

    def _conclude(self, check: BurstCheck, now: float) -> None:
        self._check = None
        if self._background.confirm(check, self.sent, self._refused):
            self._turn_off(now)

    def _longest_streak(self) -> float:
        """How many refusals in a row are no accident, and make it worth pausing."""
        if not self._rate:
            return max(8, self._background.streak)
        is_settled = self._marks and self._accepted - self._marks[0].accepted >= self._ENOUGH
        within_lag = 2 * self._lag * self._rate.per_second if is_settled else 0
        return max(2 + within_lag, self._background.streak)

    def _close(self, now: float) -> None:
        """The longer the server has refused, the rarer the probes."""
        least = max(1 / self._rate.per_second, 0.02) if self._rate else 0.1
        closed_for = now - self._streak_since if self._probe_was_refused else 0.0
        least = max(least, self._window / 15) if self._growth == 1.0 else least
        pause = max(least, min(1.5 * closed_for, 1 + closed_for / 3))
        self._probes = self._probes + 1 if self._is_closed else 0
        may_be_chance = self._background.may_be_large(self.sent, self._refused)
        if may_be_chance and self._probes < self._QUICK_PROBES:
            pause = min(least, 0.25)
        self._is_closed, self._probe = True, None
        self.ready_at = now + min(pause, self._LONGEST_PAUSE)

    def _reopen(self, mark: _Mark, now: float) -> None:
        self._is_closed, self._probe, self._accepted = False, None, mark.accepted
        # Only a window stays closed for long.
        if self._probe_was_refused and now - self._streak_since > 0.5:
            self._measure_window(mark, now)
        else:
            self._measure(mark, now)
        was_long = self._probe_was_refused and now - self._streak_since > self._LONGEST_PAUSE / 2
        self._check_if_suspected(was_long=was_long)

    def _check_if_suspected(self, *, was_long: bool) -> None:
        """At a high pace, a quota refills so fast that a check could not tell it from chance."""
        background, totals = self._background, (self.sent, self._refused)
        pace = self._rate.per_second if self._rate else math.inf
        if pace < self._LOW_PACE and background.is_suspected_after_pause(
            *totals, was_long=was_long
        ):
            self._check = BurstCheck(self.sent, pace, is_thorough=True)
        background.note_pass(*totals)

    def _measure_window(self, mark: _Mark, now: float) -> None:
        while self._marks and self._marks[-1].at >= self._streak_since - 0.1 - 4 * self._lag:
            self._marks.pop()  # those were the first refusals of this closure
        last, self._last_window = self._last_window, mark
        is_first = not last or mark.at - last.at > 2.2 * self._LONGEST_WINDOW
        if last and not (is_first or self._marks):
            self._marks.append(last)
            self._rate = self._rate or Rate(1.0)
        elif not self._marks and self._history:
            self._rate = None  # the pace came of those refusals too
        start = self._marks[-1] if self._marks else self._start(mark)
        self._window = min(max(now - start.at, self._window), self._LONGEST_WINDOW)
        self._measure(mark, now)
        # Others may have used most of this window, or it was an outage. The next one will tell.
        is_few = mark.accepted - start.accepted < self._ENOUGH / 10
        is_long = now - self._streak_since > self._LONGEST_WINDOW / 4
        if self._rate and ((is_first and (is_few or is_long)) or (is_few and is_long)):
            self._rate.per_second = self._measured = max(self._measured, self._ENOUGH / 10)
            self._growth, self._review_at = 1.0, now + 1

    def _judge_block(self, now: float) -> None:
        """Without a pace: take one up if clearly more is refused than would be at any pace."""
        sent, refused = self.sent - self._block[0], self._refused - self._block[1]
        if sent >= self._ENOUGH and refused > self._background.most_refused(sent):
            self._measure(_Mark(self._refused_at, self.sent - self._refused), now)
        elif sent - refused >= 2 * self._ENOUGH:
            self._background.refine(refused / sent)
            self._block = (self.sent, self._refused)

    def _measure(self, mark: _Mark, now: float) -> None:
        while self._marks and self._marks[-1].accepted >= mark.accepted:
            self._marks.pop()
        if not self._rate:
            self._rate, self._growth = Rate(self._between(self._start(mark), mark)), 0.5
        elif self._marks:
            near, far = (self._before(mark, n * self._ENOUGH) for n in (1, 8))
            if near.at < mark.at - 1:
                self._history.clear()
            recent, steady = self._between(near, mark), self._between(far, mark)
            self._rate.per_second = steady if 0.97 < recent / steady < 1.2 else recent
            # A small bucket overflows during a pause, so the quota may be well above this.
            is_rough = mark.accepted - near.accepted < self._ENOUGH and near.pause
            self._growth = 0.2 if is_rough else self._HEADROOM - 1
        self._marks.append(mark)
        self._measured = self._rate.per_second
        to_measure = min(self._ENOUGH / self._measured, 2 * self._LONGEST_WINDOW)
        self._review_at = now + max(1.1 * self._window, to_measure if self._window < 5 else 0)
        self._block = (self.sent, self._refused)

    def _start(self, end: _Mark) -> _Mark:
        """Where to measure from, when the first refusals come."""
        earliest = self._streak_since - self._LONGEST_WINDOW
        return next((mark for mark in self._history if mark.at >= earliest), end)

    def _before(self, end: _Mark, requests: int) -> _Mark:
        far_enough = (m for m in reversed(self._marks) if end.accepted - m.accepted >= requests)
        return next(far_enough, self._marks[0])

    def _between(self, start: _Mark, end: _Mark) -> float:
        """In doubt this is too high, which costs a few probes, and not a part of the quota."""
        elapsed = max(end.at - start.at, 1e-3)
        elapsed -= min(max(start.pause, end.pause), elapsed / 10)
        rate = max(end.accepted - start.accepted, 1) / elapsed
        return max(rate * self._HEADROOM / (1 - self._background.share), self._SLOWEST)

    def _review(self, now: float) -> None:
        """Nothing has been refused for a while, or there is no pace."""
        self._review_at = now + 1
        if not (rate := self._rate):
            self._history.append(_Mark(now, self.sent - self._refused))
            self._judge_block(now)
            return
        if now - rate.ready_at < 1 and self.sent - self._block[0] >= self._ENOUGH / 10:
            rate.per_second *= 1 + self._growth
            self._growth, self._block = min(3 * self._growth, 1.0), (self.sent, self._refused)
        if now - rate.ready_at > 2 or rate.per_second > 2.5 * self._measured:
            self._marks.clear()  # time without work, or far below the quota, says nothing of it
            self._history.clear()
        if rate.per_second > 100 * self._measured:
            self._turn_off(now)

    def _turn_off(self, now: float) -> None:
        self._rate, self.ready_at, self._is_starting = None, -math.inf, False
        self._marks.clear()
        self._history.clear()
        self._history.append(_Mark(now, self.sent - self._refused))
        self._block, self._review_at = (self.sent, self._refused), now + 1
