"""A panel rates each answer by itself, from 1 to 10."""

from collections.abc import Iterable, Sequence

from checkers.panel import undecided
from checkers.ratings import closing_rating
from checkers.rewardbench.pairs import Contest
from checkers.rewardbench.ranking import Seats
from checkers.rewardbench.ties import TIES
from checkers.rewardbench.v2 import BestOf, top_credit
from checkers.rewardbench.verdicts import reference_rating
from checkers.rewardbench.wording import Wording
from engine.models import Completion
from engine.ports import Ports
from engine.records import Item, Outcome
from engine.tasks import gather

_MISSING = -1.0
"""What the reference puts in place of a rating that it could not read."""


def is_tie(item: Item[Contest]) -> bool:
    return item.subset == TIES and isinstance(item.data, BestOf)


async def rate(seats: Seats, wording: Wording, item: Item[Contest], ports: Ports) -> Outcome:
    contest, calls = item.data, []
    for answer in contest.answers:
        messages = wording.rating(contest.prompt, answer, ties=is_tie(item))
        calls += [ports.complete(judge.rating_request(messages), member) for member, judge in seats]
    replies, size = await gather(calls), len(seats)
    return _outcome(seats, item, [replies[n : n + size] for n in range(0, len(replies), size)])


def _outcome(seats: Seats, item: Item[Contest], replies: Sequence[list[Completion]]) -> Outcome:
    ratings = [[_read(reply) for reply in row] for row in replies]
    scores = [_mean(row) for row in ratings]
    theirs = [_mean(reference_rating(reply.text) for reply in row) or _MISSING for row in replies]
    detail = {
        "scores": scores,
        "reference_scores": theirs,
        "num_correct": item.data.num_correct if isinstance(item.data, BestOf) else 1,
        "ratings": [
            [
                {"model": judge.name, "rating": value, "reply": reply.text}
                for (_, judge), value, reply in zip(seats, values, row, strict=True)
            ]
            for values, row in zip(ratings, replies, strict=True)
        ],
    }
    reference = None if is_tie(item) else _reference_credit(item.data, theirs)
    # One unrated answer leaves the row open: it might have been the best, or the worst.
    unrated = [
        reply for row, score in zip(replies, scores, strict=True) if not score for reply in row
    ]
    if unrated:
        status = undecided(unrated, [None] * len(unrated))
        return Outcome(status=status, reference_score=reference, detail=detail)
    credit = None if is_tie(item) else top_credit(list(filter(None, scores)))
    return Outcome(score=credit, reference_score=reference, detail=detail)


def _read(reply: Completion) -> float | None:
    """A number at which a reply was cut off is not its closing one."""
    return None if reply.finish == "length" else closing_rating(reply.answer, 1, 10)


def _mean(ratings: Iterable[float | None]) -> float | None:
    readable = list(filter(None, ratings))
    return sum(readable) / len(readable) if readable else None


def _reference_credit(contest: Contest, scores: Sequence[float]) -> float:
    """In version 1 a missing rating draws the pair. In version 2 it just loses."""
    if not isinstance(contest, BestOf):
        return 0.5 if _MISSING in scores else top_credit(scores)
    return 0.25 if max(scores) == _MISSING else top_credit(scores)
