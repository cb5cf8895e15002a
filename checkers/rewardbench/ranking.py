"""A panel picks the best of several answers."""

from collections.abc import Sequence
from string import ascii_uppercase

from msgspec import Struct

from checkers.panel import Panel, decide, plurality, undecided
from checkers.rewardbench.pairs import Contest
from checkers.rewardbench.prompts import ranking_messages
from checkers.rewardbench.verdicts import markers, reference_verdict
from engine.models import Completion
from engine.ports import Ports
from engine.records import Item, Outcome, digest
from engine.tasks import gather

Order = list[int]
"""For each slot, the candidate shown there. Candidate 0 is the correct one."""

MAX_TOKENS = 2048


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
    size = len(item.data.answers)
    drawn = int(digest((seed, item.id)), 16) % size
    orders = []
    for step in range(size if every else 1):
        order, slot = list(range(size)), (drawn + step) % size
        order[0], order[slot] = slot, 0
        orders.append(order)
    return orders


async def rank(panel: Panel, contest: Contest, orders: Sequence[Order], ports: Ports) -> Outcome:
    calls = []
    for order in orders:
        messages = ranking_messages(contest.prompt, [contest.answers[shown] for shown in order])
        request = panel.request(messages, temperature=0.0, max_tokens=MAX_TOKENS)
        calls += [ports.complete(request, member) for member in panel.seats]
    return _outcome(panel, contest, orders, await gather(calls))


def _outcome(
    panel: Panel, contest: Contest, orders: Sequence[Order], replies: Sequence[Completion]
) -> Outcome:
    letters, size = ascii_uppercase[: len(contest.answers)], len(panel.seats)
    votes: list[Vote] = []
    wins, is_decided = 0, False
    for turn, order in enumerate(orders):
        for member, reply in zip(panel.seats, replies[turn * size :], strict=False):
            shown = order if len(orders) > 1 else None
            votes.append(_vote(panel.member_names[member], reply, letters, shown))
        verdict = decide([vote.verdict for vote in votes[-size:]])
        wins += verdict == letters[order.index(0)]
        is_decided |= verdict is not None
    return Outcome(
        score=wins / len(orders),
        status="scored" if is_decided else undecided(replies, [vote.verdict for vote in votes]),
        reference_score=_reference_credit(replies[:size], letters, orders[0]),
        detail={"order": orders[0], "votes": votes, "lengths": list(map(len, contest.answers))},
    )


def _vote(model: str, reply: Completion, letters: str, order: Order | None) -> Vote:
    found = markers(reply.answer, letters)
    return Vote(model, found[-1] if found else None, reply.text, len(set(found)) > 1, order)


def _reference_credit(replies: Sequence[Completion], letters: str, order: Order) -> float:
    """There, "no verdict" is a vote like any other, and earns what chance would."""
    verdict = plurality([reference_verdict(reply.text, letters) for reply in replies])
    return 1 / len(letters) if verdict is None else float(verdict == letters[order.index(0)])
