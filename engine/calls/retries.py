"""When a call is tried again, and when its failure means that the whole server is away."""

import math
import random
from typing import NamedTuple

from engine.calls.wire import Fault, FaultKind

_FIRST_WAIT = 0.1
_GROWTH = 1.6
_LONGEST_WAIT = 8.0

# A timeout is slow and may be paid for, so it uses up retries faster. A 429 costs nothing.
_COST_IN_RETRIES = {"timeout": 4.0, "throttled": 0.2, "no_socket": 0.0}


class Retries:
    """One call's allowance of retries."""

    def __init__(self, allowed: int) -> None:
        self._left = float(allowed)
        self._made = 0
        self.first_failed_at = math.inf

    def wait_after(self, fault: Fault) -> float | None:
        """Seconds until the next attempt, or `None` if there is to be none."""
        if fault.kind == "adapted":
            return 0.0  # bounded: each leaves out one more parameter
        if fault.kind in ("rejected", "forbidden", "unpaid", "unusable") or self._left < 0.1:
            return None
        self._left -= _COST_IN_RETRIES.get(fault.kind, 1.0)
        backoff = min(_FIRST_WAIT * _GROWTH**self._made, _LONGEST_WAIT)
        self._made = min(self._made + 1, 64)
        return (fault.wait or 0.0) + backoff * random.uniform(0.5, 1.0)


class _Evidence(NamedTuple):
    """What it takes for one kind of fault to be laid to the server."""

    failures: int
    """How many in a row, beyond the requests in flight, which may yet be answered."""
    counts_repeats: bool = False
    """Whether one call's failures count again each time. If not, the row may be the cause."""
    max_wait: float | None = None
    """The seconds until the server is given up, if that is not `wait_for_server`."""


_EVIDENCE: dict[FaultKind, _Evidence] = {
    "unreachable": _Evidence(3, counts_repeats=True),
    "unavailable": _Evidence(3, counts_repeats=True),
    "starting": _Evidence(1, counts_repeats=True),
    "unknown": _Evidence(3, counts_repeats=True),  # a proxy's 404, while the server restarts
    "unauthorized": _Evidence(3, counts_repeats=True, max_wait=2.0),
    "broken": _Evidence(4),
    "busy": _Evidence(16),
    "timeout": _Evidence(16),
    "unusable": _Evidence(16),
    "throttled": _Evidence(16, counts_repeats=True, max_wait=120.0),
    "no_socket": _Evidence(16, counts_repeats=True, max_wait=120.0),
    "unpaid": _Evidence(16, max_wait=0.0),
    "forbidden": _Evidence(32, max_wait=0.0),
    "rejected": _Evidence(100, max_wait=0.0),
}
_MORE_IF_TOO_LARGE = 900
_FOR_A_NEW_SERVER = 3.0
_FORGOTTEN_AFTER = 30.0
_SLOWEST_PROBES = 2.0
_MOST_PROBES = 4


class Health:
    """Tells a server that is away from a flaky one, and from rows that fail by themselves.

    While it is away, calls wait and spend no retries, and a few of them go ahead as probes.
    This is arithmetic on the times that it is given.
    """

    def __init__(self, wait_for_server: float) -> None:
        self._wait_for_server = wait_for_server
        self.in_flight = 0
        self.answered_at = -math.inf
        self.answered_as_of = -math.inf
        """When the request of the latest answer was sent."""
        self.is_known = False
        """The server has answered, or said that it is starting, so the address is right."""
        self.reset()

    def reset(self) -> None:
        self.fault: Fault | None = None
        """The latest fault that counts against the server, if nothing was answered since."""
        self.is_away = False
        self.is_given_up = False
        self.since = self.failed_at = -math.inf
        self.max_wait = math.inf
        self._failures = 0
        self._calls: set[Retries] = set()
        self._probe_at = -math.inf

    def answered(self, sent_at: float, now: float) -> None:
        self.answered_at, self.answered_as_of, self.is_known = now, sent_at, True
        # A request that was let in before a key was revoked is still answered afterwards.
        if self.fault and (sent_at >= self.since or not is_about_access(self.fault)):
            self.reset()

    def failed(self, fault: Fault, call: Retries, now: float, *, known_refusals: int = 0) -> None:
        """`known_refusals` counts the rows that are known to be refused for their own sake."""
        is_the_rows = call.first_failed_at < self.answered_at and fault.kind != "unreachable"
        call.first_failed_at = min(call.first_failed_at, now)
        self.is_known |= fault.kind == "starting"
        is_wrong = fault.kind in ("unauthorized", "unknown") and not self.is_known
        if fault.kind == "fatal" or is_wrong:
            self.give_up(fault, now)
        elif fault.is_too_large:
            if not self.is_known:  # if no row at all fits, the cause is a setting
                self._count(fault, call, now, known_refusals + _MORE_IF_TOO_LARGE)
        elif fault.kind in _EVIDENCE and (self.is_away or not is_the_rows):
            self._count(fault, call, now, known_refusals)

    def give_up(self, fault: Fault, now: float) -> None:
        self.since = self.since if self.fault else now
        self.fault, self.failed_at, self.max_wait = fault, now, 0.0
        self.is_away = self.is_given_up = True
        self._probe_at = now + _SLOWEST_PROBES

    def admits(self, now: float) -> bool:
        return not self.is_away or (now >= self._probe_at and self.in_flight < _MOST_PROBES)

    def probed(self, now: float) -> None:
        self._probe_at = now + min(max((now - self.since) / 4, _FIRST_WAIT), _SLOWEST_PROBES)

    def _count(self, fault: Fault, call: Retries, now: float, known_refusals: int) -> None:
        is_stale = now - self.failed_at > _FORGOTTEN_AFTER + ((self.fault and self.fault.wait) or 0)
        if not self.fault or (is_stale and fault.kind not in ("timeout", "throttled")):
            self.reset()
            self.since = now
        self.fault, self.failed_at = fault, now
        self._failures += 1
        evidence = _EVIDENCE[fault.kind]
        if not self.is_away:
            self._calls.add(call)
        count = self._failures if evidence.counts_repeats or not self.is_known else len(self._calls)
        needed = (
            evidence.failures + self.in_flight + (known_refusals if evidence.max_wait == 0 else 0)
        )
        if count >= needed or (self.is_away and evidence.max_wait != 0):
            self.max_wait = self._max_wait(fault, evidence)
            self.is_given_up = now - self.since >= self.max_wait
            # The pace already holds requests back from a server that throttles.
            self.is_away = self.is_given_up or fault.kind not in ("throttled", "no_socket")
            self.probed(now + (fault.wait or 0.0))

    def _max_wait(self, fault: Fault, evidence: _Evidence) -> float:
        if fault.kind == "throttled":
            return max(evidence.max_wait or 0.0, self._wait_for_server) + (fault.wait or 0.0)
        if evidence.max_wait is not None:
            return evidence.max_wait
        return self._wait_for_server if self.is_known else _FOR_A_NEW_SERVER


def is_about_access(fault: Fault) -> bool:
    """Whether the server works, and will not serve us. Waiting does not mend that."""
    return fault.kind in ("fatal", "unauthorized", "forbidden", "unpaid", "rejected")
