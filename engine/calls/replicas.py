"""The servers that hold one model: which gets a call, and the wait when none can."""

import logging
import random
from collections.abc import Sequence
from time import monotonic

from engine.api.models import ChatModel
from engine.calls.control import RunControl, ServerAway, item_traffic
from engine.calls.retries import Health
from engine.errors import RunStopped
from engine.scheduling.limiter import RateLimiter

log = logging.getLogger("engine")

_FIRST_NOTICE = 1.0
_NOTICE_EVERY = 30.0
_LONGEST_POLL = 0.5
_IF_NO_CAUSE_IS_NAMED = " (if that names no cause, try a lower --max-tokens)"


class Replica:
    """One server, as one run sees it."""

    def __init__(
        self, address: str, model: ChatModel, limiter: RateLimiter, wait_for_server: float
    ) -> None:
        self.address = address
        self.model = model
        self.limiter = limiter
        self.health = Health(wait_for_server)
        self.calls = 0
        """This run's calls that are in flight here, or waiting for their turn to be."""
        self.noticed_at: float | None = None
        """When the user was last told that it is away."""

    @property
    def load(self) -> int:
        """What all runs have in flight here, and what this one is about to send."""
        return self.limiter.quota.in_flight + self.calls - self.health.in_flight


class Replicas:
    """One or more servers. The run stops only when every one of them has been given up."""

    def __init__(self, name: str, replicas: Sequence[Replica], control: RunControl) -> None:
        self._name = name
        self._all = list(replicas)
        self._control = control
        self.only = replicas[0] if len(replicas) == 1 else None

    async def choose(self, failed: Replica | None) -> Replica:
        """Wait for a server that can be tried, which is not `failed` if there is another."""
        started = monotonic()
        while True:
            self.stop_if_given_up()
            now = monotonic()
            if not self._are_given_up and (replica := self._best(failed, now)):
                if replica.health.is_away:
                    replica.health.probed(now)
                return replica
            pause = min(0.05 + (now - started) / 4, _LONGEST_POLL)
            await self._control.tasks.back_off(pause * random.uniform(0.5, 1.0))

    def has_other(self, failed: Replica) -> bool:
        return any(each is not failed and not each.health.fault for each in self._all)

    def is_last(self, replica: Replica) -> bool:
        return all(each is replica or each.health.is_given_up for each in self._all)

    def stop_if_given_up(self) -> None:
        """A request that is still in flight may yet show that its server works."""
        self._control.check()
        if not self._are_given_up or any(map(_may_yet_answer, self._all)):
            return
        stopped = self._cause(max(self._all, key=lambda each: each.health.max_wait))
        for replica in self._all:  # a scorer goes on, with its next rows
            replica.health.reset()
            replica.noticed_at = None
        self._control.progress._waits.pop(self._name, None)
        self._control.stop(stopped)  # at once: the item may still be waiting for its other calls
        raise stopped

    def report(self, replica: Replica, now: float) -> None:
        """Tell the user that the server is away, that it still is, or that it is back."""
        health, name = replica.health, self._title(replica)
        if not health.is_away:
            if replica.noticed_at is not None:
                log.warning("%s is answering again.", name)
                self._control.progress._waits.pop(self._name, None)
                replica.noticed_at = None
        elif not all(each.health.is_away for each in self._all):
            if replica.noticed_at is None:
                log.warning("%s is left out until it answers again: %s", name, health.fault)
                replica.noticed_at = now
        elif health.is_known and not health.is_given_up and now - health.since >= _FIRST_NOTICE:
            self._report_wait(replica, now)

    def _report_wait(self, replica: Replica, now: float) -> None:
        health, waits = replica.health, self._control.progress._waits
        until = max(each.health.since + each.health.max_wait for each in self._all)
        is_due = self._name not in waits or now - (replica.noticed_at or 0.0) >= _NOTICE_EVERY
        waits[self._name] = until
        if is_due:
            replica.noticed_at = now
            log.warning(
                "Waiting up to %.0f s more for %s (--wait-for-server): %s",
                until - now,
                self._title(replica),
                health.fault,
            )

    @property
    def _are_given_up(self) -> bool:
        return all(each.health.is_given_up for each in self._all)

    def _best(self, failed: Replica | None, now: float) -> Replica | None:
        """An item keeps to one server, whose cache holds the start of its prompts."""
        chosen: dict[object, Replica] = item_traffic.get().replicas
        if (home := chosen.get(self)) and home is not failed and not home.health.is_away:
            return home
        usable = [each for each in self._all if each.health.admits(now)]
        if not usable:
            return None
        # A retry is no probe: it would spend its time on servers that are known to be away.
        best = min(usable, key=lambda r: (bool(failed) and r.health.is_away, r is failed, r.load))
        self._all.append(self._all.pop(self._all.index(best)))  # equals take turns
        chosen[self] = best
        return best

    def _title(self, replica: Replica) -> str:
        return self._name if self.only else f"{self._name} at {replica.address}"

    def _cause(self, replica: Replica) -> RunStopped:
        health, name = replica.health, self._title(replica)
        fault = health.fault
        assert fault
        if fault.kind == "no_socket":
            return RunStopped(str(fault))
        if cause := fault.policy.if_none_pass:
            return RunStopped(f"{name}: {cause}, as no request is let in: {fault}")
        if fault.kind == "rejected":
            advice = "" if health.is_known or fault.is_too_large else _IF_NO_CAUSE_IS_NAMED
            return RunStopped(f"{name} is failing every request: {fault}{advice}")
        if fault.policy.is_lasting:
            return RunStopped(f"{name}: {fault}")
        waited = f"; it was given {health.max_wait:.0f} s (--wait-for-server)"
        return ServerAway(f"{name} is failing every request: {fault}{waited * health.is_known}")


def _may_yet_answer(replica: Replica) -> bool:
    fault = replica.health.fault
    return bool(replica.health.in_flight and not (fault and fault.policy.is_certain))
