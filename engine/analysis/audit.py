"""The figures of a judge's audit in plain words, each beside what a fair judge would get."""

import re

from msgspec import Struct

from engine.api.records import Estimate, Summary

_SLOT = re.compile(r"picks_([A-Z])_of_(\d+)")
_MEANINGS = {
    "consistency": "How often the same answer wins, in whichever order it is shown",
    "picks_longest": "How often the judge picks the longest answer",
    "unreadable_votes": "How often a reply has no verdict that can be read",
    "agreement_among_votes": "How often two votes on the same prompt agree",
    "ties": "How often the judge calls a tie",
}
_IDEALS = {"consistency": 1.0, "unreadable_votes": 0.0, "agreement_among_votes": 1.0}
_SHORTFALLS = {
    "consistency": "Its verdict depends on the order of the answers on {:.1f}% of the items.",
    "unreadable_votes": "{:.1f}% of its votes are lost.",
    "agreement_among_votes": "{:.1f}% of the pairs of votes disagree.",
}


class Audited(Struct):
    name: str
    meaning: str
    figure: Estimate
    fair: float | None
    finding: str


def audit_of(summary: Summary) -> list[Audited]:
    fair = {**_IDEALS, **summary.detail.get("fair_audit", {})}
    return [_explained(name, summary, fair.get(name)) for name in summary.audit]


def _explained(name: str, summary: Summary, fair: float | None) -> Audited:
    figure, meaning = summary.audit[name], _MEANINGS.get(name, name.replace("_", " ").capitalize())
    finding = "There is no right answer to measure this against."
    if name in _SHORTFALLS:
        gap = abs(figure.value - _IDEALS[name])
        finding = _SHORTFALLS[name].format(100 * gap) if gap else "It is as a fair judge's."
    elif slot := _SLOT.fullmatch(name):
        fair = 1 / int(slot[2])
        meaning = f"How often the judge picks the answer in position {slot[1]}, out of {slot[2]}"
        finding = _leaning(figure, fair, fair, f"position {slot[1]}")
    elif name == "picks_longest" and fair is not None:
        meaning += ". A fair judge does so only when that answer is the right one"
        blind = _blind_to_length(summary, fair)
        finding = _leaning(figure, min(fair, blind), max(fair, blind), "longer answers")
        if abs(blind - fair) >= 0.005:
            finding += f" As many mistakes, made at random, would give {100 * blind:.1f}."
    return Audited(name, meaning, figure, fair, finding)


def _leaning(figure: Estimate, least: float, most: float, subject: str) -> str:
    if figure.low > most:
        return f"It favours {subject}."
    return f"It avoids {subject}." if figure.high < least else "No sign of bias."


def _blind_to_length(summary: Summary, fair: float) -> float:
    """The `picks_longest` of a judge that is as accurate as this one, and ignores length."""
    sizes = {int(slot[2]) for name in summary.audit if (slot := _SLOT.fullmatch(name))}
    if not (sizes and (accuracy := summary.metrics.get("accuracy")) and summary.counts.scored):
        return fair
    right = min(accuracy.value * summary.counts.planned / summary.counts.scored, 1.0)
    return right * fair + (1 - right) * (1 - fair) / (max(sizes) - 1)
