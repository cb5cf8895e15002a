"""Tells refusals that come at any pace from those of a quota."""

import math
from collections import deque


class BurstCheck:
    """Rounds of a few requests at once. A quota that refuses one of them takes none behind it."""

    DECISIVE = 1.8
    _ROUND = 6
    _MOST_ROUNDS = 4

    def __init__(self, after: int, per_second: float, *, is_thorough: bool = False) -> None:
        self.is_thorough = is_thorough
        self._after = after
        self._per_second = per_second
        self._times: list[float] = []
        self.refused: set[int] = set()

    @property
    def sent(self) -> int:
        return len(self._times)

    @property
    def goes_on(self) -> bool:
        """Another round follows while the outcome is open, and a pause loses little.

        A thorough check allows for so large a share that whole rounds are refused by chance.
        """
        if not self.sent or self.sent % self._ROUND:
            return True
        if self.is_thorough:
            is_open = self.refused and self.passed < self.DECISIVE
            return bool(is_open) and self.sent < self._MOST_ROUNDS * self._ROUND * (
                1 + (self.passed > 0.5)
            )
        is_mixed = 0 < len(self.refused) < self.sent and self.passed < self.DECISIVE
        is_worth_it = self.passed > 0.5 or self._per_second < 10 * self._ROUND
        return bool(is_mixed and is_worth_it) and self.sent < self._MOST_ROUNDS * self._ROUND

    @property
    def passed(self) -> float:
        """How many more were accepted behind a refusal than a quota would have let by."""
        return sum(map(self._passed_in, range(0, self.sent, self._ROUND)))

    def take(self, now: float) -> bool:
        """Whether this request ends a round."""
        self._times.append(now)
        return not self.sent % self._ROUND

    def refuse(self, number: int) -> None:
        if number > self._after:
            self.refused.add(number - self._after - 1)

    def _passed_in(self, start: int) -> float:
        end = start + self._ROUND
        if not (refused := self.refused.intersection(range(start, end))):
            return 0
        refilled = self._per_second * (self._times[end - 1] - self._times[min(refused)])
        return max(end - min(refused) - len(refused) - 2 * refilled, 0)


class BackgroundShare:
    """The share of requests that is refused at any pace.

    A quota accepts as much when less is sent. So if refusals go on while the pace keeps falling,
    they may have another cause, which a `BurstCheck` then decides.
    """

    _MOST = 0.9
    _PASSES = 4

    def __init__(self) -> None:
        self.share = 0.0
        self._refusals = 0
        self._highest = 0.0
        self._since = self._suspected_since = (0, 0)
        self._passes = deque([(0, 0)], maxlen=self._PASSES + 1)
        """The totals at each time that a request was accepted between refusals."""
        self._passes_to_wait = 0
        self._vain_checks = 0

    @property
    def streak(self) -> float:
        """The most refusals in a row that this share gives by chance."""
        return math.log(1e-5) / math.log(self.share) if self.share else 0

    def most_refused(self, sent: int) -> float:
        expected = sent * self.share
        return (
            expected + 4 * math.sqrt(expected * (1 - self.share)) + max(0.04 * (sent - expected), 2)
        )

    def is_suspected(self, per_second: float, sent: int, refused: int) -> bool:
        """Call it for each refusal that moves the pace, with the totals so far."""
        self._refusals += 1
        self.share *= 0.98  # so that a mistake does not last
        if per_second > self._highest:
            self._highest, self._refusals, self._since = per_second, 0, (sent, refused)
        is_dense = self._refusals >= 8 and refused - self._since[1] > (sent - self._since[0]) / 3
        if not is_dense and (self._refusals < 3 or per_second > 0.75 * self._highest):
            return False
        self._highest, self._suspected_since = 0.0, self._since
        return True

    def note_pass(self, sent: int, refused: int) -> None:
        self._passes.append((sent, refused))

    def may_be_large(self, sent: int, refused: int) -> bool:
        return self.share > 0.5 or (self._vain_checks < 2 and self._is_mixed(sent, refused))

    def is_suspected_after_pause(self, sent: int, refused: int, *, was_long: bool) -> bool:
        """A large share gives refusals in a row, which `is_suspected` never hears of.

        A check costs a real quota little after a long pause, when it has room again.
        """
        is_suspected = self._is_mixed(sent, refused) or (was_long and self._is_dense(sent, refused))
        self._suspected_since = self._passes[0]
        self._passes_to_wait -= is_suspected
        return is_suspected and self._passes_to_wait < 0

    def _is_mixed(self, sent: int, refused: int) -> bool:
        """Whether requests keep passing, and yet most are refused. A quota's pace ends that."""
        return len(self._passes) > self._PASSES and self._is_dense(sent, refused)

    def _is_dense(self, sent: int, refused: int) -> bool:
        sent_then, refused_then = self._passes[0]
        return refused - refused_then > (sent - sent_then) / 2

    def confirm(self, check: BurstCheck, sent: int, refused: int) -> bool:
        sent_then, refused_then = self._suspected_since
        share = (refused - refused_then) / (sent - sent_then)
        # A small share is too rare to show in a check, but a quota would have refused most of it.
        is_found = check.passed >= check.DECISIVE or (len(check.refused) < 2 and share < 0.15)
        if is_found:
            in_check = (len(check.refused) + 1) / (check.sent + 1)
            # Too low a share brings the pace down again, and one too high is soon refined.
            found = (
                max(share, in_check, self.share) if len(check.refused) > 1 else min(share, in_check)
            )
            self.share, self._vain_checks = min(found, self._MOST), 0
        elif check.is_thorough and check.refused:
            self._vain_checks += 1
            self._passes_to_wait = 2 * 3 ** (self._vain_checks - 1)
        return is_found

    def refine(self, share: float) -> None:
        if self.share:
            self.share += min((min(share, self._MOST) - self.share) / 4, 0.03)
