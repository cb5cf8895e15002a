"""A judge's audit in plain words: one answer, and each figure beside a fair judge's."""

import re

import msgspec
from msgspec import Struct

from engine.analysis.figures import listed
from engine.api.records import Estimate, Summary
from engine.api.stats import Z95

_SLOT = re.compile(r"picks_([A-Z])_of_(\d+)")
_FALSE_ALARMS = 0.03
"""Below the 5% that is promised, as the intervals are approximate."""
_MEANINGS = {
    "consistency": "How often the same answer wins in every order that got a verdict",
    "picks_longest": "How often the judge picks the longest answer",
    "unreadable_votes": "How often a reply has no verdict that can be read",
    "agreement_among_votes": "How often two votes on the same prompt agree",
    "ties": "How often the judge calls a tie",
}
_IDEALS = {"consistency": 1.0, "unreadable_votes": 0.0, "agreement_among_votes": 1.0}
_SHORTFALLS = {
    "consistency": "Its verdicts differ on {:.1f}% of the items, by chance or by bias.",
    "unreadable_votes": "{:.1f}% of its votes are lost. They count in no test of bias.",
    "agreement_among_votes": "{:.1f}% of the pairs of votes disagree.",
}
_NO_SHORTFALLS = {
    "consistency": "The order never changed its verdict.",
    "unreadable_votes": "No vote is lost.",
    "agreement_among_votes": "The votes always agree.",
}
_NO_BIAS = "No sign of bias."


class Audited(Struct):
    name: str
    meaning: str
    figure: Estimate
    fair: float | None
    finding: str
    bias: str | None = None
    """Such as "favours longer answers". It is empty if none was found, and `None` with no test."""


class Audit(Struct):
    answer: str
    figures: list[Audited]

    @property
    def biases(self) -> list[str]:
        return [each.bias for each in self.figures if each.bias]

    @property
    def is_tested(self) -> bool:
        return any(each.bias is not None for each in self.figures)


def widening(tests: int) -> float:
    """How much wider 95% intervals must be, for a fair judge to pass all these tests together."""
    from statistics import NormalDist  # slow to import

    return NormalDist().inv_cdf(1 - _FALSE_ALARMS / 2 / max(tests, 1)) / Z95


def audit_of(summary: Summary) -> Audit:
    audit = Audit(_NO_BIAS, [_explained(name, summary) for name in summary.audit])
    if audit.biases:
        audit.answer = f"The judge {listed(audit.biases, most=5)}."
    elif not audit.is_tested:
        audit.answer = "No test of bias applies."
    elif any(each.name == "picks_longest" and each.bias is None for each in audit.figures):
        audit.answer = "No sign of bias by position. These items cannot test for bias by length."
    if (lost := summary.audit.get("unreadable_votes")) and lost.value:
        audit.answer += f" {100 * lost.value:.1f}% of the votes were lost."
    return audit


def _explained(name: str, summary: Summary) -> Audited:
    figure, meaning = summary.audit[name], _MEANINGS.get(name, name.replace("_", " ").capitalize())
    fair = {**_IDEALS, **summary.detail.get("fair_audit", {})}.get(name)
    sway = msgspec.convert(summary.detail.get("sways", {}).get(name), Estimate | None)
    if name in _SHORTFALLS:
        gap = abs(figure.value - _IDEALS[name])
        finding = _SHORTFALLS[name].format(100 * gap) if gap else _NO_SHORTFALLS[name]
        return Audited(name, meaning, figure, fair, finding)
    subject = "longer answers"
    if slot := _SLOT.fullmatch(name):
        fair, subject = 1 / int(slot[2]), f"position {slot[1]}"
        meaning = f"How often the judge picks the answer in position {slot[1]}, out of {slot[2]}"
        if "sways" not in summary.detail:  # with no right answers, only the share itself can tell
            sway = _beyond(fair, figure, widening(len([*filter(_SLOT.match, summary.audit)])))
    if sway is None:
        return Audited(name, meaning, figure, fair, "These items cannot show whether that is bias.")
    bias = f"favours {subject}" if sway.low > 0 else f"avoids {subject}" if sway.high < 0 else ""
    return Audited(name, meaning, figure, fair, f"It {bias}." if bias else _NO_BIAS, bias)


def _beyond(fair: float, figure: Estimate, widened: float) -> Estimate:
    ends = (figure.value + widened * (end - figure.value) for end in (figure.low, figure.high))
    return Estimate(figure.value - fair, *(end - fair for end in ends))
