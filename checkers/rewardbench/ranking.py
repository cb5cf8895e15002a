"""A panel picks the best of several answers."""

from collections.abc import Sequence
from string import ascii_uppercase

from msgspec import Struct

from checkers.panel import decide, plurality, undecided
from checkers.rewardbench.judges import Judge
from checkers.rewardbench.pairs import Contest
from checkers.rewardbench.wording import Order, Wording
from engine.digests import digest
from engine.models import Completion
from engine.ports import Ports
from engine.records import Item, Outcome
from engine.tasks import gather

Seats = Sequence[tuple[int, Judge]]
"""For each vote, the member who casts it, by number and in person."""

_MOST_SHOWN = 4


class Vote(Struct, omit_defaults=True):
    model: str
    verdict: str | None
    reply: str
    conflicting: bool = False
    """The reply's markers do not all name the same answer."""
    order: Order | None = None
    """Given only when the judge saw more than one."""


def placements(seed: int, item: Item[Contest], *, every: bool) -> list[Order]:
    """The correct answer trades places with one drawn slot, or with each in turn from that one."""
    size = min(len(item.data.answers), _MOST_SHOWN)
    drawn = int(digest((seed, item.id)), 16) % size
    orders = []
    for step in range(size if every else 1):
        order, slot = list(range(size)), (drawn + step) % size
        order[0], order[slot] = slot, 0
        orders.append(order)
    return orders


async def rank(
    seats: Seats, wording: Wording, contest: Contest, orders: Sequence[Order], ports: Ports
) -> Outcome:
    calls = [
        ports.complete(
            judge.ranking_request(wording.ranking(judge.modifier, contest, order)), member
        )
        for order in orders
        for member, judge in seats
    ]
    return _outcome(seats, contest, orders, await gather(calls))


def _outcome(
    seats: Seats, contest: Contest, orders: Sequence[Order], replies: Sequence[Completion]
) -> Outcome:
    letters, size = ascii_uppercase[: len(orders[0])], len(seats)
    votes: list[Vote] = []
    wins, is_decided = 0, False
    for turn, order in enumerate(orders):
        for (_, judge), reply in zip(seats, replies[turn * size :], strict=False):
            votes.append(_vote(judge, reply, letters, order if len(orders) > 1 else None))
        verdict = decide([vote.verdict for vote in votes[-size:]])
        wins += verdict == letters[order.index(0)]
        is_decided |= verdict is not None
    lengths = list(map(len, contest.answers[:_MOST_SHOWN]))
    return Outcome(
        score=wins / len(orders),
        status="scored" if is_decided else undecided(replies, [vote.verdict for vote in votes]),
        reference_score=_reference_credit(seats, replies, letters, orders[0]),
        detail={"order": orders[0], "votes": votes, "lengths": lengths},
    )


def _vote(judge: Judge, reply: Completion, letters: str, order: Order | None) -> Vote:
    found = judge.reader.markers(reply.answer, letters)
    return Vote(judge.name, found[-1] if found else None, reply.text, len(set(found)) > 1, order)


def _reference_credit(
    seats: Seats, replies: Sequence[Completion], letters: str, order: Order
) -> float:
    """There, "no verdict" is a vote like any other, and earns what chance would."""
    first_round = zip(seats, replies, strict=False)
    verdict = plurality(
        [judge.reader.reference(reply.text, letters) for (_, judge), reply in first_round]
    )
    return 1 / len(letters) if verdict is None else float(verdict == letters[order.index(0)])
