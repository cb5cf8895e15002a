"""Tells a content policy's refusal of one request from its block of the whole account.

A refusal is saved as the model's answer for good, so it needs a later request to have passed.
"""

from collections.abc import Awaitable, Callable
from time import monotonic

from engine.api.models import Completion
from engine.api.records import FREE
from engine.calls.control import RunControl
from engine.calls.replicas import Replica
from engine.calls.wire import Fault

SUSPICIOUS = 8
"""So many refusals with no answer between them may well be a block of the account."""

_POLL = 0.02


def refusal_for(fault: Fault) -> Completion:
    return Completion("", "refusal", usage=FREE, blocked=str(fault))


class Blocks:
    def __init__(self, control: RunControl, try_harmless: Callable[[], Awaitable[None]]) -> None:
        self._control = control
        self._try_harmless = try_harmless
        self._waiting = 0
        self._is_trying = False
        self._passed_as_of = self._suspicious_at = -1.0

    async def was_in_doubt(self, replica: Replica) -> bool:
        """Wait until a later request has passed, and say whether a block may have ended since."""
        blocked_at = monotonic()
        self._waiting += 1
        if self._waiting >= SUSPICIOUS:
            self._suspicious_at = blocked_at
        try:
            while max(replica.health.answered_as_of, self._passed_as_of) < blocked_at:
                await self._control.tasks.back_off(_POLL)  # which lets another item start
                self._control.check()
                is_due = self._waiting >= SUSPICIOUS or not replica.calls
                if is_due and not self._is_trying and replica.health.answered_as_of < blocked_at:
                    await self._try()
        finally:
            self._waiting -= 1
        return self._suspicious_at >= blocked_at

    async def _try(self) -> None:
        self._is_trying, sent_at = True, monotonic()
        try:
            await self._try_harmless()
            self._control.check()
            self._passed_as_of = sent_at
        finally:
            self._is_trying = False
