"""Describes a panel's votes, and the answers that it chose among."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from engine.api.descriptions import (
    Description,
    Text,
    Vote,
    as_text,
    describe_plainly,
    inputs_in,
    mark_of,
)
from engine.api.records import Result

Fields = Mapping[str, Any]

OF_VOTES = ("votes", "ratings", "order", "lengths", "verdict", "criteria")
"""The parts of a result's `detail` that its votes show."""

_NOT_FOR_READERS = ("answers", "whole", "kind", "role", "num_correct")


def describe_candidates(result: Result, data: Any) -> Description:
    """For an item whose data is `Candidates`, judged by votes, by ratings or by scores."""
    detail, verdict = result.detail, None
    votes: list[tuple[str, Fields]] = [("", vote) for vote in detail.get("votes", ())]
    for number, of_answer in enumerate(detail.get("ratings", ()), 1):
        votes += [(f"answer {number}", vote) for vote in of_answer]
    if result.status == "scored" and result.score is not None:
        verdict = "chosen" if result.score == 1 else "split" if result.score else "rejected"
    picks = [_pick(vote, detail) for vote in detail.get("votes", ()) if not is_lost(vote)]
    has_lost_votes = any(is_lost(vote) for _, vote in votes)
    # It is short of full credit only for the lost votes, and the judge was never wrong.
    is_unproven = has_lost_votes and verdict == "split" and set(picks) == {0}
    return replace(
        describe_plainly(result, None, (*OF_VOTES, "num_correct")),
        mark=None if is_unproven else mark_of(result),
        verdict=verdict,
        outcome="right where read" if is_unproven else None if verdict == "split" else "",
        reply=replies_of(vote for _, vote in votes),
        inputs=chain(inputs_in(data, _NOT_FOR_READERS), _answers(data)),
        votes=(_on_candidates(about, vote, detail) for about, vote in votes),
        is_split=len(set(map(str, picks))) > 1,
        has_lost_votes=has_lost_votes,
        columns={"rewards": detail["scores"]} if "scores" in detail else {},
    )


def is_lost(vote: Fields) -> bool:
    return vote.get("verdict", vote.get("rating")) is None


def replies_of(votes: Iterable[Fields]) -> str:
    return "\n\n".join([vote.get("reply", "") for vote in votes])


def vote_of(vote: Fields, *notes: Text, about: str = "") -> Vote:
    """A recorded vote, with its verdict as the last of its notes unless one of them gives it."""
    if not any(note.label == "vote" for note in notes):
        verdict = vote.get("verdict", vote.get("rating"))
        notes += (Text("vote", "no verdict" if verdict is None else as_text(verdict)),)
    return Vote(vote.get("model", ""), vote.get("reply", ""), notes, about)


def order_of(names: Sequence[str]) -> Text:
    slots = zip(ascii_uppercase, names, strict=False)
    return Text("order", ", ".join(f"{letter} = {name}" for letter, name in slots))


def _on_candidates(about: str, vote: Fields, detail: Fields) -> Vote:
    notes = [Text("about", about)] if about else []
    if order := vote.get("order") or detail.get("order"):
        notes.append(order_of([f"answer {number + 1}" for number in order]))
        if isinstance(pick := _pick(vote, detail), int):
            said = f"{vote['verdict']}: answer {pick + 1}, which is {'wrong' if pick else 'right'}"
            notes.append(Text("vote", said, is_good=not pick))
    return vote_of(vote, *notes)


def _pick(vote: Fields, detail: Fields) -> Any:
    """The number of the answer that a vote's letter stands for, or else its verdict."""
    order = vote.get("order") or detail.get("order") or ()
    slots: dict[Any, int] = dict(zip(ascii_uppercase, order, strict=False))
    return slots.get(vote.get("verdict"), vote.get("verdict"))


def _answers(data: Any) -> Iterator[Text]:
    """The right ones come first, if there are any."""
    for number, answer in enumerate(data["answers"] if data else ()):
        label, is_right = f"answer {number + 1}", None
        if data.get("kind", "pair") == "pair":
            is_right = number < data.get("num_correct", 1)
            label += " (right)" if is_right else " (wrong)"
        yield Text(label, answer, is_right, is_candidate=True)
