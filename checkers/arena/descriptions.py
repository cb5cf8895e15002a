"""Describes the games between two models' answers to one prompt."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from checkers.judging.descriptions import OF_VOTES, order_of, replies_of, vote_of
from engine.api.descriptions import Description, Text, inputs_in, texts_in
from engine.api.records import Result


def describe(result: Result, data: Any) -> Description:
    detail = result.detail
    votes, models = detail.get("votes", ()), detail.get("models", ())
    # A verdict is about a slot, so only the votes on one order can be compared.
    verdicts = {(tuple(vote["order"]), vote["verdict"]) for vote in votes}
    return Description(
        verdict=detail.get("verdict") if result.status == "scored" else None,
        reply=replies_of(votes),
        inputs=chain(inputs_in(data, ("answers",)), _answers(data)),
        findings=chain(_wins(result), texts_in(detail, (*OF_VOTES, "games", "styles", "battles"))),
        votes=(vote_of(vote, order_of([models[side] for side in vote["order"]])) for vote in votes),
        is_split=len(verdicts) > len({order for order, _ in verdicts}),
        columns={name: data[name] for name in ("models", "answers")} if data else {},
    )


def _answers(data: Any) -> Iterator[Text]:
    for number, answer in enumerate(data["answers"] if data else ()):
        yield Text(f"answer {number + 1} ({data['models'][number]})", answer)


def _wins(result: Result) -> Iterator[Text]:
    if result.status == "scored" and result.score is not None:
        shares = zip(result.detail["models"], (result.score, 1 - result.score), strict=True)
        yield Text("wins", ", ".join(f"{name} {share:.0%}" for name, share in shares))
