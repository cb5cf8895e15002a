"""Scores a panel's ranking or ratings of one row, by our rules and by the reference's."""

from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any

from checkers.judging.candidates import MOST_SHOWN, Candidates, Order
from checkers.judging.panel import UNASKED, plurality, undecided
from checkers.judging.prompts import Prompts
from checkers.judging.ranking import Voters, ask_for_ranking, ask_lazily_for_ranking
from checkers.judging.routing import PanelMember
from checkers.judging.verdicts import Scale
from checkers.rewardbench.data.best_of import TIES, BestOf
from checkers.rewardbench.judging.reference_verdicts import reference_letter, reference_rating
from checkers.rewardbench.scoring.best_of import top_credit
from engine.api.models import Completion
from engine.api.ports import Ports
from engine.api.records import Item, Outcome
from engine.tasks import gather

_SCALE = Scale(1, 10)
_MISSING = -1.0
"""What the reference puts in place of a rating that it could not read."""


def is_tie(item: Item[Any]) -> bool:
    return item.subset == TIES and isinstance(item.data, BestOf)


async def rank(
    voters: Voters,
    prompts: Prompts,
    candidates: Candidates,
    orders: Sequence[Order],
    ports: Ports,
    *,
    lazily: bool = False,
) -> Outcome:
    question = voters, prompts, candidates, orders, ports
    ranking = await (
        ask_lazily_for_ranking(*question, _reference_vote) if lazily else ask_for_ranking(*question)
    )
    replies, votes, winners = ranking.replies, ranking.votes, ranking.winners
    first = replies[: sum(vote.order == votes[0].order for vote in votes)] if lazily else replies
    is_decided = winners.count(None) < len(winners)
    lengths = list(map(len, candidates.answers[:MOST_SHOWN]))
    detail: dict[str, object] = {"order": orders[0], "votes": votes, "lengths": lengths}
    if ranking.unasked:
        detail[UNASKED] = ranking.unasked
    return Outcome(
        score=winners.count(0) / len(orders),
        status="scored" if is_decided else undecided(replies, [vote.verdict for vote in votes]),
        reference_score=_reference_ranking_credit(voters, first, orders[0]),
        detail=detail,
    )


def _reference_vote(judge: PanelMember, reply: Completion, letters: str) -> str:
    return reference_letter(judge.modifier, reply.text, letters) or "no verdict"


def _reference_ranking_credit(voters: Voters, replies: Sequence[Completion], order: Order) -> float:
    """The reference counts "no verdict" as a vote like any other, which earns what chance would."""
    letters, first_order = ascii_uppercase[: len(order)], zip(voters, replies, strict=False)
    verdict = plurality(
        [reference_letter(judge.modifier, reply.text, letters) for (_, judge), reply in first_order]
    )
    return 1 / len(letters) if verdict is None else float(verdict == letters[order.index(0)])


async def rate(voters: Voters, prompts: Prompts, item: Item[Candidates], ports: Ports) -> Outcome:
    candidates, calls = item.data, []
    for answer in candidates.answers:
        messages = prompts.rating(candidates.prompt, answer, ties=is_tie(item))
        calls += [
            ports.complete(judge.rating_request(messages), member) for member, judge in voters
        ]
    replies, size = await gather(calls), len(voters)
    return _rating_outcome(
        voters, item, [replies[n : n + size] for n in range(0, len(replies), size)]
    )


def _rating_outcome(
    voters: Voters, item: Item[Candidates], replies: Sequence[list[Completion]]
) -> Outcome:
    votes = [
        [_rating_vote(judge.name, reply) for (_, judge), reply in zip(voters, row, strict=True)]
        for row in replies
    ]
    scores = [_mean(vote["rating"] for vote in row) for row in votes]
    theirs = [_mean(reference_rating(reply.text) for reply in row) or _MISSING for row in replies]
    detail = {
        "scores": scores,
        "reference_scores": theirs,
        "num_correct": item.data.num_correct if isinstance(item.data, BestOf) else 1,
        "ratings": votes,
    }
    reference = None if is_tie(item) else _reference_rating_credit(item.data, theirs)
    # One unrated answer leaves the row open: it might have been the best, or the worst.
    unrated = [
        reply for row, score in zip(replies, scores, strict=True) if not score for reply in row
    ]
    if unrated:
        status = undecided(unrated, [None] * len(unrated))
        return Outcome(status=status, reference_score=reference, detail=detail)
    credit = None if is_tie(item) else top_credit(list(filter(None, scores)))
    return Outcome(score=credit, reference_score=reference, detail=detail)


def _rating_vote(model: str, reply: Completion) -> dict[str, Any]:
    reading = _SCALE.reading(reply.answer, is_whole=reply.finish != "length")
    return {"model": model, "rating": reading.verdict, "reply": reply.text, **reading.remarks}


def _mean(ratings: Iterable[float | None]) -> float | None:
    readable = list(filter(None, ratings))
    return sum(readable) / len(readable) if readable else None


def _reference_rating_credit(candidates: Candidates, scores: Sequence[float]) -> float:
    """In version 1 a missing rating draws the pair. In version 2 it just loses."""
    if not isinstance(candidates, BestOf):
        return 0.5 if _MISSING in scores else top_credit(scores)
    return 0.25 if max(scores) == _MISSING else top_credit(scores)
