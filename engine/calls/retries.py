"""When a call is tried again, and when its failure means that the whole server is away."""

import math
import random

from engine.calls.wire import Fault

_FIRST_WAIT = 0.1
_GROWTH = 1.6
_LONGEST_WAIT = 8.0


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
        if (cost := fault.policy.retries) is None or self._left < 0.1:
            return None
        self._left -= cost
        backoff = min(_FIRST_WAIT * _GROWTH**self._made, _LONGEST_WAIT)
        self._made = min(self._made + 1, 64)
        return (fault.wait or 0.0) + backoff * random.uniform(0.5, 1.0)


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
        if self.fault and (sent_at >= self.since or not self.fault.policy.is_about_access):
            self.reset()

    def failed(self, fault: Fault, call: Retries, now: float, *, known_refusals: int = 0) -> None:
        """`known_refusals` counts the rows that are known to be refused for their own sake."""
        is_the_rows = call.first_failed_at < self.answered_at and fault.kind != "unreachable"
        call.first_failed_at = min(call.first_failed_at, now)
        self.is_known |= fault.kind == "starting"
        if fault.kind == "fatal" or (fault.policy.is_lasting and not self.is_known):
            self.give_up(fault, now)
        elif fault.is_too_large:
            if not self.is_known:  # if no row at all fits, the cause is a setting
                self._count(fault, call, now, known_refusals + _MORE_IF_TOO_LARGE)
        elif fault.policy.failures and (self.is_away or not is_the_rows):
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
        if not self.fault or (is_stale and not fault.policy.is_slow):
            self.reset()
            self.since = now
        self.fault, self.failed_at = fault, now
        self._failures += 1
        policy = fault.policy
        if not self.is_away:
            self._calls.add(call)
        count = self._failures if policy.counts_repeats or not self.is_known else len(self._calls)
        needed = (policy.failures or 0) + self.in_flight + known_refusals * policy.is_refusal
        if count >= needed or (self.is_away and not policy.is_refusal):
            self.max_wait = self._max_wait(fault)
            self.is_given_up = now - self.since >= self.max_wait
            self.is_away = self.is_given_up or not policy.is_paced
            self.probed(now + (fault.wait or 0.0))

    def _max_wait(self, fault: Fault) -> float:
        own = fault.policy.max_wait
        if fault.kind == "throttled":
            return max(own or 0.0, self._wait_for_server) + (fault.wait or 0.0)
        if own is not None:
            return own
        return self._wait_for_server if self.is_known else _FOR_A_NEW_SERVER
