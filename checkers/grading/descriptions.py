"""Describes a graded response: the answer that was read, beside the gold."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from engine.api.descriptions import Description, Text, as_text, mark_of, texts_in, texts_of
from engine.api.records import Result

_SHOWN_ELSEWHERE = ("prompt", "response", "finish", "answer", "gold", "value", "reason")
_UNANSWERED = {
    "unreadable": "the response gives no answer",
    "truncated": "the response is cut off",
    "refused": "the model or a content filter refused",
}


def describe(result: Result, data: Any) -> Description:
    detail, case = result.detail, data or {}
    saved = case.get("response", {}).get("text")
    hidden = _SHOWN_ELSEWHERE if "answer" in detail else (*_SHOWN_ELSEWHERE, "verdict")
    # A function may give any number, which is then neither right nor wrong.
    is_number = result.status == "scored" and detail.get("raw_score", 0) not in (0, 1)
    return Description(
        mark=None if is_number else mark_of(result),
        outcome=f"score {detail['raw_score']:g}" if is_number else None,
        verdict=detail.get("answer", detail.get("verdict")) if result.status == "scored" else None,
        reply=detail.get("response") or saved or "",
        explanation=_explanation(result),
        inputs=chain(
            texts_of("prompt", case.get("asked") or case.get("prompt") or detail.get("prompt")),
            texts_of("response", saved),
            texts_of("gold", None if "gold" in detail else case.get("gold")),
        ),
        findings=chain(_answers(detail, result.score == 1), texts_in(detail, hidden)),
        columns={name: detail[name] for name in ("answer", "gold") if name in detail},
        score=detail.get("raw_score"),
    )


def ending_of(result: Result) -> str:
    """Its status, except that a refusal is told from a response that only lacks an answer."""
    is_refused = result.status == "unreadable" and result.detail.get("finish") == "refusal"
    return "refused" if is_refused else result.status


def _explanation(result: Result) -> str:
    detail = result.detail
    parts = [detail.get("reason") or _UNANSWERED.get(ending_of(result))]
    if "answer" in detail:
        parts.append(f"the answer is {as_text(detail['answer'])}")
    if "gold" in detail:
        parts.append(f"the gold is {as_text(detail['gold'])}")
    return "; ".join(filter(None, parts))


def _answers(detail: Mapping[str, Any], is_right: bool) -> Iterator[Text]:
    if "answer" in detail:
        yield Text("answer read", as_text(detail["answer"]), is_right)
    if "gold" in detail:
        yield Text("gold", as_text(detail["gold"]))
