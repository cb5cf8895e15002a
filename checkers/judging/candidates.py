"""Answers that a judge chooses among, and the order in which it is shown them."""

from msgspec import UNSET, Struct, UnsetType

from engine.api.models import Message
from engine.api.records import Item
from engine.digests import digest

MOST_SHOWN = 4

Order = list[int]
"""For each slot, the candidate shown there. Candidate 0 is the correct one."""


class _OwnTurns(Struct, frozen=True, kw_only=True):
    whole: list[list[Message]] | UnsetType = UNSET
    """Each candidate's conversation, where they differ in more than their last turn.

    Its answer is then all of its own turns, as text. Unset, this leaves an item's digest as it is.
    """


class Candidates(_OwnTurns, frozen=True):
    """A conversation so far, and candidates for its next turn. The correct ones come first."""

    prompt: list[Message]
    answers: list[str]

    def conversations(self) -> list[list[Message]]:
        return self.whole or [
            [*self.prompt, Message("assistant", answer)] for answer in self.answers
        ]


def placements(seed: int, item: Item[Candidates], *, every: bool) -> list[Order]:
    """The orders to show: the correct answer in one seeded slot or, with `every`, in each."""
    size = min(len(item.data.answers), MOST_SHOWN)
    drawn = int(digest((seed, item.known_as)), 16) % size
    orders = []
    for step in range(size if every else 1):
        order, slot = list(range(size)), (drawn + step) % size
        order[0], order[slot] = slot, 0
        orders.append(order)
    return orders
