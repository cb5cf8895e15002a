"""What a run has open while it evaluates items."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec import Struct

from engine.api.models import JointRewardModel, RewardModel
from engine.api.python import Python
from engine.api.records import Item, Outcome
from engine.api.sandbox import Sandbox
from engine.calls.billing import Billing, Budget
from engine.calls.control import RunControl
from engine.calls.members import Member
from engine.calls.senders import Sender
from engine.running.answers import SharedAnswers
from engine.running.plan import Plan
from engine.running.replies import ReplyReader
from engine.scheduling.cpu import CpuQueue
from engine.storage.calls import Calls
from engine.storage.folder import Store


class Context(Struct, frozen=True):
    plan: Plan
    control: RunControl
    store: Store
    budgets: Sequence[Budget] = ()
    reusable: Calls | None = None
    """The calls of the run that `reuse` names."""
    answers: SharedAnswers | None = None
    is_command: bool = False
    saves_errors: bool = True
    """Otherwise an item that fails is left without a result, for a later pass."""

    def billing(self, member: Member) -> Billing:
        return Billing(
            member.name,
            member.price,
            self.budgets,
            self.store.calls.add_reservation,
            member.costs,
            price_of=member.price_of,
        )


class OpenChat(Struct, frozen=True):
    member: Member
    known_as: str
    """What stands for the model in the keys of its calls."""
    sender: Sender
    reader: ReplyReader


class Services(Struct, kw_only=True):
    """What answers the calls that have no saved reply, and what runs the benchmark's code."""

    evaluate: Callable[[Item[Any], Any], Awaitable[Outcome]]
    """Takes an item and its ports. A failure of the item becomes its outcome."""
    chat: Sequence[OpenChat] = ()
    reward: RewardModel | JointRewardModel | None = None
    sandbox: Sandbox | None = None
    cpu: CpuQueue | None = None
    python: Python | None = None


Backend = Callable[[Context], AbstractAsyncContextManager[Services]]
"""Opens the services, and sets how many items the run's pool works on at a time."""
