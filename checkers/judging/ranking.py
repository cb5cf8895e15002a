"""Asks a panel to pick the best of several answers, in one order or in several."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from string import ascii_uppercase

from msgspec import Struct

from checkers.judging.candidates import Candidates, Order
from checkers.judging.panel import ask_until_settled, decide
from checkers.judging.prompts import Prompts
from checkers.judging.routing import PanelMember
from engine.api.models import Completion
from engine.api.ports import Ports
from engine.tasks import gather

Voters = Sequence[tuple[int, PanelMember]]
"""For each vote, the number of the member who casts it, and that member."""
Reader = Callable[[PanelMember, Completion, str], Hashable | None]
"""Finds a judge's verdict in its reply, given the letters of the answers."""


class Vote(Struct, omit_defaults=True):
    model: str
    verdict: str | None
    reply: str
    conflicting: bool = False
    """The reply's markers do not all name the same answer. It has a verdict only if it settled."""
    order: Order | None = None
    """Given only when the judge saw more than one."""


class Ranking(Struct, frozen=True):
    """A panel's votes on one set of candidates. Each list goes by order, and then by voter."""

    replies: list[Completion]
    votes: list[Vote]
    winners: list[int | None]
    """For each order, the candidate that the panel picked, or `None` if it had no verdict."""
    unasked: int = 0
    """The votes that could not have changed a verdict, and so are missing from the lists."""


async def ask_for_ranking(
    voters: Voters, prompts: Prompts, candidates: Candidates, orders: Sequence[Order], ports: Ports
) -> Ranking:
    calls = [
        ports.complete(
            judge.ranking_request(prompts.ranking(judge.modifier, candidates, order)), member
        )
        for order in orders
        for member, judge in voters
    ]
    letters, size = ascii_uppercase[: len(orders[0])], len(voters)
    if len(calls) == 1:  # as in most sweeps, and there is nothing to count
        vote = _vote(voters[0][1], reply := await calls[0], letters, None)
        winner = None if vote.verdict is None else orders[0][letters.index(vote.verdict)]
        return Ranking([reply], [vote], [winner])
    ranking = Ranking(await gather(calls), [], [])
    for turn, order in enumerate(orders):
        for (_, judge), reply in zip(voters, ranking.replies[turn * size :], strict=False):
            ranking.votes.append(_vote(judge, reply, letters, order if len(orders) > 1 else None))
        verdict = decide([vote.verdict for vote in ranking.votes[-size:]])
        ranking.winners.append(None if verdict is None else order[letters.index(verdict)])
    return ranking


async def ask_lazily_for_ranking(
    voters: Voters,
    prompts: Prompts,
    candidates: Candidates,
    orders: Sequence[Order],
    ports: Ports,
    *other_readers: Reader,
) -> Ranking:
    """The same winners from fewer votes. The verdicts of `other_readers` stay the same too."""
    letters = ascii_uppercase[: len(orders[0])]

    async def ask(
        order: Order, voter: tuple[int, PanelMember]
    ) -> tuple[PanelMember, Completion, Vote]:
        member, judge = voter
        request = judge.ranking_request(prompts.ranking(judge.modifier, candidates, order))
        reply = await ports.complete(request, member)
        return judge, reply, _vote(judge, reply, letters, order if len(orders) > 1 else None)

    def read_with(reader: Reader, cast: tuple[PanelMember, Completion, Vote]) -> Hashable | None:
        return reader(cast[0], cast[1], letters)

    others = [partial(read_with, reader) for reader in other_readers]
    polls = await gather(
        ask_until_settled(voters, partial(ask, order), lambda cast: cast[2].verdict, *others)
        for order in orders
    )
    verdicts = [decide(vote.verdict for _, _, vote in poll) for poll in polls]
    return Ranking(
        replies=[reply for poll in polls for _, reply, _ in poll],
        votes=[vote for poll in polls for _, _, vote in poll],
        winners=[
            None if verdict is None else order[letters.index(verdict)]
            for order, verdict in zip(orders, verdicts, strict=True)
        ],
        unasked=len(voters) * len(orders) - sum(map(len, polls)),
    )


def _vote(judge: PanelMember, reply: Completion, letters: str, order: Order | None) -> Vote:
    verdict, conflicting = judge.reader(reply.answer, letters, reply.finish == "stop")
    return Vote(judge.name, verdict, reply.text, conflicting, order)
