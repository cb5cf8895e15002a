"""Describes the games between two models' answers to one prompt, and who won the arena."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct

from checkers.judging.descriptions import OF_VOTES, is_lost, order_of, replies_of, vote_of
from engine.analysis.figures import listed, points
from engine.api.descriptions import (
    Description,
    RunDescription,
    Table,
    Text,
    Vote,
    as_text,
    inputs_in,
    texts_in,
)
from engine.api.records import Estimate, Result, Summary

_SHOWN_ELSEWHERE = (*OF_VOTES, "models", "games", "styles", "battles")
_HEADINGS = ("Model", "Rank", "Win rate", "Controlled for style", "Controlled rank", "Prompts")


class _Standing(Struct):
    model: str
    prompts: int
    win_rate: Estimate
    rank: tuple[int, int]
    style_controlled: Estimate
    style_controlled_rank: tuple[int, int]


def describe(result: Result, data: Any) -> Description:
    detail = result.detail
    votes, models = detail.get("votes", ()), detail.get("models", ())
    # A verdict is about a slot, so only the votes on one order can be compared.
    verdicts = {(tuple(vote["order"]), vote["verdict"]) for vote in votes if not is_lost(vote)}
    share = result.score if result.status == "scored" else None
    return Description(
        verdict=None if share is None else detail.get("verdict"),
        outcome=None if share is None else _winner(models, share),
        reply=replies_of(votes),
        inputs=chain(inputs_in(data, ("answers", "models")), _answers(data)),
        findings=chain(_wins(models, share), texts_in(detail, _SHOWN_ELSEWHERE)),
        votes=(_vote(vote, [models[side] for side in vote["order"]]) for vote in votes),
        is_split=len(verdicts) > len({order for order, _ in verdicts}),
        has_lost_votes=any(map(is_lost, votes)),
        columns={name: data[name] for name in ("models", "answers")} if data else {},
    )


def describe_run(summary: Summary) -> RunDescription:
    if not (ranking := msgspec.convert(summary.detail.get("ranking", []), list[_Standing])):
        return RunDescription()
    return RunDescription(
        answer=_answer(ranking),
        table=Table(_HEADINGS, list(map(_row, ranking))),
        remarks=[note for note in summary.notes if not note.startswith("Possible ranks")],
    )


def _winner(models: Sequence[str], share: float) -> str:
    """`share` is the first model's."""
    return "a tie" if share == 0.5 else f"{models[share < 0.5]} won"


def _vote(vote: Mapping[str, Any], shown: Sequence[str]) -> Vote:
    if is_lost(vote) or "share" not in vote:
        return vote_of(vote, order_of(shown))
    said = f"{_winner(shown, vote['share'])} ({as_text(vote['verdict'])})"
    return vote_of(vote, order_of(shown), Text("vote", said))


def _answers(data: Any) -> Iterator[Text]:
    for model, answer in zip(data["models"], data["answers"], strict=True) if data else ():
        yield Text(f"answer of {model}", answer, is_candidate=True)


def _wins(models: Sequence[str], share: float | None) -> Iterator[Text]:
    if share is not None:
        yield Text("wins", f"{models[0]} {share:.0%}, {models[1]} {1 - share:.0%}")


def _row(each: _Standing) -> list[str | Estimate]:
    plain, controlled = (
        " to ".join(map(str, dict.fromkeys(ranks)))
        for ranks in (each.rank, each.style_controlled_rank)
    )
    return [
        each.model,
        plain,
        each.win_rate,
        each.style_controlled,
        controlled,
        f"{each.prompts:,}",
    ]


def _answer(ranking: Sequence[_Standing]) -> str:
    leader, *others = ranking
    best = round(leader.win_rate.value, 9)
    if len(tied := [each.model for each in ranking if round(each.win_rate.value, 9) == best]) > 1:
        return f"{listed(tied)} tie, with a win rate of {points(best)}."
    close = [each.model for each in others if each.rank[0] == 1]
    lead = f"but its lead over {listed(close)} could be chance" if close else "and its lead is real"
    rivals = [each.model for each in others if each.style_controlled_rank[0] == 1]
    if not rivals:
        controlled = "it is clearly first"
    elif leader.style_controlled_rank[0] > 1:
        controlled = f"it is not first, and {listed(rivals)} may be"
    else:
        controlled = f"it has no clear lead over {listed(rivals)}"
    wins = "most" if len(others) > 1 else f"more than {others[0].model}"
    return f"{leader.model} wins {wins}, {lead}. With style controlled, {controlled}."
