"""Describes a rubric's verdict on one row, and what labels add to a run."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from checkers.judging.descriptions import OF_VOTES, is_lost, replies_of, vote_of
from engine.analysis.figures import interval, points
from engine.api.descriptions import (
    Description,
    Mark,
    RunDescription,
    Text,
    inputs_in,
    mark_of,
    texts_in,
    texts_of,
)
from engine.api.records import Result, Summary

Fields = Mapping[str, Any]


def describe(result: Result, data: Any) -> Description:
    detail, is_scored = result.detail, result.status == "scored"
    criteria = detail.get("criteria", ())
    votes = [("", vote) for vote in detail.get("votes", ())]
    votes += [(each["criterion"], vote) for each in criteria for vote in each.get("votes", ())]
    reply = replies_of(vote for _, vote in votes) if votes else detail.get("response") or ""
    lost = [each["criterion"] for each in criteria if is_scored and _is_in_favour(each) is False]
    explanation = f"Lost points on: {'; '.join(lost)}" if lost else ""
    if (label := result.metadata.get("label")) is not None and _agrees_with_label(result) is False:
        explanation = f"The judge said {detail['verdict']}, and the label is {label}."
    return Description(
        mark=_mark(result),
        verdict=detail.get("verdict") if is_scored else None,
        reply=reply,
        explanation=explanation,
        inputs=chain(inputs_in(data, ("criteria", "credit", "saved")), _saved_response(data)),
        findings=chain(
            texts_of("label", label),
            map(_criterion, criteria),
            texts_in(detail, OF_VOTES),
        ),
        votes=(vote_of(vote, *texts_of("about", about), about=about) for about, vote in votes),
        is_split=len({str(v["verdict"]) for v in detail.get("votes", ()) if not is_lost(v)}) > 1,
        has_lost_votes=any(is_lost(vote) for _, vote in votes),
        columns=dict(_columns(result, data)),
    )


def describe_run(summary: Summary) -> RunDescription:
    if not (corrected := summary.metrics.get("corrected_score")):
        return RunDescription()
    figure = f"{points(corrected.value)} ({interval(corrected)})"
    return RunDescription(remarks=[f"Corrected by your labels, the score is {figure}."])


def _mark(result: Result) -> Mark | None:
    if (agrees := _agrees_with_label(result)) is not None:
        return "right" if agrees else "wrong"
    return None if result.detail.get("label") is None else mark_of(result)


def _agrees_with_label(result: Result) -> bool | None:
    """Whether the verdict matches the label, in a run with few labels. Ratings are rounded."""
    label, verdict = result.metadata.get("label"), result.detail.get("verdict")
    if label is None or verdict is None:
        return None
    is_rating = isinstance(verdict, int | float) and math.isfinite(verdict)
    return bool(label == (str(math.floor(verdict + 0.5)) if is_rating else verdict))


def _saved_response(data: Any) -> Iterator[Text]:
    if data and "response" not in data["fields"]:
        yield from texts_of("response", data.get("saved", {}).get("text"))


def _is_in_favour(criterion: Fields) -> bool | None:
    """Whether a checklist's verdict is good for the response. Negative points mark a fault."""
    verdict = criterion.get("verdict")
    return None if verdict is None else (verdict == "yes") == (criterion.get("points", 1) > 0)


def _criterion(graded: Fields) -> Text:
    label = f"{graded['criterion']} ({graded.get('points', 1):+g})"
    return Text(label, graded.get("verdict") or "no verdict", _is_in_favour(graded))


def _columns(result: Result, data: Any) -> Iterator[tuple[str, Any]]:
    detail = result.detail
    if "response" in detail:
        yield "response", detail["response"]
    yield from (("response", text.text) for text in _saved_response(data))
    objects = [vote for vote in detail.get("votes", ()) if vote.get("object") is not None]
    if objects and result.status == "scored":
        agreeing = [vote for vote in objects if vote.get("verdict") == detail.get("verdict")]
        yield from _flat("verdict", (agreeing or objects)[0]["object"])
    if criteria := detail.get("criteria"):
        yield "criteria", [each.get("verdict") for each in criteria]
        yield "raw_score", detail.get("raw_score")


def _flat(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield name, value
        return
    for key, each in value.items():
        yield from _flat(f"{name}_{key}", each)
