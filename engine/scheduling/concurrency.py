"""Finds how many requests a server that queues should have at once."""

import math


class ConcurrencyLimit:
    """Keeps a server's queue short enough for replies to come well within the timeout.

    A request waits for as long as it takes to answer all that are in flight (Little's law). When
    that nears the timeout, the limit is cut. If fewer replies come as a result, the server was
    slow and not queueing: the cut is undone, and the next is put off ever longer.
    """

    _ENOUGH = 30  # replies, to measure a rate by

    def __init__(self) -> None:
        self.limit = math.inf
        self._cut_at = -math.inf
        self._since = self._review_at = -math.inf
        self._answers = 0
        self._waited = 0.0
        self._is_draining = False
        self._fastest = math.inf
        self._vain_cuts = 0
        self._no_cut_until = -math.inf
        self._before: tuple[float, int, float] | None = None  # the limit, in flight, and the rate

    def answered(self, latency: float, now: float, in_flight: int, timeout: float) -> None:
        self._answers += 1
        self._waited += latency
        if latency < self._fastest:
            self._fastest = latency
        if now >= self._review_at:
            self._review(now, in_flight, timeout)

    def timed_out(self, sent_at: float, now: float, in_flight: int, timeout: float) -> bool:
        self._no_cut_until = min(self._no_cut_until, now + timeout)
        if self._answers and now >= self._review_at:
            self._review(now, in_flight, timeout)
        return sent_at < self._cut_at

    def _review(self, now: float, in_flight: int, timeout: float) -> None:
        elapsed = now - self._since
        is_measured = elapsed < 2 * timeout and not self._is_draining
        enough = max(self._ENOUGH, self.limit if self._before else 0)
        if (
            is_measured
            and self._answers < enough
            and elapsed < timeout / (1 if self._before else 2)
        ):
            return
        if is_measured and self._before:
            self._judge_cut(self._answers / elapsed, now, timeout)
        elif is_measured:
            self._adjust(self._answers / elapsed, now, in_flight, timeout)
        self._since, self._review_at, self._answers = now, now + timeout / 5, 0
        self._waited, self._is_draining = 0.0, in_flight > self.limit

    def _adjust(self, rate: float, now: float, in_flight: int, timeout: float) -> None:
        fitting = math.ceil(rate * max(timeout / 3, 1.25 * self._fastest))
        # The first replies are the quick ones, and their rate says little of the server's.
        is_steady = self._waited / self._answers >= min(in_flight / rate, timeout) / 2
        if in_flight > 1.25 * fitting + 1 and is_steady and now >= self._no_cut_until:
            self._before = (self.limit, in_flight, rate)
            self.limit, self._cut_at = fitting, now
        elif fitting > self.limit:
            self.limit = min(fitting, 2 * self.limit)

    def _judge_cut(self, rate: float, now: float, timeout: float) -> None:
        assert self._before
        (limit, in_flight, rate_before), self._before = self._before, None
        if rate < rate_before * (self.limit / in_flight) ** (1 / 3):
            self._vain_cuts = min(self._vain_cuts + 1, 8)
            self.limit, self._no_cut_until = limit, now + timeout * 5**self._vain_cuts
